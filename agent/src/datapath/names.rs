//! The maps with the aliases, the pools and the rules' labels.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use aya::maps::{Array, MapData, PerCpuArray, PerCpuValues};
use bytemuck::{Pod, Zeroable};
use synrace_common::{Address, Alias, Label, Pool, RuleLabels};
use synrace_core::aliases::Aliases;

use super::stored::Stored;
use super::typed::{Plain, Table, open};

pub struct Names {
    aliases: Array<MapData, Plain<Alias>>,
    tags: Table<Address, u16>,
    pools: Array<MapData, Plain<Pool>>,
    labels: Array<MapData, Plain<Label>>,
    rule_labels: Array<MapData, Plain<RuleLabels>>,
    hits: PerCpuArray<MapData, u64>,
}

/// An earlier release has no such map.
fn used_entries<T: Pod + PartialEq>(pin: &Path) -> Result<BTreeMap<u32, T>> {
    let mut entries = BTreeMap::new();
    if let Some(map) = Stored::open_if_present(pin)? {
        map.for_each_batch(|batch: Vec<(u32, T)>| {
            entries.extend(batch.into_iter().filter(|(_, entry)| *entry != T::zeroed()));
            Ok(())
        })?;
    }
    Ok(entries)
}

pub fn read(pin_dir: &Path) -> Result<Aliases> {
    let pools = used_entries::<Pool>(&pin_dir.join("pools"))?.into_iter();
    Ok(Aliases {
        aliases: used_entries(&pin_dir.join("aliases"))?,
        pools: pools.map(|(index, pool)| (index, pool.into())).collect(),
        labels: used_entries(&pin_dir.join("labels"))?,
    })
}

fn changed<'a, T: PartialEq>(
    old: &'a BTreeMap<u32, T>,
    new: &'a BTreeMap<u32, T>,
) -> impl Iterator<Item = (u32, &'a T)> {
    (new.iter().filter(|(id, entry)| old.get(id) != Some(entry))).map(|(id, entry)| (*id, entry))
}

impl Names {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Ok(Self {
            aliases: open(pin_dir, "aliases")?,
            tags: Table::open(pin_dir, "alias_tags")?,
            pools: open(pin_dir, "pools")?,
            labels: open(pin_dir, "labels")?,
            rule_labels: open(pin_dir, "rule_labels")?,
            hits: open(pin_dir, "hits")?,
        })
    }

    /// An alias is there before any flow is given it, and goes only once none is.
    pub fn change(&mut self, old: &Aliases, new: &Aliases) -> Result<()> {
        let (added, removed): (Vec<_>, Vec<_>) =
            changed(&old.aliases, &new.aliases).partition(|(_, alias)| alias.is_in_use != 0);
        for (id, alias) in added {
            if let Some(earlier) = old.aliases.get(&id) {
                self.remove_tag(earlier);
            }
            self.aliases.set(id, Plain(*alias), 0)?;
            self.tags.insert(alias.address, alias.tag)?;
        }
        for (index, pool) in changed(&old.pools, &new.pools) {
            self.pools.set(index, Plain(**pool), 0)?;
        }
        for index in old
            .pools
            .keys()
            .filter(|index| !new.pools.contains_key(index))
        {
            self.pools.set(*index, Plain(Pool::zeroed()), 0)?;
        }
        for (id, label) in changed(&old.labels, &new.labels) {
            if old
                .labels
                .get(&id)
                .is_some_and(|earlier| earlier.name != label.name)
            {
                let cpus = self.hits.get(&id, 0)?.len();
                self.hits
                    .set(id, PerCpuValues::try_from(vec![0; cpus])?, 0)?;
            }
            self.labels.set(id, Plain(*label), 0)?;
        }
        for (id, alias) in removed {
            self.aliases.set(id, Plain(*alias), 0)?;
            self.remove_tag(alias);
        }
        Ok(())
    }

    /// Its address may have moved to another link, and so have another tag by now.
    fn remove_tag(&mut self, alias: &Alias) {
        if self.tags.get(&alias.address) == Some(alias.tag) {
            self.tags.remove(alias.address);
        }
    }

    pub fn label_rules(&mut self, book: u8, ids: &[u16]) -> Result<()> {
        let mut labels = RuleLabels::zeroed();
        (labels.ids.iter_mut().zip(ids)).for_each(|(stored, id)| *stored = *id);
        Ok(self.rule_labels.set(book.into(), Plain(labels), 0)?)
    }

    pub fn hits(&self, label: u16) -> Result<u64> {
        Ok(self.hits.get(&label.into(), 0)?.iter().sum())
    }
}
