//! A rule of the user's that looks up main ahead of ours would find main's default route, dead or not.
//! Its mirror has the same conditions, comes just before it, and jumps to our rules.
//!
//! A mirror names no table, so a daemon that deletes its own rule by its table never gets ours.

use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use synrace_common::Family;
use synrace_net::{MAIN_TABLE, Network};

use super::message::{is_condition, is_ours, matching_all, priority_of, tag_of, with};

/// A rule that would take main's default route.
pub struct Shortcut<'a> {
    rule: &'a RuleMessage,
    pub priority: u32,
    /// A rule can only be added behind the others of its priority, so it must be the first of those.
    pub has_room_ahead: bool,
}

fn looks_up_main(rule: &RuleMessage) -> bool {
    rule.header.action == RuleAction::ToTable
        && rule.attributes.contains(&RuleAttribute::Table(MAIN_TABLE))
}

fn suppresses_routes(rule: &RuleMessage) -> bool {
    let by_length = |attribute: &_| matches!(attribute, RuleAttribute::SuppressPrefixLen(0..=128));
    tag_of(rule).is_some() || rule.attributes.iter().any(by_length)
}

/// Those of `present`, which are one family's rules in the kernel's order, up to the priority `last`.
pub fn shortcuts<'a>(
    family: Family,
    present: &'a [RuleMessage],
    network: &Network,
    last: u32,
) -> Vec<Shortcut<'a>> {
    // Otherwise the lookup fails on purpose, and leads on to the user's own tables.
    let main_has_default = (network.default_routes.iter())
        .any(|route| (route.family, route.table, route.only_from) == (family, MAIN_TABLE, None));
    let theirs: Vec<_> = present.iter().filter(|rule| !is_ours(rule)).collect();
    let mut found = Vec::new();
    for peers in theirs.chunk_by(|a, b| priority_of(a) == priority_of(b)) {
        let priority = priority_of(peers[0]);
        let mut has_room_ahead = priority > 0;
        for rule in peers
            .iter()
            .filter(|_| main_has_default && priority <= last)
        {
            if !looks_up_main(rule) {
                has_room_ahead = false;
            } else if !suppresses_routes(rule) {
                found.push(Shortcut {
                    rule,
                    priority,
                    has_room_ahead,
                });
            }
        }
    }
    found
}

impl Shortcut<'_> {
    pub fn mirror(&self, family: Family, target: u32) -> Option<RuleMessage> {
        let mut matching = matching_all(family, self.has_room_ahead.then(|| self.priority - 1)?);
        let (own, theirs) = (&mut matching.header, &self.rule.header);
        (own.src_len, own.dst_len, own.tos) = (theirs.src_len, theirs.dst_len, theirs.tos);
        own.flags = theirs.flags & RuleFlags::Invert;
        let conditions = self.rule.attributes.iter().filter(|a| is_condition(a));
        matching.attributes.extend(conditions.cloned());
        let jump = [RuleAttribute::Goto(target)];
        Some(with(&matching, RuleAction::Goto, &jump))
    }
}
