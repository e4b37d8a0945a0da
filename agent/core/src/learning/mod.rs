//! Learns from the TCP flows that pass anyway, for `adaptive` and the bandits.
//!
//! `transfers` turns the datapath's events into samples and outcomes. `capacity` keeps what they say
//! of each link, `destinations` what they say of each way to a host, and `adaptive` predicts from
//! both how long a new flow would take.

mod adaptive;
mod bandits;
mod capacity;
mod demotion;
mod destinations;
mod estimate;
mod load;
#[cfg(test)]
mod tests;
mod transfers;

use std::time::Instant;

use synrace_common::{
    Address, Algorithm, Connection, Event, FlowKey, LinkSet, Odds, PairKey, Site,
};

use adaptive::Adaptive;
pub use adaptive::{Advice, Handicaps, Plan};
use bandits::Bandits;
pub use load::{DOWN, UP};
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
        }
        let (connection, report) = match *event {
            // A flow that its link refused, or left for another to carry, never finishes there.
            Event::Refused { answer, .. } => return self.reward(&answer.connection, 0.0, site),
            Event::Won { answer, picked } => {
                let winner = answer.connection;
                for link in (picked & !answer.refused & !LinkSet::of(winner.link)).slots() {
                    self.reward(&winner.on_link(link), 0.0, site);
                }
                self.on_chosen(at, &winner);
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

    /// Looks at the flows that have gone quiet. `acks` reads a flow's counts from the datapath.
    pub fn advance(
        &mut self,
        now: Instant,
        site: &Site,
        acks: impl Fn(&FlowKey) -> Option<[u32; 2]>,
    ) {
        for observation in self.transfers.look_at_quiet_flows(now, acks) {
            self.learn(now, observation, site);
        }
    }

    fn learn(&mut self, now: Instant, observation: Observation, site: &Site) {
        let adaptive = &mut self.adaptive;
        match observation {
            Observation::Sample(sample) => adaptive.learn_speed(now, &sample),
            Observation::Size(remote, bytes) => adaptive.destinations.learn_size(remote, bytes),
            Observation::Delivered(remote, slot, bytes) => {
                let known = adaptive.destinations.of(remote);
                adaptive.demotions.on_delivery(now, known, slot, bytes);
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

    pub fn plan(
        &mut self,
        now: Instant,
        remote: Address,
        contenders: LinkSet,
        remembered: LinkSet,
    ) -> Plan {
        (self.adaptive).plan(now, &self.transfers, remote, contenders, remembered)
    }

    pub fn advise(
        &self,
        now: Instant,
        remote: Address,
        contenders: LinkSet,
        trial: Option<usize>,
    ) -> Advice {
        (self.adaptive).advise(now, &self.transfers, remote, contenders, trial)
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
