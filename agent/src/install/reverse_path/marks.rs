//! The chains that mark a packet with its entrance just before the firewall's check, and take the
//! mark off just after. So the packet itself is never routed by that mark.

use synrace_common::Family;
use synrace_linux::nftables::{Chain, Hook, Rule};
use synrace_linux::ruleset::{self, Lookup};
use synrace_net::Network;

use super::checks::{Check, Checks, MARK_MASK};

const HOOKS: [(ruleset::Hook, Hook, [&str; 2]); 3] = [
    (
        ruleset::Hook::Prerouting,
        Hook::PreRouting,
        ["mark_prerouting", "unmark_prerouting"],
    ),
    (
        ruleset::Hook::Input,
        Hook::LocalIn,
        ["mark_input", "unmark_input"],
    ),
    (
        ruleset::Hook::Forward,
        Hook::Forward,
        ["mark_forward", "unmark_forward"],
    ),
];

pub fn chains(checks: &Checks, network: &Network) -> Vec<Chain> {
    let mut chains = Vec::new();
    for (theirs, hook, [mark, unmark]) in HOOKS {
        let is_here = |check: &&Check| (check.hook, check.lookup) == (theirs, Lookup::ByMark);
        let here = || checks.found.iter().filter(is_here);
        let priorities = || here().map(|check| check.priority);
        let Some((first, last)) = priorities().min().zip(priorities().max()) else {
            continue;
        };
        let unchecked =
            (Family::ALL.into_iter()).filter(|f| here().all(|check| check.family != *f));
        let mut rules: Vec<_> = unchecked
            .map(|family| Rule::default().family(family).accept())
            .collect();
        rules.extend(marking(checks, network));
        let chain = |name, priority, rules| Chain {
            name,
            kind: "filter",
            hook,
            priority,
            rules,
        };
        chains.push(chain(mark, first.saturating_sub(1), rules));
        chains.push(chain(unmark, last.saturating_add(1), unmarking(checks)));
    }
    chains
}

/// Only a source whose way back is by some link gets a mark, so a LAN's address still fails the check.
fn marking(checks: &Checks, network: &Network) -> Vec<Rule> {
    let entrances = || checks.entrances.iter();
    let links = || entrances().filter(|e| e.is_link).map(|e| &e.interface);
    let from_elsewhere = entrances().fold(Rule::default(), |rule, entrance| {
        rule.entering_by(&entrance.interface.name).negated()
    });
    let leads_elsewhere = links().fold(Rule::default(), |rule, link| {
        rule.way_back_by(&link.name).negated()
    });
    let has_users_bits = Rule::default().marked(0, MARK_MASK).negated();
    let neighbours = links().flat_map(|link| {
        let subnets = network.addresses.iter().filter(|a| a.ifindex == link.index);
        subnets.map(|address| Rule::default().source(address.net.trunc()))
    });
    let spared = [from_elsewhere, has_users_bits, leads_elsewhere];
    let marked = entrances().map(|entrance| {
        (Rule::default().entering_by(&entrance.interface.name))
            .set_mark(entrance.mark.value, MARK_MASK)
    });
    let spared = spared.into_iter().chain(neighbours).map(Rule::accept);
    spared.chain(marked).collect()
}

fn unmarking(checks: &Checks) -> Vec<Rule> {
    let marks = checks.entrances.iter().map(|entrance| entrance.mark.value);
    marks
        .map(|mark| (Rule::default().marked(mark, MARK_MASK)).set_mark(0, MARK_MASK))
        .collect()
}
