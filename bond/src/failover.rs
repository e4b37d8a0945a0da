//! Chooses a hub for each flow, on a router that has several.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::packet::{FIN, FlowKey, Header, RST, TCP};
use crate::settings::Families;

/// A hub is out once no subtunnel has worked for this long. Noticing that takes another second when it is idle.
const SILENCE: Duration = Duration::from_millis(750);
/// At the start each hub is taken to work for this long, as the first may have the flows of an earlier agent.
const FIRST_HANDSHAKE: Duration = Duration::from_secs(2);
/// After an outage of the links, the hubs come back within this time of each other.
const STEADY: Duration = Duration::from_secs(3);
/// A hub gets new flows again once it has worked for this long.
const PROBATION: Duration = Duration::from_secs(10);
/// Conntrack on the hub has forgotten a quieter flow, unless it is TCP's.
const IDLE: Duration = Duration::from_secs(180);
const MAX_FLOWS: NonZeroUsize = NonZeroUsize::new(1 << 17).unwrap();

/// What a router knows of one hub.
#[derive(Clone, Copy, Default)]
pub struct Contact {
    pub families: Families,
    pub last_worked: Option<Instant>,
    pub last_heard: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Standing {
    contact: Contact,
    is_out: bool,
    /// Without even a stall.
    working_since: Option<Instant>,
    /// When it was last seen to be out.
    failed_at: Option<Instant>,
}

pub struct Failover {
    started: Instant,
    hubs: Vec<Standing>,
    /// By the outbound flow, for those on a backup: its hub.
    connections: LruCache<FlowKey, usize>,
    /// The same after a FIN or an RST, so that they crowd out no idle connection.
    closing: LruCache<FlowKey, usize>,
    /// All other flows: the hub, and the latest packet.
    datagrams: LruCache<FlowKey, (usize, Instant)>,
}

impl Failover {
    pub fn new(now: Instant, hubs: usize) -> Self {
        Self {
            started: now,
            hubs: vec![Standing::default(); hubs],
            connections: LruCache::sparse(MAX_FLOWS),
            closing: LruCache::sparse(MAX_FLOWS),
            datagrams: LruCache::sparse(MAX_FLOWS),
        }
    }

    pub fn observe(&mut self, now: Instant, hub: usize, contact: Contact) {
        let standing = &mut self.hubs[hub];
        let works_until =
            (contact.last_worked).map_or(self.started + FIRST_HANDSHAKE, |at| at + SILENCE);
        let is_out = now >= works_until;
        // The end of an outage counts too, as nothing may have looked during it.
        if standing.contact.last_worked.is_some() && (is_out || standing.is_out) {
            standing.failed_at = Some(now);
        }
        standing.working_since =
            (contact.last_worked == Some(now)).then(|| standing.working_since.unwrap_or(now));
        (standing.is_out, standing.contact) = (is_out, contact);
    }

    /// The hub for a new flow to `destination`, or for any new flow.
    pub fn best(&self, now: Instant, destination: Option<IpAddr>) -> usize {
        let demerits = |hub: &usize| {
            let Standing {
                contact,
                is_out,
                failed_at,
                ..
            } = self.hubs[*hub];
            let lacks_family = match contact.last_worked {
                Some(_) => destination.is_some_and(|address| !contact.families.has(address)),
                None => is_out,
            };
            (
                lacks_family,
                is_out,
                failed_at.is_some_and(|at| now < at + PROBATION),
            )
        };
        (0..self.hubs.len()).min_by_key(demerits).unwrap_or(0)
    }

    /// Only another hub's answers tell a dead hub from dead links.
    fn has_died(&self, now: Instant, hub: usize) -> bool {
        let Standing {
            contact, is_out, ..
        } = self.hubs[hub];
        let outlives = |other: &Standing| {
            other
                .working_since
                .is_some_and(|since| now >= since + STEADY)
                && other.contact.last_heard > contact.last_worked
        };
        is_out && self.hubs.iter().any(outlives)
    }

    pub fn hub_for(&mut self, now: Instant, header: &Header, packet: &[u8]) -> usize {
        if self.hubs.len() == 1 {
            return 0;
        }
        let flow = header.subject(packet).unwrap_or(header.flow);
        let known = match flow.protocol {
            TCP => self
                .hub_of_connection(&flow)
                .filter(|_| !header.is_syn(packet)),
            _ => (self.datagrams.peek(&flow))
                .filter(|(hub, last)| now < *last + IDLE && !self.has_died(now, *hub))
                .map(|(hub, _)| *hub),
        };
        let hub = known.unwrap_or_else(|| self.best(now, Some(flow.destination)));
        let flags = header.tcp_flags(packet).unwrap_or(0);
        if header.is_syn(packet) {
            self.closing.pop(&flow);
        }
        if flags & (FIN | RST) != 0 || self.closing.get(&flow).is_some() {
            if let Some(hub) = self.connections.pop(&flow) {
                self.closing.put(flow, hub);
            }
        } else {
            self.pin(now, flow, hub);
        }
        // Its later fragments have only this key.
        if header.flow != flow && header.flow.protocol == flow.protocol {
            self.pin(now, header.flow, hub);
        }
        hub
    }

    /// A connection cannot change its address, so it waits for its hub. One that is not known is the first
    /// hub's, unless that has never been reached or lacks the family.
    fn hub_of_connection(&self, flow: &FlowKey) -> Option<usize> {
        let known = self.connections.peek(flow).or(self.closing.peek(flow));
        let first = self.hubs[0].contact;
        let is_served = first.last_worked.is_some() && first.families.has(flow.destination);
        known.copied().or(is_served.then_some(0))
    }

    /// Also for a flow that has come in through that hub.
    pub fn pin(&mut self, now: Instant, flow: FlowKey, hub: usize) {
        match (flow.protocol, hub) {
            _ if self.hubs.len() == 1 => {}
            (TCP, 0) => drop((self.connections.pop(&flow), self.closing.pop(&flow))),
            (TCP, _) => drop(self.connections.put(flow, hub)),
            _ => drop(self.datagrams.put(flow, (hub, now))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use etherparse::PacketBuilder;

    use super::*;
    use crate::packet::{ACK, SYN};
    use crate::tests::simulation::{CLIENT, SERVER, udp};

    /// Two hubs, in steps of 100 ms.
    struct Site {
        now: Instant,
        failover: Failover,
        contacts: [Contact; 2],
    }

    impl Site {
        fn new() -> Self {
            let now = Instant::now();
            let (failover, contacts) = (Failover::new(now, 2), Default::default());
            Self {
                now,
                failover,
                contacts,
            }
        }

        /// An idle hub seems to work for a while after it was last heard.
        fn pass(&mut self, steps: u32, work: [bool; 2], answer: [bool; 2]) {
            for _ in 0..steps {
                self.now += Duration::from_millis(100);
                for (hub, contact) in self.contacts.iter_mut().enumerate() {
                    contact.last_worked = work[hub].then_some(self.now).or(contact.last_worked);
                    contact.last_heard = answer[hub].then_some(self.now).or(contact.last_heard);
                    contact.families.ipv4 |= work[hub];
                    self.failover.observe(self.now, hub, *contact);
                }
            }
        }

        fn run(&mut self, steps: u32, work: [bool; 2]) {
            self.pass(steps, work, work);
        }

        fn hub_for(&mut self, packet: &[u8]) -> usize {
            (self.failover).hub_for(self.now, &Header::of(packet).unwrap(), packet)
        }

        fn call(&mut self, port: u16) -> usize {
            self.hub_for(&udp((CLIENT, port), (SERVER, 1), b""))
        }

        fn segment(&mut self, number: u32, flags: u8) -> usize {
            let mut packet = Vec::new();
            let builder = PacketBuilder::ipv4(number.to_be_bytes(), [203, 0, 113, 1], 64);
            builder.tcp(1, 80, 0, 0).write(&mut packet, b"").unwrap();
            packet[33] = flags;
            self.hub_for(&packet)
        }

        fn churn(&mut self, numbers: Range<u32>) {
            for number in numbers {
                for flags in [SYN, ACK, FIN | ACK, ACK] {
                    self.segment(number, flags);
                }
            }
        }
    }

    #[test]
    fn new_flows_leave_a_hub_at_once_and_return_late_and_running_ones_stay() {
        let mut site = Site::new();
        site.run(50, [true, true]);
        assert_eq!([site.call(1), site.segment(1, SYN)], [0, 0]);
        site.run(10, [false, true]);
        assert_eq!(
            [site.call(1), site.call(2), site.segment(1, ACK)],
            [1, 1, 0]
        );
        site.run(90, [true, true]);
        assert_eq!(site.call(3), 1);
        site.run(20, [true, true]);
        assert_eq!([1, 2, 3, 4].map(|port| site.call(port)), [1, 1, 1, 0]);
    }

    #[test]
    fn an_outage_of_the_links_moves_no_call() {
        let mut site = Site::new();
        site.run(50, [true, true]);
        assert_eq!(site.call(1), 0);
        site.pass(10, [false, true], [false, false]);
        assert_eq!(site.call(1), 0);
        site.run(5, [false, false]);
        site.run(5, [false, true]);
        assert_eq!(site.call(1), 0);
    }

    #[test]
    fn after_a_restart_flows_wait_a_moment_for_the_first_hub() {
        let mut site = Site::new();
        site.run(5, [false, true]);
        assert_eq!([site.call(1), site.segment(1, ACK)], [0, 0]);
        site.run(30, [false, true]);
        assert_eq!([site.call(1), site.segment(1, ACK)], [1, 1]);
    }

    #[test]
    fn a_caller_that_returns_by_the_first_hub_is_answered_there() {
        let mut site = Site::new();
        site.run(50, [true, true]);
        site.run(10, [false, true]);
        site.churn(1..2);
        let flow = *site.failover.closing.peek_mru().unwrap().0;
        site.failover.pin(site.now, flow, 0);
        assert_eq!(site.segment(1, SYN | ACK), 0);
    }

    #[test]
    fn closed_connections_do_not_crowd_out_an_idle_one() {
        let mut site = Site::new();
        site.run(50, [true, true]);
        site.run(10, [false, true]);
        assert_eq!(site.segment(0, SYN), 1);
        let (many, half_closed) = (MAX_FLOWS.get() as u32 + 10, u32::MAX >> 1);
        site.churn(1..many);
        assert_eq!(
            [SYN, FIN | ACK].map(|flags| site.segment(half_closed, flags)),
            [1, 1]
        );
        site.churn(many..many + 10);
        site.run(200, [true, true]);
        assert_eq!(
            [0, half_closed].map(|number| site.segment(number, ACK)),
            [1, 1]
        );
        assert_eq!(site.segment(1, SYN), 0);
    }
}
