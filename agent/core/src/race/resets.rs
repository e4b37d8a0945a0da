//! Turns resets into packets, in a batch for each link and family.

use std::mem;
use std::net::SocketAddr;
use std::slice::Chunks;

use synrace_common::{Address, Connection, Family, FlowKey, LinkSet, MAX_LINKS};

use crate::packets::write_reset;
use crate::snapshot::Verdicts;

/// An IP and a TCP header, by family.
const RESET_BYTES: [usize; 2] = [20 + 20, 40 + 20];

/// The RSTs to send to one connection's server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resets {
    pub links: LinkSet,
    key: FlowKey,
    sequence: u32,
    lan_address: Address,
    /// The links on which the connection kept the LAN's address.
    owners: LinkSet,
    label: u16,
}

impl Resets {
    /// A server that has seen only the SYN expects exactly the next sequence number.
    pub fn withdrawing_syn(connection: &Connection, links: LinkSet) -> Self {
        Self {
            links,
            key: connection.id.key,
            sequence: connection.id.client_isn.wrapping_add(1),
            lan_address: connection.lan_address,
            owners: connection.owners,
            label: connection.label,
        }
    }

    pub fn ending(connection: &Connection) -> Self {
        Self {
            sequence: connection.acks[1],
            ..Self::withdrawing_syn(connection, LinkSet::of(connection.link))
        }
    }
}

#[derive(Default)]
pub struct ResetQueue {
    /// Packets end to end, by family and link.
    batches: [[Vec<u8>; MAX_LINKS]; 2],
    has_any: bool,
    pub failed: u64,
}

impl ResetQueue {
    pub fn push(&mut self, Verdicts { site, snapshot, .. }: &Verdicts, resets: &Resets) {
        let (key, family) = (resets.key, resets.key.family());
        for slot in resets.links.slots() {
            let tag = snapshot
                .aliases
                .tag_for(resets.lan_address, resets.label, slot);
            let source = match snapshot.aliases.alias(tag) {
                _ if resets.owners.contains(slot) => resets.lan_address,
                Some(alias) => alias.address,
                None => site.links[slot].uplinks[family].address,
            };
            let from = SocketAddr::new(source.ip(), key.wan_port);
            let batch = &mut self.batches[family][slot];
            match write_reset(batch, from, key.remote(), resets.sequence) {
                Some(()) => self.has_any = true,
                None => self.failed += 1,
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.has_any
    }

    /// `send` returns how many packets of a batch have left. The rest are not tried again: the server
    /// repeats its SYN-ACK, and the datapath answers that.
    pub fn flush(&mut self, mut send: impl FnMut(Family, usize, Chunks<u8>) -> usize) {
        if !mem::take(&mut self.has_any) {
            return;
        }
        for (family, batches) in Family::ALL.into_iter().zip(&mut self.batches) {
            let batches = batches.iter_mut().enumerate();
            for (slot, batch) in batches.filter(|(_, batch)| !batch.is_empty()) {
                let packets = batch.chunks(RESET_BYTES[family as usize]);
                self.failed += (packets.len() - send(family, slot, packets)) as u64;
                batch.clear();
            }
        }
    }
}
