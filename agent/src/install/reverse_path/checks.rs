//! Finds the firewall's strict reverse-path checks that what comes in on a link can meet.

use std::collections::HashSet;

use synrace_common::{Family, MAX_LINKS, Mark};
use synrace_core::links::Link;
use synrace_core::names::{BOND_DEVICES, FIRST_LINK_TABLE};
use synrace_linux::ruleset::{Chain, Hook, Lookup, Rule};
use synrace_net::{Interface, Network};

pub const MARK_MASK: u32 = 0xff00_0000;
const FIRST_MARK: u32 = 0x61;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Check {
    pub family: Family,
    /// Of the base chain that leads to it.
    pub hook: Hook,
    pub priority: i32,
    pub lookup: Lookup,
}

/// An interface that replies come in on: a link, or the bond's device.
#[derive(Clone)]
pub struct Entrance {
    pub interface: Interface,
    pub is_link: bool,
    pub mark: Mark,
    /// It has a default route through this interface alone.
    pub table: u32,
}

/// Which lookups get the route that has every link as a next hop.
#[derive(Clone, Copy, PartialEq)]
pub enum Spread {
    Nothing,
    /// Those that come from `lo`, as a check's do before the packet is routed.
    OwnLookups,
    Everything,
}

#[derive(Clone, Default)]
pub struct Checks {
    pub found: Vec<Check>,
    pub entrances: Vec<Entrance>,
}

/// Whether synrace makes a check of this kind pass on every link.
pub fn passes_on_links(family: Family, lookup: Lookup) -> bool {
    family == Family::V4 || lookup != Lookup::ByAddress
}

/// No chain of ours comes early enough to mark a packet for an ingress chain.
pub fn lookup_at(hook: Hook, rule: &Rule) -> Lookup {
    match hook {
        Hook::Ingress => Lookup::ByAddress,
        _ => rule.reverse_lookup,
    }
}

/// The strict checks in `chains`, each with the rule that makes it.
pub fn strict_checks(chains: &[Chain]) -> Vec<(Check, Rule)> {
    let mut found = Vec::new();
    for (index, chain) in chains.iter().enumerate() {
        let Some(base) = chain.base else { continue };
        let (mut waiting, mut visited) = (vec![index], HashSet::from([index]));
        while let Some(chain) = waiting.pop().map(|index| &chains[index]) {
            for rule in &chain.rules {
                let targets =
                    (rule.jumps.iter()).filter_map(|name| chain.find_target(chains, name));
                waiting.extend(targets.filter(|target| visited.insert(*target)));
                let applies = |family: &Family| {
                    rule.checks_reverse_path && rule.traffic.family.is_none_or(|f| f == *family)
                };
                found.extend(Family::ALL.into_iter().filter(applies).map(|family| {
                    let check = Check {
                        family,
                        hook: base.hook,
                        priority: base.priority,
                        lookup: lookup_at(base.hook, rule),
                    };
                    (check, rule.clone())
                }));
            }
        }
    }
    found
}

impl Checks {
    pub fn new(strict: &[(Check, Rule)], links: &[Link], network: &Network) -> Self {
        let links = (links.iter()).filter_map(|link| Some((link.slot, link.attached()?)));
        let bond = (network.interface(BOND_DEVICES[0])).map(|device| (MAX_LINKS, device));
        let entrances: Vec<_> = (links.chain(bond))
            .map(|(slot, interface)| Entrance {
                interface: interface.clone(),
                is_link: slot < MAX_LINKS,
                mark: Mark {
                    value: (FIRST_MARK + slot as u32) << MARK_MASK.trailing_zeros(),
                    mask: MARK_MASK,
                },
                table: FIRST_LINK_TABLE + slot as u32,
            })
            .collect();
        let meets = |rule: &Rule, Entrance { interface, .. }: &Entrance| {
            let (name, index) = (&interface.name, Some(interface.index));
            (rule.entrances.iter()).all(|test| test.outcome(name, index).is_some())
        };
        let is_a_hindrance = |(_, rule): &&(Check, Rule)| {
            entrances.len() > 1 && entrances.iter().any(|entrance| meets(rule, entrance))
        };
        let found = strict.iter().filter(is_a_hindrance);
        Self {
            found: found.map(|(check, _)| *check).collect(),
            entrances,
        }
    }

    pub fn of_kind(&self, family: Family, lookup: Lookup) -> impl Iterator<Item = &Check> {
        (self.found.iter()).filter(move |check| (check.family, check.lookup) == (family, lookup))
    }

    /// The entrances whose packets are marked for a check.
    pub fn marked(&self, family: Family) -> &[Entrance] {
        match self.of_kind(family, Lookup::ByMark).next() {
            Some(_) => &self.entrances,
            None => &[],
        }
    }

    pub fn tables_by_mark(&self, family: Family) -> impl Iterator<Item = (Mark, u32)> {
        (self.marked(family).iter()).map(|entrance| (entrance.mark, entrance.table))
    }

    pub fn spread(&self, family: Family) -> Spread {
        // The user's own rules may take or overwrite the mark.
        let checks = || self.found.iter().filter(|check| check.family == family);
        if !passes_on_links(family, Lookup::ByAddress) || checks().next().is_none() {
            Spread::Nothing
        } else if checks().any(|check| check.hook == Hook::Forward) {
            Spread::Everything
        } else {
            Spread::OwnLookups
        }
    }
}
