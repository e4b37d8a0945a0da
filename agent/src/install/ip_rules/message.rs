//! Builds, reads and compares the kernel's form of a rule.

use netlink_packet_core::Nla;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use synrace_common::Family;
use synrace_linux::network::{PROTOCOL, address_family};

/// `FRA_SPORT_MASK` and `FRA_DPORT_MASK`, which newer kernels report for a single port.
const PORT_MASKS: [u16; 2] = [28, 29];

pub fn matching_all(family: Family, priority: u32) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = address_family(family);
    rule.attributes = vec![
        RuleAttribute::Priority(priority),
        RuleAttribute::Protocol(PROTOCOL),
    ];
    rule
}

pub fn with(matching: &RuleMessage, action: RuleAction, more: &[RuleAttribute]) -> RuleMessage {
    let mut rule = matching.clone();
    rule.header.action = action;
    rule.attributes.extend_from_slice(more);
    rule
}

/// Whether it says which packets the rule is for.
pub fn is_condition(attribute: &RuleAttribute) -> bool {
    use RuleAttribute::{Goto, Priority, Protocol, Realm};
    use RuleAttribute::{SuppressIfGroup, SuppressPrefixLen, Table};
    !matches!(
        attribute,
        Goto(_)
            | Priority(_)
            | Protocol(_)
            | Realm(_)
            | SuppressIfGroup(_)
            | SuppressPrefixLen(_)
            | Table(_)
    )
}

/// The kernel reports some attributes that were not given, and leaves out a priority of 0.
pub fn is_same(present: &RuleMessage, wanted: &RuleMessage) -> bool {
    let shape = |rule: &RuleMessage| {
        let conditions = (rule.attributes.iter())
            .filter(|attribute| is_condition(attribute) && !PORT_MASKS.contains(&attribute.kind()));
        let header = &rule.header;
        let selection = (header.src_len, header.dst_len, header.tos);
        let inversion = header.flags & RuleFlags::Invert;
        (selection, inversion, header.action, conditions.count())
    };
    let is_present = |attribute: &RuleAttribute| {
        *attribute == RuleAttribute::Priority(0) || present.attributes.contains(attribute)
    };
    shape(present) == shape(wanted) && wanted.attributes.iter().all(is_present)
}

pub fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
}

pub fn priority_of(rule: &RuleMessage) -> u32 {
    let priority = (rule.attributes.iter()).find_map(|attribute| match attribute {
        RuleAttribute::Priority(priority) => Some(*priority),
        _ => None,
    });
    priority.unwrap_or(0)
}

pub fn tag_of(rule: &RuleMessage) -> Option<u32> {
    (rule.attributes.iter()).find_map(|attribute| match attribute {
        RuleAttribute::SuppressIfGroup(tag) => Some(*tag),
        _ => None,
    })
}
