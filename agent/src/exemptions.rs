//! Turns what the firewall needs to see into flows that the datapath can match, with the reasons.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use synrace_common::Pattern;
use synrace_core::config::{Config, FastPath};
use synrace_core::links::Link;
use synrace_core::rules;
use synrace_linux::ruleset::{self, Demand, Flows, Passages};
use synrace_net::{Interface, Network, TCP, UDP};

use crate::install;
use crate::report::exemption::Exemption;

#[derive(Default)]
pub struct Exemptions {
    pub flows: Vec<Pattern>,
    pub reasons: Vec<Exemption>,
    /// They are outdated when the elements of one of these change.
    pub sets_read: BTreeSet<String>,
}

/// Those that see more than a flow's first packet.
pub fn legacy_tables() -> Vec<String> {
    let mut tables = ruleset::legacy_tables();
    tables.retain(|table| table != "nat");
    tables
}

pub fn passages(config: &Config, links: &[Link], network: &Network) -> Passages {
    if config.fast_path == FastPath::Off {
        return Passages::default();
    }
    let lans = config.lan.iter().filter_map(|name| network.interface(name));
    let has_prefixes = links.iter().any(|link| !link.prefixes.is_empty());
    let links = links.iter().filter_map(|link| link.interface.as_ref());
    let mut qdiscs = lans.clone().chain(links.clone()).flat_map(|it| &it.qdiscs);
    // So that a change of carrier is no reason to read the firewall again.
    let identity = |interface: &Interface| Interface {
        index: interface.index,
        name: interface.name.clone(),
        ..Interface::default()
    };
    Passages {
        has_qdiscs: qdiscs.any(|qdisc| !qdisc.is_default && qdisc.kind != "clsact"),
        has_prefixes,
        lans: lans.map(identity).collect(),
        links: links.map(identity).collect(),
    }
}

impl Exemptions {
    pub fn find(passages: &Passages, legacy_tables: &[String]) -> Result<Self> {
        if passages.lans.is_empty() {
            return Ok(Self::default());
        }
        if !legacy_tables.is_empty() {
            let firewall = format!("legacy iptables ({})", legacy_tables.join(", "));
            let why = "has rules that synrace cannot read, unlike those of iptables-nft";
            return Ok(Self::of_all(&firewall, why));
        }
        let demands = ruleset::demands(&install::all_tables(), passages)?;
        let mut found = Self::of(&demands.rules);
        if !rules::have_room(&found.flows) {
            found = Self::of_all("the firewall", "has too many rules that need every packet");
        }
        found.sets_read = demands.sets_read;
        Ok(found)
    }

    pub fn of_all(rule: &str, why: &str) -> Self {
        Self::of(&[Demand::for_all(rule, why)])
    }

    fn of(demands: &[Demand]) -> Self {
        let everything = || Pattern {
            protocols: Some(vec![TCP, UDP]),
            ..Pattern::default()
        };
        let patterns = demands.iter().flat_map(|demand| match &demand.flows {
            Some(flows) => flows.iter().map(pattern).collect(),
            None => vec![everything()],
        });
        Self {
            flows: patterns.unique().collect(),
            reasons: demands.iter().map(Exemption::of).collect(),
            sets_read: BTreeSet::new(),
        }
    }
}

fn pattern(flows: &Flows) -> Pattern {
    Pattern {
        sources: Some(flows.sources.clone()),
        destinations: Some(flows.destinations.clone()),
        protocols: Some(flows.protocols.iter().copied().collect()),
        source_ports: Some(flows.source_ports.clone()),
        ports: Some(flows.destination_ports.clone()),
        lans: Some(flows.lans.iter().map(|lan| *lan..=*lan).collect()),
        ..Pattern::default()
    }
}
