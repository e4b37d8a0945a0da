//! The settings of a router's bond and of a hub.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::keys::{PrivateKey, PublicKey};
use crate::schedule::Scheduler;

/// The MTU of the TUN devices. A packet that is too large for a subtunnel travels in fragments.
pub const DEVICE_MTU: u32 = 9000;
pub const MAX_PEERS: usize = 1024;
pub const MAX_BACKUPS: usize = 3;
/// Of one peer. They all fit the smallest datagram.
pub const MAX_PORT_RANGES: usize = 128;
/// The most TCP connections that one session carries in proxy mode.
pub const MAX_STREAMS: usize = 16_384;

/// The hub maps each LAN host of each peer to its own address from these pools, which only the
/// hub's kernel sees. That keeps peers with the same LAN addresses apart.
pub const NAT_POOL_V4: (Ipv4Addr, u8) = (Ipv4Addr::new(240, 0, 0, 0), 5);
pub const NAT_POOL_V6: (Ipv6Addr, u8) = (
    Ipv6Addr::new(0xfd73, 0x796e, 0x7261, 0x6366, 0, 0, 0, 0),
    96,
);

/// A variant's position is its code in the protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Tunnel,
    Proxy,
}

impl Mode {
    pub fn default_scheduler(self) -> Scheduler {
        match self {
            Self::Tunnel => Scheduler::Htmt,
            Self::Proxy => Scheduler::Boost,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Families {
    pub ipv4: bool,
    pub ipv6: bool,
}

impl Families {
    pub fn has(self, address: IpAddr) -> bool {
        if address.is_ipv4() {
            self.ipv4
        } else {
            self.ipv6
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RouterSettings {
    /// Each is an address or a name, with a port.
    pub hub: Vec<String>,
    pub hub_key: PublicKey,
    pub key: PrivateKey,
    pub mode: Mode,
    /// The hub uses it too, for what it sends to this router.
    pub scheduler: Scheduler,
    /// Further hubs, in order, each with its addresses and its key.
    pub backups: Vec<(Vec<String>, PublicKey)>,
    pub forwards: Vec<Forward>,
}

impl RouterSettings {
    /// These settings for each hub alone.
    pub fn each_hub(&self) -> impl Iterator<Item = Self> {
        let hubs = [(self.hub.clone(), self.hub_key)]
            .into_iter()
            .chain(self.backups.clone());
        hubs.map(|(hub, hub_key)| Self {
            hub,
            hub_key,
            backups: Vec::new(),
            ..self.clone()
        })
    }
}

/// A port of the hub that leads to a LAN host, for callers of that host's family.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forward {
    pub protocol: Transport,
    pub port: u16,
    pub to: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[repr(u8)]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

/// A link that may have a subtunnel.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub interface: String,
    /// It changes when the interface is deleted and created again.
    pub ifindex: u32,
    /// One source address for each family that the link has.
    pub addresses: Vec<IpAddr>,
    pub mtu: u32,
    /// Only the working links of the lowest rank carry traffic.
    pub rank: u8,
}

/// What the bond can carry now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reachability {
    /// Both are false while the hub is unreachable.
    pub families: Families,
    /// The hub drops traffic to its own addresses, so that traffic must stay out of the bond.
    pub hub_addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HubSettings {
    pub listen: SocketAddr,
    pub key: PrivateKey,
    pub egress: String,
}
