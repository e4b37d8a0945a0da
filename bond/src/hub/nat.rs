//! A 1:1 NAT that maps each LAN host of each peer to its own address, so that the kernel's
//! masquerade can tell them apart. Mappings derive from the hub's key, so they survive a restart.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use lru::LruCache;
use ring::hmac;

use super::rate_limit::RateLimit;
use crate::keys::{PrivateKey, PublicKey};
use crate::settings::{NAT_POOL_V4, NAT_POOL_V6};

/// The most hosts of one peer. Beyond it, the least recently used mapping is dropped.
pub const MAX_HOSTS: usize = 8192;
const POOL_SIZE: u32 = 1 << (32 - NAT_POOL_V4.1);

pub struct Nat {
    /// Keeps a peer from choosing addresses that collide with another peer's mappings.
    secret: hmac::Key,
    by_peer: HashMap<PublicKey, (LruCache<IpAddr, IpAddr>, RateLimit)>,
    owners: HashMap<IpAddr, (PublicKey, IpAddr)>,
}

pub fn is_in_nat_pool(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.to_bits() / POOL_SIZE == NAT_POOL_V4.0.to_bits() / POOL_SIZE,
        IpAddr::V6(v6) => v6.segments()[..6] == NAT_POOL_V6.0.segments()[..6],
    }
}

impl Nat {
    pub fn new(key: &PrivateKey) -> Self {
        Self {
            // The label is part of the derivation: another one would change every mapping.
            secret: key.derive("stand-ins"),
            by_peer: HashMap::new(),
            owners: HashMap::new(),
        }
    }

    /// Returns the host's mapped address. A peer may add [`MAX_HOSTS`] hosts a second.
    pub fn assign(&mut self, now: Instant, peer: PublicKey, host: IpAddr) -> Option<IpAddr> {
        let (hosts, rate_limit) = self.by_peer.entry(peer).or_insert_with(|| {
            let rate_limit = RateLimit::new(now, MAX_HOSTS as u32, Duration::from_secs(1));
            (LruCache::unbounded(), rate_limit)
        });
        if let Some(known) = hosts.get(&host) {
            return Some(*known);
        }
        rate_limit.take(now).then_some(())?;
        if hosts.len() >= MAX_HOSTS
            && let Some((_, oldest)) = hosts.pop_lru()
        {
            self.owners.remove(&oldest);
        }
        let tag = hmac::sign(&self.secret, format!("{peer} {host}").as_bytes());
        let mut index = (tag.as_ref().iter()).fold(0u32, |bits, byte| bits << 8 | u32::from(*byte));
        let mapped = loop {
            index = (index % POOL_SIZE + 1) % POOL_SIZE;
            let candidate: IpAddr = match host {
                IpAddr::V4(_) => Ipv4Addr::from(NAT_POOL_V4.0.to_bits() | index).into(),
                IpAddr::V6(_) => Ipv6Addr::from(NAT_POOL_V6.0.to_bits() | u128::from(index)).into(),
            };
            if !self.owners.contains_key(&candidate) {
                break candidate;
            }
        };
        hosts.put(host, mapped);
        self.owners.insert(mapped, (peer, host));
        Some(mapped)
    }

    pub fn owner(&self, mapped: IpAddr) -> Option<(PublicKey, IpAddr)> {
        self.owners.get(&mapped).copied()
    }

    pub fn forget(&mut self, peer: PublicKey) {
        let removed = self.by_peer.remove(&peer);
        for (_, mapped) in removed.into_iter().flat_map(|(hosts, _)| hosts) {
            self.owners.remove(&mapped);
        }
    }
}
