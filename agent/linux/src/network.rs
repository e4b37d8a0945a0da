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

use super::netlink::Netlink;

/// Marks the routes and rules that synrace adds.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(97);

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
                interface.kind = infos.iter().find_map(|info| match info {
                    LinkInfo::Kind(kind) => Some(kind.to_string()),
                    _ => None,
                });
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
    let kind = (qdisc.attributes.into_iter()).find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind),
        _ => None,
    })?;
    let is_default = qdisc.header.handle.major == 0;
    Some((qdisc.header.index as u32, Qdisc { kind, is_default }))
}

fn address(message: Rtnl) -> Option<Address> {
    let Rtnl::NewAddress(AddressMessage {
        header, attributes, ..
    }) = message
    else {
        return None;
    };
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
    let mut own = None;
    for attribute in attributes {
        match attribute {
            // On a point-to-point link, `Address` is the peer's.
            AddressAttribute::Local(address) => own = Some(*address),
            AddressAttribute::Address(address) => own = own.or(Some(*address)),
            _ => {}
        }
    }
    own
}

pub fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}

pub fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        _ => None,
    })
}

/// One for each next hop.
fn default_routes(message: Rtnl) -> Option<Vec<DefaultRoute>> {
    let Rtnl::NewRoute(RouteMessage {
        header, attributes, ..
    }) = message
    else {
        return None;
    };
    if header.destination_prefix_length != 0 || header.kind != RouteType::Unicast {
        return None;
    }
    let mut route = DefaultRoute {
        family: (Family::ALL.into_iter()).find(|f| address_family(*f) == header.address_family)?,
        table: header.table.into(),
        ifindex: 0,
        metric: 0,
        gateway: gateway(&attributes),
        preferred_source: None,
        only_from: None,
        mtu: None,
    };
    let mut next_hops: &[_] = &[];
    for attribute in &attributes {
        match attribute {
            RouteAttribute::Table(table) => route.table = *table,
            RouteAttribute::Oif(ifindex) => route.ifindex = *ifindex,
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::PrefSource(address) => route.preferred_source = ip(address),
            RouteAttribute::Source(address) => {
                route.only_from = IpNet::new(ip(address)?, header.source_prefix_length).ok();
            }
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| match metric {
                    RouteMetric::Mtu(mtu) => Some(*mtu),
                    _ => None,
                });
            }
            RouteAttribute::MultiPath(hops) => next_hops = hops,
            _ => {}
        }
    }
    if next_hops.is_empty() {
        return Some(vec![route]);
    }
    let through = next_hops.iter().map(|hop| DefaultRoute {
        ifindex: hop.interface_index,
        gateway: gateway(&hop.attributes),
        ..route.clone()
    });
    Some(through.collect())
}
