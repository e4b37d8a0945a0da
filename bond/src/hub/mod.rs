//! The hub's end: accepts subtunnels from pinned routers, and keeps their packets apart.

pub mod acceptor;
pub mod nat;
mod policy;
mod rate_limit;

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use noq_proto::{ConnectionEvent, ConnectionHandle, DatagramEvent};

use crate::drops::{Drops, Reason};
use crate::frame::{Frame, Hello, Message, Welcome};
use crate::keys::{PrivateKey, PublicKey};
use crate::member::Member;
use crate::packet::{End, Header};
use crate::peer::Peer;
use crate::report::HubReport;
use crate::trains::Trains;
use crate::transport::{Server, Subtunnel, UdpPacket, UdpSink};
use acceptor::Acceptor;
use nat::Nat;
pub use policy::HubPolicy;

/// Twice the links that a router can have, since a renamed link counts as a new one.
const MAX_MEMBERS: usize = 16;
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub struct HubCore {
    acceptor: Acceptor,
    acceptor_due: Option<Instant>,
    pub peers: BTreeMap<PublicKey, Peer>,
    /// The peer of each connection. QUIC reuses handles, so stale entries cannot pile up.
    owners: BTreeMap<ConnectionHandle, PublicKey>,
    /// Connections of `synrace measure`, which belong to no session.
    pub measurements: BTreeMap<ConnectionHandle, (PublicKey, Trains)>,
    pub policy: HubPolicy,
    nat: Nat,
    random: fastrand::Rng,
    next_member_id: usize,
    pub drops: Drops,
    /// Packets for the Internet.
    pub delivered: Vec<Vec<u8>>,
}

impl HubCore {
    pub fn new(now: Instant, key: &PrivateKey, seed: u64) -> io::Result<Self> {
        Ok(Self {
            acceptor: Acceptor::new(now, Server::new(key, seed)?),
            acceptor_due: None,
            peers: BTreeMap::new(),
            owners: BTreeMap::new(),
            measurements: BTreeMap::new(),
            policy: HubPolicy::default(),
            nat: Nat::new(key),
            random: fastrand::Rng::with_seed(seed),
            next_member_id: 0,
            drops: Drops::default(),
            delivered: Vec::new(),
        })
    }

    pub fn set_policy(&mut self, now: Instant, policy: HubPolicy, udp: &mut dyn UdpSink) {
        self.acceptor.server.pin(&policy.peers);
        for (key, mut peer) in (self.peers).extract_if(.., |key, _| !policy.peers.contains(key)) {
            peer.restart(now, "this router is no longer a peer", udp);
            self.nat.forget(key);
        }
        (self.measurements).retain(|_, (key, _)| policy.peers.contains(key));
        for key in &policy.peers {
            let peer = self.peers.entry(*key);
            let peer = peer.or_insert_with(|| Peer::new(now, *key, self.random.u64(..)));
            peer.families = policy.families;
            welcome(now, peer);
        }
        self.policy = policy;
    }

    /// Takes a packet from the Internet.
    pub fn send_packet(&mut self, now: Instant, header: &Header, mut packet: Vec<u8>) {
        let owner = self.nat.owner(header.flow.destination);
        let Some(peer) = owner.and_then(|(key, _)| self.peers.get_mut(&key)) else {
            return self.drops.count(Reason::NoSuchHost);
        };
        let host = |mapped| {
            let (key, host) = self.nat.owner(mapped)?;
            (key == peer.key).then_some(host)
        };
        let translated = header.translate(&mut packet, End::Destination, host);
        match translated.and_then(|()| Header::of(&packet)) {
            Some(header) => {
                let class = peer.session.classes.get(&header.flow).copied();
                peer.send_packet(now, &header, class.unwrap_or_default(), packet);
            }
            None => peer.drops.count(Reason::NoSuchHost),
        }
    }

    pub fn receive(&mut self, now: Instant, packet: UdpPacket, udp: &mut dyn UdpSink) {
        let (request_bytes, timestamp) = (packet.bytes.len(), packet.timestamp);
        let mut response = Vec::new();
        let endpoint = &self.acceptor.server.endpoint;
        match packet.feed(now, endpoint, &mut response) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                match self.measurements.get_mut(&handle) {
                    Some((_, trains)) => {
                        trains.subtunnel.on_quic_event(event);
                        trains.read(now, request_bytes, timestamp);
                    }
                    None => self.on_quic_event(now, handle, event, udp),
                }
            }
            Some(DatagramEvent::NewConnection(incoming)) => {
                self.acceptor
                    .on_incoming(now, incoming, udp, &mut self.drops);
                self.acceptor_due = Some(now);
            }
            // A response larger than the request could be used to amplify an attack.
            Some(DatagramEvent::Response(transmit)) if response.len() <= request_bytes => {
                udp.send(0, &transmit, &response);
                self.drops.count(Reason::NoSuchConnection);
            }
            _ => self.drops.count(Reason::NoSuchConnection),
        }
    }

    fn on_quic_event(
        &mut self,
        now: Instant,
        handle: ConnectionHandle,
        event: ConnectionEvent,
        udp: &mut dyn UdpSink,
    ) {
        if let Some((_, subtunnel)) = self.acceptor.pending.get_mut(&handle) {
            subtunnel.on_quic_event(event);
            self.acceptor_due = Some(now);
            self.admit(now, handle, udp);
        } else if let Some((peer, index)) = find(&mut self.peers, &self.owners, handle)
            && let Some(subtunnel) = &mut peer.members[index].subtunnel
        {
            subtunnel.on_quic_event(event);
        }
        let Some((peer, index)) = find(&mut self.peers, &self.owners, handle) else {
            return;
        };
        while let Some(frame) = peer.next_frame(now, index) {
            match frame {
                Frame::Hello(hello) => peer.members[index].rank = hello.rank,
                Frame::FlowClass(flow, class) => drop(peer.session.classes.put(flow, class)),
                Frame::Stream(stream, Message::Open { destination, class }) => {
                    let is_allowed = self.policy.allows(destination.ip());
                    peer.streams().admit(stream, destination, class, is_allowed);
                }
                Frame::Hosts(hosts) => {
                    for host in hosts {
                        self.nat.assign(now, peer.key, host);
                    }
                }
                frame => {
                    let Some((header, mut packet)) = peer.accept(now, frame) else {
                        continue;
                    };
                    let mapped = |host| self.nat.assign(now, peer.key, host);
                    if !self.policy.allows(header.flow.destination) {
                        peer.drops.count(Reason::ForbiddenDestination);
                    } else if (header.translate(&mut packet, End::Source, mapped)).is_none() {
                        peer.drops.count(Reason::NoSuchHost);
                    } else {
                        self.delivered.push(packet);
                    }
                }
            }
        }
    }

    /// Hands an authenticated connection to its peer, once its hello has arrived.
    fn admit(
        &mut self,
        now: Instant,
        handle: ConnectionHandle,
        udp: &mut dyn UdpSink,
    ) -> Option<()> {
        let (_, subtunnel) = self.acceptor.pending.get_mut(&handle)?;
        let peer = self.peers.get_mut(&subtunnel.peer_key()?)?;
        let hello = loop {
            match subtunnel.next_frame()? {
                Ok(Frame::Hello(hello)) => break hello,
                Ok(Frame::Measure(milliseconds)) => {
                    let subtunnel = self.acceptor.take_authenticated(handle)?;
                    let own = (self.measurements.values()).filter(|(key, _)| *key == peer.key);
                    if own.count() < MAX_MEMBERS {
                        let trains = Trains::answer(now, subtunnel, milliseconds);
                        self.measurements.insert(handle, (peer.key, trains));
                    } else {
                        self.drops.count(Reason::HandshakeLimit);
                    }
                    return None;
                }
                Ok(Frame::Padding(_)) => {}
                Ok(_) => peer.drops.count(Reason::UnexpectedFrame),
                Err(_) => peer.drops.count(Reason::MalformedFrame),
            }
        };
        let subtunnel = self.acceptor.take_authenticated(handle)?;
        // A hello on a slow link can arrive after its router has gone on to another session.
        let behind = (peer.session.remote_id).map(|current| current.wrapping_sub(hello.session));
        if behind.is_some_and(|behind| (1..=u32::MAX.into()).contains(&behind)) {
            peer.drops.count(Reason::SessionEnded);
            return None;
        }
        self.owners.insert(handle, peer.key);
        self.next_member_id += 1;
        attach(now, peer, subtunnel, (self.next_member_id, hello), udp);
        Some(())
    }

    pub fn tick(&mut self, now: Instant, udp: &mut dyn UdpSink) -> Instant {
        if self.acceptor_due.is_some_and(|due| due <= now) {
            self.acceptor_due = self.acceptor.tick(now, udp, &mut self.drops);
        }
        let mut due = self.acceptor_due.unwrap_or(now + LONGEST_SLEEP);
        self.measurements.retain(|_, (_, trains)| {
            let next = trains.tick(now, udp);
            due = next.map_or(due, |next| next.min(due));
            next.is_some()
        });
        for peer in self.peers.values_mut() {
            if peer.session.remote_id.is_none() && peer.last_worked.is_none() {
                continue;
            }
            if peer.due <= now {
                if peer.has_timed_out(now) {
                    peer.restart(now, "the router was away too long", udp);
                }
                peer.tick(now, udp);
                // The router drops our other frames until it has the welcome, so wait for its ACK.
                for member in &mut peer.members {
                    let is_welcomed = |one: &Subtunnel| one.tracker.greeting_has_arrived;
                    if !member.is_established && member.subtunnel.as_ref().is_some_and(is_welcomed)
                    {
                        member.establish();
                        peer.due = now;
                    }
                }
            }
            due = due.min(peer.due);
        }
        due
    }

    pub fn stop(&mut self, now: Instant, udp: &mut dyn UdpSink) {
        for peer in self.peers.values_mut() {
            peer.restart(now, "the hub has stopped", udp);
        }
    }

    pub fn report(&self, now: Instant) -> HubReport {
        let in_order = (self.policy.peers.iter()).filter_map(|key| self.peers.get(key));
        HubReport {
            peers: in_order.map(|peer| peer.report(now)).collect(),
            pending_handshakes: self.acceptor.pending.len() as u64,
            drops: self.drops.by_name(),
        }
    }
}

fn find<'a>(
    peers: &'a mut BTreeMap<PublicKey, Peer>,
    owners: &BTreeMap<ConnectionHandle, PublicKey>,
    handle: ConnectionHandle,
) -> Option<(&'a mut Peer, usize)> {
    let peer = peers.get_mut(owners.get(&handle)?)?;
    let handle_of = |member: &Member| member.subtunnel.as_ref().map(Subtunnel::handle);
    let index = (peer.members.iter()).position(|member| handle_of(member) == Some(handle))?;
    Some((peer, index))
}

fn attach(
    now: Instant,
    peer: &mut Peer,
    subtunnel: Subtunnel,
    (id, hello): (usize, Hello),
    udp: &mut dyn UdpSink,
) {
    if peer.session.remote_id != Some(hello.session) {
        peer.config = Some((hello.mode, hello.scheduler));
        let reason = "a router with the same key has started a new session";
        peer.restart(now, reason, udp);
        peer.begin_session(now, hello.session);
    }
    let known = peer.members.iter().position(|one| one.link == hello.link);
    let index = known.unwrap_or_else(|| {
        if peer.members.len() == MAX_MEMBERS {
            let unused = peer.members.iter().position(|one| one.subtunnel.is_none());
            peer.disconnect(now, unused.unwrap_or(0), "there are too many links", udp);
            peer.members.remove(unused.unwrap_or(0));
        }
        peer.members.push(Member::new(id, hello.link, hello.rank));
        peer.members.len() - 1
    });
    peer.disconnect(now, index, "a new one has taken its place", udp);
    (peer.members[index].subtunnel, peer.members[index].rank) = (Some(subtunnel), hello.rank);
    welcome(now, peer);
}

fn welcome(now: Instant, peer: &mut Peer) {
    let (session, families) = (peer.session.local_id, peer.families);
    let welcome = Frame::Welcome(Welcome { session, families });
    for subtunnel in (peer.members.iter_mut()).filter_map(|member| member.subtunnel.as_mut()) {
        subtunnel.tracker.greet(welcome.clone());
    }
    peer.due = now;
}
