//! Finds the rules that overlook the bond's device, on which the replies to bonded flows come in.

use synrace_core::names::BOND_DEVICES;
use synrace_linux::ruleset::{Action, Chain, Lookup, Rule};

use crate::check::finding::{Finding, Severity};
use crate::check::router::Router;

const DEVICE: &str = BOND_DEVICES[0];

pub fn examine(router: Router, chains: &[Chain]) -> Vec<Finding> {
    let takes = |rule: &Rule, name: &str| {
        let index = router.network.interface(name).map(|found| found.index);
        (rule.entrances.iter()).all(|test| test.outcome(name, index).is_some())
    };
    let is_for_links = |rule: &Rule| {
        !router.links.is_empty() && router.links.iter().all(|link| takes(rule, &link.name))
    };
    let names_device = |rule: &Rule| {
        rule.entrances.iter().any(|test| !test.is_inverted)
            && takes(rule, DEVICE)
            && !rule.checks_reverse_path
    };
    let judge = |rule: &Rule| match takes(rule, DEVICE) {
        true if rule.checks_reverse_path && rule.reverse_lookup != Lookup::ByMark => Some(format!(
            "is a strict reverse-path check, which drops the bond's replies; have it use the mark \
             (`fib saddr . mark . iif oif`, or `--validmark`), or exempt {DEVICE}"
        )),
        false if is_for_links(rule) && bears_on_replies(rule) => Some(format!(
            "is for what comes in on the links, but the bond's replies come in on {DEVICE}; add \
             that interface to it"
        )),
        _ => None,
    };
    let unaware = chains.iter().filter(|chain| {
        !chain.base.is_some_and(|base| base.is_nat) && !chain.rules.iter().any(names_device)
    });
    // The first is enough to make its author look at the chain.
    let first_in = |chain: &Chain| {
        let mut rules = chain.rules.iter();
        let (place, problem) = rules.find_map(|rule| Some((chain.place_of(rule), judge(rule)?)))?;
        Some(Severity::Warning.says(format!("{place} {problem}")))
    };
    unaware.filter_map(first_in).collect()
}

/// A rule that opens one service is about connections from outside, which the hub never passes on.
fn bears_on_replies(rule: &Rule) -> bool {
    let traffic = rule.traffic;
    match rule.action {
        Action::Accept => traffic.protocol.is_none() && traffic.destination.is_none(),
        Action::Refuse => !rule.checks_reverse_path,
        _ => !rule.jumps.is_empty(),
    }
}
