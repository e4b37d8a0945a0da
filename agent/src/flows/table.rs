//! Streams the flows from the pinned maps, so it needs no agent and little memory.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, MapData};
use synrace_common::{
    Address, ArrivalKey, BondedFlow, CachedFlow, Flow, FlowKey, FlowState, MAX_LINKS, Site,
};
use synrace_core::aliases::Aliases;
use synrace_core::config::Protocol;
use synrace_core::expiry::{has_expired, idle_seconds, is_live_in_bond};
use synrace_core::sources;
use synrace_linux::clock;

use crate::datapath::maps::{self, Plain, Table};
use crate::datapath::{names, pins};
use crate::report::flows::{BOND, Counts, Filter, Row};

pub struct FlowTable {
    pin_dir: PathBuf,
    pub site: Site,
    pub aliases: Aliases,
    /// By link, family and epoch. It keeps what the datapath has forgotten, for the flows that had that.
    addresses: HashMap<(u8, usize, u8), (String, Address)>,
    /// In seconds, when it was last refreshed.
    pub now: u32,
}

impl FlowTable {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let mut table = Self {
            pin_dir: pin_dir.into(),
            site: Site::default(),
            aliases: Aliases::default(),
            addresses: HashMap::new(),
            now: 0,
        };
        table.refresh().map(|()| table)
    }

    pub fn refresh(&mut self) -> Result<()> {
        let site = pins::installed_site(&self.pin_dir)?.with_context(|| {
            let folder = self.pin_dir.display();
            format!("there is no datapath in {folder}; start one with `synrace run`")
        })?;
        if site.names_version != self.site.names_version {
            self.aliases = names::read(&self.pin_dir)?;
        }
        for (slot, family) in (0..MAX_LINKS)
            .flat_map(|slot| [(slot, 0), (slot, 1)])
            .filter(|_| site != self.site)
        {
            let (link, sources) = (site.links[slot], site.sources[family][slot]);
            let current = (link.uplinks[family].epoch, link.uplinks[family].address);
            let all = sources
                .map(|source| (source.epoch, source.address))
                .into_iter()
                .chain([current]);
            for (epoch, address) in all.filter(|(_, address)| *address != Address::default()) {
                (self.addresses).insert((slot as u8, family, epoch), (link.port.name(), address));
            }
        }
        (self.site, self.now) = (site, clock::seconds());
        Ok(())
    }

    /// Refuses a name that would select nothing, as it is probably mistyped.
    pub fn check(&self, filter: &Filter) -> Result<()> {
        if let Some(name) = &filter.wan {
            let is_known =
                name == BOND || self.site.links.iter().any(|link| link.port.name() == *name);
            ensure!(
                is_known,
                "{name:?} is not a link; `synrace status` lists them"
            );
        }
        if let Some(name) = &filter.rule {
            let is_known = self
                .aliases
                .labels
                .values()
                .any(|label| label.name() == *name);
            ensure!(
                is_known,
                "no rule is named {name:?}; `synrace status` lists them"
            );
        }
        Ok(())
    }

    /// Visits every entry, with all that it has carried.
    pub fn for_each_entry(&self, mut visit: impl FnMut(FlowKey, Flow) -> Result<()>) -> Result<()> {
        // Layout 1 has another cache, and no counts.
        let cache =
            maps::open::<Array<MapData, Plain<CachedFlow>>>(&self.pin_dir, "flow_cache").ok();
        pins::for_each_flow(&self.pin_dir, |key, mut flow| {
            if let Some(cache) = &cache {
                flow.add_cached_traffic(&key, &self.site, cache.len(), |index| {
                    Some(cache.get(&index, 0).ok()?.0)
                });
            }
            visit(key, flow)
        })
    }

    pub fn for_each_bonded(
        &self,
        mut visit: impl FnMut(ArrivalKey, BondedFlow) -> Result<()>,
    ) -> Result<()> {
        Table::open(&self.pin_dir, "bonded")?.for_each(|key, flow| {
            match is_live_in_bond(&key, &flow, &self.site.timeouts, self.now) {
                true => visit(key, flow),
                false => Ok(()),
            }
        })
    }

    /// Visits the live flows that the filter selects.
    pub fn for_each(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        self.check(filter)?;
        let mut offer = |row: Row| {
            if filter.selects(&row) {
                visit(row)
            } else {
                Ok(())
            }
        };
        self.for_each_entry(|key, flow| match self.is_live(&key, &flow) {
            true => offer(self.row(&key, &flow)),
            false => Ok(()),
        })?;
        self.for_each_bonded(|key, flow| offer(self.bonded_row(&key, &flow)))
    }

    /// It is on a link, and has not ended.
    pub fn is_live(&self, key: &FlowKey, flow: &Flow) -> bool {
        flow.is_open()
            && !has_expired(
                key,
                flow,
                &self.site.timeouts,
                maps::lease_of(&self.site),
                self.now,
            )
            && sources::of_flow(key, flow, &self.site, &self.aliases).is_some()
    }

    /// The link and the public address are those that it had, even if they are gone.
    pub fn row(&self, key: &FlowKey, flow: &Flow) -> Row {
        let known = self
            .addresses
            .get(&(flow.link, key.family(), flow.link_epoch));
        let link = || {
            self.site.links[usize::from(flow.link) % MAX_LINKS]
                .port
                .name()
        };
        let address = match self.aliases.alias(flow.alias) {
            _ if flow.keeps_address != 0 => Some(flow.lan_address),
            Some(alias) => Some(alias.address),
            None => known.map(|(_, address)| *address),
        };
        let unknown: IpAddr = if key.remote().is_ipv4() {
            [0; 4].into()
        } else {
            [0u8; 16].into()
        };
        Row {
            protocol: Protocol::of(key.protocol),
            source: flow.client(),
            destination: key.remote(),
            wan: known.map_or_else(link, |(name, _)| name.clone()),
            translated: SocketAddr::new(address.map_or(unknown, Address::ip), key.wan_port),
            state: state_name(flow.state),
            offloaded: flow.is_offloaded() && self.site.lease_jiffies != 0,
            bonded: false,
            idle_seconds: idle_seconds(flow, self.now),
            rule: self.aliases.rule_name(flow.label),
            counts: Counts::of(flow),
        }
    }

    /// Only the hub translates it, and sees all of its packets.
    fn bonded_row(&self, key: &ArrivalKey, flow: &BondedFlow) -> Row {
        Row {
            protocol: Protocol::of(key.protocol()),
            source: key.local(),
            destination: key.remote(),
            wan: BOND.into(),
            translated: key.local(),
            state: state_name(flow.state),
            offloaded: false,
            bonded: true,
            idle_seconds: self.now.saturating_sub(flow.last_seen),
            rule: self.aliases.rule_name(flow.label),
            counts: Counts::default(),
        }
    }
}

fn state_name(state: FlowState) -> &'static str {
    match state {
        FlowState::RACING | FlowState::OPENING => "opening",
        FlowState::ESTABLISHED => "established",
        FlowState::CLOSING => "closing",
        _ => "closed",
    }
}
