//! A 1:1 NAT that maps each LAN host of each peer to its own address, so that the kernel's
//! masquerade can tell them apart. Mappings derive from the hub's key, so they survive a restart.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use lru::LruCache;
use ring::hmac;

use super::rate_limit::RateLimit;
use crate::forwards::placeholder;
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
    /// By family.
    forwarded: HashMap<PublicKey, [IpAddr; 2]>,
}

pub fn is_in_nat_pool(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.to_bits() / POOL_SIZE == NAT_POOL_V4.0.to_bits() / POOL_SIZE,
        IpAddr::V6(v6) => v6.segments()[..6] == NAT_POOL_V6.0.segments()[..6],
    }
}

/// The label is part of the derivation: another one would change every mapping.
fn secret_of(key: &PrivateKey) -> hmac::Key {
    key.derive("stand-ins")
}

/// A host's mapped address, after so many others have been found taken.
fn candidate(secret: &hmac::Key, peer: PublicKey, host: IpAddr, taken: u32) -> IpAddr {
    let tag = hmac::sign(secret, format!("{peer} {host}").as_bytes());
    let start = (tag.as_ref().iter()).fold(0u32, |bits, byte| bits << 8 | u32::from(*byte));
    let index = (start % POOL_SIZE + 1 + taken) % POOL_SIZE;
    match host {
        IpAddr::V4(_) => Ipv4Addr::from(NAT_POOL_V4.0.to_bits() | index).into(),
        IpAddr::V6(_) => Ipv6Addr::from(NAT_POOL_V6.0.to_bits() | u128::from(index)).into(),
    }
}

/// Where the kernel must send the callers of a peer's ports, in the family of `any`.
pub fn forward_address(key: &PrivateKey, peer: PublicKey, any: IpAddr) -> IpAddr {
    candidate(&secret_of(key), peer, placeholder(any), 0)
}

/// The gate and all shards have the same.
#[derive(Clone)]
pub struct SharedNat(Arc<Mutex<Nat>>);

impl SharedNat {
    pub fn new(key: &PrivateKey) -> Self {
        let nat = Nat {
            secret: secret_of(key),
            by_peer: HashMap::new(),
            owners: HashMap::new(),
            forwarded: HashMap::new(),
        };
        Self(Arc::new(Mutex::new(nat)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Nat> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Nat {
    /// Maps a peer's forwards, for as long as it is one.
    pub fn reserve(&mut self, peer: PublicKey) {
        let hosts = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let mapped = *(self.forwarded.entry(peer))
            .or_insert_with(|| hosts.map(|host| candidate(&self.secret, peer, host, 0)));
        self.owners
            .extend(mapped.into_iter().zip(hosts.map(|host| (peer, host))));
    }

    /// Returns the host's mapped address. A peer may add [`MAX_HOSTS`] hosts a second.
    pub fn assign(&mut self, now: Instant, peer: PublicKey, host: IpAddr) -> Option<IpAddr> {
        if host.is_unspecified() {
            return Some(self.forwarded.get(&peer)?[usize::from(host.is_ipv6())]);
        }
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
        let mut candidates = (0..POOL_SIZE).map(|taken| candidate(&self.secret, peer, host, taken));
        let mapped = candidates.find(|address| !self.owners.contains_key(address))?;
        hosts.put(host, mapped);
        self.owners.insert(mapped, (peer, host));
        Some(mapped)
    }

    pub fn owner(&self, mapped: IpAddr) -> Option<(PublicKey, IpAddr)> {
        self.owners.get(&mapped).copied()
    }

    pub fn forget(&mut self, peer: PublicKey) {
        self.by_peer.remove(&peer);
        self.forwarded.remove(&peer);
        self.owners.retain(|_, (owner, _)| *owner != peer);
    }
}
