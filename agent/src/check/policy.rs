//! Finds the routing rules and the qdiscs of the user's that cannot keep their meaning.

use synrace_common::Family;

use super::finding::{Finding, Severity};
use super::router::Router;
use crate::install::ip_rules;

pub fn examine(router: Router) -> Vec<Finding> {
    let mut findings: Vec<_> = blind_qdiscs(router).collect();
    for family in Family::ALL {
        findings.extend(unmirrored_rules(router, family));
    }
    findings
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
