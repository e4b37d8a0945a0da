//! Builds, reads and compares the kernel's form of a rule.

use std::ops::Range;

use netlink_packet_core::Nla;
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use synrace_common::Family;
use synrace_linux::network::{PROTOCOL, address_family};

/// A deletion takes the first rule that has all the attributes given, which may be an earlier and
/// narrower one. So each rule is tagged, with a `suppress_ifgroup` that no interface is in.
pub const TAGS: Range<u32> = 974_700_000..974_800_000;

/// Whenever systemd-networkd configures a link, it deletes every foreign rule but the kernel's. So
/// the rules pass for the kernel's, and their tags mark them as ours. The routes must not do the
/// same: networkd deletes the made-up hop's neighbour entry too, and they would then lead nowhere.
const SPARED_PROTOCOL: RouteProtocol = RouteProtocol::Kernel;

/// `FRA_SPORT_MASK` and `FRA_DPORT_MASK`, which newer kernels report for a single port.
const PORT_MASKS: [u16; 2] = [28, 29];

pub fn matching_all(family: Family, priority: u32) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = address_family(family);
    rule.attributes = vec![
        RuleAttribute::Priority(priority),
        RuleAttribute::Protocol(SPARED_PROTOCOL),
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

/// The rules of 0.1.0 have our own protocol.
pub fn is_ours(rule: &RuleMessage) -> bool {
    tag_of(rule).is_some_and(|tag| TAGS.contains(&tag))
        || rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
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
