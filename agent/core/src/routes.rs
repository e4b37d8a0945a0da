//! The routes and the `ip rule`s that bring traffic to the datapath, or take it past.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use synrace_common::{Family, Mark};
use synrace_net::{DefaultRoute, Interface, MAIN_TABLE, Network};

use crate::config::{Prefix, Rule, Via};
use crate::links::Link;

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

/// A rule's match keys, for one family and at most one protocol.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    pub family: Family,
    pub source: Option<IpNet>,
    pub destination: Option<IpNet>,
    pub protocol: Option<u8>,
    pub ports: Option<RangeInclusive<u16>>,
    pub dscp: Option<u8>,
    pub mark: Option<Mark>,
    pub lan: Option<String>,
    pub bypasses: bool,
}

pub fn selectors(rule: &Rule) -> Vec<Selector> {
    let nets = [rule.source, rule.destination];
    let applies =
        |family: &Family| (nets.iter().flatten()).all(|net| Family::of(net.0.addr()) == *family);
    let selector = |family| Selector {
        family,
        source: rule.source.map(|net| net.0),
        destination: rule.destination.map(|net| net.0),
        protocol: rule.protocol.map(|protocol| protocol.number(family)),
        ports: rule.port.clone().map(|ports| ports.0),
        dscp: rule.dscp,
        mark: rule.fwmark.map(|mark| mark.0),
        lan: rule.lan.clone(),
        bypasses: rule.via == Via::Bypass,
    };
    let families = Family::ALL.into_iter().filter(applies);
    families.map(selector).collect()
}

pub fn for_rules(rules: &[Rule]) -> Vec<Selector> {
    (rules.iter().enumerate())
        .filter(|(index, rule)| rule.concerns_routing(&rules[*index..]))
        .flat_map(|(_, rule)| selectors(rule))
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
        .map(|address| Rule {
            source: Some(Prefix(address.net.addr().into())),
            via: Via::Bypass,
            ..Rule::default()
        })
        .flat_map(|rule| selectors(&rule))
        .collect()
}

#[cfg(test)]
mod tests {
    use synrace_net::example::network;

    use super::*;
    use crate::config::Config;
    use crate::links::discover;

    #[test]
    fn the_kernel_gets_only_the_rules_that_bear_on_a_bypass() {
        let rules = [
            "port = 1",
            "port = '2-9'",
            "port = 5\nvia = 'bypass'",
            "port = '4-6'",
        ];
        let text = rules.map(|keys| format!("[[rule]]\nsource = '192.0.2.1'\n{keys}\n"));
        let config: Config = toml::from_str(&text.concat()).unwrap();
        let selectors = for_rules(&config.rule).into_iter();
        let known: Vec<_> = selectors.map(|rule| (rule.ports, rule.bypasses)).collect();
        assert_eq!(known, [(Some(2..=9), false), (Some(5..=5), true)]);
    }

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
