//! The maps that the control thread uses.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, MapData, PerCpuArray};
use ipnet::IpNet;
use synrace_common::{
    Address, ArrivalKey, BondedFlow, Counters, CpuState, FIREWALL_BOOKS, Flow, FlowCounts, FlowKey,
    Host, MatchKey, Matches, Owner, Pattern, RuleSet, Rulebook, Site,
};
use synrace_core::rules::Book;
use synrace_linux::clock;

use super::names::Names;
pub use super::typed::{Cell, Plain, Table, open};

pub struct Maps {
    pub flows: Table<FlowKey, Flow>,
    pub ports: Table<ArrivalKey, u32>,
    pub hosts: Table<Address, Host>,
    pub bonded: Table<ArrivalKey, BondedFlow>,
    pub site: Cell<Site>,
    pub names: Names,
    cpus: PerCpuArray<MapData, Plain<CpuState>>,
    counters: PerCpuArray<MapData, Plain<Counters>>,
    owners: LpmTrie<MapData, [u8; 16], Plain<Owner>>,
    rules: Array<MapData, Plain<Rulebook>>,
    matches: LpmTrie<MapData, [u8; 20], Plain<RuleSet>>,
}

/// In whole seconds.
pub fn lease_of(site: &Site) -> Duration {
    Duration::from_secs_f64((clock::jiffy() * site.lease_jiffies).as_secs_f64().round())
}

impl Maps {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Ok(Self {
            flows: Table::open(pin_dir, "flows")?,
            ports: Table::open(pin_dir, "ports")?,
            hosts: Table::open(pin_dir, "hosts")?,
            bonded: Table::open(pin_dir, "bonded")?,
            site: Cell::open(pin_dir, "site")?,
            names: Names::open(pin_dir)?,
            cpus: open(pin_dir, "per_cpu")?,
            counters: open(pin_dir, "tallies")?,
            owners: open(pin_dir, "owners")?,
            rules: open(pin_dir, "rules")?,
            matches: open(pin_dir, "matches")?,
        })
    }

    /// Of the flows that count toward `max_flows`.
    pub fn flow_counts(&self) -> Result<FlowCounts> {
        let cpus = self.cpus.get(&0, 0)?;
        let counts = || cpus.iter().map(|cpu| cpu.0.admissions);
        Ok(FlowCounts {
            created: counts().map(|counts| counts.created).sum(),
            removed: counts().map(|counts| counts.removed).sum(),
        })
    }

    pub fn counters(&self) -> Result<Counters> {
        let per_cpu = self.counters.get(&0, 0)?;
        Ok(Counters::total(per_cpu.iter().map(|counters| counters.0)))
    }

    /// Fills the rulebook that is not in force. Returns the site's `exempting_fields`.
    pub fn set_rules(
        &mut self,
        book: u8,
        Book {
            rules,
            labels,
            exempt,
        }: &Book,
    ) -> Result<u32> {
        self.names.label_rules(book, labels)?;
        let fields = self.set_matches(book, rules.iter().map(|(pattern, _)| pattern))?;
        let rulebook = Rulebook::new(fields, rules.iter().map(|(_, rule)| *rule));
        self.rules.set(book.into(), Plain(rulebook), 0)?;
        self.set_matches(FIREWALL_BOOKS as u8 + book, exempt)
    }

    fn set_matches<'a>(
        &mut self,
        book: u8,
        patterns: impl IntoIterator<Item = &'a Pattern>,
    ) -> Result<u32> {
        let stale: Vec<_> = self.matches.keys().collect::<Result<_, _>>()?;
        for key in stale.iter().filter(|key| key.data()[0] == book) {
            self.matches.remove(key)?;
        }
        let matches = Matches::of(patterns);
        for (key, set) in matches.entries(book) {
            let [_, data @ ..]: [[u8; 4]; 6] = bytemuck::cast::<MatchKey, _>(key);
            self.matches
                .insert(&Key::new(key.length, bytemuck::cast(data)), Plain(set), 0)?;
        }
        Ok(matches.fields())
    }

    pub fn add_owners(&mut self, owners: &BTreeMap<IpNet, Owner>) -> Result<()> {
        for (net, owner) in owners {
            self.owners.insert(&owner_key(net), Plain(*owner), 0)?;
        }
        Ok(())
    }

    pub fn keep_only_owners(&mut self, owners: &BTreeMap<IpNet, Owner>) -> Result<()> {
        let parts = |key: &Key<_>| (key.prefix_len(), key.data());
        let wanted: Vec<_> = owners.keys().map(|net| parts(&owner_key(net))).collect();
        let present: Vec<_> = self.owners.keys().collect::<Result<_, _>>()?;
        for key in present.iter().filter(|key| !wanted.contains(&parts(key))) {
            self.owners.remove(key)?;
        }
        Ok(())
    }
}

fn owner_key(net: &IpNet) -> Key<[u8; 16]> {
    let length = u32::from(128 - net.max_prefix_len() + net.prefix_len());
    Key::new(length, Address::from(net.network()).octets)
}
