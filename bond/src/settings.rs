//! What the two ends of a bond are told.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{PrivateKey, PublicKey};

/// The MTU of the TUN devices. Packets that a subtunnel cannot take whole travel in pieces.
pub const DEVICE_MTU: u32 = 9000;
pub const MAX_PEERS: usize = 1024;
/// For each session in proxy mode.
pub const MAX_STREAMS: usize = 16_384;

/// The hub gives each LAN host of each peer a stand-in address from these, which only its own
/// kernel sees. That keeps peers with the same LAN addresses apart.
pub const NAT_POOL_V4: (Ipv4Addr, u8) = (Ipv4Addr::new(240, 0, 0, 0), 5);
pub const NAT_POOL_V6: (Ipv6Addr, u8) = (
    Ipv6Addr::new(0xfd73, 0x796e, 0x7261, 0x6366, 0, 0, 0, 0),
    96,
);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Tunnel,
    Proxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    /// HTMT, with busy flows kept on the subtunnel that gives them most.
    Htmt,
    /// HTMT's published rule alone.
    HtmtPlain,
    Lowrtt,
    Otias,
    Afmt,
    RoundRobin,
    Boost,
}

impl Mode {
    pub fn default_scheduler(self) -> Scheduler {
        match self {
            Self::Tunnel => Scheduler::Htmt,
            Self::Proxy => Scheduler::Boost,
        }
    }
}

/// What a rule asks for its flows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Class {
    pub priority: bool,
    pub replicate: bool,
}

impl Class {
    pub const ALL: [Self; 4] = [
        Self::from_bits(0),
        Self::from_bits(1),
        Self::from_bits(2),
        Self::from_bits(3),
    ];

    pub(crate) const fn from_bits(bits: u8) -> Self {
        Self {
            priority: bits & 1 != 0,
            replicate: bits & 2 != 0,
        }
    }

    /// Its place in [`Class::ALL`], and its code in frames.
    pub fn index(self) -> usize {
        usize::from(self.priority) | usize::from(self.replicate) << 1
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Families {
    pub ipv4: bool,
    pub ipv6: bool,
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
}

/// A link that may have a subtunnel.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub interface: String,
    /// A new one tells that the interface was made anew.
    pub ifindex: u32,
    /// The source to use, for each family that it has.
    pub addresses: Vec<IpAddr>,
    pub mtu: u32,
    /// Only the working links of the lowest rank carry traffic.
    pub rank: u8,
}

/// What the bond can carry now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reachability {
    /// None while the hub is unreachable.
    pub families: Families,
    /// The hub refuses traffic for itself, so that must stay out of the bond.
    pub hub_addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HubSettings {
    pub listen: SocketAddr,
    pub key: PrivateKey,
    pub egress: String,
}

/// What may change while a hub runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HubPolicy {
    pub peers: Vec<PublicKey>,
    /// Those in which the egress leads somewhere.
    pub families: Families,
    /// Every address of the machine. Peers may reach none of them.
    pub own_addresses: Vec<IpAddr>,
}
