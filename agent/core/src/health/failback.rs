//! When the TCP flows on a standby link have to leave it. UDP flows move by themselves, at once.

use std::time::{Duration, Instant};

use synrace_common::{LinkSet, MAX_LINKS};

/// A connection cannot move, so it is reset. That waits until the better link has worked for the
/// grace period, in which short flows finish and a link that flaps falls again.
#[derive(Default)]
pub struct Failback {
    /// By link and the link that outranks it.
    since: [[Option<Instant>; MAX_LINKS]; MAX_LINKS],
}

impl Failback {
    /// Takes, by link, the links that outrank it, and keeps those that have for all of `grace`.
    pub fn advance(
        &mut self,
        now: Instant,
        mut outranking: [LinkSet; MAX_LINKS],
        grace: Duration,
    ) -> [LinkSet; MAX_LINKS] {
        for (since, better) in self.since.iter_mut().zip(&mut outranking) {
            for (slot, since) in since.iter_mut().enumerate() {
                *since = better.contains(slot).then(|| since.unwrap_or(now));
            }
            *better = better.filter(|slot| since[slot].is_some_and(|then| now - then >= grace));
        }
        outranking
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_better_link_must_work_for_the_whole_grace() {
        let (mut failback, start) = (Failback::default(), Instant::now());
        let settled =
            [(0, 1), (9, 0), (10, 1), (19, 1), (20, 1), (21, 0)].map(|(seconds, better)| {
                let now = start + Duration::from_secs(seconds);
                failback.advance(now, [LinkSet(better); _], Duration::from_secs(10))[1].0
            });
        assert_eq!(settled, [0, 0, 0, 0, 1, 0]);
    }
}
