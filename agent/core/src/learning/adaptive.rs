//! `adaptive`: predicts how long a new flow would take on each link.
//!
//! A flow takes some round trips, and on top the time that its bytes need. The race measures one
//! round trip. So a link's handicap is the second part divided by the number of round trips, and the
//! least handshake time plus handicap is then the least time in all.

use std::time::{Duration, Instant};

use synrace_common::{Address, LinkSet, MAX_LINKS};

use super::capacity::Capacity;
use super::demotion::Demotions;
use super::destinations::Destinations;
use super::estimate::Estimate;
use super::load::{DOWN, UP};
use super::transfers::{Sample, Transfers};

/// 100 Mbit/s. Only its being the same for all links matters.
const ASSUMED_BYTES_PER_SECOND: f64 = 12.5e6;

/// Trials may cost this share of the flows' time.
const TRIAL_BUDGET: f64 = 0.02;
const MAX_CREDIT_SECONDS: f64 = 30.0;
const FLOWS_BETWEEN_TRIALS: u32 = 20;
/// A link is tried only if, at its very best, it would take no more than this share of the time.
const WORTH_A_TRIAL: f64 = 0.9;

/// For a host that serves files, a link that loses this share of the time loses its soft affinity.
/// Others, such as those that hold logins, keep it.
const BULK_BYTES: f64 = 256_000.0;
const WORTH_MOVING: f64 = 0.03;

pub type Handicaps = [Duration; MAX_LINKS];

/// What `adaptive` settles once for a race, at its first answer.
#[derive(Clone, Copy, Default)]
pub struct Plan {
    /// A link that is to get the flow, so that something is learned of it.
    pub trial: Option<usize>,
    /// The link that soft affinity favours is known to be worse, and not by jitter.
    pub overrules_soft_affinity: bool,
}

/// What `adaptive` says of a race at this moment.
#[derive(Default)]
pub struct Advice {
    pub handicaps: Handicaps,
    /// Links that may win only if the others stay silent, the very last first.
    pub last_resorts: [LinkSet; 2],
}

#[derive(Default)]
pub struct Adaptive {
    pub destinations: Destinations,
    pub demotions: Demotions,
    capacities: [[Capacity; 2]; MAX_LINKS],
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

/// Seconds, on top of the round trips.
#[derive(Clone, Copy, Default)]
struct Delay {
    /// For the flow's own bytes, by what was measured earlier.
    own: f64,
    /// For those of the flows that it would share the link with.
    competing: f64,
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

    fn delay(
        &self,
        now: Instant,
        transfers: &Transfers,
        remote: Address,
        slot: usize,
        direction: usize,
    ) -> Delay {
        let size = self.destinations.expected_bytes(remote)[direction];
        let path_to = |host| self.destinations.peek(host).map(|known| &known.paths[slot]);
        let capacity = &self.capacities[slot][direction];
        let best_known = || {
            let rates =
                (0..MAX_LINKS).filter_map(|other| self.bytes_per_second(now, other, direction));
            rates.reduce(f64::max).unwrap_or(ASSUMED_BYTES_PER_SECOND)
        };
        let rate = capacity.bytes_per_second(now).unwrap_or_else(best_known);
        let load = transfers.load(slot, direction);
        // A link that nothing is known of counts as boundless, so that it gets tried.
        let of_link = capacity.cost(now, |host| path_to(host).map_or(0, |path| path.flows_since));
        let of_path = path_to(remote).and_then(|path| {
            let (speed, rtt_then) =
                path.speeds[direction].filter(|(speed, _)| speed.is_fresh(now))?;
            // A window or a loss rate makes the time grow with the RTT, and a bottleneck does not.
            let growth = path.rtt.unwrap_or(rtt_then).div_duration_f64(rtt_then);
            Some(speed.cost(path.flows_since) * growth.sqrt().clamp(0.5, 2.0))
        });
        Delay {
            own: size * of_link.unwrap_or(0.0).max(of_path.unwrap_or(0.0)),
            competing: load.competing_bytes(now, size, rate) / rate,
        }
    }

    fn delays(&self, now: Instant, transfers: &Transfers, remote: Address, slot: usize) -> Delay {
        let [down, up] =
            [DOWN, UP].map(|direction| self.delay(now, transfers, remote, slot, direction));
        Delay {
            own: down.own + up.own,
            competing: down.competing + up.competing,
        }
    }

    /// `trial` is what `plan` said for this race.
    pub fn advise(
        &self,
        now: Instant,
        transfers: &Transfers,
        remote: Address,
        contenders: LinkSet,
        trial: Option<usize>,
    ) -> Advice {
        let tried = LinkSet::from_iter(trial);
        let mut advice = Advice {
            last_resorts: [
                self.demotions.demoted(now) & !tried,
                if tried.is_empty() { tried } else { !tried },
            ],
            ..Advice::default()
        };
        let rounds = self.destinations.size(remote).rounds;
        for slot in contenders.slots() {
            let delay = self.delays(now, transfers, remote, slot);
            let seconds = ((delay.own + delay.competing) / rounds).min(3600.0);
            advice.handicaps[slot] = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        }
        advice
    }

    /// `remembered` is the link that the affinity remembers.
    pub fn plan(
        &mut self,
        now: Instant,
        transfers: &Transfers,
        remote: Address,
        contenders: LinkSet,
        remembered: LinkSet,
    ) -> Plan {
        let known = self.destinations.of(remote);
        known.flows_since_trial = known.flows_since_trial.saturating_add(1);
        (known.paths.iter_mut())
            .for_each(|path| path.flows_since = path.flows_since.saturating_add(1));
        let predictions = self.predict(now, transfers, remote, contenders);
        let likely = predictions.iter().map(|time| time.likely);
        let least = likely.reduce(f64::min).unwrap_or(0.0);
        let known = self.destinations.of(remote);
        let size = known.size;
        let is_bulk = size.is_some_and(|size| size.bytes.iter().sum::<f64>() >= BULK_BYTES);
        let is_behind = |time: &Prediction| {
            remembered.contains(time.slot) && time.likely * (1.0 - WORTH_MOVING) > least
        };
        let trial = self.demotions.trial(now, known, contenders);
        Plan {
            overrules_soft_affinity: is_bulk && predictions.iter().any(is_behind),
            trial: trial.or_else(|| self.trial_for_speed(remote, &predictions, least)),
        }
    }

    fn predict(
        &self,
        now: Instant,
        transfers: &Transfers,
        remote: Address,
        contenders: LinkSet,
    ) -> Vec<Prediction> {
        let known = self.destinations.peek(remote);
        let rounds = self.destinations.size(remote).rounds;
        let predict = |slot: usize| {
            let delay = self.delays(now, transfers, remote, slot);
            let at_best = known?.paths[slot].rtt?.as_secs_f64() * rounds + delay.competing;
            Some(Prediction {
                slot,
                at_best,
                likely: at_best + delay.own,
            })
        };
        let working = contenders & !self.demotions.black_holes();
        working.slots().filter_map(predict).collect()
    }

    fn trial_for_speed(
        &mut self,
        remote: Address,
        predictions: &[Prediction],
        least: f64,
    ) -> Option<usize> {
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
