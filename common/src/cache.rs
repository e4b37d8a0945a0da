//! Finds what the fast path has counted for a flow and has yet to add to it, as `ebpf/bpf/table/cache.h` would.

use std::num::Wrapping;

use synrace_net::Family;

use crate::generated::{CachedFlow, Direction, Flow, FlowKey, MAX_ALIASES, Resource, Site};

/// A slot's `traffic` has the packets above so many bits of bytes.
const BYTE_BITS: u32 = 40;

fn hash(site: &Site, key: &FlowKey, flow: &Flow, direction: Direction) -> u64 {
    let is_outbound = direction == Direction::OUTBOUND;
    let [remote, lan] = [key.remote_address, flow.lan_address].map(bytemuck::cast::<_, [u32; 4]>);
    let (port, alias) = match is_outbound {
        true => (flow.lan_port, 0),
        false => (key.wan_port, u32::from(flow.alias) % MAX_ALIASES as u32),
    };
    let is_ipv6 = key.remote_address.family() == Family::V6;
    let pairs = [
        (
            true,
            u32::from(key.remote_port) | u32::from(port) << 16,
            u32::from(key.protocol) | direction.0 << 8 | alias << 16,
        ),
        (true, remote[2], remote[3]),
        (is_outbound, lan[2], lan[3]),
        (is_ipv6, remote[0], remote[1]),
        (is_ipv6 && is_outbound, lan[0], lan[1]),
    ];
    let product = |((counts, a, b), secrets): ((bool, u32, u32), &[u64])| {
        let factor = |secret: u64, word: u32| Wrapping(secret) + Wrapping(word.into());
        counts.then(|| factor(secrets[0], a) * factor(secrets[1], b))
    };
    (pairs
        .into_iter()
        .zip(site.secrets.chunks(2))
        .filter_map(product)
        .sum::<Wrapping<u64>>())
    .0
}

impl Flow {
    /// `slot_at` reads one of the cache's `slots`.
    pub fn add_cached_traffic(
        &mut self,
        key: &FlowKey,
        site: &Site,
        slots: u32,
        slot_at: impl Fn(u32) -> Option<CachedFlow>,
    ) {
        for direction in [Direction::OUTBOUND, Direction::INBOUND] {
            if !self.has(Resource(Resource::CACHE_SLOT.0 << direction.0)) {
                continue;
            }
            let hash = hash(site, key, self, direction);
            let first = (((hash >> 32) * u64::from(slots)) >> 32) as u32;
            let is_its = |slot: &CachedFlow| {
                let words: [u64; 6] = bytemuck::cast(slot.action);
                words.into_iter().fold(hash, u64::wrapping_add) == slot.seal
            };
            if let Some(slot) = [first, first ^ 1]
                .into_iter()
                .filter_map(&slot_at)
                .find(is_its)
            {
                self.packets[direction.0 as usize] += slot.traffic >> BYTE_BITS;
                self.bytes[direction.0 as usize] += slot.traffic % (1 << BYTE_BITS);
            }
        }
    }
}
