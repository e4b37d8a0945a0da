//! The rules that put our table in place of main's default routes, and nothing else:
//!
//! ```text
//! oif wan1 goto MAIN                   a socket bound to a link, once for each link
//! from 192.0.2.0/24 goto MAIN          a `bypass` rule, or another exit's address
//! lookup main suppress_prefixlength 0  any more specific route
//! lookup 9747
//! ```

use std::ops::RangeInclusive;

use ipnet::IpNet;
use netlink_packet_route::IpProtocol;
use netlink_packet_route::rule::{
    RuleAction, RuleAttribute, RuleFlags, RuleMessage, RulePortRange,
};
use synrace_common::Family;
use synrace_core::names::{ALL_LINKS_TABLE, ROUTING_TABLE};
use synrace_core::selectors::Selector;
use synrace_net::MAIN_TABLE;

use super::message::{matching_all, with};
use crate::install::reverse_path::{Checks, Spread};

/// The name of no interface.
const NOWHERE: &str = "synrace-none";

/// What is not to be steered, or not by our usual table.
#[derive(Default)]
pub struct Exceptions<'a> {
    /// Sockets bound to these.
    pub wans: Vec<&'a str>,
    /// What the first of these that matches says to bypass.
    pub selectors: Vec<Selector>,
    pub reverse_path: Checks,
}

/// For the place just ahead of a rule that looks up main, at the next priority.
pub fn rules(family: Family, priority: u32, exceptions: &Exceptions) -> Vec<RuleMessage> {
    use RuleAttribute::{Goto, Iifname, Oifname, SuppressPrefixLen, Table};
    let everything = matching_all(family, priority);
    let look_up = |matching: &_, attributes: &[_]| with(matching, RuleAction::ToTable, attributes);
    let skip = |matching: &_| with(matching, RuleAction::Goto, &[Goto(priority + 1)]);
    let steer = |matching: &RuleMessage| {
        let mut specific = look_up(matching, &[Table(MAIN_TABLE), SuppressPrefixLen(0)]);
        if *matching == everything {
            // `wg-quick down` deletes every rule that reads like its own.
            specific.header.flags = RuleFlags::Invert;
            specific.attributes.push(Iifname(NOWHERE.into()));
        }
        let spread = match exceptions.reverse_path.spread(family) {
            Spread::Nothing => None,
            Spread::OwnLookups if *matching == everything => Some(look_up(
                matching,
                &[Table(ALL_LINKS_TABLE), Iifname("lo".into())],
            )),
            _ => Some(look_up(matching, &[Table(ALL_LINKS_TABLE)])),
        };
        let ours = look_up(matching, &[Table(ROUTING_TABLE)]);
        [Some(specific), spread, Some(ours)].into_iter().flatten()
    };
    let mut rules = Vec::new();
    for wan in &exceptions.wans {
        let mut bound = skip(&everything);
        bound.attributes.push(Oifname((*wan).to_owned()));
        rules.push(bound);
    }
    for selector in exceptions.selectors.iter().filter(|s| s.family == family) {
        let matching = narrowed(everything.clone(), selector);
        if selector.bypasses {
            rules.push(skip(&matching));
        } else {
            rules.extend(steer(&matching));
        }
    }
    rules.extend(steer(&everything));
    rules
}

fn narrowed(mut rule: RuleMessage, selector: &Selector) -> RuleMessage {
    use RuleAttribute::{Destination, DestinationPortRange, FwMark, FwMask, Iifname, Source};
    let attributes = &mut rule.attributes;
    let is_narrower = |net: &IpNet| net.prefix_len() > 0;
    if let Some(net) = selector.source.filter(is_narrower) {
        rule.header.src_len = net.prefix_len();
        attributes.push(Source(net.network()));
    }
    if let Some(net) = selector.destination.filter(is_narrower) {
        rule.header.dst_len = net.prefix_len();
        attributes.push(Destination(net.network()));
    }
    if let Some(mark) = selector.mark {
        // The kernel does not report a mark of 0.
        attributes.extend((mark.value != 0).then_some(FwMark(mark.value)));
        attributes.push(FwMask(mark.mask));
    }
    attributes.extend(selector.lan.clone().map(Iifname));
    let protocol = selector.protocol.map(IpProtocol::from);
    attributes.extend(protocol.map(RuleAttribute::IpProtocol));
    for (ports, attribute) in selector
        .ports
        .iter()
        .zip([RuleAttribute::SourcePortRange, DestinationPortRange])
    {
        let range = ports.clone().map(RangeInclusive::into_inner);
        attributes.extend(range.map(|(start, end)| attribute(RulePortRange { start, end })));
    }
    rule
}
