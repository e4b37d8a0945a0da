//! A token bucket, for a peer's `max_rate`.

use std::time::Instant;

/// What may pass at once, as seconds of the rate. A shorter stall of the thread then costs nothing.
const BURST_SECONDS: f64 = 0.05;
const LEAST_BURST_BYTES: f64 = 20_000.0;

pub struct Bucket {
    pub bytes_per_second: u64,
    /// Negative after an overdraft.
    tokens: f64,
    filled: Instant,
}

impl Bucket {
    /// Keeps what is left of the `old` one, so that a reload grants no burst.
    pub fn follow(old: &mut Option<Self>, now: Instant, bytes_per_second: Option<u64>) {
        let (tokens, filled) = old
            .as_ref()
            .map_or((0.0, now), |old| (old.tokens, old.filled));
        *old = bytes_per_second.map(|bytes_per_second| Self {
            bytes_per_second,
            tokens,
            filled,
        });
    }

    pub fn burst(&self) -> f64 {
        (self.bytes_per_second as f64 * BURST_SECONDS).max(LEAST_BURST_BYTES)
    }

    pub fn available(&mut self, now: Instant) -> f64 {
        let seconds = (now - std::mem::replace(&mut self.filled, now)).as_secs_f64();
        self.tokens = (self.tokens + seconds * self.bytes_per_second as f64).min(self.burst());
        self.tokens
    }

    pub fn take(&mut self, bytes: u64) {
        self.tokens -= bytes as f64;
    }
}
