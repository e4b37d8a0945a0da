use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::ip::Family;

pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;

pub fn is_interface_name(name: &str) -> bool {
    (1..libc::IFNAMSIZ).contains(&name.len())
}

/// The machine's interfaces, addresses and default routes at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub interfaces: Vec<Interface>,
    pub addresses: Vec<Address>,
    pub default_routes: Vec<DefaultRoute>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    /// `None` where frames have no Ethernet header: PPP, TUN, WireGuard, raw-IP modems.
    pub mac: Option<[u8; 6]>,
    pub is_up: bool,
    pub has_carrier: bool,
    /// The driver of a virtual interface, such as "veth".
    pub kind: Option<String>,
    pub qdiscs: Vec<Qdisc>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Qdisc {
    pub kind: String,
    /// The kernel attached it unasked.
    pub is_default: bool,
    /// It asks conntrack which LAN host sent a packet, as CAKE does with `nat`.
    pub asks_conntrack: bool,
}

/// An address of global scope that is ready for use.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub ifindex: u32,
    pub net: IpNet,
    pub is_deprecated: bool,
    /// An IPv4 secondary or an IPv6 temporary address.
    pub is_secondary: bool,
    /// For one that expires, as from DHCP or a router advertisement: the newer, the less.
    pub lease_age: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DefaultRoute {
    pub family: Family,
    pub table: u32,
    pub ifindex: u32,
    pub metric: u32,
    /// That of an IPv4 route may be an IPv6 address.
    pub gateway: Option<IpAddr>,
    /// What the route wraps its packets in, such as "mpls".
    pub encapsulation: Option<String>,
    pub preferred_source: Option<IpAddr>,
    /// As in `default from 2001:db8::/56`, which is how some routers record a delegated prefix.
    pub only_from: Option<IpNet>,
    pub mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct XdpFeatures {
    pub redirects: bool,
    /// Many drivers gain this only while they have an XDP program.
    pub takes_redirects: bool,
}

/// An interface's byte counters. The quota file stores it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub ifindex: u32,
    /// Download, then upload.
    pub bytes: [u64; 2],
}

/// What the kernel has said about one interface name since it was last asked.
#[derive(Clone, Debug, Default)]
pub struct Readings {
    /// The final counts of interfaces that were deleted, oldest first.
    pub deleted: Vec<Reading>,
    pub current: Option<Reading>,
}

impl Network {
    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|i| i.name == name)
    }
}

impl Address {
    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }
}

impl Interface {
    pub fn has_qdisc(&self, kind: &str) -> bool {
        self.qdiscs.iter().any(|qdisc| qdisc.kind == kind)
    }

    pub fn has_qdisc_that_asks_conntrack(&self) -> bool {
        self.qdiscs.iter().any(|qdisc| qdisc.asks_conntrack)
    }

    pub fn is_tun(&self) -> bool {
        self.kind.as_deref() == Some("tun") && self.mac.is_none()
    }
}
