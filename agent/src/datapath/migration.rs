//! Moves what the maps in `previous/` hold into those that have replaced them.

use std::path::Path;

use anyhow::Result;
use synrace_common::{FlowKey, FlowUpdate, Mapping, MappingKey, UpdateKind};
use synrace_core::tables::MATCHES;

use super::object::Datapath;
use super::pins;
use super::stored::Stored;

impl Datapath {
    /// So that the rules hold until the agent has written its own. The old programs add none.
    pub(super) fn copy_rules(&self) -> Result<()> {
        let (name, _) = MATCHES;
        let old = Stored::open_if_present(&pins::previous(&self.pin_dir).join(name))?;
        old.map_or(Ok(()), |old| {
            Stored::open(&self.pin_dir.join(name))?.fill_from(&old)
        })
    }

    /// Copies all but the flows. This is done before the programs are swapped, and once more after, for
    /// what the old ones have added meanwhile.
    pub(super) fn copy_small_maps(&self) -> Result<()> {
        let stored = |folder: &Path, name| Stored::open_if_present(&folder.join(name));
        for (name, _) in self.sizes.of_other_maps() {
            if let Some(old) = stored(&pins::previous(&self.pin_dir), name)? {
                Stored::open(&self.pin_dir.join(name))?.fill_from(&old)?;
            }
        }
        let link = |&(key, mapping): &(MappingKey, Mapping)| {
            (key.wan_port != mapping.lan_port).then_some(FlowUpdate {
                key: FlowKey {
                    wan_port: key.wan_port,
                    protocol: key.protocol,
                    ..FlowKey::default()
                },
                lan_address: mapping.lan_address,
                kind: UpdateKind::CHECK_PORT,
                expected: mapping.lan_port.into(),
            })
        };
        Stored::open(&self.pin_dir.join("mappings"))?
            .for_each_batch(|batch| self.update_flows(batch.iter().filter_map(link)))
    }

    /// For when only this object's programs are attached, so that the old flows no longer change.
    /// Returns the same programs without the code for a migration, and so without the old maps.
    pub fn finish_migration(&self) -> Result<Self> {
        let adopt = |(key, ()): (FlowKey, ())| FlowUpdate {
            key,
            kind: UpdateKind::ADOPT,
            ..FlowUpdate::default()
        };
        for table in pins::flow_tables(&pins::previous(&self.pin_dir))? {
            table.for_each_batch(|batch| self.update_flows(batch.into_iter().map(adopt)))?;
        }
        self.copy_small_maps()?;
        let settled = Self::load_with(&self.pin_dir, self.sizes, &[], None)?;
        pins::remove_previous(&self.pin_dir)?;
        Ok(settled)
    }
}
