//! Tells a change to the rules from one to a set whose elements nobody has read.

use std::collections::BTreeSet;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_netfilter::NetfilterMessage;
use netlink_packet_netfilter::nftables::{NfTablesMessage as Nft, SetElementList};

use crate::attributes::attribute;
use crate::netlink::messages_in;
use crate::nftables::nftables_part;

/// Whether a ruleset for which `sets_read` were read is outdated by these notifications. A resolver
/// may add an address to some other set for every query.
pub fn outdates(datagram: &[u8], sets_read: &BTreeSet<String>) -> bool {
    let mut harmless = 0;
    for message in messages_in::<NetfilterMessage>(datagram) {
        let NetlinkPayload::InnerMessage(inner) = message.payload else {
            return true;
        };
        let is_harmless = match nftables_part(inner) {
            Some(Nft::NewGen(_)) => true,
            Some(Nft::NewSetElement(change) | Nft::DeleteSetElement(change)) => {
                attribute!(change.attributes, SetElementList::Set)
                    .is_some_and(|name| !sets_read.contains(name))
            }
            _ => false,
        };
        harmless += usize::from(is_harmless) * message.header.length.next_multiple_of(4) as usize;
    }
    // What could not be decoded might be anything.
    harmless < datagram.len()
}
