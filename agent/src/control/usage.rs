//! Counts each link's bytes, and notices when a quota is used up.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use chrono::Local;
use synrace_core::config::{Config, QuotaAction};
use synrace_core::links::Link;
use synrace_core::quota::{Meter, Quotas};
use synrace_linux::counters::Counters;
use synrace_linux::cure::OrCure;
use synrace_linux::netlink::Netlink;
use tracing::{info, warn};

use crate::folders::Folders;
use crate::quota_file::QuotaFile;
use crate::report::status::QuotaStatus;
use crate::report::text::printable;

const POLL: Duration = Duration::from_secs(1);

pub struct Usage {
    counters: Counters,
    /// By link: download and upload since the agent started.
    totals: BTreeMap<String, (Meter, [u64; 2])>,
    quotas: Quotas,
    pub file: QuotaFile,
    exhausted: BTreeSet<String>,
    pub due: Instant,
}

impl Usage {
    pub fn start(folders: &Folders) -> Result<Self> {
        let now = Instant::now();
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").or_cure(
            "cannot read the boot's id",
            &[(&[libc::ENOENT], "mount /proc")],
        )?;
        let (file, ledger) = QuotaFile::open(folders.quota_file())?;
        Ok(Self {
            counters: Counters::open()?,
            totals: BTreeMap::new(),
            quotas: Quotas::resume(ledger, boot_id.trim(), now),
            file,
            exhausted: BTreeSet::new(),
            due: now,
        })
    }

    pub fn bytes(&self, link: &str) -> [u64; 2] {
        self.totals.get(link).map_or([0; 2], |(_, bytes)| *bytes)
    }

    pub fn quota(&self, config: &Config, link: &str) -> Option<QuotaStatus> {
        let (quota, account) = (config.wan(link)?.quota()?, self.quotas.account(link)?);
        Some(QuotaStatus {
            limit_bytes: quota.bytes,
            used_bytes: account.used(),
            exhausted: account.used() >= quota.bytes,
            action: quota.action,
            resets_on: account.resets_on(),
        })
    }

    pub fn over_quota(&self, config: &Config, link: &str) -> Option<QuotaAction> {
        (self.quota(config, link).filter(|quota| quota.exhausted)).map(|quota| quota.action)
    }

    /// For an agent that is stopping.
    pub fn save(&mut self) {
        if let Some(ledger) = self.quotas.take_unsaved(Instant::now()) {
            self.file.save(ledger);
        }
        self.file.flush();
    }

    /// Returns whether a quota has run out or been renewed.
    pub fn count(&mut self, netlink: &mut Netlink, config: &Config, links: &[Link]) -> bool {
        let now = Instant::now();
        let all = (self.counters).read(netlink, links.iter().map(|link| link.name.as_str()));
        self.totals
            .retain(|name, _| all.contains_key(name.as_str()));
        for (name, readings) in &all {
            let (meter, totals) = (self.totals.entry((*name).into()))
                .or_insert_with(|| (Meter::starting_at(readings), [0; 2]));
            for (total, passed) in totals.iter_mut().zip(meter.advance(readings)) {
                *total = total.saturating_add(passed);
            }
        }
        let limited: Vec<_> = (all.iter())
            .filter_map(|(name, readings)| Some((*name, config.wan(name)?.quota()?, readings)))
            .collect();
        self.due = now + POLL;
        if let Some(ledger) = self.quotas.count(now, Local::now().naive_local(), limited) {
            self.file.save(ledger);
        }
        (all.keys()).fold(false, |has_changed, name| {
            self.log_change(config, name) | has_changed
        })
    }

    fn log_change(&mut self, config: &Config, link: &str) -> bool {
        let name = printable(link);
        match self.quota(config, link).filter(|quota| quota.exhausted) {
            Some(quota) if self.exhausted.insert(link.into()) => {
                let consequence = match quota.action {
                    QuotaAction::Standby => "is used only while no other link works",
                    QuotaAction::Stop => "is stopped",
                    QuotaAction::Alert => "stays in use",
                };
                warn!("{name} has used up its quota ({quota}), and {consequence}");
            }
            None if self.exhausted.remove(link) => info!("{name} is no longer over its quota"),
            _ => return false,
        }
        true
    }
}
