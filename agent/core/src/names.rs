//! The names and addresses that synrace takes on a router.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use synrace_common::{BOND_CLASSES, Family, MAX_LINKS};

pub const ROUTING_TABLE: u32 = 9747;
/// For the firewall's reverse-path checks: a table with all links, and one for each slot and the bond.
pub const ALL_LINKS_TABLE: u32 = 9748;
pub const FIRST_LINK_TABLE: u32 = 9749;
pub const OWN_TABLES: RangeInclusive<u32> = ROUTING_TABLE..=FIRST_LINK_TABLE + MAX_LINKS as u32;

/// The bond's TUN devices, by class. Replies come in on the first.
pub const BOND_DEVICES: [&str; BOND_CLASSES] = ["synrace0", "synrace1", "synrace2", "synrace3"];

/// The next hop of our routes. It is always resolved, and the datapath puts a real one in its place.
pub fn made_up_hop(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(169, 254, 97, 46).into(),
        Family::V6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0x7379, 0x6e72, 0x6163, 0x6500).into(),
    }
}

/// The source of the router's own connections, which belongs to no link.
pub fn router_source(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(169, 254, 97, 47).into(),
        Family::V6 => Ipv6Addr::new(0xfd73, 0x796e, 0x7261, 0x6365, 0, 0, 0, 1).into(),
    }
}
