//! The kernel's clocks, as BPF programs read them.

use std::time::{Duration, Instant, SystemTime};

use nix::time::ClockId;

const ALWAYS_THERE: &str = "every supported kernel has this clock";

pub fn since_boot() -> Duration {
    let now = ClockId::CLOCK_MONOTONIC_COARSE.now();
    now.expect(ALWAYS_THERE).into()
}

/// By the precise clock, or the times that count from it could be a jiffy in the future.
pub fn booted_at() -> SystemTime {
    SystemTime::now() - precisely_since_boot()
}

fn precisely_since_boot() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect(ALWAYS_THERE).into()
}

pub fn seconds() -> u32 {
    since_boot().as_secs() as u32
}

/// The coarse clock advances once a jiffy, which gives away the kernel's HZ.
pub fn jiffy() -> Duration {
    let step = ClockId::CLOCK_MONOTONIC_COARSE.res();
    step.expect(ALWAYS_THERE).into()
}

pub fn jiffies(time: Duration) -> u32 {
    time.div_duration_f64(jiffy()).round() as u32
}

pub fn cpu_time() -> Duration {
    let used = ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    used.expect(ALWAYS_THERE).into()
}

/// Turns 32-bit stamps in microseconds, which wrap every 71 minutes, into instants.
pub struct StampClock {
    now: Instant,
    now_us: u32,
}

impl StampClock {
    pub fn read() -> Self {
        let since_boot = precisely_since_boot();
        Self {
            now: Instant::now(),
            now_us: since_boot.as_micros() as u32,
        }
    }

    pub fn time_of(&self, stamp_us: u32) -> Instant {
        let ahead = stamp_us.wrapping_sub(self.now_us).cast_signed();
        let distance = Duration::from_micros(ahead.unsigned_abs().into());
        match ahead {
            // One that seems far ahead was taken before the clock wrapped.
            0.. => self.now + distance.min(Duration::from_millis(100)),
            _ => self.now.checked_sub(distance).unwrap_or(self.now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_time_that_counts_from_the_boot_is_in_the_future() {
        for _ in 0..1000 {
            assert!(booted_at() + precisely_since_boot() <= SystemTime::now());
        }
    }
}
