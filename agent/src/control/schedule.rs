//! When to compare the machine with the configuration again.

use std::time::{Duration, Instant};

/// How often to look at what the kernel does not announce, and to retry what failed.
const INSPECTION: Duration = Duration::from_secs(2);

/// Changes come in bursts, and each pass reads the whole network.
const LEAST_PAUSE: Duration = Duration::from_millis(20);

pub struct Schedule {
    has_changed: bool,
    has_failed: bool,
    not_before: Instant,
    next_inspection: Instant,
}

impl Schedule {
    /// The first pass is due at once.
    pub fn starting(now: Instant) -> Self {
        Self {
            has_changed: true,
            has_failed: false,
            not_before: now,
            next_inspection: now,
        }
    }

    pub fn note_change(&mut self) {
        self.has_changed = true;
    }

    /// Otherwise a check of what the kernel does not announce will do.
    pub fn needs_reconciling(&self) -> bool {
        self.has_changed || self.has_failed
    }

    /// The pause after a pass is as long as the pass, so that changes get half the thread at most.
    pub fn note_pass(&mut self, began: Instant, ended: Instant, has_succeeded: bool) {
        (self.has_changed, self.has_failed) = (false, !has_succeeded);
        self.not_before = ended + LEAST_PAUSE.max(ended - began);
        self.next_inspection = began + INSPECTION;
    }

    pub fn due(&self) -> Instant {
        match self.has_changed {
            true => self.not_before,
            false => self.next_inspection.max(self.not_before),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_followed_soon_and_a_failure_is_retried_at_leisure() {
        let start = Instant::now();
        let (mut schedule, took) = (Schedule::starting(start), LEAST_PAUSE * 5);
        for has_succeeded in [true, false] {
            schedule.note_pass(start, start + took, has_succeeded);
            assert_eq!(schedule.due(), start + INSPECTION);
            assert_eq!(schedule.needs_reconciling(), !has_succeeded);
            schedule.note_change();
            assert_eq!(schedule.due(), start + took * 2);
        }
    }
}
