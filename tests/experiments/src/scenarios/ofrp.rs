//! The experiment of OFRP (Lin, Tsao and Leong): three links, three destinations, and nine paths
//! whose RTT and spare capacity drift.

use std::f64::consts::TAU;
use std::time::Duration;

use synrace_lab::ms;
use synrace_testbed::{Line, set_bottleneck};

use crate::contender::Contender::{PlainRace, RoundRobin};
use crate::driver::{Driver, TransferSpec, destination};
use crate::scenario::{BestLink, Criterion, MB, Scenario};

const ROUNDS: u32 = 36;
/// Each destination's typical RTT, and its typical capacity in Mbit/s.
const DESTINATIONS: [(Duration, f64); 3] = [(ms(75), 36.0), (ms(50), 54.0), (ms(25), 108.0)];
/// Standard deviations of the logarithm, with which the plain race scores about as in the paper.
const RTT_SPREAD: f64 = 0.6;
const CAPACITY_SPREAD: f64 = 0.7;

pub const OFRP: Scenario = Scenario {
    name: "ofrp",
    title: "Three links to three destinations, whose RTT and capacity drift",
    links: &[Line::new(200, 10); 3],
    rivals: &[RoundRobin, PlainRace],
    best_link: BestLink::Changes,
    also_judged_by: Some(Criterion::Hits),
    learning_rounds: 2,
    load: 20,
    script,
    ..Scenario::USUAL
};

/// Half of its variance is the path's own for good, and half is a slow wave.
struct Drift {
    spread: f64,
    offset: f64,
    phase: f64,
    period_rounds: f64,
}

impl Drift {
    fn new(spread: f64, random: &mut fastrand::Rng) -> Drift {
        Drift {
            spread,
            offset: 1.5_f64.sqrt() * (2.0 * random.f64() - 1.0),
            phase: random.f64(),
            period_rounds: 40.0 + 40.0 * random.f64(),
        }
    }

    fn factor(&self, round: u32) -> f64 {
        let wave = (TAU * (self.phase + f64::from(round) / self.period_rounds)).sin();
        (self.spread * (self.offset + wave)).exp()
    }
}

fn script(driver: &Driver) {
    let mut random = driver.random();
    let mut paths = Vec::new();
    for wan in &driver.lab.wans {
        for (number, typical) in (1..).zip(DESTINATIONS) {
            let drifts =
                [RTT_SPREAD, CAPACITY_SPREAD].map(|spread| Drift::new(spread, &mut random));
            paths.push((wan, destination(number), typical, drifts));
        }
    }
    let mut destinations = [1, 2, 3];
    for round in 1..=ROUNDS {
        for (wan, address, (rtt, capacity), [rtt_drift, capacity_drift]) in &paths {
            wan.change_path_to(*address, |conditions| {
                conditions.delay = rtt.mul_f64(rtt_drift.factor(round) / 2.0);
                set_bottleneck(
                    conditions,
                    (1e6 * capacity * capacity_drift.factor(round)) as u64,
                    ms(100),
                );
            });
        }
        // In a fixed order, round robin would give each destination the same link every time.
        random.shuffle(&mut destinations);
        for destination in destinations {
            driver.transfer(TransferSpec {
                destination,
                ..TransferSpec::download(round, MB)
            });
        }
    }
}
