//! What one direction of a link can carry. Any one host may be slow, so it is the best of a few.

use std::time::Instant;

use synrace_common::Address;

use super::estimate::Estimate;
use super::transfers::Sample;

const HOSTS: usize = 4;

#[derive(Default)]
pub struct Capacity {
    /// Oldest first, each with the host that it was measured against.
    pub estimates: Vec<(Address, Estimate)>,
}

impl Capacity {
    pub fn learn(&mut self, now: Instant, sample: &Sample, age: f64) {
        self.estimates
            .retain(|(_, estimate)| estimate.is_fresh(now));
        let known = (self.estimates.iter()).position(|(host, _)| *host == sample.remote);
        let previous = known.map(|place| self.estimates.remove(place).1);
        // Flows that run side by side all measure the same time, which must pass only once.
        let share = sample.own.bytes / sample.link.bytes;
        let estimate = Estimate::after(previous, now, sample.link, age * share);
        self.estimates.push((sample.remote, estimate));
        if self.estimates.len() > HOSTS {
            // Without loss or a queue, a slow transfer may only have had little to send.
            let rate = |place: &usize| self.estimates[*place].1.bytes_per_second();
            let slowest = (0..=HOSTS).min_by(|a, b| rate(a).total_cmp(&rate(b)));
            self.estimates
                .remove(slowest.filter(|_| !sample.met_a_limit).unwrap_or(0));
        }
    }

    fn fresh(&self, now: Instant) -> impl Iterator<Item = &(Address, Estimate)> {
        (self.estimates.iter()).filter(move |(_, estimate)| estimate.is_fresh(now))
    }

    /// `flows_since` gives, for a host, how many flows have gone to it since its latest sample.
    pub fn cost(&self, now: Instant, flows_since: impl Fn(Address) -> u32) -> Option<f64> {
        let cost = |(host, estimate): &(Address, Estimate)| estimate.cost(flows_since(*host));
        // The fewer hosts agree, the likelier it is that they are slow and the link is not.
        let hosts = self.fresh(now).count() as f64;
        Some(self.fresh(now).map(cost).reduce(f64::min)? * (hosts / HOSTS as f64).min(1.0))
    }

    pub fn bytes_per_second(&self, now: Instant) -> Option<f64> {
        let rates = self.fresh(now).map(|(_, one)| one.bytes_per_second());
        rates.reduce(f64::max)
    }
}
