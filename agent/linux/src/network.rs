//! Reads the machine's interfaces, addresses and default routes.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteType,
};
use netlink_packet_route::tc::{TcAttribute, TcMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Rtnl};
use synrace_net::{Address, DefaultRoute, Family, Interface, Network, Qdisc};

use super::attributes::attribute;
use super::cake;
use super::netlink::Netlink;

/// Marks the routes and rules that synrace adds.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(97);

/// For a caller that has no netlink socket of its own.
pub fn current() -> io::Result<Network> {
    read(&mut Netlink::route()?)
}

pub fn read(netlink: &mut Netlink) -> io::Result<Network> {
    let mut interfaces = netlink.dump(Rtnl::GetLink(LinkMessage::default()), interface)?;
    let request = Rtnl::GetQueueDiscipline(TcMessage::default());
    for (ifindex, qdisc) in netlink.dump(request, qdisc)? {
        if let Some(interface) = interfaces.iter_mut().find(|i| i.index == ifindex) {
            interface.qdiscs.push(qdisc);
        }
    }
    let addresses = netlink.dump(Rtnl::GetAddress(AddressMessage::default()), address)?;
    let routes = netlink.dump(Rtnl::GetRoute(RouteMessage::default()), default_routes)?;
    Ok(Network {
        interfaces,
        addresses,
        default_routes: routes.concat(),
    })
}

pub fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}

pub fn neighbour_address(address: IpAddr) -> NeighbourAttribute {
    NeighbourAttribute::Destination(match address {
        IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
        IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
    })
}

pub fn is_neighbour(entry: &NeighbourMessage, among: &[IpAddr]) -> bool {
    (among.iter()).any(|address| entry.attributes.contains(&neighbour_address(*address)))
}

fn interface(message: Rtnl) -> Option<Interface> {
    let Rtnl::NewLink(link) = message else {
        return None;
    };
    let mut interface = Interface {
        index: link.header.index,
        is_up: link.header.flags.contains(LinkFlags::Up),
        has_carrier: link.header.flags.contains(LinkFlags::LowerUp),
        ..Interface::default()
    };
    let is_ethernet = link.header.link_layer_type == LinkLayerType::Ether;
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
            LinkAttribute::Address(mac) if is_ethernet => interface.mac = mac.try_into().ok(),
            LinkAttribute::LinkInfo(infos) => {
                interface.kind = attribute!(infos, LinkInfo::Kind).map(ToString::to_string);
            }
            _ => {}
        }
    }
    Some(interface)
}

fn qdisc(message: Rtnl) -> Option<(u32, Qdisc)> {
    let Rtnl::NewQueueDiscipline(qdisc) = message else {
        return None;
    };
    let kind = attribute!(qdisc.attributes, TcAttribute::Kind)?.clone();
    let is_default = qdisc.header.handle.major == 0;
    let found = Qdisc {
        asks_conntrack: cake::has_nat(&kind, &qdisc.attributes),
        kind,
        is_default,
    };
    Some((qdisc.header.index as u32, found))
}

fn address(message: Rtnl) -> Option<Address> {
    let Rtnl::NewAddress(address) = message else {
        return None;
    };
    let (header, attributes) = (address.header, address.attributes);
    let unready = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    if header.scope != AddressScope::Universe || header.flags.intersects(unready) {
        return None;
    }
    Some(Address {
        ifindex: header.index,
        net: IpNet::new(own_address(&attributes)?, header.prefix_len).ok()?,
        is_deprecated: header.flags.contains(AddressHeaderFlags::Deprecated),
        is_secondary: header.flags.contains(AddressHeaderFlags::Secondary),
    })
}

pub fn own_address(attributes: &[AddressAttribute]) -> Option<IpAddr> {
    // On a point-to-point link, `Address` is the peer's.
    let local = attribute!(attributes, AddressAttribute::Local);
    (local.or(attribute!(attributes, AddressAttribute::Address))).copied()
}

pub(crate) fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}

pub(crate) fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attribute!(attributes, RouteAttribute::Gateway).and_then(ip)
}

/// One for each next hop.
fn default_routes(message: Rtnl) -> Option<Vec<DefaultRoute>> {
    let Rtnl::NewRoute(route) = message else {
        return None;
    };
    let (header, attributes) = (route.header, route.attributes);
    if header.destination_prefix_length != 0 || header.kind != RouteType::Unicast {
        return None;
    }
    let source = attribute!(attributes, RouteAttribute::Source).and_then(ip);
    let metrics = attribute!(attributes, RouteAttribute::Metrics);
    let route = DefaultRoute {
        family: (Family::ALL.into_iter()).find(|f| address_family(*f) == header.address_family)?,
        table: *attribute!(attributes, RouteAttribute::Table).unwrap_or(&header.table.into()),
        ifindex: *attribute!(attributes, RouteAttribute::Oif).unwrap_or(&0),
        metric: *attribute!(attributes, RouteAttribute::Priority).unwrap_or(&0),
        gateway: gateway(&attributes),
        preferred_source: attribute!(attributes, RouteAttribute::PrefSource).and_then(ip),
        only_from: source.and_then(|ip| IpNet::new(ip, header.source_prefix_length).ok()),
        mtu: metrics.and_then(|all| attribute!(all, RouteMetric::Mtu).copied()),
    };
    let Some(next_hops) = attribute!(attributes, RouteAttribute::MultiPath) else {
        return Some(vec![route]);
    };
    let through = next_hops.iter().map(|hop| DefaultRoute {
        ifindex: hop.interface_index,
        gateway: gateway(&hop.attributes),
        ..route.clone()
    });
    Some(through.collect())
}
