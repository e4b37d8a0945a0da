//! `adaptive`: turns what is known of the links and the hosts into the terms of the next races.

use std::time::{Duration, Instant};

use synrace_common::{Address, Forecast, Lane, LinkSet, MAX_LINKS, Plan};

use super::capacity::Capacity;
use super::demotion::Demotions;
use super::destinations::{Destination, Destinations, Path};
use super::estimate::Estimate;
use super::forecast::{self, parts, picoseconds};
use super::load::{DOWN, UP};
use super::transfers::{Sample, Transfers};
use crate::health::delays::micros;

/// 100 Mbit/s. Only its being the same for all links matters.
const ASSUMED_BYTES_PER_SECOND: f64 = 12.5e6;

/// Trials may cost this share of the flows' time.
const TRIAL_BUDGET: f64 = 0.02;
const MAX_CREDIT_SECONDS: f64 = 30.0;
const FLOWS_BETWEEN_TRIALS: u32 = 20;
/// A link is tried only if, at its very best, it would take no more than this share of the time.
const WORTH_A_TRIAL: f64 = 0.9;

/// For a host that serves files, soft affinity counts for little. Others, such as those that hold
/// logins, keep it.
const BULK_BYTES: f64 = 256_000.0;

#[derive(Default)]
pub struct Adaptive {
    pub destinations: Destinations,
    pub demotions: Demotions,
    pub capacities: [[Capacity; 2]; MAX_LINKS],
    /// Seconds that trials may still cost.
    credit: f64,
}

/// A flow's seconds on one link, by the RTT of its latest handshake.
struct Prediction {
    slot: usize,
    /// If the link had no limit of its own.
    at_best: f64,
    likely: f64,
}

impl Adaptive {
    pub fn forget(&mut self, slot: usize) {
        self.capacities[slot] = Default::default();
        self.demotions.forget(slot);
        self.destinations.forget(slot);
    }

    pub fn bytes_per_second(&self, now: Instant, slot: usize, direction: usize) -> Option<f64> {
        self.capacities[slot][direction].bytes_per_second(now)
    }

    pub fn learn_speed(&mut self, now: Instant, sample: &Sample) {
        let usual = self.destinations.expected_bytes(sample.remote)[sample.direction];
        let age = Estimate::age_of(sample.own, usual);
        let capacity = &mut self.capacities[sample.slot][sample.direction];
        let link_rate = sample.link.bytes / sample.link.seconds;
        let known_rate = capacity.bytes_per_second(now);
        let had_headroom = known_rate.is_some_and(|most| link_rate < most / 2.0);
        capacity.learn(now, sample, age);
        // A flow that shared a full link was as fast as the link, for all that we know.
        let sums = if had_headroom {
            sample.own
        } else {
            sample.link
        };
        let path = &mut self.destinations.of(sample.remote).paths[sample.slot];
        let speed = &mut path.speeds[sample.direction];
        let age = age * sample.own.bytes / sums.bytes;
        let estimate = Estimate::after(speed.map(|(old, _)| old), now, sums, age);
        *speed = Some((estimate, sample.rtt));
        path.flows_since = 0;
        let capacities =
            std::array::from_fn(|slot| self.bytes_per_second(now, slot, sample.direction));
        let known = self.destinations.of(sample.remote);
        (self.demotions).judge_speeds(now, known, sample.direction, capacities);
    }

    /// What holds for a flow to any host.
    pub fn forecast(&self, now: Instant, transfers: &Transfers) -> Forecast {
        let lanes = [DOWN, UP].map(|direction| {
            let rates: [_; MAX_LINKS] =
                std::array::from_fn(|slot| self.bytes_per_second(now, slot, direction));
            let best = rates.into_iter().flatten().reduce(f64::max);
            std::array::from_fn(|slot| {
                let rate = rates[slot].or(best).unwrap_or(ASSUMED_BYTES_PER_SECOND);
                let flows_since = |host| {
                    (self.destinations.peek(host)).map_or(0, |known| known.paths[slot].flows_since)
                };
                let cost = self.capacities[slot][direction].cost(now, flows_since);
                let work = transfers.load(slot, direction).work(now, rate);
                Lane {
                    // A link that nothing is known of counts as boundless, so that it gets tried.
                    cost: picoseconds(cost.unwrap_or(0.0)),
                    byte_time: picoseconds(1.0 / rate),
                    flows: parts(work.flows),
                    bytes: work.bytes as u32,
                }
            })
        });
        Forecast {
            usual: self.plan_for(now, &Destination::default()),
            lanes,
            ..Forecast::default()
        }
    }

    pub fn plan(&self, now: Instant, remote: Address) -> Plan {
        self.plan_for(
            now,
            self.destinations
                .peek(remote)
                .unwrap_or(&Destination::default()),
        )
    }

    fn plan_for(&self, now: Instant, known: &Destination) -> Plan {
        let cost = |path: &Path, direction: usize| {
            let (speed, rtt_then) =
                path.speeds[direction].filter(|(speed, _)| speed.is_fresh(now))?;
            // A window or a loss rate makes the time grow with the RTT, and a bottleneck does not.
            let growth = path.rtt.unwrap_or(rtt_then).div_duration_f64(rtt_then);
            Some(picoseconds(
                speed.cost(path.flows_since) * growth.sqrt().clamp(0.5, 2.0),
            ))
        };
        let size = known.size.unwrap_or(self.destinations.usual_size);
        let (bytes, rounds) = size.typical();
        let is_bulk = known.size.is_some() && size.bytes.iter().sum::<f64>() >= BULK_BYTES;
        Plan {
            bytes: bytes.map(|bytes| bytes as u32),
            costs: [DOWN, UP].map(|direction| {
                known
                    .paths
                    .each_ref()
                    .map(|path| cost(path, direction).unwrap_or(0))
            }),
            least_rtt_us: known
                .paths
                .each_ref()
                .map(|path| micros(path.least_rtt().unwrap_or(Duration::ZERO))),
            rounds: parts(rounds) as u16,
            is_bulk: is_bulk.into(),
            trial: known.trial,
        }
    }

    /// Takes a flow that has won, and settles whether the host's next one is to be a trial.
    pub fn on_win(
        &mut self,
        now: Instant,
        transfers: &Transfers,
        remote: Address,
        contenders: LinkSet,
    ) {
        let known = self.destinations.of(remote);
        known.flows_since_trial = known.flows_since_trial.saturating_add(1);
        (known.paths.iter_mut())
            .for_each(|path| path.flows_since = path.flows_since.saturating_add(1));
        known.trial = LinkSet::NONE;
        let rtts = known.paths.map(|path| path.rtt);
        let (forecast, plan) = (self.forecast(now, transfers), self.plan(now, remote));
        let predict = |slot: usize| {
            let at_best = rtts[slot]?.as_secs_f64() * forecast::rounds(&plan);
            let likely = at_best + forecast::delay(&forecast, &plan, slot).own;
            Some(Prediction {
                slot,
                at_best,
                likely,
            })
        };
        let predictions: Vec<_> = contenders.slots().filter_map(predict).collect();
        self.destinations.of(remote).trial = self.trial(remote, &predictions).into_iter().collect();
    }

    fn trial(&mut self, remote: Address, predictions: &[Prediction]) -> Option<usize> {
        let least = predictions
            .iter()
            .map(|time| time.likely)
            .reduce(f64::min)?;
        self.credit = (self.credit + least * TRIAL_BUDGET).min(MAX_CREDIT_SECONDS);
        let known = self.destinations.of(remote);
        let unused_for = |time: &&Prediction| known.paths[time.slot].flows_since;
        let trial = (predictions.iter())
            .filter(|time| time.at_best < least * WORTH_A_TRIAL && time.likely > least)
            .filter(|time| {
                time.likely - least <= self.credit && unused_for(time) > FLOWS_BETWEEN_TRIALS
            })
            .max_by_key(unused_for)
            .filter(|_| known.flows_since_trial > FLOWS_BETWEEN_TRIALS)?;
        self.credit -= trial.likely - least;
        known.flows_since_trial = 0;
        Some(trial.slot)
    }
}
