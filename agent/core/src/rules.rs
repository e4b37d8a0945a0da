//! Turns the `[[rule]]`s into the datapath's table.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use rangemap::RangeInclusiveSet;
use synrace_common::{LinkSet, MAX_LINKS, MAX_RULES, Matches, Pattern};
use synrace_net::Network;

use crate::config::{Algorithm, Fallback, Rule, Via};
use crate::links::Link;
use crate::selection::Field;
use crate::snapshot::Snapshot;

/// The part of the datapath's `matches` that the firewall's flows may take.
const MOST_PREFIXES: usize = 1 << 16;

/// What the datapath matches flows against.
#[derive(Debug, Default, PartialEq)]
pub struct Book {
    /// The last of them matches everything, and holds the defaults.
    pub rules: Vec<(Pattern, synrace_common::Rule)>,
    /// For each of those.
    pub labels: Vec<u16>,
    /// The flows of which the firewall must see every packet.
    pub exempt: Vec<Pattern>,
}

impl Book {
    pub fn new(snapshot: &Snapshot, network: &Network, exempt: &[Pattern]) -> Self {
        let mut book = Self {
            exempt: exempt.to_vec(),
            ..Self::default()
        };
        let (rules, defaults) = (&snapshot.config.rule, Rule::default());
        let labels = snapshot.aliases.label_ids(rules).into_iter().chain([0]);
        for (rule, label) in rules.iter().chain([&defaults]).zip(labels) {
            for pattern in patterns(rule, network) {
                book.rules.push((pattern, action(rule, snapshot)));
                book.labels.push(label);
            }
        }
        book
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

/// The rule at this place in the datapath's book, unless that has the defaults.
pub fn at(rules: &[Rule], place: usize) -> Option<&Rule> {
    let mut places = rules
        .iter()
        .flat_map(|rule| rule.selection.marks().map(move |_| rule));
    places.nth(place)
}

/// Whether the datapath has room for these, as the flows that the firewall must see.
pub fn have_room(exempt: &[Pattern]) -> bool {
    exempt.len() <= MAX_RULES && Matches::of(exempt).size() <= MOST_PREFIXES
}

/// One for each of its marks.
fn patterns(rule: &Rule, network: &Network) -> Vec<Pattern> {
    let own = &rule.selection;
    // A name without an interface matches nothing until that appears.
    let ifindexes = |names: &BTreeSet<String>| -> RangeInclusiveSet<u32> {
        (names
            .iter()
            .filter_map(|name| network.interface(name))
            .map(|lan| lan.index..=lan.index))
        .collect()
    };
    let [sources, destinations] =
        [Field::Source, Field::Destination].map(|field| own.fewest_prefixes(field));
    let pattern = Pattern {
        is_negated: [sources.1, destinations.1],
        sources: sources.0.map(Iterator::collect),
        destinations: destinations.0.map(Iterator::collect),
        protocols: own.bytes(Field::Protocol),
        source_ports: own.ports(Field::SourcePort),
        ports: own.ports(Field::Port),
        dscps: own.bytes(Field::Dscp),
        lans: match own.lans() {
            Ok(names) => Some(ifindexes(names).into_iter().collect()),
            Err(but) => (!but.is_empty()).then(|| ifindexes(but).gaps(&(0..=u32::MAX)).collect()),
        },
        macs: (own.ranges(Field::Mac)).map(|all| {
            all.map(|range| *range.start() as u64..=*range.end() as u64)
                .collect()
        }),
        mark: None,
    };
    own.marks()
        .map(|mark| Pattern {
            mark,
            ..pattern.clone()
        })
        .collect()
}

fn action(rule: &Rule, snapshot: &Snapshot) -> synrace_common::Rule {
    let (config, links) = (&snapshot.config, &snapshot.links);
    let place = |link: &&Link| rule.links().iter().position(|name| *name == link.name);
    let algorithm = rule.algorithm.unwrap_or(config.algorithm);
    let mut ranked: Vec<_> = links.iter().collect();
    if config.wan.is_empty() && algorithm == Algorithm::Failover {
        // Discovered links are in the order in which they appeared, and the best may dial last.
        ranked.sort_by_key(|link| link.uplinks.map(|uplink| uplink.metric.unwrap_or(u32::MAX)));
    }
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
        algorithm: algorithm.into(),
        affinity: rule.affinity.unwrap_or(config.affinity).into(),
        order,
        bonds: (rule.via == Via::Bond).into(),
        bond_class: rule.bond_class() as u8,
        bypasses: (rule.via == Via::Bypass).into(),
        exempts: (!rule.allows_fast_path()).into(),
        ..Default::default()
    }
}
