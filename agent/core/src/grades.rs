//! Rates the links for the flows that cannot be raced, such as calls.

use std::time::{Duration, Instant};

use synrace_common::{Family, Grade, Grades};

use crate::health::Health;
use crate::health::delays::{Delays, NOTABLE_QUEUE, micros};
use crate::links::Link;

/// A queue comes and goes, so a receiver's buffer has to allow for more than its usual length.
const QUEUE_WEIGHT: u32 = 3;
const JITTER_WEIGHT: u32 = 2;
/// What losing every packet would be worth. To a call, 1% of loss is as bad as 25 ms.
const LOSS_WEIGHT: Duration = Duration::from_millis(2500);
/// From here on even a pair's latest race does not keep its calls on the link.
const POOR: Duration = Duration::from_millis(40);

/// What `status` shows of one uplink.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub queue: Option<Duration>,
    pub jitter: Option<Duration>,
    /// As a share.
    pub loss: Option<f64>,
}

impl Figures {
    pub fn of(now: Instant, family: Family, slot: usize, health: &Health, delays: &Delays) -> Self {
        Self {
            queue: delays.queue(now, family, slot),
            jitter: delays.jitter(family, slot),
            loss: health.loss(slot),
        }
    }

    fn penalty(self) -> Duration {
        let queue = self.queue.filter(|queue| *queue >= NOTABLE_QUEUE);
        queue.unwrap_or_default() * QUEUE_WEIGHT
            + self.jitter.unwrap_or_default() * JITTER_WEIGHT
            + LOSS_WEIGHT.mul_f64(self.loss.unwrap_or_default())
    }

    /// The worse of two families' figures.
    pub fn or_worse(self, other: Self) -> Self {
        Self {
            queue: self.queue.max(other.queue),
            jitter: self.jitter.max(other.jitter),
            loss: self.loss.into_iter().chain(other.loss).reduce(f64::max),
        }
    }
}

pub fn of(now: Instant, links: &[Link], healths: [&Health; 2], delays: &Delays) -> Grades {
    let mut grades = Grades::default();
    for (link, family) in links
        .iter()
        .flat_map(|link| Family::ALL.map(|family| (link, family)))
    {
        let (slot, index) = (link.slot, family as usize);
        let figures = |family| Figures::of(now, family, slot, healths[family as usize], delays);
        // Both families share the wire, so one that has not been used lately goes by the other.
        let [own, other] = [family, Family::ALL[1 - index]];
        let delay = delays.delay(own, slot).or(delays.delay(other, slot));
        let patience = healths[index]
            .patience(slot)
            .or(healths[1 - index].patience(slot));
        let penalty = figures(own).or_worse(figures(other)).penalty();
        grades.measured[index].set(slot, delay.is_some());
        grades.untimed[index].set(slot, patience.is_none());
        grades.poor[index].set(slot, penalty >= POOR);
        grades.uplinks[index][slot] = Grade {
            delay_us: micros(delay.unwrap_or_default()),
            penalty_us: micros(penalty + link.handicap),
            patience_us: micros(patience.unwrap_or_default()),
        };
    }
    grades
}
