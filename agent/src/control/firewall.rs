//! Follows the user's firewall, to keep the flows that it must see whole off the fast path.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use synrace_common::Pattern;
use synrace_core::snapshot::Snapshot;
use synrace_linux::ruleset::Passages;
use synrace_net::Network;
use tracing::info;

use crate::exemptions::{self, Exemptions};
use crate::report::exemption::Exemption;

/// So that a firewall with thousands of such rules does not fill the log.
const MOST_LOGGED: usize = 20;

#[derive(Default)]
pub struct Firewall {
    pub changed_at: Option<Instant>,
    /// What follows must be worked out again.
    pub is_outdated: bool,
    pub exempt: Vec<Pattern>,
    pub reasons: Vec<Exemption>,
    pub sets_read: BTreeSet<String>,
    /// What those were worked out for.
    passages: Passages,
    legacy_tables: Vec<String>,
}

impl Firewall {
    /// The kernel does not announce them.
    pub fn has_other_legacy_tables(&self) -> bool {
        exemptions::legacy_tables() != self.legacy_tables
    }

    /// A firewall that cannot be read exempts every flow.
    pub fn examine(&mut self, snapshot: &Snapshot, network: &Network) -> Result<()> {
        let passages = exemptions::passages(&snapshot.config, &snapshot.links, network);
        if !self.is_outdated && passages == self.passages && !self.has_other_legacy_tables() {
            return Ok(());
        }
        self.legacy_tables = exemptions::legacy_tables();
        let (found, outcome) = match Exemptions::find(&passages, &self.legacy_tables) {
            Ok(found) => (found, Ok(())),
            Err(error) => (
                Exemptions::of_all("the firewall", "cannot be read"),
                Err(error),
            ),
        };
        let news = (found.reasons.iter()).filter(|reason| !self.reasons.contains(reason));
        news.take(MOST_LOGGED).for_each(|reason| info!("{reason}"));
        (self.exempt, self.reasons, self.sets_read) = (found.flows, found.reasons, found.sets_read);
        (self.passages, self.is_outdated) = (passages, outcome.is_err());
        outcome
    }
}
