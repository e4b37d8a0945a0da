//! Relates a firewall rule's conditions to `[[rule]]`s.

use ipnet::IpNet;
use itertools::chain;
use synrace_core::config::{Protocol, Rule, Via};
use synrace_core::selection::{Field, Selection};
use synrace_linux::ruleset::Traffic;

use crate::check::router::Router;

pub fn via_links(traffic: Traffic, links: &[&str]) -> Vec<String> {
    let action = vec![format!("via = {links:?}"), "fallback = \"drop\"".into()];
    snippet(traffic, action)
}

pub fn bypass(traffic: Traffic) -> Vec<String> {
    snippet(traffic, vec!["via = \"bypass\"".into()])
}

pub fn no_fast_path(traffic: Traffic) -> Vec<String> {
    snippet(traffic, vec!["fast_path = false".into()])
}

fn snippet(traffic: Traffic, action: Vec<String>) -> Vec<String> {
    let conditions = [
        Some("[[rule]]".into()),
        traffic.source.map(|net| format!("source = \"{net}\"")),
        (traffic.destination).map(|net| format!("destination = \"{net}\"")),
        (traffic.protocol).map(|number| format!("protocol = \"{}\"", Protocol::of(number))),
        traffic.port.map(|port| format!("port = {port}")),
    ];
    let caveat = (traffic.is_narrower)
        .then(|| "# The firewall's rule has further conditions: narrow this one to suit.".into());
    chain!(conditions.into_iter().flatten(), action, caveat).collect()
}

/// The kernel routes it as it did before, so the firewall sees the truth.
pub fn is_left_alone(router: Router, traffic: Traffic) -> bool {
    let first_rule = (router.config.rule.iter()).find(|rule| covers(rule, traffic));
    is_on_link(router, traffic.destination)
        || first_rule.is_some_and(|rule| rule.via == Via::Bypass)
}

pub fn is_on_link(router: Router, addresses: Option<IpNet>) -> bool {
    addresses.is_some_and(|net| {
        net.addr().is_multicast() || (router.network.addresses.iter()).any(|a| a.net.contains(&net))
    })
}

pub fn covers(rule: &Rule, traffic: Traffic) -> bool {
    let flows = (Selection::default().within(Field::Source, traffic.source.map(|net| vec![net])))
        .within(Field::Destination, traffic.destination.map(|net| vec![net]))
        .with(Field::Protocol, traffic.protocol)
        .with(Field::Port, traffic.port);
    rule.selection.covers(&flows)
}

/// It singles out no host and no service.
pub fn is_whole_lan(router: Router, traffic: Traffic) -> bool {
    let spans_a_subnet =
        |net: IpNet| (router.network.addresses.iter()).any(|a| net.contains(&a.net));
    traffic.source.is_none_or(spans_a_subnet)
        && (traffic.destination, traffic.protocol) == (None, None)
        && !traffic.is_narrower
}
