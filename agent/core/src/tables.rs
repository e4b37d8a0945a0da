//! How large the datapath's maps are, for a number of flows and of CPUs.

pub const MOST_FLOWS: u32 = 16_000_000;

/// Only the entries in use take memory.
pub const MATCHES: (&str, u32) = ("matches", 1 << 26);

/// An LRU map hands each CPU this many free entries at a time, and evicts without asking for the
/// other CPUs' back.
const LRU_BATCH: u32 = 128;

/// The maps that do not grow with the flows.
const SMALL_LRU_MAPS: [(&str, u32); 10] = [
    ("mappings", 65_536),
    ("affinities", 65_536),
    ("arrivals", 32_768),
    ("bonded", 32_768),
    ("datagram_races", 32_768),
    ("usage", 32_768),
    ("forwards", 16_384),
    ("callers", 8_192),
    ("odds", 16_384),
    ("fragments", 8192),
];

#[derive(Clone, Copy)]
pub struct Sizes {
    pub max_flows: u32,
    /// All that the machine could have.
    pub cpus: u32,
}

impl Sizes {
    /// The maps whose size depends on the number of flows.
    pub fn of_flow_table(self) -> [(&'static str, u32); 5] {
        let transients = (1 << (self.max_flows / 16).max(1).ilog2()).max(65_536);
        let entries = self.max_flows + transients;
        // A flow that is busy in both directions takes two slots. More than one for each flow is
        // worth its memory only while the whole cache can stay in a CPU's.
        let cache = self.max_flows.max((self.max_flows * 4).min(1 << 19));
        [
            ("flows", entries + self.spare_entries()),
            ("transients", transients),
            // Only flows whose port had to change are in it, and only they take memory.
            ("ports", self.max_flows.max(8 * transients)),
            (
                "hosts",
                self.at_least_usable((self.max_flows / 16).max(8192)),
            ),
            ("flow_cache", cache.next_multiple_of(2)),
        ]
    }

    pub fn of_other_maps(self) -> [(&'static str, u32); 10] {
        SMALL_LRU_MAPS.map(|(name, entries)| (name, self.at_least_usable(entries)))
    }

    /// How many established flows fit into maps of these sizes, with none evicted.
    pub fn capacity(self, flows: u32, transients: u32) -> u32 {
        flows.saturating_sub(transients + self.spare_entries())
    }

    fn spare_entries(self) -> u32 {
        (self.cpus + 1) * 2 * LRU_BATCH
    }

    /// The CPUs may keep a quarter of a map aside, and no more.
    fn at_least_usable(self, entries: u32) -> u32 {
        entries.max(4 * self.cpus * LRU_BATCH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpus_never_keep_much_of_an_lru_map_to_themselves() {
        for (max_flows, cpus) in [(16, 1), (16, 64), (250_000, 512), (16_000_000, 8192)] {
            let sizes = Sizes { max_flows, cpus };
            let [(_, flows), (_, transients), _, hosts, (_, cache)] = sizes.of_flow_table();
            assert!(flows - cpus * LRU_BATCH > max_flows + transients);
            assert_eq!(sizes.capacity(flows, transients), max_flows);
            assert!(transients.is_power_of_two() && cache >= max_flows);
            for (name, entries) in sizes.of_other_maps().into_iter().chain([hosts]) {
                assert!(cpus * LRU_BATCH <= entries / 4, "{name} on {cpus} CPUs");
            }
        }
    }
}
