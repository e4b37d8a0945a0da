//! How fast a link, or the way to one host over it, has lately been.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// After this an estimate is dropped, and its link is tried as if it were new.
pub const LIFETIME: Duration = Duration::from_secs(1800);

/// A quick average remembers one usual transfer or this long, and a steady one five times as much.
const QUICK_SECONDS: f64 = 2.0;
const STEADY_TIMES: f64 = 5.0;

/// With each flow that goes elsewhere, the quick average's weight against the steady one shrinks to this.
/// So one unlucky transfer does not keep a good link unused for long.
const FADE: f64 = 0.7;

/// Samples in a row that cost this many times the steady average, and that last this long beyond
/// slow start, are no bad luck. The link has changed, and what came before no longer counts.
const SLOWDOWN_TIMES: f64 = 3.0;
const SLOWDOWN_SECONDS: f64 = 0.6;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums {
    pub bytes: f64,
    pub seconds: f64,
    /// The seconds that slow start does not explain.
    pub excess: f64,
}

#[derive(Clone, Copy)]
pub struct Estimate {
    pub quick: Sums,
    pub steady: Sums,
    /// The samples of a slowdown so far, and the steady cost before it.
    pub slowdown: Option<(Sums, f64)>,
    pub sampled_at: Instant,
}

impl Sums {
    fn decay_and_add(&mut self, age: f64, new: Self) {
        let kept = (-age).exp();
        self.bytes = self.bytes * kept + new.bytes;
        self.seconds = self.seconds * kept + new.seconds;
        self.excess = self.excess * kept + new.excess;
    }

    fn cost(&self) -> f64 {
        (self.excess / self.bytes).max(0.0)
    }
}

impl Estimate {
    /// `age` is how much of the past the sample replaces: see `age_of`.
    pub fn after(previous: Option<Self>, now: Instant, sample: Sums, age: f64) -> Self {
        let previous = previous.filter(|old| old.is_fresh(now));
        let [mut quick, mut steady] =
            previous.map_or_else(Default::default, |old| [old.quick, old.steady]);
        let ongoing = previous.and_then(|old| old.slowdown);
        let (mut slowdown, usual) = ongoing.unwrap_or((Sums::default(), steady.cost()));
        let is_slowdown = previous.is_some() && sample.cost() > usual * SLOWDOWN_TIMES;
        slowdown.decay_and_add(0.0, sample);
        quick.decay_and_add(age, sample);
        steady.decay_and_add(age / STEADY_TIMES, sample);
        let has_changed = is_slowdown && ongoing.is_some() && slowdown.excess >= SLOWDOWN_SECONDS;
        Self {
            quick: if has_changed { slowdown } else { quick },
            steady: if has_changed { slowdown } else { steady },
            slowdown: (is_slowdown && !has_changed).then_some((slowdown, usual)),
            sampled_at: now,
        }
    }

    pub fn age_of(sample: Sums, usual_bytes: f64) -> f64 {
        (sample.bytes / usual_bytes.max(sample.bytes)).max(sample.seconds / QUICK_SECONDS)
    }

    pub fn is_fresh(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.sampled_at) < LIFETIME
    }

    /// Seconds for each byte beyond what the RTT explains, after so many flows have gone elsewhere.
    pub fn cost(&self, flows_since: u32) -> f64 {
        let lead = FADE.powi(flows_since.min(64).cast_signed());
        self.quick.cost() * lead + self.steady.cost() * (1.0 - lead)
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.quick.bytes / self.quick.seconds
    }
}
