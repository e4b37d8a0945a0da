//! Learns from the TCP flows that pass anyway, for `adaptive` and the bandits.
//!
//! `transfers` turns the datapath's events into samples and outcomes. `capacity` keeps what they say
//! of each link, `destinations` what they say of each way to a host, and `adaptive` makes a
//! `forecast` of both.

mod adaptive;
mod bandits;
mod capacity;
mod demotion;
mod destinations;
mod estimate;
mod forecast;
mod load;
mod memory;
#[cfg(test)]
mod tests;
mod transfers;

use std::time::Instant;

use foldhash::HashSet;
use synrace_common::{
    Address, Algorithm, Connection, Event, Forecast, LinkSet, MAX_LINKS, Odds, PairKey, Plan, Site,
};

use crate::health::delays::micros;
use crate::links::Link;
use crate::snapshot::Snapshot;
use adaptive::Adaptive;
use bandits::Bandits;
pub use forecast::Handicaps;
pub use load::{DOWN, UP};
pub use memory::Memory;
use transfers::{Observation, Report, Transfers};

const BANDITS: [Algorithm; 3] = [
    Algorithm::EPSILON_GREEDY,
    Algorithm::UCB,
    Algorithm::THOMPSON,
];

#[derive(Default)]
pub struct Learning {
    transfers: Transfers,
    adaptive: Adaptive,
    bandits: Bandits,
    /// For the datapath.
    new_odds: Vec<(PairKey, Odds)>,
    changed_hosts: HashSet<Address>,
    /// By link: the datapath's number for the latest flow that is counted as load.
    counted: [u32; MAX_LINKS],
}

impl Learning {
    pub fn on_event(&mut self, at: Instant, event: &Event, site: &Site) {
        if let Some(answer) = event.answer()
            && let Some(rtt) = answer.rtt
        {
            let (remote, link) = (answer.connection.remote(), answer.connection.link);
            if self.adaptive.destinations.of(remote).paths[link].time(rtt) {
                self.transfers.note_queueing(at, link);
            }
            self.changed_hosts.insert(remote);
        }
        let (connection, report) = match *event {
            // A flow that its link refused, or left for another to carry, never finishes there.
            Event::Refused { answer, .. } => return self.reward(&answer.connection, 0.0, site),
            Event::Won {
                answer,
                picked,
                placed,
            } => {
                let winner = answer.connection;
                for link in (picked & !answer.refused & !LinkSet::of(winner.link)).slots() {
                    self.reward(&winner.on_link(link), 0.0, site);
                }
                self.on_chosen(at, &winner);
                if winner.algorithm == Algorithm::ADAPTIVE {
                    let contenders =
                        answer.entrants & site.working_for_tcp(winner.remote()) & !answer.refused;
                    (self.adaptive).on_win(at, &self.transfers, winner.remote(), contenders);
                    self.counted[winner.link] = placed.into();
                    self.changed_hosts.insert(winner.remote());
                }
                (winner, Report::Progress)
            }
            Event::Progressed(connection) => (connection, Report::Progress),
            Event::SawLoss(connection) => (connection, Report::Loss),
            Event::Finished(connection) => (connection, Report::Finish),
            _ => return,
        };
        // One that began before the agent did loads its link all the same.
        if report != Report::Finish && !self.transfers.knows(connection.id) {
            let expected = (self.adaptive.destinations).expected_bytes(connection.remote());
            self.transfers.adopt(at, &connection, expected);
        }
        for observation in self.transfers.on_report(at, &connection, report) {
            self.learn(at, observation, site);
        }
    }

    /// Counts the flow as load at once, so that the next of a burst sees it.
    pub fn on_chosen(&mut self, now: Instant, connection: &Connection) {
        if self.transfers.knows(connection.id) {
            return;
        }
        let (remote, destinations) = (connection.remote(), &mut self.adaptive.destinations);
        let expected = destinations.expected_bytes(remote);
        let rtt = destinations.of(remote).paths[connection.link].rtt;
        self.transfers.open(now, connection, rtt, expected);
    }

    /// Looks at the flows that have gone quiet.
    pub fn advance(&mut self, now: Instant, site: &Site) {
        for observation in self.transfers.look_at_quiet_flows(now) {
            self.learn(now, observation, site);
        }
    }

    fn learn(&mut self, now: Instant, observation: Observation, site: &Site) {
        match observation {
            Observation::Sample(sample) => {
                self.adaptive.learn_speed(now, &sample);
                self.changed_hosts.insert(sample.remote);
            }
            Observation::Size(remote, bytes) => {
                self.adaptive.destinations.learn_size(remote, bytes);
                self.changed_hosts.insert(remote);
            }
            Observation::Finished(connection, rate) => self.reward(&connection, rate, site),
        }
    }

    fn reward(&mut self, connection: &Connection, bytes_per_second: f64, site: &Site) {
        if BANDITS.contains(&connection.algorithm) {
            let family = connection.id.key.family();
            let working = connection.choices & site.healthy[family] & !site.shunned[family];
            let arms = working.filter(|slot| !site.outranking[family][slot].intersects(working));
            (self.new_odds).push(self.bandits.learn(connection, bytes_per_second, arms));
        }
    }

    pub fn take_new_odds(&mut self) -> Vec<(PairKey, Odds)> {
        std::mem::take(&mut self.new_odds)
    }

    /// For a slot that another link has taken over.
    pub fn forget(&mut self, slot: usize) {
        self.adaptive.forget(slot);
        self.bandits.forget(slot);
    }

    pub fn plan(&self, now: Instant, remote: Address) -> Plan {
        self.adaptive.plan(now, remote)
    }

    pub fn handicaps(&self, now: Instant, plan: &Plan) -> Handicaps {
        forecast::handicaps(&self.adaptive.forecast(now, &self.transfers), plan)
    }

    /// For the datapath, with the terms that the configuration adds.
    pub fn forecast(&self, now: Instant, Snapshot { config, links, .. }: &Snapshot) -> Forecast {
        let mut forecast = Forecast {
            counted: self.counted,
            soft_us: config.soft_affinity_ms.saturating_mul(1000),
            soft_percent: config.soft_affinity_percent,
            ..self.adaptive.forecast(now, &self.transfers)
        };
        (links.iter()).for_each(|link| forecast.handicap_us[link.slot] = micros(link.handicap));
        forecast
    }

    /// The plans that the datapath has yet to get.
    pub fn take_new_plans(&mut self, now: Instant) -> Vec<(Address, Plan)> {
        let is_new = |host| {
            let plan = self.adaptive.plan(now, host);
            let told = &mut self.adaptive.destinations.of(host).told;
            if forecast::are_alike(told, &plan) {
                return None;
            }
            *told = plan;
            Some((host, plan))
        };
        self.changed_hosts.drain().filter_map(is_new).collect()
    }

    pub fn memory(&self, now: Instant, links: &[Link]) -> Memory {
        Memory::of(&self.adaptive, now, links)
    }

    pub fn restore(&mut self, memory: Memory, saved_at: Instant, links: &[Link]) {
        memory.restore(&mut self.adaptive, saved_at, links);
        (self.changed_hosts).extend(self.adaptive.destinations.latest().map(|(host, _)| host));
    }

    pub fn bytes_per_second(&self, now: Instant, slot: usize, direction: usize) -> Option<f64> {
        self.adaptive.bytes_per_second(now, slot, direction)
    }

    pub fn demoted(&self, now: Instant) -> LinkSet {
        self.adaptive.demotions.demoted(now)
    }

    pub fn why_demoted(&self, now: Instant, slot: usize) -> Option<String> {
        self.adaptive.demotions.why_demoted(now, slot)
    }
}
