//! Redirects the LAN's TCP connections to a local listener, on a router in proxy mode.
//!
//! A SYN is held until the hub has reached the server, so the client sees the usual round trip, or
//! the usual refusal. Then its packets go to the terminator, a listener in its own network
//! namespace. Each connection is translated to its own source address there, its alias. The user's
//! firewall sees the packets as forwarded, and needs no rule for them.

mod replies;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};

use crate::class::Class;
use crate::drops::Reason;
use crate::frame::Refusal;
use crate::packet::{End, FIN, FlowKey, Header, RST, TCP};
use crate::peer::{Peer, SESSION_TIMEOUT};
use crate::settings::MAX_STREAMS;
pub use replies::stray_syn_ack;

/// The terminator's addresses. The aliases lie in their networks.
pub const TERMINATOR_V4: (Ipv4Addr, u8) = (Ipv4Addr::new(10, 0, 0, 1), 8);
pub const TERMINATOR_V6: (Ipv6Addr, u8) = (Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1), 64);
pub const TERMINATOR_PORT: u16 = 7443;
const ALIASES: u32 = 1 << 23;

/// This includes closed connections.
const MAX_CONNECTIONS: usize = 4 * MAX_STREAMS;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// A closed socket may go on sending to a slow reader, with two minutes between its probes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(130);
const TIME_WAIT: Duration = Duration::from_secs(10);
const SWEEP: Duration = Duration::from_secs(1);

enum Stage {
    /// The SYN waits here for the hub's answer.
    Held(Vec<u8>),
    Handshake,
    Accepted,
    Closed,
}

struct Connection {
    /// From the client to the server.
    flow: FlowKey,
    first_sequence: u32,
    stream: u64,
    stage: Stage,
    last_packet: Instant,
    /// The terminator has sent its FIN, or either side an RST.
    is_ending: bool,
    /// The terminator will retransmit its last packet unless the client acknowledges it.
    awaits_ack: bool,
}

pub struct Proxy {
    /// The key is the alias, which the next two maps lead to.
    connections: HashMap<IpAddr, Connection>,
    by_flow: HashMap<FlowKey, IpAddr>,
    by_stream: HashMap<u64, IpAddr>,
    last_alias: u32,
    next_sweep: Instant,
    pub for_terminator: Vec<Vec<u8>>,
    pub for_lan: Vec<Vec<u8>>,
}

/// From the alias to the terminator.
fn inner_flow(alias: IpAddr) -> FlowKey {
    let terminator: IpAddr = match alias {
        IpAddr::V4(_) => TERMINATOR_V4.0.into(),
        IpAddr::V6(_) => TERMINATOR_V6.0.into(),
    };
    let [from, to] = [alias, terminator].map(|address| (address, TERMINATOR_PORT).into());
    FlowKey::new(TCP, from, to)
}

impl Proxy {
    pub fn new(now: Instant) -> Self {
        Self {
            connections: HashMap::new(),
            by_flow: HashMap::new(),
            by_stream: HashMap::new(),
            last_alias: 0,
            next_sweep: now,
            for_terminator: Vec::new(),
            for_lan: Vec::new(),
        }
    }

    /// Gives the packet back if it is for the tunnel.
    pub fn on_lan_packet(
        &mut self,
        now: Instant,
        (header, mut packet): (Header, Vec<u8>),
        class: Class,
        peer: &mut Peer,
    ) -> Option<Vec<u8>> {
        let quoted = header.quoted(&packet).map(|quoted| quoted.flow);
        if header.flow.protocol == TCP {
            if let Err(reason) = self.on_segment(now, (header, packet), class, peer) {
                peer.drops.count(reason);
            }
        } else if let Some(quoted) = quoted.filter(|quoted| quoted.protocol == TCP) {
            // An ICMP error about a proxied connection, as when the LAN has a smaller MTU.
            let alias = self.by_flow.get(&quoted.reversed()).copied();
            let Some(inner) = alias.map(inner_flow) else {
                peer.drops.count(Reason::NoSuchStream);
                return None;
            };
            header.set_address(&mut packet, End::Source, inner.source);
            header.set_address(&mut packet, End::Destination, inner.destination);
            header.rewrite_quoted(&mut packet, |quoted, bytes| {
                quoted.set_flow(bytes, &inner.reversed());
            });
            self.for_terminator.push(packet);
        } else {
            return Some(packet);
        }
        None
    }

    fn on_segment(
        &mut self,
        now: Instant,
        (header, mut packet): (Header, Vec<u8>),
        class: Class,
        peer: &mut Peer,
    ) -> Result<(), Reason> {
        let flags = (header.tcp_flags(&packet)).filter(|_| header.flow.ports.1 != 0);
        let (flags, (sequence, _)) =
            (flags.zip(header.tcp_numbers(&packet))).ok_or(Reason::MalformedPacket)?;
        let known = (self.by_flow.get(&header.flow))
            .and_then(|alias| Some((*alias, self.connections.get_mut(alias)?)));
        let is_syn = header.is_syn(&packet);
        match known {
            Some((alias, connection)) if !is_syn || sequence == connection.first_sequence => {
                if flags & RST != 0 {
                    connection.is_ending = true;
                    if let Stage::Held(_) | Stage::Handshake = connection.stage {
                        peer.streams().reset(connection.stream);
                        connection.stage = Stage::Closed;
                        self.by_stream.remove(&connection.stream);
                    }
                }
                if let Stage::Held(_) = connection.stage {
                    return Err(Reason::StreamOpening);
                }
                (connection.last_packet, connection.awaits_ack) = (now, false);
                header.set_flow(&mut packet, &inner_flow(alias));
                self.for_terminator.push(packet);
                Ok(())
            }
            _ if is_syn => {
                self.begin(now, (header, packet), sequence, class, peer);
                Ok(())
            }
            _ => {
                self.for_lan.extend(replies::reset(&header, &packet));
                Err(Reason::NoSuchStream)
            }
        }
    }

    fn begin(
        &mut self,
        now: Instant,
        (header, syn): (Header, Vec<u8>),
        first_sequence: u32,
        class: Class,
        peer: &mut Peer,
    ) {
        // The client has forgotten an earlier connection from this port.
        if let Some(old) = self.by_flow.get(&header.flow).copied() {
            self.forget(old, peer);
        }
        let has_room = self.connections.len() < MAX_CONNECTIONS && !peer.session.is_behind();
        let stream = has_room.then(|| peer.streams().open(header.flow.destination(), class));
        let Some(stream) = stream.flatten() else {
            peer.streams().counters.streams_refused += u64::from(!has_room);
            return self.for_lan.extend(replies::reset(&header, &syn));
        };
        let alias = loop {
            self.last_alias = (self.last_alias + 1) % ALIASES;
            let step = self.last_alias + 1;
            let alias: IpAddr = match header.flow.source {
                IpAddr::V4(_) => Ipv4Addr::from(TERMINATOR_V4.0.to_bits() + step).into(),
                IpAddr::V6(_) => {
                    Ipv6Addr::from(TERMINATOR_V6.0.to_bits() + u128::from(step)).into()
                }
            };
            if !self.connections.contains_key(&alias) {
                break alias;
            }
        };
        let connection = Connection {
            flow: header.flow,
            first_sequence,
            stream,
            stage: Stage::Held(syn),
            last_packet: now,
            is_ending: false,
            awaits_ack: false,
        };
        self.connections.insert(alias, connection);
        self.by_flow.insert(header.flow, alias);
        self.by_stream.insert(stream, alias);
    }

    fn forget(&mut self, alias: IpAddr, peer: &mut Peer) {
        if let Some(connection) = self.connections.remove(&alias) {
            self.by_flow.remove(&connection.flow);
            if !matches!(connection.stage, Stage::Closed) {
                self.by_stream.remove(&connection.stream);
                peer.streams().reset(connection.stream);
            }
        }
    }

    pub fn on_terminator_packet(
        &mut self,
        now: Instant,
        (header, mut packet): (Header, Vec<u8>),
        peer: &Peer,
    ) {
        // Ignore the namespace's own traffic, such as router solicitations.
        if let Some(flags) = header.tcp_flags(&packet)
            && let Some(connection) = self.connections.get_mut(&header.flow.destination)
        {
            connection.last_packet = now;
            connection.is_ending |= flags & (FIN | RST) != 0;
            connection.awaits_ack = flags & FIN != 0 || header.has_tcp_payload(&packet);
            // The client's segments must fit the MTU of the router's route to the links.
            peer.clamp_mss(now, &header, &mut packet);
            header.set_flow(&mut packet, &connection.flow.reversed());
            self.for_lan.push(packet);
        }
    }

    fn of_stream(&mut self, stream: u64) -> Option<(IpAddr, &mut Connection)> {
        let alias = *self.by_stream.get(&stream)?;
        Some((alias, self.connections.get_mut(&alias)?))
    }

    /// The hub has reached the server.
    pub fn release(&mut self, now: Instant, stream: u64) -> Option<()> {
        let (alias, connection) = self.of_stream(stream)?;
        connection.last_packet = now;
        if let Stage::Held(mut syn) = std::mem::replace(&mut connection.stage, Stage::Handshake) {
            Header::of(&syn)?.set_flow(&mut syn, &inner_flow(alias));
            self.for_terminator.push(syn);
        }
        Some(())
    }

    pub fn refuse(&mut self, stream: u64, refusal: Refusal, peer: &mut Peer) -> Option<()> {
        let (alias, connection) = self.of_stream(stream)?;
        if let Stage::Held(syn) = &connection.stage {
            let header = Header::of(syn)?;
            let reply = match refusal {
                Refusal::Refused => replies::reset(&header, syn),
                Refusal::Unreachable => replies::unreachable(&header, syn),
                Refusal::TimedOut => None,
            };
            self.for_lan.extend(reply);
        }
        self.forget(alias, peer);
        Some(())
    }

    /// The stream for a socket that the terminator has accepted, unless it has ended meanwhile.
    pub fn accept(&mut self, from: SocketAddr) -> Option<u64> {
        let connection = self.connections.get_mut(&from.ip().to_canonical())?;
        matches!(connection.stage, Stage::Handshake).then(|| {
            connection.stage = Stage::Accepted;
            connection.stream
        })
    }

    /// Its socket has been closed, and may still have packets to exchange.
    pub fn close(&mut self, now: Instant, stream: u64) {
        if let Some((_, connection)) = self.of_stream(stream) {
            (connection.stage, connection.last_packet) = (Stage::Closed, now);
            self.by_stream.remove(&stream);
        }
    }

    /// Drops the held SYNs. Their clients retransmit them, and they are routed afresh.
    pub fn end_session(&mut self, now: Instant) {
        self.by_stream.clear();
        self.connections.retain(|_, connection| {
            let stage = std::mem::replace(&mut connection.stage, Stage::Closed);
            connection.last_packet = now;
            if let Stage::Held(_) = stage {
                self.by_flow.remove(&connection.flow);
            }
            !matches!(stage, Stage::Held(_))
        });
    }

    pub fn sweep(&mut self, now: Instant, peer: &mut Peer) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP;
        let has_expired = |connection: &Connection| {
            let idle = now - connection.last_packet;
            match connection.stage {
                Stage::Accepted => false,
                Stage::Held(_) => idle > SESSION_TIMEOUT,
                Stage::Handshake => idle > HANDSHAKE_TIMEOUT,
                Stage::Closed if connection.is_ending && !connection.awaits_ack => idle > TIME_WAIT,
                Stage::Closed => idle > DRAIN_TIMEOUT,
            }
        };
        let expired = (self.connections.iter()).filter(|(_, connection)| has_expired(connection));
        for alias in expired.map(|(alias, _)| *alias).collect::<Vec<_>>() {
            // The client may think that it is open, as when `accept` ran out of descriptors.
            let unaccepted =
                (self.connections.get(&alias)).filter(|one| matches!(one.stage, Stage::Handshake));
            (self.for_lan).extend(unaccepted.and_then(|one| stray_syn_ack(&one.flow)));
            self.forget(alias, peer);
        }
    }
}
