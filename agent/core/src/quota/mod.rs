//! Counts each link's bytes against its monthly quota, and decides when the counts are saved.

mod account;
mod calendar;
mod meter;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};
use synrace_net::Readings;

use crate::config::Quota;
pub use account::Account;
use calendar::Calendar;
pub use meter::Meter;

/// What a power cut can lose is this part of a quota, or this time's traffic if that is less.
const SAVES_PER_QUOTA: u64 = 100;
const SAVE_INTERVAL: Duration = Duration::from_secs(3600);

/// All that is kept on disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The boot that the meters were read in.
    boot_id: String,
    /// By interface. An account outlives its quota, which may be out of the file only for a while.
    links: BTreeMap<String, Account>,
}

pub struct Quotas {
    ledger: Ledger,
    saved: Ledger,
    saved_at: Instant,
    calendar: Calendar,
}

impl Quotas {
    pub fn resume(mut ledger: Ledger, boot_id: &str, now: Instant) -> Self {
        if ledger.boot_id != boot_id {
            ledger.boot_id = boot_id.into();
            for account in ledger.links.values_mut() {
                account.meter = Meter::default();
            }
        }
        Self {
            saved: ledger.clone(),
            ledger,
            saved_at: now,
            calendar: Calendar::default(),
        }
    }

    pub fn account(&self, link: &str) -> Option<&Account> {
        self.ledger.links.get(link)
    }

    /// Returns the ledger if it is time to save it.
    pub fn count<'a>(
        &mut self,
        now: Instant,
        local: NaiveDateTime,
        links: impl IntoIterator<Item = (&'a str, Quota, &'a Readings)>,
    ) -> Option<Ledger> {
        let tick = self.calendar.tick(now, local);
        let is_stale = now.saturating_duration_since(self.saved_at) >= SAVE_INTERVAL;
        let (links, mut is_due): (Vec<_>, _) = (links.into_iter().collect(), false);
        for (name, account) in &mut self.ledger.links {
            if links.iter().all(|(limited, ..)| limited != name) {
                is_due |= !mem::replace(&mut account.is_paused, true);
            }
        }
        for (name, quota, readings) in links {
            let account = self.ledger.links.entry(name.into()).or_insert_with(|| {
                let mut account = Account::default();
                account.meter = Meter::starting_at(readings);
                account
            });
            if mem::take(&mut account.is_paused) {
                (account.meter, is_due) = (Meter::starting_at(readings), true);
            }
            let [down, up] = account.meter.advance(readings);
            account.count(down.saturating_add(up), tick, quota.reset_day);
            is_due |= self.saved.links.get(name).is_none_or(|saved| {
                // Past the quota nothing more is at stake, however much still passes.
                let step = |used: u64| {
                    (used < quota.bytes).then(|| used / (quota.bytes / SAVES_PER_QUOTA).max(1))
                };
                step(account.used()) != step(saved.used())
                    || account.resets_on() != saved.resets_on()
                    || is_stale && account.used() != saved.used()
            });
        }
        is_due.then(|| self.take_unsaved(now)).flatten()
    }

    pub fn take_unsaved(&mut self, now: Instant) -> Option<Ledger> {
        (self.ledger != self.saved).then(|| {
            self.saved_at = now;
            self.saved.clone_from(&self.ledger);
            self.ledger.clone()
        })
    }
}
