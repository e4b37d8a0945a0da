//! The routes and the `ip rule`s that bring traffic to the datapath, or take it past.

use std::net::IpAddr;

use synrace_common::Family;
use synrace_net::{DefaultRoute, Interface, MAIN_TABLE, Network};

use crate::links::Link;
use crate::selectors::Selector;

/// The least that IPv6 allows; the kernel takes IPv6 off a smaller link.
const IPV6_MINIMUM_MTU: u32 = 1280;

/// One of our default routes.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub family: Family,
    pub ifindex: u32,
    pub metric: u32,
    pub mtu: u32,
    pub has_ethernet: bool,
    /// The real one.
    pub gateway: Option<IpAddr>,
}

/// The links with a route in our table. Carrier does not matter: the datapath picks the real link.
/// A family in which no link has an address cannot be translated, and is left to the kernel.
fn routed(links: &[Link], family: Family) -> impl Iterator<Item = (&Link, &Interface, u32)> {
    let has_address = |link: &Link| link.uplink(family).address.is_some();
    let can_translate = links.iter().any(has_address);
    links.iter().filter_map(move |link| {
        let interface = link.attached().filter(|i| can_translate && i.is_up)?;
        Some((link, interface, link.uplink(family).metric?))
    })
}

pub fn route_mtu(links: &[Link], family: Family) -> u32 {
    let smallest = routed(links, family).map(|(link, ..)| link.mtu).min();
    match family {
        Family::V4 => smallest.unwrap_or(0),
        Family::V6 => smallest.unwrap_or(0).max(IPV6_MINIMUM_MTU),
    }
}

/// They keep the order of main's routes, so the firewall sees the link that it saw before.
pub fn routes(links: &[Link]) -> Vec<Route> {
    let of_family = |family| {
        routed(links, family).map(move |(link, interface, metric)| Route {
            family,
            ifindex: interface.index,
            metric: metric.min(1 << 24) * 10 + link.slot as u32 + 1,
            mtu: route_mtu(links, family),
            has_ethernet: interface.mac.is_some(),
            gateway: link.uplink(family).gateway,
        })
    };
    Family::ALL.into_iter().flat_map(of_family).collect()
}

/// For a family that only the bond carries: its packets, too, must be routed to a link to reach the
/// datapath. Another exit's default route in that family is left alone.
pub fn routes_for_bond(links: &[Link], family: Family, network: &Network) -> Vec<Route> {
    let is_in_main = |route: &DefaultRoute| (route.family, route.table) == (family, MAIN_TABLE);
    if routed(links, family).next().is_some() || network.default_routes.iter().any(is_in_main) {
        return Vec::new();
    }
    let others = routes(links).into_iter();
    (others.filter(|route| family == Family::V4 || route.mtu >= IPV6_MINIMUM_MTU))
        .map(|route| Route {
            family,
            gateway: None,
            ..route
        })
        .collect()
}

/// An interface with a default route that is not a link, such as a management port, must still be
/// able to answer from its own address.
pub fn for_other_exits(network: &Network, links: &[Link]) -> Vec<Selector> {
    let attached = || links.iter().filter_map(Link::attached);
    let is_link = |ifindex| attached().any(|link| link.index == ifindex);
    let is_exit = |ifindex| {
        (network.default_routes.iter())
            .any(|route| route.table == MAIN_TABLE && route.ifindex == ifindex)
    };
    (network.addresses.iter())
        .filter(|address| is_exit(address.ifindex) && !is_link(address.ifindex))
        .map(|address| Selector {
            source: Some(address.net.addr().into()),
            ..Selector::of_all(Family::of(address.ip()), true)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use synrace_net::example::network;

    use super::*;
    use crate::config::Config;
    use crate::links::discover;

    #[test]
    fn routes_keep_the_kernels_order_and_take_the_smallest_mtu() {
        let mut network = network(2);
        network.interfaces[0].mtu = 1492;
        let mut routes = routes(&discover(&Config::default(), &network, &Default::default()));
        routes.sort_by_key(|route| route.metric);
        let seen: Vec<_> = routes.iter().map(|r| (r.ifindex, r.mtu)).collect();
        assert_eq!(seen, [(2, 1492), (1, 1492)]);
    }
}
