//! The routing tables in which the firewall's checks find the way back.

use std::io;

use itertools::Itertools;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::route::{
    RouteAttribute, RouteMessage, RouteMetric, RouteNextHop, RouteNextHopFlags, RouteType,
};
use synrace_common::Family;
use synrace_core::names::{ALL_LINKS_TABLE, OWN_TABLES, ROUTING_TABLE, made_up_hop, router_source};
use synrace_core::routes::Route;
use synrace_linux::netlink::{Netlink, tolerate};
use synrace_linux::network::{PROTOCOL, address_family};
use synrace_net::{DefaultRoute, Network};

use super::checks::{Checks, Spread};

const LOCK_MTU: u32 = 1 << 2;

/// A table's one default route.
#[derive(PartialEq)]
struct Way {
    family: Family,
    table: u32,
    /// In order.
    ifindexes: Vec<u32>,
    /// A way through links is like our usual routes, as packets may really take it.
    steered_mtu: Option<u32>,
}

/// `routes` are those of our usual table, whose source address and next hops must be in place.
pub fn ensure(
    netlink: &mut Netlink,
    network: &Network,
    checks: &Checks,
    routes: &[Route],
) -> io::Result<()> {
    let wanted = Family::ALL.map(|family| wanted(family, checks, routes));
    let (wanted, present) = (wanted.iter().flatten(), present(network));
    let mut outcome = Ok(());
    for way in wanted.clone().filter(|way| !present.contains(way)) {
        let route = Rtnl::NewRoute(way.route());
        outcome = outcome.and(netlink.change(route, NLM_F_CREATE | NLM_F_REPLACE));
    }
    for old in present {
        if (wanted.clone()).all(|way| (way.family, way.table) != (old.family, old.table)) {
            let deleted = netlink.change(Rtnl::DelRoute(old.key()), 0);
            outcome = outcome.and(tolerate(deleted, &[libc::ESRCH]));
        }
    }
    outcome
}

fn wanted(family: Family, checks: &Checks, routes: &[Route]) -> Vec<Way> {
    let routes = || routes.iter().filter(|route| route.family == family);
    let Some(mtu) = routes().map(|route| route.mtu).next() else {
        return Vec::new();
    };
    let routed: Vec<_> = routes().map(|route| route.ifindex).sorted().collect();
    let mut ways: Vec<_> = (checks.marked(family).iter())
        .filter(|entrance| match entrance.is_link {
            true => routed.contains(&entrance.interface.index),
            false => entrance.interface.is_up,
        })
        .map(|entrance| Way {
            family,
            table: entrance.table,
            ifindexes: vec![entrance.interface.index],
            steered_mtu: entrance.is_link.then_some(mtu),
        })
        .collect();
    ways.extend((checks.spread(family) != Spread::Nothing).then_some(Way {
        family,
        table: ALL_LINKS_TABLE,
        ifindexes: routed,
        steered_mtu: Some(mtu),
    }));
    ways
}

fn present(network: &Network) -> Vec<Way> {
    let is_ours =
        |route: &&DefaultRoute| route.table != ROUTING_TABLE && OWN_TABLES.contains(&route.table);
    let routes = network.default_routes.iter().filter(is_ours);
    (routes.into_group_map_by(|route| (route.family as usize, route.table)))
        .into_values()
        .map(|hops| Way {
            family: hops[0].family,
            table: hops[0].table,
            ifindexes: hops.iter().map(|hop| hop.ifindex).sorted().collect(),
            steered_mtu: hops[0].mtu,
        })
        .collect()
}

impl Way {
    fn key(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        message.header.address_family = address_family(self.family);
        message.header.protocol = PROTOCOL;
        message.attributes = vec![RouteAttribute::Table(self.table)];
        message
    }

    fn route(&self) -> RouteMessage {
        let mut message = self.key();
        message.header.kind = RouteType::Unicast;
        let Some(mtu) = self.steered_mtu else {
            let devices = self.ifindexes.iter().copied().map(RouteAttribute::Oif);
            message.attributes.extend(devices);
            return message;
        };
        let hop = |ifindex: &u32| {
            let mut hop = RouteNextHop::default();
            (hop.interface_index, hop.flags) = (*ifindex, RouteNextHopFlags::Onlink);
            hop.attributes = vec![RouteAttribute::Gateway(made_up_hop(self.family).into())];
            hop
        };
        message.attributes.extend([
            RouteAttribute::MultiPath(self.ifindexes.iter().map(hop).collect()),
            RouteAttribute::PrefSource(router_source(self.family).into()),
            RouteAttribute::Metrics(vec![RouteMetric::Lock(LOCK_MTU), RouteMetric::Mtu(mtu)]),
        ]);
        message
    }
}
