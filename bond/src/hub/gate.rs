//! Finds the peer of each packet, which needs no decryption. It also has the connections that belong to no peer's
//! session: those that have yet to prove a key, and measurements.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use noq_proto::{ConnectionEvent, ConnectionHandle, DatagramEvent};

use super::acceptor::Acceptor;
use super::nat::SharedNat;
use super::shard::{Errand, MAX_MEMBERS};
use crate::drops::{Drops, Reason};
use crate::frame::Frame;
use crate::keys::{PrivateKey, PublicKey};
use crate::packet::Header;
use crate::trains::Trains;
use crate::transport::{Server, UdpPacket, UdpSink};

const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub struct Gate {
    pub acceptor: Acceptor,
    acceptor_due: Option<Instant>,
    peers: BTreeSet<PublicKey>,
    /// The peer of each connection. QUIC reuses handles, so stale entries cannot pile up.
    owners: BTreeMap<ConnectionHandle, PublicKey>,
    /// Connections of `synrace measure`.
    pub measurements: BTreeMap<ConnectionHandle, (PublicKey, Trains)>,
    nat: SharedNat,
    pub drops: Drops,
}

impl Gate {
    pub fn new(now: Instant, key: &PrivateKey, nat: SharedNat, seed: u64) -> io::Result<Self> {
        Ok(Self {
            acceptor: Acceptor::new(now, Server::new(key, seed)?),
            acceptor_due: None,
            peers: BTreeSet::new(),
            owners: BTreeMap::new(),
            measurements: BTreeMap::new(),
            nat,
            drops: Drops::default(),
        })
    }

    pub fn set_peers(&mut self, peers: &[PublicKey]) {
        self.acceptor.server.pin(peers);
        self.peers = peers.iter().copied().collect();
        self.measurements
            .retain(|_, (key, _)| self.peers.contains(key));
        self.owners.retain(|_, key| self.peers.contains(key));
    }

    /// Takes a packet from the Internet.
    pub fn route(&mut self, header: Header, packet: Vec<u8>) -> Option<(PublicKey, Errand)> {
        let owner = self.nat.lock().owner(header.flow.destination);
        self.drops.add(Reason::NoSuchHost, owner.is_none().into());
        Some((owner?.0, Errand::Send(header, packet)))
    }

    pub fn receive(
        &mut self,
        now: Instant,
        packet: UdpPacket,
        udp: &mut dyn UdpSink,
    ) -> Option<(PublicKey, Errand)> {
        let (bytes, timestamp, mut response) = (packet.bytes.len(), packet.timestamp, Vec::new());
        match packet.feed(now, &self.acceptor.server.endpoint, &mut response) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                if let Some((_, trains)) = self.measurements.get_mut(&handle) {
                    trains.subtunnel.on_quic_event(event);
                    trains.read(now, bytes, timestamp);
                } else if self.acceptor.pending.contains_key(&handle) {
                    return self.admit(now, handle, event);
                } else if let Some(key) = self.owners.get(&handle) {
                    return Some((
                        *key,
                        Errand::Receive {
                            handle,
                            event,
                            bytes,
                        },
                    ));
                } else {
                    self.drops.count(Reason::NoSuchConnection);
                }
            }
            Some(DatagramEvent::NewConnection(incoming)) => {
                self.acceptor
                    .on_incoming(now, incoming, udp, &mut self.drops);
                self.acceptor_due = Some(now);
            }
            // A response larger than the request could be used to amplify an attack.
            Some(DatagramEvent::Response(transmit)) if response.len() <= bytes => {
                udp.send(0, &transmit, &response);
                self.drops.count(Reason::NoSuchConnection);
            }
            _ => self.drops.count(Reason::NoSuchConnection),
        }
        None
    }

    /// Hands an authenticated connection to its peer, once its hello has arrived.
    fn admit(
        &mut self,
        now: Instant,
        handle: ConnectionHandle,
        event: ConnectionEvent,
    ) -> Option<(PublicKey, Errand)> {
        let (_, subtunnel) = self.acceptor.pending.get_mut(&handle)?;
        subtunnel.on_quic_event(event);
        self.acceptor_due = Some(now);
        let key = subtunnel
            .peer_key()
            .filter(|key| self.peers.contains(key))?;
        loop {
            match subtunnel.next_frame()? {
                Ok(Frame::Hello(hello)) => {
                    let subtunnel = self.acceptor.take_authenticated(handle)?;
                    self.owners.insert(handle, key);
                    return Some((key, Errand::Attach(Box::new((subtunnel, hello)))));
                }
                Ok(Frame::Measure(milliseconds)) => {
                    let subtunnel = self.acceptor.take_authenticated(handle)?;
                    if self
                        .measurements
                        .values()
                        .filter(|(own, _)| *own == key)
                        .count()
                        < MAX_MEMBERS
                    {
                        self.measurements
                            .insert(handle, (key, Trains::answer(now, subtunnel, milliseconds)));
                    } else {
                        self.drops.count(Reason::HandshakeLimit);
                    }
                    return None;
                }
                Ok(Frame::Padding(_)) => {}
                Ok(_) => self.drops.count(Reason::UnexpectedFrame),
                Err(_) => self.drops.count(Reason::MalformedFrame),
            }
        }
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
        due
    }
}
