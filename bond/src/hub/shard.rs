//! Some of a hub's peers, with all the work that they cause.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use noq_proto::{ConnectionEvent, ConnectionHandle};

use super::limits::Limits;
use super::nat::SharedNat;
use super::policy::HubPolicy;
use crate::bucket::Bucket;
use crate::drops::Reason;
use crate::frame::{Frame, Hello, Message, Offer, Welcome};
use crate::keys::PublicKey;
use crate::member::Member;
use crate::packet::{End, Header};
use crate::peer::Peer;
use crate::transport::{Subtunnel, UdpSink};

/// Twice the links that a router can have, since a renamed link counts as a new one.
pub const MAX_MEMBERS: usize = 16;
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// What the gate has for a peer.
pub enum Errand {
    Attach(Box<(Subtunnel, Hello)>),
    /// A packet of one of its subtunnels.
    Receive {
        handle: ConnectionHandle,
        event: ConnectionEvent,
        bytes: usize,
    },
    /// A packet from the Internet.
    Send(Header, Vec<u8>),
}

pub struct Shard {
    pub peers: BTreeMap<PublicKey, Peer>,
    limits: BTreeMap<PublicKey, Limits>,
    /// With only its own peers.
    pub policy: HubPolicy,
    nat: SharedNat,
    random: fastrand::Rng,
    next_member_id: usize,
    /// Packets for the Internet.
    pub delivered: Vec<Vec<u8>>,
}

impl Shard {
    pub fn new(nat: SharedNat, seed: u64) -> Self {
        Self {
            peers: BTreeMap::new(),
            limits: BTreeMap::new(),
            policy: HubPolicy::default(),
            nat,
            random: fastrand::Rng::with_seed(seed),
            next_member_id: 0,
            delivered: Vec::new(),
        }
    }

    pub fn set_policy(&mut self, now: Instant, policy: HubPolicy, udp: &mut dyn UdpSink) {
        for (key, mut peer) in self.peers.extract_if(.., |key, _| !policy.has_peer(key)) {
            peer.restart(now, "this router is no longer a peer", udp);
            self.limits.remove(&key);
            self.nat.lock().forget(key);
        }
        for terms in &policy.peers {
            let peer = self.peers.entry(terms.key);
            let peer = peer.or_insert_with(|| Peer::new(now, terms.key, self.random.u64(..)));
            peer.families = policy.families;
            peer.offer = Offer {
                stripes: true,
                ports: Some(terms.ports.clone()),
            };
            Bucket::follow(&mut peer.rate_limit, now, terms.bytes_per_second);
            self.limits.entry(terms.key).or_default().follow(now, terms);
            self.nat.lock().reserve(terms.key);
            welcome(now, peer);
        }
        self.policy = policy;
    }

    pub fn take(
        &mut self,
        now: Instant,
        key: PublicKey,
        errand: Errand,
        udp: &mut dyn UdpSink,
    ) -> Option<()> {
        let (peer, limits) = (self.peers.get_mut(&key)?, self.limits.get_mut(&key)?);
        let (handle, event) = match errand {
            Errand::Send(header, packet) => return self.send_packet(now, key, &header, packet),
            Errand::Receive { bytes, .. } if !limits.takes_bytes(now, bytes) => {
                peer.drops.count(Reason::RateLimit);
                return None;
            }
            Errand::Receive { handle, event, .. } => (handle, Some(event)),
            Errand::Attach(attachment) => {
                let (handle, (subtunnel, hello)) = (attachment.0.handle(), *attachment);
                self.next_member_id += 1;
                attach(now, peer, subtunnel, (self.next_member_id, hello), udp);
                (handle, None)
            }
        };
        let handle_of = |member: &Member| member.subtunnel.as_ref().map(Subtunnel::handle);
        let index = (peer.members.iter()).position(|member| handle_of(member) == Some(handle))?;
        if let Some(event) = event {
            peer.members[index].subtunnel.as_mut()?.on_quic_event(event);
        }
        while let Some(frame) = peer.next_frame(now, index) {
            match frame {
                Frame::Hello(hello) => peer.members[index].rank = hello.rank,
                Frame::FlowClass(flow, class) => drop(peer.session.classes.put(flow, class)),
                Frame::Stream(stream, Message::Open { destination, class }) => {
                    let has_room = limits.has_room(now, peer.streams().count());
                    peer.drops.add(Reason::FlowLimit, (!has_room).into());
                    peer.streams().admit(
                        stream,
                        destination,
                        class,
                        has_room && self.policy.allows(destination.ip()),
                    );
                }
                Frame::Hosts(hosts) => {
                    for host in hosts {
                        self.nat.lock().assign(now, key, host);
                    }
                }
                frame => peer.accept(now, frame),
            }
        }
        deliver(
            now,
            peer,
            limits,
            (&self.policy, &self.nat),
            &mut self.delivered,
        );
        Some(())
    }

    fn send_packet(
        &mut self,
        now: Instant,
        key: PublicKey,
        header: &Header,
        mut packet: Vec<u8>,
    ) -> Option<()> {
        let peer = self.peers.get_mut(&key)?;
        let host = |mapped| {
            self.nat
                .lock()
                .owner(mapped)
                .and_then(|(owner, host)| (owner == key).then_some(host))
        };
        let translated = header.translate(&mut packet, End::Destination, host);
        match translated.and_then(|()| Header::of(&packet)) {
            Some(header) if header.flow.destination.is_unspecified() && !peer.wants_forwards => {
                peer.drops.count(Reason::NotForwarded);
            }
            Some(header) => {
                self.limits.get_mut(&key)?.on_reply(now, &header, &packet);
                let class = peer.session.classes.get(&header.flow).copied();
                peer.send_packet(now, &header, class.unwrap_or_default(), packet);
            }
            None => peer.drops.count(Reason::NoSuchHost),
        }
        Some(())
    }

    pub fn tick(&mut self, now: Instant, udp: &mut dyn UdpSink) -> Instant {
        let mut due = now + LONGEST_SLEEP;
        for (peer, limits) in self.peers.values_mut().zip(self.limits.values_mut()) {
            if peer.session.remote_id.is_none() && peer.last_worked.is_none() {
                continue;
            }
            if peer.due <= now {
                if peer.has_timed_out(now) {
                    peer.restart(now, "the router was away too long", udp);
                }
                peer.tick(now, udp);
                deliver(
                    now,
                    peer,
                    limits,
                    (&self.policy, &self.nat),
                    &mut self.delivered,
                );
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
}

/// Passes the peer's packets on to the Internet, as far as it may send them.
fn deliver(
    now: Instant,
    peer: &mut Peer,
    limits: &mut Limits,
    (policy, nat): (&HubPolicy, &SharedNat),
    delivered: &mut Vec<Vec<u8>>,
) {
    while let Some((header, mut packet)) = peer.next_packet() {
        let (key, streams) = (peer.key, peer.streams().count());
        if !policy.allows(header.flow.destination) {
            peer.drops.count(Reason::ForbiddenDestination);
        } else if !limits.takes_packet(now, &header, &packet, streams) {
            peer.drops.count(Reason::FlowLimit);
        } else if (header.translate(&mut packet, End::Source, |host| {
            nat.lock().assign(now, key, host)
        }))
        .is_none()
        {
            peer.drops.count(Reason::NoSuchHost);
        } else {
            delivered.push(packet);
        }
    }
}

fn attach(
    now: Instant,
    peer: &mut Peer,
    subtunnel: Subtunnel,
    (id, hello): (usize, Hello),
    udp: &mut dyn UdpSink,
) {
    // A hello on a slow link can arrive after its router has gone on to another session.
    let behind = (peer.session.remote_id).map(|current| current.wrapping_sub(hello.session));
    if behind.is_some_and(|behind| (1..=u32::MAX.into()).contains(&behind)) {
        return peer.drops.count(Reason::SessionEnded);
    }
    if peer.session.remote_id != Some(hello.session) {
        peer.config = Some((hello.mode, hello.scheduler));
        peer.wants_forwards = hello.wants_forwards;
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
    let (session, families, offer) = (peer.session.local_id, peer.families, peer.offer.clone());
    let welcome = Frame::Welcome(Welcome {
        session,
        families,
        offer,
    });
    for subtunnel in (peer.members.iter_mut()).filter_map(|member| member.subtunnel.as_mut()) {
        subtunnel.tracker.greet(welcome.clone());
    }
    peer.due = now;
}
