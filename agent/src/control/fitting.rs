//! What synrace adds so that the firewall's own rules go on working, and only while it has them.

use anyhow::Result;
use ipnet::IpNet;
use synrace_core::links::Link;
use synrace_core::snapshot::Verdicts;
use synrace_linux::cure::{OrCure, UNSUPPORTED};
use synrace_linux::nftables::Table;
use synrace_linux::ruleset::{self, Chain, Rule};
use synrace_net::Network;

use crate::install;
use crate::install::early_drops;
use crate::install::helpers::Helpers;
use crate::install::reverse_path::{self, Check, Checks};

pub struct Fitting {
    knows_the_firewall: bool,
    strict_checks: Vec<(Check, Rule)>,
    early_drops: Vec<Chain>,
    assigns_helpers: bool,
    marks: Table,
    helpers: Helpers,
}

impl Default for Fitting {
    fn default() -> Self {
        Self {
            knows_the_firewall: false,
            strict_checks: Vec::new(),
            early_drops: Vec::new(),
            assigns_helpers: false,
            marks: Table::named(reverse_path::NAME),
            helpers: Helpers::default(),
        }
    }
}

impl Fitting {
    /// If the firewall cannot be read, what was last known of it stays in force.
    pub fn examine(&mut self, has_changed: bool) -> Result<()> {
        self.knows_the_firewall &= !has_changed;
        if self.knows_the_firewall {
            return Ok(());
        }
        let ruleset = ruleset::read(&install::all_tables())?;
        self.strict_checks = reverse_path::strict_checks(&ruleset.chains);
        let mut rules = ruleset.chains.iter().flat_map(|chain| &chain.rules);
        // Legacy iptables assigns helpers in this table, which cannot be read.
        self.assigns_helpers = rules.any(|rule| rule.assigns_helper)
            || ruleset::legacy_tables().iter().any(|name| name == "raw");
        self.early_drops = early_drops::among(ruleset.chains);
        self.knows_the_firewall = true;
        Ok(())
    }

    pub fn checks(&self, links: &[Link], network: &Network) -> Checks {
        Checks::new(&self.strict_checks, links, network)
    }

    /// Those whose replies the firewall would drop, if synrace translated them.
    pub fn guarded_hosts(&self, links: &[Link], network: &Network) -> Vec<IpNet> {
        let rules = (self.early_drops.iter())
            .flat_map(|chain| chain.rules.iter().map(move |rule| (chain, rule)));
        rules
            .filter_map(|(chain, rule)| early_drops::hosts(chain, rule, links, network))
            .collect()
    }

    pub fn ensure_marks(&mut self, checks: &Checks, network: &Network) -> Result<()> {
        let outcome = self.marks.ensure(reverse_path::chains(checks, network));
        outcome.map(drop).or_cure(
            "cannot let replies pass the firewall's reverse-path check",
            &[(UNSUPPORTED, "load the module nft_fib_inet")],
        )
    }

    pub fn ensure_helpers(&mut self, verdicts: &Verdicts) -> Result<()> {
        self.helpers.ensure(self.assigns_helpers, verdicts)
    }
}
