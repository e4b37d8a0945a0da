//! Leaves the connections that have a conntrack helper to the kernel's NAT, since only that rewrites
//! the addresses inside FTP or SIP and translates the connections that they announce:
//!
//! ```text
//! table inet synrace_helpers {
//!     chain postrouting {
//!         type nat hook postrouting priority 89
//!         <no helper, not steered, or from a link's own address> accept
//!         <a rule's keys> snat to <the address of a link that the rule allows>
//!     }
//! }
//! ```
//!
//! The datapath sends a packet with a link's address by that link, and keeps it off the fast path.

use std::net::IpAddr;

use anyhow::{Context, Result};
use synrace_common::Family;
use synrace_core::helpers;
use synrace_core::names::made_up_hop;
use synrace_core::selectors::Selector;
use synrace_core::snapshot::Verdicts;
use synrace_linux::conntrack::{Conntrack, DatagramFlow};
use synrace_linux::cure::{LOAD_CONNTRACK, OrCure};
use synrace_linux::nftables::{Chain, Hook, Rule, Table};

use super::nat_table;

pub const NAME: &str = "synrace_helpers";

pub struct Helpers {
    table: Table,
    /// The addresses on which calls could stay when the table was last written.
    tenable: Vec<IpAddr>,
}

impl Default for Helpers {
    fn default() -> Self {
        Self {
            table: Table::named(NAME),
            tenable: Vec::new(),
        }
    }
}

impl Helpers {
    /// The table changes with the links' health, so it is there only if the firewall assigns helpers.
    pub fn ensure(&mut self, are_assigned: bool, verdicts: &Verdicts) -> Result<()> {
        let chains = are_assigned.then(|| chain(verdicts)).into_iter().collect();
        let repair = (self.table.ensure(chains))
            .with_context(|| format!("cannot write the nftables table `inet {NAME}`"))?;
        let tenable = match are_assigned {
            true => helpers::tenable_addresses(verdicts),
            false => Vec::new(),
        };
        let lost: Vec<_> = (self.tenable.iter().filter(|old| !tenable.contains(old))).collect();
        if are_assigned && (repair.was_missing || !lost.is_empty()) {
            // Keepalives would hold a phone on its dead link, or with no translation, for good.
            let must_move = |flow: &DatagramFlow| {
                flow.is_helped
                    && (flow.translated_to).map_or(repair.was_missing, |to| lost.contains(&&to))
            };
            (Conntrack::open()?.delete_datagram_flows(must_move))
                .or_cure("cannot ask conntrack", &[LOAD_CONNTRACK])?;
        }
        self.tenable = tenable;
        Ok(())
    }
}

fn chain(verdicts: &Verdicts) -> Chain {
    let mut spared = vec![Rule::default().with_helper().negated()];
    spared
        .extend(Family::ALL.map(|family| Rule::default().next_hop(made_up_hop(family)).negated()));
    let links = verdicts.snapshot.links.iter();
    let bound = links.flat_map(|link| &link.addresses);
    spared.extend(bound.map(|address| Rule::default().source((*address).into())));
    let translations = helpers::sources(verdicts).into_iter();
    let translations = translations.map(|(selector, source)| match source {
        Some(address) => matching(&selector).snat_to(address),
        None => matching(&selector).accept(),
    });
    let spared = spared.into_iter().map(Rule::accept);
    Chain {
        name: "postrouting",
        kind: "nat",
        hook: Hook::PostRouting,
        priority: nat_table::PRIORITY - 1,
        rules: spared.chain(translations).collect(),
    }
}

fn matching(selector: &Selector) -> Rule {
    let mut rule = Rule::default().family(selector.family);
    rule = selector.source.into_iter().fold(rule, Rule::source);
    rule = selector
        .destination
        .into_iter()
        .fold(rule, Rule::destination);
    rule = selector.protocol.into_iter().fold(rule, Rule::protocol);
    rule = selector.ports[0].iter().fold(rule, Rule::with_source_ports);
    rule = selector.ports[1].iter().fold(rule, Rule::to_ports);
    if let Some(dscp) = selector.dscp {
        rule = rule.dscp(selector.family, dscp);
    }
    if let Some(mark) = selector.mark {
        rule = rule.marked(mark.value, mark.mask);
    }
    match selector.lan.as_deref() {
        Some("lo") => rule.sent_by_this_host(),
        Some(lan) => rule.entering_by(lan),
        None => rule,
    }
}
