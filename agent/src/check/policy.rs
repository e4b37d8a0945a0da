//! Finds the routing rules and the qdiscs of the user's that cannot keep their meaning.

use std::net::IpAddr;

use synrace_linux::netlink::Netlink;
use synrace_linux::route_lookup::Lookup;
use synrace_net::{Family, MAIN_TABLE};

use super::finding::{Finding, Severity};
use super::router::Router;
use crate::install::ip_rules;

pub fn examine(router: Router) -> Vec<Finding> {
    let mut findings: Vec<_> = blind_qdiscs(router).collect();
    for family in Family::ALL {
        findings.extend(unmirrored_rules(router, family));
        findings.extend(overriding_route(router, family));
    }
    findings
}

/// Such as the two halves that OpenVPN's `redirect-gateway def1` adds.
fn overriding_route(router: Router, family: Family) -> Option<Finding> {
    let examples: [IpAddr; 2] = [
        [192, 0, 2, 1].into(),
        [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into(),
    ];
    let route = Lookup::to(examples[family as usize])
        .ask(&mut Netlink::route().ok()?)
        .ok()?;
    let exit = (router.network.interfaces.iter()).find(|one| one.index == route.ifindex)?;
    (route.table == MAIN_TABLE && (1..=4).contains(&route.prefix.prefix_len())).then(|| {
        Severity::Warning.says(format!(
            "the route to {} by {} overrides the default route, so that traffic is not raced and does not \
             fail over; if a VPN has added it, put the VPN's default route in a table of its own, behind an `ip rule`",
            route.prefix, exit.name
        ))
    })
}

fn unmirrored_rules(router: Router, family: Family) -> Vec<Finding> {
    let judge = |priority| {
        Severity::Warning.says(format!(
            "the {family} `ip rule` at priority {priority} that looks up main shares its priority \
             with an earlier rule, so its traffic takes main's default route and never fails over; \
             give it a priority of its own"
        ))
    };
    match ip_rules::unmirrored(router.network, family) {
        Ok(priorities) => priorities.into_iter().map(judge).collect(),
        Err(error) => vec![Severity::Warning.says(format!(
            "cannot read the {family} routing rules ({error}); the kernel needs policy routing"
        ))],
    }
}

fn blind_qdiscs(router: Router<'_>) -> impl Iterator<Item = Finding> {
    let links = router.links.iter().filter_map(|l| l.interface.as_ref());
    links
        .filter(|link| router.config.skip_netfilter && link.has_qdisc_that_asks_conntrack())
        .map(|link| {
            Severity::Warning.says(format!(
                "CAKE's `nat` on {} finds the LAN hosts in conntrack, which skip_netfilter goes \
                 past, so uploads are no longer shared fairly between hosts; turn skip_netfilter off",
                link.name
            ))
        })
}
