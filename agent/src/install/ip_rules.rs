//! The policy rules that put our table in place of main's default routes, and nothing else:
//!
//! ```text
//! 32765: oif wan1 goto 32766                  a socket bound to a link, once for each link
//! 32765: from 192.0.2.0/24 goto 32766         a `bypass` rule, or another exit's address
//! 32765: lookup main suppress_prefixlength 0  any more specific route
//! 32765: lookup 9747
//! ```
//!
//! They come last before main's own rule, so that every rule of the user's is asked first.
//!
//! The kernel applies the rules of one priority in the order they were added. So a new set goes in
//! behind the old one, which is then deleted from its end. At each step a packet is decided either
//! by the same old rule as before or by the whole new set.

use std::collections::HashSet;
use std::io;

use ipnet::IpNet;
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::IpProtocol;
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use synrace_common::Family;
use synrace_core::names::ROUTING_TABLE;
use synrace_core::routes::Selector;
use synrace_linux::netlink::{Netlink, tolerate};
use synrace_linux::network::{PROTOCOL, address_family};
use synrace_net::MAIN_TABLE;

const PRIORITY: u32 = 32765;
const MAIN_PRIORITY: u32 = 32766;

/// A deletion takes the first rule that has all the attributes given, which may be an earlier and
/// narrower one. So each rule is tagged, with a `suppress_ifgroup` that no interface is in.
const FIRST_TAG: u32 = 974_700_000;

/// What is not to be steered.
#[derive(Default)]
pub struct Exceptions<'a> {
    /// Sockets bound to these.
    pub wans: Vec<&'a str>,
    /// What the first of these that matches says to bypass.
    pub selectors: Vec<Selector>,
}

pub fn ensure(netlink: &mut Netlink, family: Family, exceptions: &Exceptions) -> io::Result<()> {
    let wanted = wanted(family, exceptions);
    let present = at_our_priority(netlink, family)?;
    let ours = present.iter().skip_while(|rule| !is_ours(rule));
    if ours.clone().count() == wanted.len() && ours.zip(&wanted).all(|(a, b)| is_same(a, b)) {
        return Ok(());
    }
    let taken: HashSet<_> = present.iter().filter_map(tag_of).collect();
    let free_tags = (FIRST_TAG..).filter(|tag| !taken.contains(tag));
    for (mut rule, tag) in wanted.into_iter().zip(free_tags) {
        rule.attributes.push(RuleAttribute::SuppressIfGroup(tag));
        netlink.change(Rtnl::NewRule(rule), NLM_F_CREATE)?;
    }
    delete_ours(netlink, present)
}

pub fn remove(netlink: &mut Netlink, family: Family) -> io::Result<()> {
    let present = at_our_priority(netlink, family)?;
    delete_ours(netlink, present)
}

fn wanted(family: Family, exceptions: &Exceptions) -> Vec<RuleMessage> {
    use RuleAction::ToTable;
    use RuleAttribute::{Goto, Oifname, Priority, Protocol, SuppressPrefixLen, Table};
    let mut everything = RuleMessage::default();
    everything.header.family = address_family(family);
    everything.attributes = vec![Priority(PRIORITY), Protocol(PROTOCOL)];
    let with = |matching: &RuleMessage, action, attributes: &[RuleAttribute]| {
        let mut rule = matching.clone();
        rule.header.action = action;
        rule.attributes.extend_from_slice(attributes);
        rule
    };
    let specific_routes = [Table(MAIN_TABLE), SuppressPrefixLen(0)];
    let steer = |matching: &RuleMessage| {
        [
            with(matching, ToTable, &specific_routes),
            with(matching, ToTable, &[Table(ROUTING_TABLE)]),
        ]
    };
    let bound = |wan: &&str| [Oifname((*wan).to_owned()), Goto(MAIN_PRIORITY)];
    let mut rules: Vec<_> = (exceptions.wans.iter())
        .map(|wan| with(&everything, RuleAction::Goto, &bound(wan)))
        .collect();
    for selector in exceptions.selectors.iter().filter(|s| s.family == family) {
        let matching = narrowed(everything.clone(), selector);
        if selector.bypasses {
            rules.push(with(&matching, RuleAction::Goto, &[Goto(MAIN_PRIORITY)]));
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
    if let Some(ports) = &selector.ports {
        // The kernel refuses a range that takes in the last port.
        let [start, end] = [*ports.start(), *ports.end()].map(|port| port.min(u16::MAX - 1));
        attributes.push(DestinationPortRange(RulePortRange { start, end }));
    }
    rule
}

/// The kernel reports some attributes that were not given, so only the ones we use are compared.
fn is_same(present: &RuleMessage, wanted: &RuleMessage) -> bool {
    use RuleAttribute::{DestinationPortRange, FwMark, FwMask, Iifname, IpProtocol};
    let shape = |rule: &RuleMessage| {
        let narrowing = rule.attributes.iter().filter(|a| {
            matches!(
                a,
                IpProtocol(_) | DestinationPortRange(_) | FwMark(_) | FwMask(_) | Iifname(_)
            )
        });
        (rule.header.src_len, rule.header.dst_len, narrowing.count())
    };
    shape(present) == shape(wanted)
        && (wanted.attributes.iter()).all(|attribute| present.attributes.contains(attribute))
}

fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
}

fn tag_of(rule: &RuleMessage) -> Option<u32> {
    (rule.attributes.iter()).find_map(|attribute| match attribute {
        RuleAttribute::SuppressIfGroup(tag) => Some(*tag),
        _ => None,
    })
}

fn at_our_priority(netlink: &mut Netlink, family: Family) -> io::Result<Vec<RuleMessage>> {
    let priority = RuleAttribute::Priority(PRIORITY);
    let request = Rtnl::GetRule(RuleMessage::default());
    let is_wanted = |rule: &RuleMessage| {
        rule.header.family == address_family(family) && rule.attributes.contains(&priority)
    };
    netlink.dump(request, |message| match message {
        Rtnl::NewRule(rule) if is_wanted(&rule) => Some(rule),
        _ => None,
    })
}

fn delete_ours(netlink: &mut Netlink, rules: Vec<RuleMessage>) -> io::Result<()> {
    for rule in rules.into_iter().rev().filter(is_ours) {
        tolerate(netlink.change(Rtnl::DelRule(rule), 0), &[libc::ENOENT])?;
    }
    Ok(())
}
