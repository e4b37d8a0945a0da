//! Finds what `skip_netfilter` puts out of force: every rule that traffic between a LAN and the
//! Internet could have met, unless it only lets that traffic on its way.

use std::collections::{BTreeMap, HashSet};

use itertools::{Itertools, iproduct};
use synrace_core::config::Via;
use synrace_linux::ruleset::{Action, Chain, Hook, InterfaceTest, Rule, Traffic};

use super::replacement;
use crate::check::finding::{Finding, Severity};
use crate::check::router::Router;

/// A chain's policy comes after all of its rules.
const POLICY: u64 = u64::MAX;

/// An interface's name and index.
type Interface<'a> = (&'a str, Option<u32>);

/// What a rule sees as the exit of a packet that has not been routed yet.
const UNROUTED: Interface = ("", Some(0));

/// One way through the router.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Passage<'a> {
    entrance: Interface<'a>,
    exit: Interface<'a>,
    is_reply: bool,
}

struct Walk<'a> {
    router: Router<'a>,
    chains: &'a [Chain],
    visited: HashSet<(usize, Passage<'a>, Traffic)>,
    /// By chain and handle, as several passages may lead to one rule.
    findings: BTreeMap<(usize, u64), Finding>,
}

pub fn examine(router: Router, chains: &[Chain], legacy_tables: &[String]) -> Vec<Finding> {
    let mut walk = Walk {
        router,
        chains,
        visited: HashSet::new(),
        findings: BTreeMap::new(),
    };
    for (passage, index) in iproduct!(passages(router), 0..chains.len()) {
        walk.enter(index, passage);
    }
    let mut findings = walk.findings.into_values().collect_vec();
    findings.extend(rules_on_marks(router));
    if !legacy_tables.is_empty() {
        findings.push(Severity::Warning.says(format!(
            "with skip_netfilter, no rule of the legacy iptables tables ({}) applies between the \
             LAN and the Internet, and synrace cannot list them; look through \
             `iptables-legacy-save`, or move to iptables-nft",
            legacy_tables.join(", ")
        )));
    }
    findings
}

/// The outbound ones come first, so that a rule for both ways is offered the cure for those.
fn passages(router: Router<'_>) -> Vec<Passage<'_>> {
    let index = |name: &str| router.network.interface(name).map(|found| found.index);
    let lans = (router.config.lan.iter()).map(|name| (name.as_str(), index(name)));
    let links = (router.links.iter()).map(|link| (link.name.as_str(), index(&link.name)));
    let passage = |(is_reply, lan, link)| {
        let (entrance, exit) = if is_reply { (link, lan) } else { (lan, link) };
        Passage {
            entrance,
            exit,
            is_reply,
        }
    };
    iproduct!([false, true], lans, links).map(passage).collect()
}

fn rules_on_marks(router: Router<'_>) -> impl Iterator<Item = Finding> {
    let marked = (1..).zip(&router.config.rule);
    (marked.filter(|(_, rule)| rule.selection.marks().any(|mark| mark.is_some()))).map(
        |(number, _)| {
            Severity::Warning.says(format!(
            "rule {number} matches `fwmark`, but with skip_netfilter the firewall marks nothing \
             between the LAN and the Internet; match addresses or ports instead, or turn \
             skip_netfilter off"
        ))
        },
    )
}

impl<'a> Passage<'a> {
    fn tests(self, rule: &Rule) -> impl Iterator<Item = (&InterfaceTest, Interface<'a>)> {
        let entrances = rule.entrances.iter().map(move |test| (test, self.entrance));
        entrances.chain(rule.exits.iter().map(move |test| (test, self.exit)))
    }

    fn can_match(self, rule: &Rule) -> bool {
        let is_for_others = rule.is_for_router || (rule.is_for_new && self.is_reply);
        !is_for_others
            && (self.tests(rule)).all(|(test, (name, index))| test.outcome(name, index).is_some())
    }

    fn can_jump(self, rule: &Rule, target: &str) -> bool {
        !(self.tests(rule)).any(|(test, (name, index))| test.keeps_from(target, name, index))
    }

    /// The flows that `traffic` belongs to, as a `[[rule]]` would describe them.
    fn flows(self, traffic: Traffic) -> Traffic {
        match self.is_reply {
            false => traffic,
            true => Traffic {
                source: traffic.destination,
                destination: traffic.source,
                port: None,
                is_narrower: traffic.is_narrower || traffic.port.is_some(),
                ..traffic
            },
        }
    }
}

impl<'a> Walk<'a> {
    fn enter(&mut self, index: usize, mut passage: Passage<'a>) {
        let chain = &self.chains[index];
        let Some(base) = chain.base else { return };
        match base.hook {
            Hook::Input | Hook::Output | Hook::Egress => return,
            // A NAT chain sees only a flow's first packet.
            _ if base.is_nat && passage.is_reply => return,
            Hook::Ingress | Hook::Prerouting => passage.exit = UNROUTED,
            Hook::Forward | Hook::Postrouting => {}
        }
        if self.follow(index, passage, Traffic::default()) && base.drops_the_rest {
            let place = format!("the drop policy of `{} {}`", chain.table, chain.name);
            self.name((index, POLICY), &place, Traffic::default());
        }
    }

    /// Returns whether a packet may get to the chain's end.
    fn follow(&mut self, index: usize, passage: Passage<'a>, outer: Traffic) -> bool {
        if !self.visited.insert((index, passage, outer)) {
            return true;
        }
        let (chains, chain) = (self.chains, &self.chains[index]);
        for rule in chain.rules.iter().filter(|rule| passage.can_match(rule)) {
            let traffic = rule.traffic.within(outer);
            if self.keeps_kernels_path(passage, traffic) {
                continue;
            }
            if rule.has_side_effects || rule.action == Action::Refuse {
                let place = chain.place_of(rule);
                self.name((index, rule.handle), &place, passage.flows(traffic));
            }
            for target in (rule.jumps.iter()).filter(|target| passage.can_jump(rule, target)) {
                if let Some(target) = chain.find_target(chains, target) {
                    self.follow(target, passage, traffic);
                }
            }
            let everything = Traffic {
                family: chain.family,
                ..Traffic::default()
            };
            // A side effect such as a limit is a condition too.
            if matches!(rule.action, Action::Accept | Action::Refuse)
                && rule.traffic == everything
                && !rule.has_side_effects
            {
                return false;
            }
        }
        true
    }

    fn keeps_kernels_path(&self, passage: Passage, traffic: Traffic) -> bool {
        // Any other rule might take part of the traffic from those after it.
        let first_rules = (self.router.config.rule.iter()).take_while(|rule| {
            matches!(rule.via, Via::Bypass | Via::Bond) || !rule.allows_fast_path()
        });
        let is_covered = |flows| (first_rules.clone()).any(|rule| replacement::covers(rule, flows));
        let flows = passage.flows(traffic);
        replacement::is_on_link(self.router, flows.destination)
            || is_covered(flows)
            // Its author means a server's port, although a client might use the same one.
            || (traffic.port.is_some() && is_covered(traffic))
    }

    fn name(&mut self, key: (usize, u64), place: &str, flows: Traffic) {
        let problem = format!(
            "with skip_netfilter, {place} no longer applies between the LAN and the Internet; if \
             you need it there, turn skip_netfilter off"
        );
        let finding = match (flows.source, flows.destination, flows.port) {
            (None, None, None) => Severity::Warning.says(problem),
            _ => (Severity::Warning.says(problem + ", or put this before your other rules:"))
                .with(replacement::no_fast_path(flows)),
        };
        self.findings.entry(key).or_insert(finding);
    }
}
