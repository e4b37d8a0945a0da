//! Spreads a flow that is too much for one subtunnel over all of them. `reorder` undoes that.

use std::time::{Duration, Instant};

use super::context::Path;

/// A flow is too much for its path if this many packets are waiting.
const BUSY_BACKLOG: usize = 8;
/// It stays striped for so long after that, since TCP empties its queue after each loss.
const LINGER: Duration = Duration::from_secs(2);
/// All of a flow's packets wait for its slowest path, so one that is further behind does more harm than good.
const MOST_BEHIND: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Striping(Option<Instant>);

impl Striping {
    pub fn is_on(&self, now: Instant) -> bool {
        self.0.is_some_and(|until| now < until)
    }

    /// For a flow that is striped already, or that has found its path full.
    pub fn note_backlog(&mut self, now: Instant, backlog: usize) {
        if backlog >= BUSY_BACKLOG {
            self.0 = Some(now + LINGER);
        }
    }

    /// As `earliest`. The flow stays striped for as long as it spills over from the quickest path.
    pub fn pick(&mut self, now: Instant, paths: &[Path]) -> Option<usize> {
        let index = earliest(paths)?;
        if paths
            .iter()
            .any(|path| path.free_slots() == 0 && path.srtt < paths[index].srtt)
        {
            self.0 = Some(now + LINGER);
        }
        Some(index)
    }
}

/// Of the paths with a free slot, the one on which a packet should arrive first.
pub fn earliest(paths: &[Path]) -> Option<usize> {
    let quickest = paths.iter().map(|path| path.srtt).min()?;
    let arrival = |index: &usize| {
        paths[*index].srtt.as_secs_f64() / 2.0 + paths[*index].queued as f64 / paths[*index].rate()
    };
    let is_open = |index: &usize| {
        paths[*index].free_slots() > 0 && paths[*index].srtt <= quickest + MOST_BEHIND
    };
    (0..paths.len())
        .filter(is_open)
        .min_by(|a, b| arrival(a).total_cmp(&arrival(b)))
}
