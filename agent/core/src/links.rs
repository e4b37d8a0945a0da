//! Works out the links from the configuration and the state of the network.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use synrace_common::{Family, MAX_LINKS, Port, Site};
use synrace_net::{DefaultRoute, Interface, MAIN_TABLE, Network};

use crate::config::{Config, QuotaAction, Rule, Wan};
use crate::names::{BOND_DEVICES, OWN_TABLES};
use crate::sources::Sources;

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub name: String,
    /// Its number in the datapath, which stays the same for as long as flows may refer to it.
    pub slot: usize,
    pub interface: Option<Interface>,
    /// It is used only while no link of a lower number works.
    pub tier: u32,
    pub weight: u16,
    pub handicap: Duration,
    pub mtu: u32,
    pub uplinks: [Uplink; 2],
    pub sources: [Sources; 2],
    pub addresses: Vec<IpAddr>,
    pub prefixes: Vec<IpNet>,
    pub pool: Vec<IpNet>,
    /// By family: why its default route cannot be followed.
    route_faults: [Option<String>; 2],
    /// Why our programs are not on it, if they could not be attached.
    pub failure: Option<String>,
    /// What is done about it, while its quota is used up.
    pub over_quota: Option<QuotaAction>,
}

/// One address family on a link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Uplink {
    pub address: Option<IpAddr>,
    /// With a default route and no gateway, each destination is resolved as if it were on the link.
    pub gateway: Option<IpAddr>,
    /// The metric of the default route; `None` when the link has none.
    pub metric: Option<u32>,
}

impl Link {
    pub fn uplink(&self, family: Family) -> &Uplink {
        &self.uplinks[family as usize]
    }

    /// The interface, if it has our programs.
    pub fn attached(&self) -> Option<&Interface> {
        self.interface.as_ref().filter(|_| self.failure.is_none())
    }

    /// Its provider routes the address here.
    pub fn owns(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address) || self.is_delegated(address)
    }

    fn is_delegated(&self, address: IpAddr) -> bool {
        self.prefixes.iter().any(|net| net.contains(&address))
    }

    pub fn is_stopped_by_quota(&self) -> bool {
        self.over_quota == Some(QuotaAction::Stop)
    }

    /// What keeps the link from carrying this family.
    pub fn obstacle(&self, family: Family) -> Option<&str> {
        let Some(interface) = &self.interface else {
            return Some("no such interface");
        };
        let uplink = self.uplink(family);
        let route_fault = self.route_faults[family as usize].as_deref();
        self.failure.as_deref().or(match () {
            () if self.is_stopped_by_quota() => Some("stopped by its quota"),
            () if !interface.is_up => Some("interface is down"),
            () if !interface.has_carrier => Some("no carrier"),
            () if route_fault.is_some() => route_fault,
            () if uplink.address.is_none() && uplink.metric.is_some() => Some(match family {
                Family::V4 => {
                    "no address; if it is unnumbered, add your public address to it as a /32"
                }
                Family::V6 => "no address; if the link has only a delegated prefix, set `prefixes`",
            }),
            () if uplink.address.is_none() => Some("no address"),
            () if uplink.metric.is_none() => Some("no default route; add one, or set `gateways`"),
            () => None,
        })
    }

    pub fn is_usable(&self, family: Family) -> bool {
        self.obstacle(family).is_none()
    }
}

/// Catches mistakes at a start or a reload. Later, interfaces may come and go as they like.
pub fn check_names(config: &Config, network: &Network, site: &Site) -> Result<()> {
    if let Some(first) = missing(config, network, site).first() {
        bail!("{first}");
    }
    check_roles(config, network, site)
}

fn some_names(network: &Network) -> String {
    let names = network.interfaces.iter().map(|i| i.name.as_str());
    let names: Vec<_> = names.filter(|name| *name != "lo").take(16).collect();
    names.join(", ")
}

/// Each of these is a mistake on a router that is up, but at boot may only be late.
pub fn missing(config: &Config, network: &Network, site: &Site) -> Vec<String> {
    let known = some_names(network);
    let is_absent = |name: &&String| network.interface(name).is_none();
    let lans = (config.lan.iter().filter(is_absent))
        .filter(|name| slot_of(name, &site.lans).is_none() && !config.optional_lans.contains(name))
        .map(|name| {
            format!("there is no interface named {name:?}; name one of these as the LAN: {known}")
        });
    let required = config.wan.iter().filter(|wan| !wan.optional);
    let wans = (required.map(|wan| &wan.interface).filter(is_absent))
        .filter(|name| link_slot(name, site).is_none())
        .map(|name| {
            format!(
                "there is no interface named {name:?}; name one of {known}, or set `optional = \
                 true` for a link that appears later"
            )
        });
    let mut missing: Vec<_> = lans.chain(wans).collect();
    if config.wan.is_empty() {
        if with_default_routes(config, network, site).is_empty() {
            let text = "no interface has a default route; add one, or name the links with --wan";
            missing.push(text.into());
        }
        let in_rules = config.rule.iter().flat_map(Rule::links);
        missing.extend(in_rules.filter(is_absent).map(|name| no_link(name)));
    }
    missing
}

fn no_link(name: &str) -> String {
    format!("a rule goes via {name:?}, which is not a link; correct it, or add a [[wan]] for it")
}

/// Catches the mistakes that no waiting would cure.
pub fn check_roles(config: &Config, network: &Network, site: &Site) -> Result<()> {
    ensure!(
        config.wan("lo").is_none(),
        "\"lo\" is no link; name one of {}",
        some_names(network)
    );
    if config.wan.is_empty() {
        let found = with_default_routes(config, network, site).len();
        ensure!(
            found <= MAX_LINKS,
            "{found} interfaces have a default route; choose at most {MAX_LINKS} with --wan"
        );
    }
    let links = discover(config, network, site);
    for name in config.rule.iter().flat_map(Rule::links) {
        let may_become_one = config.wan.is_empty() && network.interface(name).is_none();
        ensure!(
            may_become_one || links.iter().any(|link| link.name == *name),
            no_link(name)
        );
    }
    for rule in &config.rule {
        for (key, name) in rule.lans() {
            ensure!(
                !links.iter().any(|link| link.name == *name),
                "{} has {key} = {name:?}, which is a link; to send traffic out by it, use `via`",
                rule.place(key)
            );
        }
    }
    Ok(())
}

/// Only warnings, as such an interface may appear later.
pub fn absent_lans(config: &Config, network: &Network) -> Vec<String> {
    let is_absent =
        |name: &String| network.interface(name).is_none() && !config.optional_lans.contains(name);
    let named = config
        .rule
        .iter()
        .flat_map(|rule| rule.lans().map(move |lan| (rule, lan)));
    let describe = |(rule, (key, name)): (&Rule, (_, &String))| {
        format!(
            "{}: {key} = {name:?} matches no interface; there are {}",
            rule.place(key),
            some_names(network)
        )
    };
    named
        .filter(|(_, (_, name))| is_absent(name))
        .map(describe)
        .collect()
}

fn slot_of(name: &str, ports: &[Port]) -> Option<usize> {
    ports.iter().position(|port| port.name() == name)
}

/// Each name keeps the slot that it has. There must be no more names than ports.
pub fn assign_slots(names: &[&str], ports: &[Port]) -> Vec<usize> {
    let kept: Vec<_> = names.iter().map(|name| slot_of(name, ports)).collect();
    let mut free = (0..ports.len()).filter(|slot| !kept.contains(&Some(*slot)));
    (kept.iter())
        .filter_map(|slot| slot.or_else(|| free.next()))
        .collect()
}

fn link_slot(name: &str, site: &Site) -> Option<usize> {
    slot_of(name, &site.links.map(|link| link.port))
}

/// A link loses its default route whenever it goes down, and stays a link all the same. One
/// that a rule names is a link even if it is down at the start.
fn with_default_routes(config: &Config, network: &Network, site: &Site) -> Vec<Wan> {
    let mut found: Vec<_> = (network.interfaces.iter())
        .filter(|interface| interface.name != "lo" && !config.lan.contains(&interface.name))
        .filter(|interface| !BOND_DEVICES.contains(&interface.name.as_str()))
        .filter_map(|interface| {
            let routes = network.default_routes.iter();
            let metric = routes
                .filter(|route| route.table == MAIN_TABLE && route.ifindex == interface.index)
                .map(|route| (route.family, route.metric))
                .min();
            let is_new = link_slot(&interface.name, site).is_none();
            let mut in_rules = config.rule.iter().flat_map(Rule::links);
            let is_in_rule = in_rules.any(|name| *name == interface.name);
            (metric.is_some() || !is_new || is_in_rule).then_some((is_new, metric, &interface.name))
        })
        .collect();
    found.sort();
    found.iter().map(|(.., name)| Wan::named(name)).collect()
}

/// `site` is what the datapath has now, whose slots and addresses are kept where they can be.
pub fn discover(config: &Config, network: &Network, site: &Site) -> Vec<Link> {
    let mut wans = config.wan.clone();
    if wans.is_empty() {
        wans = with_default_routes(config, network, site);
        wans.truncate(MAX_LINKS);
    }
    let names: Vec<_> = wans.iter().map(|wan| wan.interface.as_str()).collect();
    let slots = assign_slots(&names, &site.links.map(|link| link.port));
    let mut links: Vec<_> = (wans.iter().zip(slots))
        .map(|(wan, slot)| describe(wan, config.tier_of(wan), slot, network, site))
        .collect();
    if config.wan.is_empty() {
        links.sort_by_key(|link| link.slot);
    }
    links
}

/// `over_quota` says what is to be done about a link, by its name.
pub fn enforce_quotas(links: &mut [Link], over_quota: impl Fn(&str) -> Option<QuotaAction>) {
    let last_tier = links.iter().map(|link| link.tier).max().unwrap_or(1);
    for link in links {
        link.over_quota = over_quota(&link.name);
        if link.over_quota == Some(QuotaAction::Standby) {
            link.tier = last_tier + 1;
        }
    }
}

fn describe(wan: &Wan, tier: u32, slot: usize, network: &Network, site: &Site) -> Link {
    let interface = network.interface(&wan.interface);
    let ifindex = interface.map(|interface| interface.index);
    let mut routes: Vec<_> = (network.default_routes.iter())
        .filter(|route| Some(route.ifindex) == ifindex && !OWN_TABLES.contains(&route.table))
        .collect();
    let has_ethernet = interface.is_some_and(|interface| interface.mac.is_some());
    routes.sort_by_key(|route| {
        // On Ethernet, such a route needs a proxy to answer for the whole Internet.
        let is_bare = has_ethernet && route.gateway.is_none() && route.encapsulation.is_none();
        (is_bare, route.table != MAIN_TABLE, route.metric)
    });
    let delegated = routes.iter().filter_map(|route| route.only_from);
    let mut link = Link {
        name: wan.interface.clone(),
        slot,
        interface: interface.cloned(),
        tier,
        weight: wan.weight.unwrap_or(1) as u16,
        handicap: Duration::from_millis(wan.handicap_ms.into()),
        mtu: interface.map_or(0, |interface| interface.mtu),
        uplinks: Default::default(),
        sources: Default::default(),
        addresses: (network.addresses.iter())
            .filter(|address| Some(address.ifindex) == ifindex)
            .map(|address| address.net.addr())
            .collect(),
        prefixes: (wan.prefixes.iter().map(|prefix| prefix.0).chain(delegated))
            .map(|prefix| prefix.trunc())
            .collect(),
        pool: wan.pool.iter().map(|prefix| prefix.0).collect(),
        route_faults: Default::default(),
        failure: None,
        over_quota: None,
    };
    for family in Family::ALL {
        let best = routes.iter().copied().find(|route| route.family == family);
        let route = best.filter(|route| route.encapsulation.is_none());
        let configured = (wan.gateways.iter().copied()).find(|gw| Family::of(*gw) == family);
        let encapsulation = best.and_then(|route| route.encapsulation.as_ref());
        link.route_faults[family as usize] = encapsulation.filter(|_| configured.is_none()).map(|kind| {
            format!(
                "its default route has `encap {kind}`, which synrace cannot apply; make a tunnel \
                 device the link, or set `gateways` to send without it"
            )
        });
        link.sources[family as usize] = sources(&link, family, route, network, site);
        link.mtu = (route.and_then(|route| route.mtu)).map_or(link.mtu, |mtu| mtu.min(link.mtu));
        link.uplinks[family as usize] = Uplink {
            address: link.sources[family as usize].best,
            gateway: configured.or(route.and_then(|route| route.gateway)),
            metric: (route.map(|route| route.metric)).or(configured.map(|_| u32::MAX)),
        };
    }
    link
}

/// A link that has only a delegated prefix borrows one of the router's addresses from it.
fn sources(
    link: &Link,
    family: Family,
    route: Option<&DefaultRoute>,
    network: &Network,
    site: &Site,
) -> Sources {
    let Some(interface) = &link.interface else {
        return Sources::default();
    };
    let candidates: Vec<_> = (network.addresses.iter())
        .filter(|address| Family::of(address.ip()) == family)
        .filter(|address| address.ifindex == interface.index || link.is_delegated(address.ip()))
        .collect();
    let (slot, family) = (link.slot, family as usize);
    let stored = (
        &site.links[slot].uplinks[family],
        &site.sources[family][slot],
    );
    Sources::choose(&candidates, interface.index, route, stored)
}

#[cfg(test)]
mod tests {
    use synrace_net::example::{address, network};

    use super::*;

    fn links(network: &Network) -> Vec<Link> {
        discover(&Config::default(), network, &Site::default())
    }

    #[test]
    fn every_interface_with_a_default_route_is_a_link() {
        let mut network = network(3);
        network.default_routes.remove(1);
        let links = links(&network);
        let names: Vec<_> = links.iter().map(|link| &link.name).collect();
        assert_eq!(names, ["wan3", "wan1"]);
        assert_eq!(links[0].obstacle(Family::V4), None);
        assert_eq!(links[0].obstacle(Family::V6), Some("no address"));
    }

    #[test]
    fn a_link_that_a_rule_names_may_have_no_route_yet() {
        let mut network = network(2);
        network.default_routes.remove(0);
        let config = Config::parse("[[rule]]\nvia = ['wan1']").unwrap();
        check_names(&config, &network, &Site::default()).unwrap();
        assert_eq!(discover(&config, &network, &Site::default()).len(), 2);
    }

    #[test]
    fn none_or_too_many_are_refused() {
        let check = |count| check_names(&Config::default(), &network(count), &Site::default());
        assert!(check(0).unwrap_err().to_string().contains("--wan"));
        assert!(check(8).is_ok());
        assert!(check(9).unwrap_err().to_string().contains("at most 8"));
    }

    #[test]
    fn the_source_is_the_address_that_the_gateway_serves() {
        let mut network = network(1);
        network.addresses.insert(0, address(1, "192.0.2.9/24"));
        let source = links(&network)[0].uplink(Family::V4).address;
        assert_eq!(source, Some([198, 18, 1, 2].into()));
    }

    #[test]
    fn a_link_with_only_a_delegated_prefix_borrows_an_address() {
        let mut network = network(1);
        network.addresses.push(address(7, "2001:db8:1:5::1/64"));
        network.default_routes.push(DefaultRoute {
            family: Family::V6,
            gateway: "fe80::1".parse().ok(),
            only_from: "2001:db8:1::/56".parse().ok(),
            ..network.default_routes[0].clone()
        });
        let source = links(&network)[0].uplink(Family::V6).address;
        assert_eq!(source, "2001:db8:1:5::1".parse().ok());
    }
}
