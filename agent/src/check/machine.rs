//! Diagnoses the links, the routes and the sysctls.

use ipnet::IpNet;
use itertools::Itertools;
use synrace_common::Family;
use synrace_core::links::Link;
use synrace_net::MAIN_TABLE;

use super::finding::{Finding, Severity};
use super::router::Router;

type Sysctls<'a> = &'a dyn Fn(&str) -> Option<u64>;

pub fn examine(router: Router, sysctl: Sysctls) -> Vec<Finding> {
    let mut findings: Vec<_> = router.links.iter().flat_map(obstacles).collect();
    findings.extend(forwarding(router, sysctl));
    findings.extend((router.links.iter()).filter_map(|link| ignored_advertisements(link, sysctl)));
    findings.extend(standby_in_use(router));
    findings.extend(other_exits(router));
    findings.extend(unowned_prefixes(router));
    findings.extend(conntrack(router, sysctl));
    findings
}

/// Never an error: the agent starts without a link, and takes it up when it works.
fn obstacles(link: &Link) -> Vec<Finding> {
    let name = &link.name;
    let hindrance = match &link.interface {
        None => Some("does not exist; start whatever creates it".into()),
        Some(interface) if !interface.is_up => {
            Some(format!("is down; run `ip link set {name} up`"))
        }
        Some(interface) if !interface.has_carrier => {
            Some("has no carrier; check its cable and modem".into())
        }
        Some(_) => None,
    };
    if let Some(hindrance) = hindrance {
        return vec![Severity::Warning.says(format!("the link {name} {hindrance}"))];
    }
    let works = Family::ALL.iter().any(|family| link.is_usable(*family));
    let judge = |family| {
        let uplink = link.uplink(family);
        let Some(obstacle) = link.obstacle(family) else {
            let address = uplink.address?;
            return Some(Severity::Ok.says(format!("{name} carries {family} as {address}")));
        };
        let text = format!("{name} carries no {family}: {obstacle}");
        Some(match (uplink.address, uplink.metric) {
            (None, None) if works => Severity::Ok.says(text),
            (None, None) => {
                Severity::Warning.says(text + "; give it one, or start its DHCP client")
            }
            _ => Severity::Warning.says(text),
        })
    };
    Family::ALL.into_iter().filter_map(judge).collect()
}

fn forwarding(router: Router, sysctl: Sysctls) -> Vec<Finding> {
    let switches = ["net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"];
    let is_off = |family: Family| sysctl(switches[family as usize]) == Some(0);
    let carried: Vec<_> = (Family::ALL.into_iter())
        .filter(|family| router.links.iter().any(|link| link.is_usable(*family)))
        .collect();
    // Without a LAN, this may be a host that races only its own connections.
    let severity = match !router.config.lan.is_empty() && carried.iter().all(|f| is_off(*f)) {
        true => Severity::Error,
        false => Severity::Warning,
    };
    (carried.into_iter().filter(|family| is_off(*family)))
        .map(|family| {
            let mut lines = match family {
                Family::V4 => Vec::new(),
                Family::V6 => (router.network.interfaces.iter())
                    .filter(|interface| {
                        interface.name != "lo" && !router.config.lan.contains(&interface.name)
                    })
                    .filter_map(|interface| keep_advertisements(&interface.name, sysctl))
                    .collect(),
            };
            let why = match lines.is_empty() {
                true => "",
                false => ", in this order, or the kernel deletes the advertised default routes",
            };
            lines.push(switches[family as usize].replace('/', ".") + "=1");
            let text = format!(
                "{family} forwarding is off, so no LAN gets through; set this with sysctl and in \
                 /etc/sysctl.d/{why}:"
            );
            severity.says(text).with(lines)
        })
        .collect()
}

/// The setting that an interface lacks to go on hearing router advertisements while it forwards.
fn keep_advertisements(interface: &str, sysctl: Sysctls) -> Option<String> {
    (sysctl(&format!("net/ipv6/conf/{interface}/accept_ra")) == Some(1))
        .then(|| format!("net.ipv6.conf.{}.accept_ra=2", interface.replace('.', "/")))
}

/// For a router on which forwarding has already cost a link its route.
fn ignored_advertisements(link: &Link, sysctl: Sysctls) -> Option<Finding> {
    let (name, uplink) = (&link.name, link.uplink(Family::V6));
    let forwards = sysctl(&format!("net/ipv6/conf/{name}/forwarding")) == Some(1);
    let setting = keep_advertisements(name, sysctl)?;
    (forwards && uplink.metric.is_none()).then(|| {
        let severity = uplink.address.map_or(Severity::Note, |_| Severity::Warning);
        severity.says(format!(
            "{name} has no IPv6 default route, and ignores router advertisements because it \
             forwards; if its provider sends them, set `{setting}` with sysctl, and in /etc/sysctl.d/"
        ))
    })
}

/// Tiers are by family, so that no destination is cut off.
fn standby_in_use(router: Router) -> Vec<Finding> {
    let best_tier = |family| {
        let usable = router.links.iter().filter(|link| link.is_usable(family));
        usable.map(|link| link.tier).min()
    };
    let judge = |(family, other): (Family, Family)| {
        let tier =
            best_tier(family).filter(|tier| best_tier(other).is_some_and(|best| best < *tier))?;
        let link =
            (router.links.iter()).find(|link| link.tier == tier && link.is_usable(family))?;
        Some(Severity::Warning.says(format!(
            "no better link has {family}, so {} carries all of it instead of standing by; turn \
             {family} off on that link, or on the LAN",
            link.name
        )))
    };
    let pairs = [(Family::V4, Family::V6), (Family::V6, Family::V4)];
    pairs.into_iter().filter_map(judge).collect()
}

fn other_exits(router: Router) -> impl Iterator<Item = Finding> {
    let routes = &router.network.default_routes;
    (router.network.interfaces.iter())
        .filter(move |i| i.name != "lo" && router.links.iter().all(|link| link.name != i.name))
        .filter(|i| (routes.iter()).any(|r| r.table == MAIN_TABLE && r.ifindex == i.index))
        .map(|interface| {
            let text = format!(
                "{} has a default route but is not a link, so synrace's routes take its place; \
                 give it an `ip rule` of its own if it is a VPN, or make it a link:",
                interface.name
            );
            let key = format!("interface = {:?}", interface.name);
            (Severity::Warning.says(text)).with(vec!["[[wan]]".into(), key])
        })
}

fn unowned_prefixes(router: Router) -> Vec<Finding> {
    let Router { links, network, .. } = router;
    if !links.iter().any(|link| link.is_usable(Family::V6)) {
        return Vec::new();
    }
    let is_public = |net: &IpNet| matches!(net, IpNet::V6(v6) if v6.addr().octets()[0] >> 5 == 1);
    let is_owned = |net: &IpNet| (links.iter().flat_map(|l| &l.prefixes)).any(|p| p.contains(net));
    let mut findings = Vec::new();
    for lan in (router.config.lan.iter()).filter_map(|name| network.interface(name)) {
        let addresses = network.addresses.iter().filter(|a| a.ifindex == lan.index);
        let nets = addresses.map(|a| a.net.trunc()).sorted().dedup();
        for net in nets.filter(|net| is_public(net) && !is_owned(net)) {
            let text = format!(
                "no link owns {net} on {}, so it is translated on every link; add this to the \
                 [[wan]] whose provider delegated it:",
                lan.name
            );
            findings
                .push((Severity::Warning.says(text)).with(vec![format!("prefixes = [\"{net}\"]")]));
        }
    }
    findings
}

fn conntrack(router: Router, sysctl: Sysctls) -> Vec<Finding> {
    let (flows, udp) = (router.config.max_flows, router.config.timeouts.udp);
    let below = |name: &str, wanted: u32| {
        sysctl(&format!("net/netfilter/{name}")).filter(|value| (1..wanted.into()).contains(value))
    };
    let mut findings = Vec::new();
    if let Some(most) = below("nf_conntrack_max", flows) {
        findings.push(Severity::Warning.says(format!(
            "conntrack holds {most} flows, fewer than max_flows; set \
             `net.netfilter.nf_conntrack_max={flows}` with sysctl, or lower max_flows"
        )));
    }
    for name in [
        "nf_conntrack_udp_timeout",
        "nf_conntrack_udp_timeout_stream",
    ] {
        findings.extend(below(name, udp).map(|seconds| {
            Severity::Note.says(format!(
                "conntrack forgets an idle UDP flow after {seconds} s and synrace after {udp} s; \
                 if the firewall drops late replies, set `net.netfilter.{name}={udp}` with sysctl"
            ))
        }));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use synrace_core::config::{Config, Wan};
    use synrace_core::links;
    use synrace_net::Network;
    use synrace_net::example::network;

    fn complaints(config: &Config, network: &Network, sysctls: &[(&str, u64)]) -> String {
        let links = &links::discover(config, network, &Default::default());
        let router = Router {
            config,
            network,
            links,
        };
        let sysctl = |name: &str| Some(sysctls.iter().find(|(end, _)| name.ends_with(end))?.1);
        let mut findings = examine(router, &sysctl);
        findings.retain(|finding| finding.severity != Severity::Ok);
        findings.iter().map(Finding::to_string).collect()
    }

    #[test]
    fn a_family_that_no_link_has_is_no_concern() {
        let sysctls = [("ip_forward", 1), ("all/forwarding", 0)];
        assert_eq!(complaints(&Config::default(), &network(2), &sysctls), "");
    }

    #[test]
    fn forwarding_is_a_must_only_with_a_lan() {
        let mut config = Config::default();
        let off = [("ip_forward", 0)];
        assert!(complaints(&config, &network(2), &off).starts_with("warning:"));
        config.lan = vec!["lan".into()];
        assert!(complaints(&config, &network(2), &off).starts_with("error:"));
    }

    #[test]
    fn conntrack_must_hold_as_much_as_we_do() {
        let with = |name, value| complaints(&Config::default(), &network(2), &[(name, value)]);
        assert!(with("conntrack_max", 65_536).contains("nf_conntrack_max=250000"));
        assert_eq!(with("conntrack_max", 250_000), "");
        assert!(with("udp_timeout_stream", 120).starts_with("note:"));
    }

    #[test]
    fn a_default_route_outside_the_links_is_pointed_out() {
        let config = Config {
            wan: vec![Wan::named("wan1")],
            ..Config::default()
        };
        assert!(complaints(&config, &network(2), &[]).contains("interface = \"wan2\""));
    }
}
