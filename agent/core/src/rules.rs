//! Turns the `[[rule]]`s into the datapath's table.

use std::hash::{DefaultHasher, Hash, Hasher};

use synrace_common::{Family, LinkSet, MAX_LINKS, MAX_RULES, Matches, Pattern};
use synrace_net::Network;

use crate::config::{Fallback, Protocol, Rule, Via};
use crate::links::Link;
use crate::snapshot::Snapshot;

/// The part of the datapath's `matches` that the firewall's flows may take.
const MOST_PREFIXES: usize = 1 << 16;

/// What the datapath matches flows against.
#[derive(Debug, Default, PartialEq)]
pub struct Book {
    /// The last of them matches everything, and holds the defaults.
    pub rules: Vec<(Pattern, synrace_common::Rule)>,
    /// The flows of which the firewall must see every packet.
    pub exempt: Vec<Pattern>,
}

impl Book {
    pub fn new(snapshot: &Snapshot, network: &Network, exempt: &[Pattern]) -> Self {
        let rules = (snapshot.config.rule.iter().chain([&Rule::default()]))
            .map(|rule| (pattern(rule, network), action(rule, snapshot)))
            .collect();
        Self {
            rules,
            exempt: exempt.to_vec(),
        }
    }

    /// It differs whenever the exempt flows might, even for an agent that has restarted.
    pub fn screening(&self) -> u32 {
        let rules = self.rules.iter();
        let exempts: Vec<_> = rules
            .map(|(pattern, rule)| (pattern, rule.exempts))
            .collect();
        if self.exempt.is_empty() && exempts.iter().all(|(_, exempts)| *exempts == 0) {
            return 0;
        }
        let mut hasher = DefaultHasher::new();
        (exempts, &self.exempt).hash(&mut hasher);
        (hasher.finish() as u32).max(1)
    }
}

/// Whether the datapath has room for these, as the flows that the firewall must see.
pub fn have_room(exempt: &[Pattern]) -> bool {
    exempt.len() <= MAX_RULES && Matches::of(exempt).size() <= MOST_PREFIXES
}

fn pattern(rule: &Rule, network: &Network) -> Pattern {
    // No packet comes in on interface 0, so the rule waits for its interface to appear.
    let ifindex = |name: &String| network.interface(name).map_or(0, |lan| lan.index);
    let numbers = |protocol: Protocol| Family::ALL.map(|family| protocol.number(family)).to_vec();
    Pattern {
        sources: rule.source.map(|net| vec![net.0]),
        destinations: rule.destination.map(|net| vec![net.0]),
        protocols: rule.protocol.map(numbers),
        source_ports: None,
        ports: rule.port.clone().map(|ports| vec![ports.0]),
        dscp: rule.dscp,
        lans: rule.lan.as_ref().map(|name| vec![ifindex(name)]),
        mark: rule.fwmark.map(|mark| mark.0),
    }
}

/// A `bypass` rule keeps its place, so that the numbers are the file's.
fn action(rule: &Rule, snapshot: &Snapshot) -> synrace_common::Rule {
    let (config, links) = (&snapshot.config, &snapshot.links);
    let place = |link: &&Link| rule.links().iter().position(|name| *name == link.name);
    let mut ranked: Vec<_> = links.iter().collect();
    ranked.sort_by_key(|link| place(link).unwrap_or(usize::MAX));
    let mut order = [0; MAX_LINKS];
    (order.iter_mut().zip(ranked)).for_each(|(slot, link)| *slot = link.slot as u8);
    let named = links.iter().filter(|link| place(link).is_some());
    synrace_common::Rule {
        links: match rule.via {
            Via::Links(_) => named.map(|link| link.slot).collect(),
            // The datapath consults the bond only once that has a device.
            Via::Bond if rule.fallback == Fallback::Drop && snapshot.site.bond.devices[0] == 0 => {
                LinkSet::NONE
            }
            Via::AnyLink | Via::Bond | Via::Bypass => LinkSet::ALL,
        },
        falls_back: (rule.fallback == Fallback::Any).into(),
        algorithm: rule.algorithm.unwrap_or(config.algorithm).into(),
        affinity: rule.affinity.unwrap_or(config.affinity).into(),
        order,
        bonds: (rule.via == Via::Bond).into(),
        bond_class: rule.bond_class() as u8,
        bypasses: (rule.via == Via::Bypass).into(),
        exempts: (!rule.allows_fast_path()).into(),
        ..Default::default()
    }
}
