//! Finds the links that lie: their provider answers handshakes or DNS queries in the server's place, as a
//! captive portal or a used-up prepaid plan does.
//!
//! `deliveries` follows a sample of connections to see what they receive, and `signs` says whether an
//! answer came from too near. `portals` judges TCP by those two, and `lookups` judges DNS.

mod deliveries;
mod lookups;
mod portals;
mod signs;
#[cfg(test)]
mod tests;

use std::time::Instant;

use synrace_common::{Distrust, Event, Flow, FlowKey, LinkSet, Service};

use crate::health::delays::{Delays, Sighting};
use deliveries::Deliveries;
use lookups::Lookups;
use portals::Portals;

#[derive(Default)]
pub struct Trust {
    deliveries: Deliveries,
    portals: Portals,
    lookups: Lookups,
}

impl Trust {
    /// Takes over the verdicts of an earlier agent, without its evidence.
    pub fn adopt(&mut self, now: Instant, left: &Distrust) {
        self.portals.adopt(now, left);
    }

    /// Returns whether a verdict has changed.
    pub fn on_event(&mut self, now: Instant, event: &Event, delays: &Delays) -> bool {
        let before = self.summary();
        if let Some(answer) = event
            .answer()
            .filter(|_| !matches!(event, Event::Refused { .. }))
        {
            self.portals.on_handshake(now, answer);
        }
        match *event {
            Event::Won { answer, .. } => self.deliveries.watch(now, &answer),
            Event::Finished(connection) => {
                if let Some(delivery) = self.deliveries.on_finish(&connection) {
                    self.portals.on_delivery(now, &delivery, delays);
                }
            }
            Event::LookedUp {
                key,
                link,
                ttl,
                frame,
            } => (self.lookups).on_answer(now, key, link, Sighting::new(None, ttl), frame, delays),
            _ => {}
        }
        self.summary() != before
    }

    fn summary(&self) -> [LinkSet; 3] {
        [
            self.portals.lying(),
            self.portals.doubted(),
            self.lookups.intercepting(),
        ]
    }

    /// `flow_at` reads a flow from the datapath.
    pub fn advance(
        &mut self,
        now: Instant,
        delays: &Delays,
        flow_at: impl Fn(&FlowKey) -> Option<Flow>,
    ) {
        for delivery in self.deliveries.look(now, flow_at) {
            self.portals.on_delivery(now, &delivery, delays);
        }
        self.portals.advance(now);
        self.lookups.advance(now);
    }

    pub fn is_busy(&self) -> bool {
        self.deliveries.is_watching()
    }

    /// For a slot that another link has taken over.
    pub fn forget(&mut self, slot: usize) {
        self.portals.forget(slot);
        self.lookups.forget(slot);
    }

    pub fn intercepting_dns(&self) -> LinkSet {
        self.lookups.intercepting()
    }

    /// Adds its verdicts to those on dropped protocols.
    pub fn place(&self, distrust: &mut Distrust) {
        self.portals.place(distrust);
        for failing in &mut distrust.failing {
            failing[Service::SERVICE_TCP.0 as usize] |= distrust.lying;
            failing[Service::SERVICE_DNS.0 as usize] |= distrust.lying | self.intercepting_dns();
        }
    }
}
