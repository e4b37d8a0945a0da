//! A router's port forwards.
//!
//! The hub never learns which host a port leads to. It sends the callers' packets to the address of all zeroes,
//! and the router puts in the host's address and port, and takes them out of the answers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::packet::{End, FlowKey, Header, TCP};
use crate::peer::Peer;
use crate::report::ForwardReport;
use crate::settings::Forward;

const MAX_FLOWS: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
const MAX_FRAGMENTED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Well within the time for which the datapath believes what it has been told.
const ANNOUNCE_AGAIN: Duration = Duration::from_secs(1);

const UNREACHED: &str = "the hub has not been reached";

pub struct Forwards {
    wanted: Vec<Forward>,
    /// By the flow of the answers, since two ports may lead to one socket. Each has when it was announced.
    flows: LruCache<FlowKey, (Forward, Instant)>,
    /// What became of the latest first fragment between two addresses.
    fragmented: LruCache<FlowKey, Option<Forward>>,
    /// The flows whose answers must be sent into the bond, whatever the rules say. The placeholder stands for
    /// any caller.
    pub announcements: Vec<FlowKey>,
    last_reminder: Option<Instant>,
}

/// What stands for all of a router's forwards in the family of `address`.
pub fn placeholder(address: IpAddr) -> IpAddr {
    if address.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    }
}

fn refusal(forward: &Forward, hub: &Peer) -> Option<&'static str> {
    match &hub.offer.ports {
        _ if hub.last_worked.is_none() => Some(UNREACHED),
        None => Some("the hub is too old to forward ports; upgrade it"),
        Some(ports) if !ports.iter().any(|range| range.contains(&forward.port)) => Some(
            "the hub does not give this router that port; add it to `ports` in its [[hub.peer]]",
        ),
        Some(_) if !hub.families.has(forward.to.ip()) => {
            Some("the hub has no route in the family of `to`")
        }
        Some(_) => None,
    }
}

impl Forwards {
    pub fn new(wanted: Vec<Forward>) -> Self {
        Self {
            wanted,
            flows: LruCache::sparse(MAX_FLOWS),
            fragmented: LruCache::sparse(MAX_FRAGMENTED),
            announcements: Vec::new(),
            last_reminder: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    /// The datapath forgets an idle connection when it needs the room, and would then reset it.
    pub fn announce_listeners(&mut self, now: Instant) {
        if self
            .last_reminder
            .is_none_or(|at| now >= at + ANNOUNCE_AGAIN)
        {
            self.last_reminder = Some(now);
            let listeners = self.wanted.iter().filter(|one| one.protocol as u8 == TCP);
            self.announcements.extend(
                listeners
                    .map(|one| FlowKey::new(TCP, one.to, (placeholder(one.to.ip()), 0).into())),
            );
        }
    }

    /// The open forward that `fits` the packet's flow.
    fn find(
        &mut self,
        hub: &Peer,
        header: &Header,
        flow: Option<FlowKey>,
        fits: impl Fn(&Forward, &FlowKey) -> bool,
    ) -> Option<Forward> {
        let Some(flow) = flow else {
            return *self.fragmented.get(&header.flow)?;
        };
        // After a restart, the hosts go on answering before the hub has been heard from.
        let is_open = |forward: &Forward| {
            forward.protocol as u8 == flow.protocol
                && matches!(refusal(forward, hub), None | Some(UNREACHED))
        };
        let known = self.flows.get(&flow).map(|(forward, _)| *forward);
        let found = (known.into_iter().chain(self.wanted.iter().copied()))
            .find(|forward| fits(forward, &flow) && is_open(forward));
        if header.flow.ports == (0, 0) && header.flow.protocol == flow.protocol {
            self.fragmented.put(header.flow, found);
        }
        found
    }

    /// Addresses a caller's packet to its host. Fails unless both ends have agreed to that.
    pub fn admit(
        &mut self,
        now: Instant,
        hub: &Peer,
        header: &Header,
        packet: &mut [u8],
    ) -> Option<()> {
        let flow = header.subject(packet);
        let forward = self.find(hub, header, flow, |forward, flow| {
            SocketAddr::new(placeholder(forward.to.ip()), forward.port) == flow.destination()
        })?;
        if let Some(flow) = flow.filter(|flow| flow.protocol == header.flow.protocol) {
            let answers = FlowKey::new(flow.protocol, forward.to, flow.source());
            let is_fresh =
                |(known, at): &(Forward, Instant)| *known == forward && now < *at + ANNOUNCE_AGAIN;
            if header.is_syn(packet) || !self.flows.get(&answers).is_some_and(is_fresh) {
                self.flows.put(answers, (forward, now));
                self.announcements.push(answers);
            }
        }
        header.redirect(packet, End::Destination, forward.to)
    }

    /// If the packet is from a forward's socket, addresses it from the hub's port, and returns its new header.
    pub fn answer(&mut self, hub: &Peer, header: &Header, packet: &mut [u8]) -> Option<Header> {
        if self.is_empty() {
            return None;
        }
        let forward = self.find(hub, header, header.subject(packet), |forward, flow| {
            forward.to == flow.source()
        })?;
        header.redirect(
            packet,
            End::Source,
            (placeholder(forward.to.ip()), forward.port).into(),
        )?;
        Header::of(packet)
    }

    pub fn report(&self, hub: &Peer) -> Vec<ForwardReport> {
        let report = |forward: &Forward| ForwardReport {
            protocol: forward.protocol,
            port: forward.port,
            to: forward.to,
            refused: refusal(forward, hub).map(String::from),
        };
        self.wanted.iter().map(report).collect()
    }
}
