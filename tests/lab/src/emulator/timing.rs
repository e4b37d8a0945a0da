//! When the emulator's thread wakes, and how late it has been.

use std::time::Duration;

/// Moves each delivery to the nearest multiple of a step, so that one wake-up serves many frames.
/// A step of 0 moves nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tick(pub Duration);

impl Tick {
    /// Frames due up to this time are to be delivered at `now`.
    pub(super) fn horizon(self, now: Duration) -> Duration {
        self.floor(now) + self.0 / 2
    }

    pub(super) fn wake_for(self, due: Duration) -> Duration {
        self.floor(due + self.0 / 2)
    }

    fn floor(self, time: Duration) -> Duration {
        let excess = time.as_nanos().checked_rem(self.0.as_nanos());
        time - Duration::from_nanos(excess.unwrap_or(0) as u64)
    }
}

/// How long after their time frames were delivered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lateness {
    pub frames: u64,
    /// Those more than [`Lateness::TOLERANCE`] late.
    pub late_frames: u64,
    pub total: Duration,
    pub worst: Duration,
}

impl Lateness {
    pub const TOLERANCE: Duration = Duration::from_millis(5);

    pub(super) fn record(&mut self, lateness: Duration) {
        self.frames += 1;
        self.late_frames += u64::from(lateness > Lateness::TOLERANCE);
        self.total += lateness;
        self.worst = self.worst.max(lateness);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_due_at_its_wake_up_which_is_within_half_a_step() {
        for step in [0, 1000].map(Duration::from_micros) {
            for due in (0..3000).step_by(50).map(Duration::from_micros) {
                let wake = Tick(step).wake_for(due);
                assert!(due <= Tick(step).horizon(wake));
                assert!(wake.abs_diff(due) <= step / 2);
            }
        }
    }
}
