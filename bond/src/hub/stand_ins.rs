//! One address for each LAN host of each peer, so that the kernel's NAT can tell them all apart.
//! They follow from the hub's key, so a restarted hub hands out the same ones, and connections last.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use lru::LruCache;
use ring::hmac;

use super::allowance::Allowance;
use crate::{NAT_POOL_V4, NAT_POOL_V6, PrivateKey, PublicKey};

/// For each peer. Past it, the host that has been silent longest is forgotten.
pub const MAX_HOSTS: usize = 8192;
const PLACES: u32 = 1 << (32 - NAT_POOL_V4.1);

pub struct StandIns {
    /// Keeps a peer from choosing addresses that land on another's stand-in.
    secret: hmac::Key,
    by_peer: HashMap<PublicKey, (LruCache<IpAddr, IpAddr>, Allowance)>,
    owners: HashMap<IpAddr, (PublicKey, IpAddr)>,
}

pub fn is_stand_in(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.to_bits() / PLACES == NAT_POOL_V4.0.to_bits() / PLACES,
        IpAddr::V6(v6) => v6.segments()[..6] == NAT_POOL_V6.0.segments()[..6],
    }
}

impl StandIns {
    pub fn new(key: &PrivateKey) -> Self {
        Self {
            secret: key.derive("stand-ins"),
            by_peer: HashMap::new(),
            owners: HashMap::new(),
        }
    }

    /// A peer may bring [`MAX_HOSTS`] new ones a second.
    pub fn assign(&mut self, now: Instant, peer: PublicKey, host: IpAddr) -> Option<IpAddr> {
        let (hosts, newcomers) = self.by_peer.entry(peer).or_insert_with(|| {
            (
                LruCache::unbounded(),
                Allowance::new(now, MAX_HOSTS as u32, Duration::from_secs(1)),
            )
        });
        if let Some(known) = hosts.get(&host) {
            return Some(*known);
        }
        newcomers.take(now).then_some(())?;
        if hosts.len() >= MAX_HOSTS
            && let Some((_, oldest)) = hosts.pop_lru()
        {
            self.owners.remove(&oldest);
        }
        let tag = hmac::sign(&self.secret, format!("{peer} {host}").as_bytes());
        let mut place = (tag.as_ref().iter()).fold(0u32, |bits, byte| bits << 8 | u32::from(*byte));
        let stand_in = loop {
            place = (place % PLACES + 1) % PLACES;
            let candidate: IpAddr = match host {
                IpAddr::V4(_) => Ipv4Addr::from(NAT_POOL_V4.0.to_bits() | place).into(),
                IpAddr::V6(_) => Ipv6Addr::from(NAT_POOL_V6.0.to_bits() | u128::from(place)).into(),
            };
            if !self.owners.contains_key(&candidate) {
                break candidate;
            }
        };
        hosts.put(host, stand_in);
        self.owners.insert(stand_in, (peer, host));
        Some(stand_in)
    }

    pub fn owner(&self, stand_in: IpAddr) -> Option<(PublicKey, IpAddr)> {
        self.owners.get(&stand_in).copied()
    }

    pub fn forget(&mut self, peer: PublicKey) {
        for (_, stand_in) in self
            .by_peer
            .remove(&peer)
            .into_iter()
            .flat_map(|(hosts, _)| hosts)
        {
            self.owners.remove(&stand_in);
        }
    }
}
