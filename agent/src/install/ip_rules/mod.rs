//! Keeps our policy rules in their places among the user's:
//!
//! ```text
//!  5209: fwmark 0x61000000/0xff000000 lookup 9749   for `reverse_path`, ahead of all others
//!  5209: fwmark 0x80000/0xff0000 goto 97470         one of the `mirrors`
//!  5210: fwmark 0x80000/0xff0000 lookup main        (a VPN daemon's)
//! 32765: the `steering` rules                       after every rule of the user's
//! 32766: lookup main                                (the kernel's)
//! 97470: the `steering` rules again                 as the user may have rules at 32765 too
//! 97471: lookup main
//! ```
//!
//! The kernel applies the rules of one priority in the order they were added. So a new set goes in
//! behind the old one, which is then deleted from its end. At each step a packet is decided either
//! by the same old rule as before or by the whole new set.

mod message;
mod mirrors;
mod steering;

use std::collections::{BTreeMap, HashSet};
use std::io;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use synrace_common::Family;
use synrace_linux::netlink::{Netlink, tolerate};
use synrace_linux::network::address_family;
use synrace_net::{MAIN_TABLE, Network};

use message::{TAGS, is_ours, is_same, matching_all, priority_of, tag_of, with};
pub use steering::Exceptions;

const PRIORITY: u32 = 32765;
const MIRRORED_PRIORITY: u32 = 97470;

pub fn ensure(
    netlink: &mut Netlink,
    network: &Network,
    family: Family,
    exceptions: &Exceptions,
) -> io::Result<()> {
    let present = read(netlink, family)?;
    let mut by_priority = BTreeMap::<_, Vec<_>>::new();
    for rule in wanted(family, &present, network, exceptions) {
        by_priority
            .entry(priority_of(&rule))
            .or_default()
            .push(rule);
    }
    let taken: HashSet<_> = present.iter().filter_map(tag_of).collect();
    let mut free_tags = TAGS.filter(|tag| !taken.contains(tag));
    // From the end, so that a jump has its target from the first.
    for (priority, wanted) in by_priority.iter().rev() {
        let peers = present.iter().filter(|rule| priority_of(rule) == *priority);
        let ours: Vec<_> = peers.skip_while(|rule| !is_ours(rule)).collect();
        if ours.len() == wanted.len() && ours.iter().zip(wanted).all(|(a, b)| is_same(a, b)) {
            continue;
        }
        for (mut rule, tag) in wanted.iter().cloned().zip(&mut free_tags) {
            rule.attributes.push(RuleAttribute::SuppressIfGroup(tag));
            netlink.change(Rtnl::NewRule(rule), NLM_F_CREATE)?;
        }
        delete_ours(netlink, ours.into_iter())?;
    }
    let is_stale = |rule: &&RuleMessage| !by_priority.contains_key(&priority_of(rule));
    delete_ours(netlink, present.iter().filter(is_stale))
}

pub fn remove(netlink: &mut Netlink, family: Family) -> io::Result<()> {
    let present = read(netlink, family)?;
    delete_ours(netlink, present.iter())
}

/// The priorities of the user's rules that reach main's default route, and cannot have a mirror.
pub fn unmirrored(network: &Network, family: Family) -> io::Result<Vec<u32>> {
    let present = read(&mut Netlink::route()?, family)?;
    let shortcuts = mirrors::shortcuts(family, &present, network, PRIORITY).into_iter();
    let cramped = shortcuts.filter(|shortcut| !shortcut.has_room_ahead);
    Ok(cramped.map(|shortcut| shortcut.priority).collect())
}

fn wanted(
    family: Family,
    present: &[RuleMessage],
    network: &Network,
    exceptions: &Exceptions,
) -> Vec<RuleMessage> {
    use RuleAttribute::{FwMark, FwMask, Table};
    let look_up = |priority, attributes: &[_]| {
        with(
            &matching_all(family, priority),
            RuleAction::ToTable,
            attributes,
        )
    };
    // No earlier than need be, as `ip rule add` counts down from the first rule after priority 0.
    let theirs = present.iter().filter(|rule| !is_ours(rule));
    let front =
        (theirs.filter_map(|rule| priority_of(rule).checked_sub(1))).fold(PRIORITY, u32::min);
    let mut rules: Vec<_> = (exceptions.reverse_path.tables_by_mark(family))
        .map(|(mark, table)| {
            look_up(
                front,
                &[FwMark(mark.value), FwMask(mark.mask), Table(table)],
            )
        })
        .collect();
    let mirrors: Vec<_> = (mirrors::shortcuts(family, present, network, PRIORITY).iter())
        .filter_map(|shortcut| shortcut.mirror(family, MIRRORED_PRIORITY))
        .collect();
    if !mirrors.is_empty() {
        rules.extend(mirrors);
        rules.extend(steering::rules(family, MIRRORED_PRIORITY, exceptions));
        rules.push(look_up(MIRRORED_PRIORITY + 1, &[Table(MAIN_TABLE)]));
    }
    rules.extend(steering::rules(family, PRIORITY, exceptions));
    rules
}

fn read(netlink: &mut Netlink, family: Family) -> io::Result<Vec<RuleMessage>> {
    let request = Rtnl::GetRule(RuleMessage::default());
    netlink.dump(request, |message| match message {
        Rtnl::NewRule(rule) if rule.header.family == address_family(family) => Some(rule),
        _ => None,
    })
}

/// A jump goes before its target does, and each priority is emptied from its end.
fn delete_ours<'a>(
    netlink: &mut Netlink,
    rules: impl DoubleEndedIterator<Item = &'a RuleMessage>,
) -> io::Result<()> {
    let mut ours: Vec<_> = rules.rev().filter(|rule| is_ours(rule)).collect();
    ours.sort_by_key(|rule| priority_of(rule));
    for rule in ours {
        let outcome = netlink.change(Rtnl::DelRule(rule.clone()), 0);
        tolerate(outcome, &[libc::ENOENT])?;
    }
    Ok(())
}
