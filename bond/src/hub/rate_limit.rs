//! A fixed-window rate limit, for costly work that others can cause on the hub.

use std::time::{Duration, Instant};

pub struct RateLimit {
    limit: u32,
    period: Duration,
    left: u32,
    next_refill: Instant,
}

impl RateLimit {
    pub fn new(now: Instant, limit: u32, period: Duration) -> Self {
        Self {
            limit,
            period,
            left: limit,
            next_refill: now + period,
        }
    }

    pub fn take(&mut self, now: Instant) -> bool {
        if now >= self.next_refill {
            (self.left, self.next_refill) = (self.limit, now + self.period);
        }
        let is_allowed = self.left > 0;
        self.left -= u32::from(is_allowed);
        is_allowed
    }
}
