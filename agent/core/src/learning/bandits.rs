//! ε-greedy, UCB and Thompson sampling. Each pair of hosts has its own, whose arms are the links and
//! whose reward is a finished flow's throughput. As in the textbooks, all rewards count alike.

use std::num::NonZeroUsize;

use lru::LruCache;
use smart_default::SmartDefault;
use synrace_common::{Algorithm, Connection, LinkSet, MAX_LINKS, Odds, PairKey};

/// As many as the datapath's `odds` holds.
const MAX_PAIRS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

const EPSILON: f32 = 0.1;
/// Draws that estimate each arm's chance of being the best.
const THOMPSON_DRAWS: u32 = 32;
/// The spread of one reward, as a share of the best mean.
const REWARD_SPREAD: f32 = 0.25;

#[derive(Clone, Copy, Default)]
struct Arm {
    pulls: f32,
    mean: f32,
}

#[derive(SmartDefault)]
pub struct Bandits {
    #[default(LruCache::new(MAX_PAIRS))]
    pairs: LruCache<PairKey, [Arm; MAX_LINKS]>,
    #[default(fastrand::Rng::with_seed(0))]
    random: fastrand::Rng,
}

impl Bandits {
    /// Returns the odds for the pair's next flows, among `links`.
    pub fn learn(
        &mut self,
        finished: &Connection,
        bytes_per_second: f64,
        links: LinkSet,
    ) -> (PairKey, Odds) {
        let pair = PairKey {
            source: finished.lan_address,
            destination: finished.remote(),
        };
        let arms = self.pairs.get_or_insert_mut(pair, Default::default);
        let arm = &mut arms[finished.link];
        arm.pulls += 1.0;
        arm.mean += (bytes_per_second as f32 - arm.mean) / arm.pulls;
        let chances = chances(finished.algorithm, arms, links, &mut self.random);
        // Never 0, since the favoured link may be down when the next flow comes.
        let links = chances.map(|chance| ((chance * 60_000.0) as u16).max(1));
        (pair, Odds { links })
    }

    pub fn forget(&mut self, slot: usize) {
        (self.pairs.iter_mut()).for_each(|(_, arms)| arms[slot] = Arm::default());
    }
}

fn chances(
    algorithm: Algorithm,
    arms: &[Arm; MAX_LINKS],
    links: LinkSet,
    random: &mut fastrand::Rng,
) -> [f32; MAX_LINKS] {
    let mut chances = [0.0; MAX_LINKS];
    let untried = links.filter(|slot| arms[slot].pulls == 0.0);
    if !untried.is_empty() {
        let chance = 1.0 / untried.slots().count() as f32;
        untried.slots().for_each(|slot| chances[slot] = chance);
        return chances;
    }
    let means = links.slots().map(|slot| arms[slot].mean);
    let best_mean = means.fold(f32::MIN_POSITIVE, f32::max);
    let pulls: f32 = links.slots().map(|slot| arms[slot].pulls).sum();
    let mut give_to_best = |chance: f32, bonus: &mut dyn FnMut(f32) -> f32| {
        let mut score = |arm: Arm| arm.mean / best_mean + bonus(arm.pulls);
        let scores = links.slots().map(|slot| (slot, score(arms[slot])));
        if let Some((slot, _)) = scores.max_by(|a, b| a.1.total_cmp(&b.1)) {
            chances[slot] += chance;
        }
    };
    match algorithm {
        Algorithm::UCB => give_to_best(1.0, &mut |own| (2.0 * pulls.ln() / own).sqrt()),
        Algorithm::THOMPSON => (0..THOMPSON_DRAWS).for_each(|_| {
            let chance = 1.0 / THOMPSON_DRAWS as f32;
            give_to_best(chance, &mut |own| {
                normal(random) * REWARD_SPREAD / own.sqrt()
            });
        }),
        _ => {
            give_to_best(1.0 - EPSILON, &mut |_| 0.0);
            let share = EPSILON / links.slots().count() as f32;
            links.slots().for_each(|slot| chances[slot] += share);
        }
    }
    chances
}

/// Box and Muller's transform.
fn normal(random: &mut fastrand::Rng) -> f32 {
    (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tries_every_link_and_settles_on_the_best_but_keeps_looking() {
        for algorithm in crate::learning::BANDITS {
            let (mut bandits, mut random) = (Bandits::default(), fastrand::Rng::with_seed(1));
            let (mut link, mut pulls) = (0, [0; MAX_LINKS]);
            for _ in 0..1000 {
                pulls[link] += 1;
                let event = Connection {
                    algorithm,
                    link,
                    ..Connection::default()
                };
                let reward = [6e6, 0.0, 10e6, 2e6][link] * (0.8 + 0.4 * random.f64());
                let (_, odds) = bandits.learn(&event, reward, LinkSet(0b1101));
                let mut total = 0;
                let ends = [0, 2, 3].map(|slot| {
                    total += u32::from(odds.links[slot]);
                    (slot, total)
                });
                let ticket = random.u32(..total);
                (link, _) = ends.into_iter().find(|(_, end)| ticket < *end).unwrap();
            }
            let has_settled = pulls[2] > 880 && pulls[0] > 1 && pulls[3] > 0;
            assert!(has_settled, "{algorithm:?}: {pulls:?}");
        }
    }

    #[test]
    fn pairs_learn_apart_and_in_bounded_memory() {
        let (mut bandits, mut flow) = (Bandits::default(), Connection::default());
        for host in 0..3 * MAX_PAIRS.get() as u32 {
            flow.lan_address = std::net::IpAddr::from(host.to_be_bytes()).into();
            let (_, odds) = bandits.learn(&flow, 1e6, LinkSet(0b11));
            assert_eq!(odds.links[..2], [1, 60_000]);
        }
        assert_eq!(bandits.pairs.len(), MAX_PAIRS.get());
    }
}
