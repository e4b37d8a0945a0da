//! Admits new QUIC connections, and holds them until they have authenticated. All the state that an
//! unauthenticated sender can create is here, and it is bounded.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use noq_proto::{ConnectionHandle, Incoming};

use super::rate_limit::RateLimit;
use crate::drops::{Drops, Reason};
use crate::settings::MAX_PEERS;
use crate::transport::{Server, Subtunnel, UdpSink};

pub const MAX_PENDING: usize = 128;
/// Keeps one sender from filling the table. Several links may share a carrier's NAT address.
const MAX_PENDING_PER_SOURCE: usize = 16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Each handshake costs a signature, which takes CPU time from established sessions.
const PERIOD: Duration = Duration::from_millis(100);
const HANDSHAKES_PER_PERIOD: u32 = 20;
const HANDSHAKES_PER_SOURCE: u32 = 16;
const SOURCE_PERIOD: Duration = Duration::from_secs(1);
const MAX_KNOWN_SOURCES: NonZeroUsize = NonZeroUsize::new(8 * MAX_PEERS).unwrap();

pub struct Acceptor {
    pub server: Server,
    pub pending: BTreeMap<ConnectionHandle, (IpAddr, Subtunnel)>,
    /// Addresses that have authenticated before. They skip `unknown_sources`, and are evicted last.
    known_sources: LruCache<IpAddr, ()>,
    unknown_sources: RateLimit,
    by_source: HashMap<IpAddr, u32>,
    counted_since: Instant,
}

/// The address that limits apply to. For IPv6 it is the /48, since a site can use any of it.
fn source_of(incoming: &Incoming) -> IpAddr {
    match incoming.remote_address().ip().to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits() >> 80 << 80).into(),
        v4 => v4,
    }
}

impl Acceptor {
    pub fn new(now: Instant, server: Server) -> Self {
        Self {
            server,
            pending: BTreeMap::new(),
            known_sources: LruCache::sparse(MAX_KNOWN_SOURCES),
            unknown_sources: RateLimit::new(now, HANDSHAKES_PER_PERIOD, PERIOD),
            by_source: HashMap::new(),
            counted_since: now,
        }
    }

    pub fn on_incoming(
        &mut self,
        now: Instant,
        incoming: Incoming,
        udp: &mut dyn UdpSink,
        drops: &mut Drops,
    ) {
        let endpoint = &self.server.endpoint;
        // Keep no state until a Retry has validated the sender's address (RFC 9000, 8.1.2).
        if !incoming.remote_address_validated() {
            let mut packet = Vec::new();
            let retry = endpoint.lock().retry(incoming, &mut packet);
            match retry {
                Ok(transmit) => udp.send(0, &transmit, &packet),
                Err(error) => endpoint.lock().ignore(error.into_incoming()),
            }
            return;
        }
        let source = source_of(&incoming);
        if !self.is_allowed(now, source) {
            self.server.endpoint.lock().ignore(incoming);
            return drops.count(Reason::HandshakeLimit);
        }
        self.make_room(source, drops);
        match self.server.accept(now, incoming, udp) {
            Some(subtunnel) => drop(self.pending.insert(subtunnel.handle(), (source, subtunnel))),
            None => drops.count(Reason::HandshakeFailed),
        }
    }

    fn is_allowed(&mut self, now: Instant, source: IpAddr) -> bool {
        if now >= self.counted_since + SOURCE_PERIOD {
            self.counted_since = now;
            self.by_source.clear();
        }
        let is_allowed = self.by_source.get(&source) < Some(&HANDSHAKES_PER_SOURCE)
            && (self.known_sources.contains(&source) || self.unknown_sources.take(now));
        if is_allowed {
            *self.by_source.entry(source).or_default() += 1;
        }
        is_allowed
    }

    pub fn take_authenticated(&mut self, handle: ConnectionHandle) -> Option<Subtunnel> {
        let (source, subtunnel) = self.pending.remove(&handle)?;
        self.known_sources.put(source, ());
        Some(subtunnel)
    }

    /// Evicts the oldest handshake, since a real router finishes in a few round trips.
    fn make_room(&mut self, source: IpAddr, drops: &mut Drops) {
        let same = (self.pending.values()).filter(|(other, _)| *other == source);
        let has_too_many = same.count() >= MAX_PENDING_PER_SOURCE;
        if has_too_many || self.pending.len() >= MAX_PENDING {
            let candidates =
                (self.pending.values()).filter(|(of, _)| !has_too_many || *of == source);
            let oldest = candidates
                .map(|(of, one)| (self.known_sources.contains(of), one.created, one.handle()))
                .min();
            oldest.map(|(.., handle)| self.pending.remove(&handle));
            drops.count(Reason::HandshakeLimit);
        }
    }

    pub fn tick(
        &mut self,
        now: Instant,
        udp: &mut dyn UdpSink,
        drops: &mut Drops,
    ) -> Option<Instant> {
        self.pending.retain(|_, (_, subtunnel)| {
            subtunnel.advance(now);
            subtunnel.transmit(now, udp);
            let has_failed =
                subtunnel.close_reason().is_some() || now >= subtunnel.created + HANDSHAKE_TIMEOUT;
            drops.add(Reason::HandshakeFailed, has_failed.into());
            !has_failed
        });
        let dues = (self.pending.values())
            .flat_map(|(_, one)| [one.due(), Some(one.created + HANDSHAKE_TIMEOUT)]);
        dues.flatten().min()
    }
}
