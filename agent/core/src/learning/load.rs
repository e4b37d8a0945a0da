//! What one direction of a link is carrying now, and has yet to carry.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Indexes of the arrays that are by direction.
pub const DOWN: usize = 0;
pub const UP: usize = 1;

/// Flows that fall quiet within this of each other stop counting together.
const TICK: Duration = Duration::from_millis(50);
const RATE_SECONDS: f64 = 0.5;

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub flows: f64,
    pub bytes: f64,
}

/// One flow's part in a `Load`.
#[derive(Clone, Copy)]
pub struct Reservation {
    until: Instant,
    bytes: f64,
    /// It has carried more than was expected of it, so it may be a stream that needs little.
    is_overdue: bool,
}

#[derive(Default)]
pub struct Load {
    /// All bytes ever.
    pub delivered: u64,
    rate: Option<(Instant, f64)>,
    /// By the time when it lapses: the work that is expected, and the overdue.
    work: BTreeMap<Instant, [Work; 2]>,
}

impl Load {
    pub fn deliver(&mut self, now: Instant, bytes: u64) {
        self.delivered += bytes;
        let rate = self.bytes_per_second(now) + bytes as f64 / RATE_SECONDS;
        self.rate = Some((now, rate));
    }

    fn bytes_per_second(&self, now: Instant) -> f64 {
        self.rate.map_or(0.0, |(then, rate)| {
            rate * (-now.saturating_duration_since(then).as_secs_f64() / RATE_SECONDS).exp()
        })
    }

    /// Counts a flow until it has been quiet for `timeout`. One that has outgrown its expected size
    /// is taken to go on for as long again.
    pub fn reserve(
        &mut self,
        now: Instant,
        timeout: Duration,
        expected: f64,
        done: f64,
    ) -> Reservation {
        self.work.extract_if(..now, |_, _| true).for_each(drop);
        let wanted = now + timeout;
        let near = self.work.range(wanted..wanted + TICK).next();
        let reservation = Reservation {
            until: near.map_or(wanted + TICK, |(until, _)| *until),
            bytes: (expected - done).abs(),
            is_overdue: done > expected,
        };
        let work = &mut self.work.entry(reservation.until).or_default()
            [usize::from(reservation.is_overdue)];
        work.flows += 1.0;
        work.bytes += reservation.bytes;
        reservation
    }

    pub fn release(&mut self, reservation: Reservation) {
        if let Some(work) = self.work.get_mut(&reservation.until) {
            let work = &mut work[usize::from(reservation.is_overdue)];
            work.flows -= 1.0;
            work.bytes -= reservation.bytes;
        }
    }

    /// What a new flow would share the link with. Overdue flows count as far as the link is full.
    pub fn work(&self, now: Instant, capacity: f64) -> Work {
        let shares = [1.0, (self.bytes_per_second(now) / capacity).min(1.0)];
        let mut sum = Work::default();
        for (work, share) in
            (self.work.range(now..)).flat_map(|(_, kinds)| kinds.iter().zip(shares))
        {
            sum.flows += work.flows * share;
            sum.bytes += work.bytes * share;
        }
        sum
    }
}
