//! Chooses a hub for each flow, on a router that has several.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::packet::{FlowKey, Header, TCP};
use crate::settings::Families;

/// A hub has failed once no subtunnel has worked for this long. Noticing that takes another second when it is idle.
const SILENCE: Duration = Duration::from_millis(750);
/// It gets new flows again once it has worked for this long.
const PROBATION: Duration = Duration::from_secs(10);
/// Conntrack on the hub has forgotten a quieter flow, unless it is TCP's.
const IDLE: Duration = Duration::from_secs(180);
const MAX_FLOWS: NonZeroUsize = NonZeroUsize::new(1 << 17).unwrap();

#[derive(Clone, Copy, Default)]
struct Standing {
    families: Families,
    has_worked: bool,
    works: bool,
    /// When it was last seen to have failed.
    failed_at: Option<Instant>,
}

pub struct Failover {
    hubs: Vec<Standing>,
    /// By the outbound flow: its hub, and its latest packet.
    flows: LruCache<FlowKey, (usize, Instant)>,
}

impl Failover {
    pub fn new(hubs: usize) -> Self {
        Self {
            hubs: vec![Standing::default(); hubs],
            flows: LruCache::sparse(MAX_FLOWS),
        }
    }

    pub fn observe(
        &mut self,
        now: Instant,
        hub: usize,
        last_worked: Option<Instant>,
        families: Families,
    ) {
        let standing = &mut self.hubs[hub];
        let works = last_worked.is_some_and(|at| now < at + SILENCE);
        // The end of an outage counts too, as nothing may have looked during it.
        if standing.has_worked && !(works && standing.works) {
            standing.failed_at = Some(now);
        }
        (standing.works, standing.families) = (works, families);
        standing.has_worked |= works;
    }

    /// The hub for a new flow to `destination`, or for any new flow.
    pub fn best(&self, now: Instant, destination: Option<IpAddr>) -> usize {
        let demerits = |hub: &usize| {
            let Standing {
                families,
                works,
                failed_at,
                ..
            } = self.hubs[*hub];
            let lacks_family = destination.is_some_and(|address| !families.has(address));
            (
                lacks_family,
                !works,
                failed_at.is_some_and(|at| now < at + PROBATION),
            )
        };
        (0..self.hubs.len()).min_by_key(demerits).unwrap_or(0)
    }

    /// A connection cannot change its address, so it waits for its hub. Other flows leave one that has failed.
    pub fn hub_for(&mut self, now: Instant, header: &Header, packet: &[u8]) -> usize {
        if self.hubs.len() == 1 {
            return 0;
        }
        let flow = header.subject(packet).unwrap_or(header.flow);
        let stays = |(hub, last): &(usize, Instant)| match flow.protocol {
            TCP => !header.is_syn(packet),
            _ => self.hubs[*hub].works && now < *last + IDLE,
        };
        let known = self.flows.peek(&flow).copied().filter(stays);
        let hub = known.map_or_else(|| self.best(now, Some(flow.destination)), |(hub, _)| hub);
        self.pin(now, flow, hub);
        // Its later fragments have only this key.
        if header.flow != flow && header.flow.protocol == flow.protocol {
            self.pin(now, header.flow, hub);
        }
        hub
    }

    /// Also for a flow that has come in through that hub.
    pub fn pin(&mut self, now: Instant, flow: FlowKey, hub: usize) {
        if self.hubs.len() > 1 {
            self.flows.put(flow, (hub, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::simulation::{CLIENT, SERVER, udp};

    #[test]
    fn new_flows_leave_a_hub_at_once_and_return_late_and_running_ones_stay() {
        let (start, mut failover) = (Instant::now(), Failover::new(2));
        // At a second, with when the first hub last worked. Returns the hub of the flow from a port.
        let mut hub_at = |second: u64, first_worked: u64, port| {
            let [now, first_worked] =
                [second, first_worked].map(|second| start + Duration::from_secs(second));
            let families = Families {
                ipv4: true,
                ipv6: false,
            };
            failover.observe(now, 0, Some(first_worked), families);
            failover.observe(now, 1, Some(now), families);
            let packet = udp((CLIENT, port), (SERVER, 1), b"");
            failover.hub_for(now, &Header::of(&packet).unwrap(), &packet)
        };
        assert_eq!(
            [hub_at(0, 0, 1), hub_at(1, 0, 1), hub_at(1, 0, 2)],
            [0, 1, 1]
        );
        assert_eq!(
            [hub_at(30, 30, 3), hub_at(39, 39, 4), hub_at(40, 40, 5)],
            [1, 1, 0]
        );
        assert_eq!([1, 2, 5].map(|port| hub_at(60, 60, port)), [1, 1, 0]);
    }
}
