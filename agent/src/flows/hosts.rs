//! Adds up each LAN host's traffic: that of its flows in the table, and of those that have left it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use synrace_common::{Address, MAX_LINKS, Usage, UsageKey};
use synrace_core::names::router_source;
use synrace_linux::clock;

use super::table::FlowTable;
use crate::datapath::Stored;
use crate::report::flows::BOND;
use crate::report::hosts::{Host, Hosts, OnLink, Traffic};

const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// A walk through a large table is slow, so it gets a twentieth of the time at most.
const PAUSE_IN_WALKS: u32 = 20;

/// By host and link, of which the last is the bond.
type Totals = HashMap<(Address, usize), Traffic>;

/// Rates are since the reading before.
pub struct Meter {
    pin_dir: PathBuf,
    previous: Option<(Instant, Totals)>,
    pub hosts: Hosts,
    pub due: Instant,
}

impl Meter {
    pub fn new(pin_dir: &Path) -> Self {
        Self {
            pin_dir: pin_dir.into(),
            previous: None,
            hosts: Hosts::default(),
            due: Instant::now(),
        }
    }

    pub fn read(&mut self) -> Result<()> {
        let (now, began) = (Instant::now(), clock::cpu_time());
        self.due = now + LEAST_PAUSE;
        let table = FlowTable::open(&self.pin_dir)?;
        let mut totals = self.totals(&table)?;
        if let Some((then, before)) = &self.previous {
            for (key, own) in &mut totals {
                let before = before.get(key).copied().unwrap_or_default();
                // A flow that leaves the table during a walk is missed once.
                own.upload_bytes = own.upload_bytes.max(before.upload_bytes);
                own.download_bytes = own.download_bytes.max(before.download_bytes);
                let rate = |bytes: u64| (8.0 * bytes as f64 / (now - *then).as_secs_f64()).round();
                own.upload_bits_per_second = rate(own.upload_bytes - before.upload_bytes);
                own.download_bits_per_second = rate(own.download_bytes - before.download_bytes);
            }
        }
        self.hosts = by_host(&totals, &table);
        self.previous = Some((now, totals));
        self.due = self
            .due
            .max(now + (clock::cpu_time() - began) * PAUSE_IN_WALKS);
        Ok(())
    }

    fn totals(&self, table: &FlowTable) -> Result<Totals> {
        let mut totals = Totals::new();
        let mut add = |host, slot: usize, [up, down]: [u64; 2], is_live: bool| {
            let own = totals.entry((host, slot)).or_default();
            own.upload_bytes += up;
            own.download_bytes += down;
            own.flows += u64::from(is_live);
            Ok(())
        };
        if let Some(usage) = Stored::open_if_present(&self.pin_dir.join("usage"))? {
            usage.for_each_batch(|batch: Vec<(UsageKey, Usage)>| {
                (batch.iter()).try_for_each(|(key, usage)| {
                    add(key.host, key.link as usize, usage.bytes, false)
                })
            })?;
        }
        table.for_each_entry(|key, flow| match flow.is_unanswered(&key) {
            true => Ok(()),
            false => add(
                flow.lan_address,
                flow.link.into(),
                flow.bytes,
                table.is_live(&key, &flow),
            ),
        })?;
        table.for_each_bonded(|key, _| add(key.local_address, MAX_LINKS, [0; 2], true))?;
        let sources = table.site.sources.as_flattened().as_flattened();
        totals.retain(|(host, _), _| {
            host.ip() != router_source(host.family())
                && sources.iter().all(|source| source.address != *host)
        });
        Ok(totals)
    }
}

/// The busiest first.
fn by_host(totals: &Totals, table: &FlowTable) -> Hosts {
    let name = |slot: usize| {
        table
            .site
            .links
            .get(slot)
            .map_or(BOND.into(), |link| link.port.name())
    };
    let grouped = totals
        .iter()
        .map(|((host, slot), own)| (host.ip(), (*slot, *own)))
        .into_group_map();
    let hosts = grouped.into_iter().map(|(address, mut parts)| {
        parts.sort_by_key(|(slot, _)| *slot);
        Host {
            address,
            traffic: parts.iter().map(|(_, own)| *own).sum(),
            links: (parts.into_iter().map(|(slot, traffic)| OnLink {
                interface: name(slot),
                traffic,
            }))
            .collect(),
        }
    });
    let busyness = |Host {
                        address,
                        traffic: own,
                        ..
                    }: &Host| {
        let rate = own.download_bits_per_second + own.upload_bits_per_second;
        (
            Reverse((rate as u64, own.download_bytes + own.upload_bytes)),
            *address,
        )
    };
    Hosts(hosts.sorted_by_key(busyness).collect())
}
