//! A link's loss, and whether that or its delay is past the configured limits.

use std::collections::VecDeque;
use std::time::Duration;

use crate::config::Health;

const LOSS_WINDOW: usize = 50;
/// Also the least that a verdict needs.
const DELAY_WINDOW: usize = 10;

/// More probes than this lost in a row are an outage, of the link or of the way to that one target.
const LONGEST_BURST: usize = 5;

#[derive(Default)]
pub struct Quality {
    /// Oldest first; `None` is a lost probe.
    samples: VecDeque<Option<Duration>>,
    /// They count once the next answer shows how many there were.
    lost_in_a_row: usize,
    /// Why the link is degraded, if it is.
    pub fault: Option<&'static str>,
}

impl Quality {
    pub fn add(&mut self, sample: Option<Duration>, limits: &Health) {
        if sample.is_none() {
            self.lost_in_a_row += 1;
            return;
        }
        let burst = std::mem::take(&mut self.lost_in_a_row);
        if burst <= LONGEST_BURST {
            self.samples.extend(std::iter::repeat_n(None, burst));
        }
        self.samples.push_back(sample);
        self.samples
            .drain(..self.samples.len().saturating_sub(LOSS_WINDOW));
        // A link has to get well below a limit to recover, or it would flap around it.
        let (loss_share, delay_share) = if self.fault.is_some() {
            (0.5, 0.8)
        } else {
            (1.0, 1.0)
        };
        // Over the whole window even before it is full, so that one early loss is not 10%.
        let loss_percent = 100.0 * self.lost() as f64 / LOSS_WINDOW as f64;
        let exceeds = |limit: Option<u32>, share: f64, value: f64| {
            limit.is_some_and(|limit| value > f64::from(limit) * share)
        };
        self.fault = if exceeds(limits.max_loss_percent, loss_share, loss_percent) {
            Some("loss is over the limit")
        } else if exceeds(limits.max_delay_ms, delay_share, self.median_delay_ms()) {
            Some("delay is over the limit")
        } else {
            None
        };
    }

    fn lost(&self) -> usize {
        self.samples.len() - self.samples.iter().flatten().count()
    }

    /// As a share, leaving out the one probe that any link may lose.
    pub fn loss(&self) -> Option<f64> {
        let samples = self.samples.len().max(DELAY_WINDOW) as f64;
        (!self.samples.is_empty()).then(|| self.lost().saturating_sub(1) as f64 / samples)
    }

    /// More samples would soon tell whether it loses packets.
    pub fn is_in_doubt(&self) -> bool {
        self.samples.len() < LOSS_WINDOW / 2 || (1..=3).contains(&self.lost())
    }

    fn median_delay_ms(&self) -> f64 {
        let answered = self.samples.iter().flatten();
        let mut latest: Vec<_> = answered.rev().take(DELAY_WINDOW).collect();
        latest.sort();
        match latest.len() {
            DELAY_WINDOW => latest[DELAY_WINDOW / 2].as_secs_f64() * 1e3,
            _ => 0.0,
        }
    }
}
