//! Finds a link that carries very little. It takes a host that does far better over another link, so a
//! slow host demotes none.

use std::time::Instant;

use synrace_common::{LinkSet, MAX_LINKS};

use super::destinations::Destination;
use super::estimate::LIFETIME;

/// A link is demoted at this many times slower than another, and restored at half as many.
const TIMES_SLOWER: f64 = 25.0;

/// When a link was last found slow, its bytes a second, and another link's.
type Finding = (Instant, f64, f64);

/// By link and direction.
#[derive(Default)]
pub struct Demotions([[Option<Finding>; 2]; MAX_LINKS]);

impl Demotions {
    pub fn forget(&mut self, slot: usize) {
        self.0[slot] = [None; 2];
    }

    fn finding(&self, now: Instant, slot: usize) -> Option<&Finding> {
        (self.0[slot].iter().flatten()).find(|(at, ..)| now < *at + LIFETIME)
    }

    pub fn demoted(&self, now: Instant) -> LinkSet {
        LinkSet::ALL.filter(|slot| self.finding(now, slot).is_some())
    }

    pub fn why_demoted(&self, now: Instant, slot: usize) -> Option<String> {
        let (_, own, other) = self.finding(now, slot)?;
        let [own, other] = [own, other].map(|rate| rate * 8.0 / 1e6);
        Some(format!(
            "it carries {own:.2} Mbit/s where another link carries {other:.0}"
        ))
    }

    /// `capacities` are the links' bytes a second in that direction.
    pub fn judge_speeds(
        &mut self,
        now: Instant,
        known: &Destination,
        direction: usize,
        capacities: [Option<f64>; MAX_LINKS],
    ) {
        let speeds = known.paths.map(|path| {
            let (speed, _) = path.speeds[direction].filter(|(speed, _)| speed.is_fresh(now))?;
            Some(speed.bytes_per_second())
        });
        let best =
            |rates: [Option<f64>; MAX_LINKS]| rates.into_iter().flatten().fold(0.0, f64::max);
        for slot in 0..MAX_LINKS {
            let Some(own) = capacities[slot] else {
                continue;
            };
            let finding = &mut self.0[slot][direction];
            if own * TIMES_SLOWER / 2.0 > best(capacities) {
                *finding = None;
            } else if speeds[slot].is_some() && own * TIMES_SLOWER <= best(speeds) {
                *finding = Some((now, own, best(speeds)));
            }
        }
    }
}
