//! The hub's TUN device, and the routes that lead replies into it.

use std::io;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use synrace_bond::{NAT_POOL_V4, NAT_POOL_V6};
use synrace_linux::netlink::Netlink;
use synrace_linux::network::{PROTOCOL, address_family};
use synrace_net::Family;

pub const DEVICE: &str = "synrace-hub";

pub fn nat_pool(family: Family) -> IpNet {
    match family {
        Family::V4 => const { Ipv4Net::new_assert(NAT_POOL_V4.0, NAT_POOL_V4.1) }.into(),
        Family::V6 => const { Ipv6Net::new_assert(NAT_POOL_V6.0, NAT_POOL_V6.1) }.into(),
    }
}

pub fn ensure_route(netlink: &mut Netlink, ifindex: u32, family: Family) -> io::Result<()> {
    let net = nat_pool(family);
    let mut route = RouteMessage::default();
    route.header.address_family = address_family(family);
    route.header.destination_prefix_length = net.prefix_len();
    route.header.table = RouteHeader::RT_TABLE_MAIN;
    route.header.protocol = PROTOCOL;
    route.header.kind = RouteType::Unicast;
    route.attributes = vec![
        RouteAttribute::Destination(net.addr().into()),
        RouteAttribute::Oif(ifindex),
    ];
    netlink.create(Rtnl::NewRoute(route))
}
