//! Brings default-route traffic to the datapath, whatever state the links are in.
//!
//! The kernel resolves a packet's next hop before TC egress sees it, so a gateway that stops
//! answering ARP would stop every link. Our table therefore leads to a made-up hop that is always
//! resolved, and its source address, which the router's own connections get, belongs to no link.

use std::io;
use std::net::IpAddr;

use libc::{EADDRNOTAVAIL, ENODEV, ENOENT, ENXIO, EOPNOTSUPP, ESRCH};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo,
};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteType,
};
use synrace_common::{Family, MADE_UP_HOP_MAC};
use synrace_core::names::{ROUTING_TABLE, made_up_hop, router_source};
use synrace_core::routes::Route;
use synrace_linux::netlink::{Netlink, tolerate};
use synrace_linux::network::{self, PROTOCOL, address_family, is_neighbour, neighbour_address};
use synrace_net::{DefaultRoute, Network};

use super::ip_rules::{self, Exceptions};
use super::reverse_path;

const LOOPBACK_INDEX: u32 = 1;
const LOCK_MTU: u32 = 1 << 2;

/// Goes on past a route that fails, since the other links still need theirs.
pub fn ensure(
    netlink: &mut Netlink,
    network: &Network,
    wanted: &[Route],
    exceptions: &Exceptions,
) -> io::Result<()> {
    let present: Vec<_> = (network.default_routes.iter())
        .filter(|route| route.table == ROUTING_TABLE)
        .collect();
    let hops = made_up_neighbours(netlink)?;
    let mut outcome = Ok(());
    for route in wanted {
        outcome = outcome.and(add(netlink, route, &present, &hops));
    }
    for old in present {
        if !(wanted.iter()).any(|new| (new.family, new.metric) == (old.family, old.metric)) {
            delete_route(netlink, old)?;
        }
    }
    let checks = &exceptions.reverse_path;
    outcome = outcome.and(reverse_path::tables::ensure(
        netlink, network, checks, wanted,
    ));
    for hop in hops {
        if !wanted.iter().any(|route| leads_to(route, &hop)) {
            delete_neighbour(netlink, hop)?;
        }
    }
    for family in Family::ALL {
        if wanted.iter().any(|route| route.family == family) {
            ip_rules::ensure(netlink, network, family, exceptions)?;
        } else {
            ip_rules::remove(netlink, family)?;
        }
    }
    outcome
}

pub fn remove(netlink: &mut Netlink) -> io::Result<()> {
    for family in Family::ALL {
        ip_rules::remove(netlink, family)?;
    }
    let network = network::read(netlink)?;
    ensure(netlink, &network, &[], &Exceptions::default())?;
    for family in Family::ALL {
        let absent = [EADDRNOTAVAIL, EOPNOTSUPP, ENXIO, ENODEV];
        let delete = Rtnl::DelAddress(source_address(family));
        tolerate(netlink.change(delete, 0), &absent)?;
    }
    Ok(())
}

/// Removes the routes through interfaces that are about to lose their hooks.
pub fn leave(netlink: &mut Netlink, network: &Network, staying: &[u32]) -> io::Result<()> {
    (network.default_routes.iter())
        .filter(|route| route.table == ROUTING_TABLE && !staying.contains(&route.ifindex))
        .try_for_each(|route| delete_route(netlink, route))
}

/// Gives another interface our IPv4 source address too, which still belongs to the host alone.
pub fn lend_source_address(netlink: &mut Netlink, ifindex: u32) -> io::Result<()> {
    let mut address = source_address(Family::V4);
    address.header.index = ifindex;
    netlink.create(Rtnl::NewAddress(address))
}

fn add(
    netlink: &mut Netlink,
    route: &Route,
    present: &[&DefaultRoute],
    hops: &[NeighbourMessage],
) -> io::Result<()> {
    netlink.create(Rtnl::NewAddress(source_address(route.family)))?;
    let is_intact = |hop: &NeighbourMessage| {
        leads_to(route, hop) && hop.header.state == NeighbourState::Permanent
    };
    if route.has_ethernet && !hops.iter().any(is_intact) {
        let mut hop = neighbour(route.ifindex, made_up_hop(route.family));
        hop.header.state = NeighbourState::Permanent;
        let mac = NeighbourAttribute::LinkLayerAddress(MADE_UP_HOP_MAC.to_vec());
        hop.attributes.push(mac);
        netlink.change(Rtnl::NewNeighbour(hop), NLM_F_CREATE | NLM_F_REPLACE)?;
    }
    if let Some(gateway) = route.gateway.filter(|_| route.has_ethernet) {
        // Resolves the gateway now, so that its link does not start its first race late.
        let mut gateway = neighbour(route.ifindex, gateway);
        gateway.header.flags = NeighbourFlags::Use;
        netlink.create(Rtnl::NewNeighbour(gateway))?;
    }
    let installed = DefaultRoute {
        family: route.family,
        table: ROUTING_TABLE,
        ifindex: route.ifindex,
        metric: route.metric,
        gateway: Some(made_up_hop(route.family)),
        encapsulation: None,
        preferred_source: Some(router_source(route.family)),
        only_from: None,
        mtu: Some(route.mtu),
    };
    if present.contains(&&installed) {
        return Ok(());
    }
    let mut message = route_message(&installed);
    message.header.protocol = PROTOCOL;
    message.header.kind = RouteType::Unicast;
    message.header.flags = RouteFlags::Onlink;
    // The kernel checks sizes against the routed link, and the packet may take any other.
    let mtu = vec![RouteMetric::Lock(LOCK_MTU), RouteMetric::Mtu(route.mtu)];
    message.attributes.extend([
        RouteAttribute::Gateway(made_up_hop(route.family).into()),
        RouteAttribute::PrefSource(router_source(route.family).into()),
        RouteAttribute::Metrics(mtu),
    ]);
    netlink.change(Rtnl::NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE)
}

fn route_message(route: &DefaultRoute) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = address_family(route.family);
    message.attributes = vec![
        RouteAttribute::Table(ROUTING_TABLE),
        RouteAttribute::Oif(route.ifindex),
        RouteAttribute::Priority(route.metric),
    ];
    message
}

fn delete_route(netlink: &mut Netlink, route: &DefaultRoute) -> io::Result<()> {
    let outcome = netlink.change(Rtnl::DelRoute(route_message(route)), 0);
    tolerate(outcome, &[ESRCH, ENODEV])
}

/// The kernel would never pick it by itself: IPv4's has host scope, and IPv6's is deprecated.
fn source_address(family: Family) -> AddressMessage {
    let address = router_source(family);
    let mut message = AddressMessage::default();
    message.header.family = address_family(family);
    message.header.index = LOOPBACK_INDEX;
    message.header.prefix_len = ipnet::IpNet::from(address).prefix_len();
    message.attributes.push(AddressAttribute::Local(address));
    if family == Family::V4 {
        message.header.scope = AddressScope::Host;
    } else {
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = u32::MAX;
        message.header.flags = AddressHeaderFlags::Nodad;
        (message.attributes).push(AddressAttribute::CacheInfo(lifetimes));
    }
    message
}

fn neighbour(ifindex: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = address_family(Family::of(address));
    message.header.ifindex = ifindex;
    message.attributes.push(neighbour_address(address));
    message
}

fn leads_to(route: &Route, hop: &NeighbourMessage) -> bool {
    (route.ifindex, address_family(route.family)) == (hop.header.ifindex, hop.header.family)
}

fn made_up_neighbours(netlink: &mut Netlink) -> io::Result<Vec<NeighbourMessage>> {
    let request = Rtnl::GetNeighbour(NeighbourMessage::default());
    let hops = Family::ALL.map(made_up_hop);
    netlink.dump(request, |message| match message {
        Rtnl::NewNeighbour(entry) if is_neighbour(&entry, &hops) => Some(entry),
        _ => None,
    })
}

fn delete_neighbour(netlink: &mut Netlink, mut hop: NeighbourMessage) -> io::Result<()> {
    (hop.attributes).retain(|attribute| matches!(attribute, NeighbourAttribute::Destination(_)));
    let outcome = netlink.change(Rtnl::DelNeighbour(hop), 0);
    tolerate(outcome, &[ENOENT, ENODEV])
}
