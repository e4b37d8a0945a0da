//! Holds writers to a rate.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

/// Credit for idle time, enough to make up for sleeps that overshoot.
const SLACK: Duration = Duration::from_millis(5);

pub struct Throttle {
    bits_per_second: u64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bits_per_second: u64) -> Throttle {
        Throttle {
            bits_per_second,
            free_at: Mutex::new(Instant::now()),
        }
    }

    /// Sleeps for as long as `bytes` take, behind those admitted earlier.
    pub fn admit(&self, bytes: usize) {
        let sending = Duration::from_secs_f64(8.0 * bytes as f64 / self.bits_per_second as f64);
        let mut free_at = self.free_at.lock().expect("no thread panics with the lock");
        *free_at = (*free_at).max(Instant::now() - SLACK) + sending;
        let wait = free_at.saturating_duration_since(Instant::now());
        drop(free_at);
        thread::sleep(wait);
    }
}
