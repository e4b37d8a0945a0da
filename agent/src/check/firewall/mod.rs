//! Finds the rules whose meaning synrace changes. The firewall sees the link that a packet was
//! routed to, not the one that it takes, and our NAT chain comes before the user's.

mod bond;
mod early;
mod helpers;
mod replacement;
mod skipped;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use synrace_common::{Family, LinkSet};
use synrace_core::links::Link;
use synrace_linux::ruleset::{Action, Chain, Hook, InterfaceTest, Rule, Ruleset, Traffic};

use super::finding::{Finding, Severity};
use super::router::Router;
use crate::install::{nat_table, reverse_path};

/// What can reach a chain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Reach {
    hook: Hook,
    is_nat: bool,
    /// Replies get here, and under `masquerade` would not have been translated yet.
    is_early: bool,
    /// Something on the way has asked which interface the packet came in on.
    is_by_entrance: bool,
    entrances: LinkSet,
    exits: LinkSet,
    traffic: Traffic,
}

/// What a rule does with a link, in a form that can only be compared.
type Treatment<'a> = (&'a str, Vec<&'a str>);

struct Walk<'a> {
    router: Router<'a>,
    chains: &'a [Chain],
    visited: HashSet<(usize, Reach)>,
    /// By chain and handle, as several jumps may lead to one rule.
    findings: BTreeMap<(usize, u64), Finding>,
    masqueraded: LinkSet,
}

pub fn examine(router: Router, ruleset: &Ruleset, legacy_tables: &[String]) -> Vec<Finding> {
    let mut walk = Walk {
        router,
        chains: &ruleset.chains,
        visited: HashSet::new(),
        findings: BTreeMap::new(),
        masqueraded: LinkSet::NONE,
    };
    (0..ruleset.chains.len()).for_each(|index| walk.enter(index));
    let masqueraded = walk.masqueraded;
    let mut findings: Vec<_> = walk.findings.into_values().collect();
    findings.extend(ruleset.flowtables.iter().map(|name| {
        Severity::Warning.says(format!(
            "the flowtable `{name}` forwards packets past the firewall, which synrace's fast path \
             needs to see them pass; remove it, or keep the links out of it"
        ))
    }));
    if router.config.bond.is_some() {
        findings.extend(bond::examine(router, &ruleset.chains));
    }
    if router.config.skip_netfilter {
        findings.extend(skipped::examine(router, &ruleset.chains, legacy_tables));
    }
    if findings.is_empty() {
        findings.push(Severity::Ok.says("no nftables rule changes its meaning"));
    }
    if legacy_tables.is_empty() {
        findings.extend(unreachable_modems(router, masqueraded));
    } else {
        findings.push(Severity::Warning.says(format!(
            "cannot read the legacy iptables tables ({}); look in `iptables-legacy-save` for SNAT \
             and for `-o` with a single link, or move to iptables-nft",
            legacy_tables.join(", ")
        )));
    }
    findings
}

fn unreachable_modems(router: Router<'_>, masqueraded: LinkSet) -> impl Iterator<Item = Finding> {
    let bare = (router.links.iter()).filter(move |link| !masqueraded.contains(link.slot));
    bare.filter_map(move |link| {
        let (name, gateway) = (&link.name, link.uplink(Family::V4).gateway?);
        let subnet = (router.network.addresses.iter()).find(|a| gateway.is_ipv4() && a.net.contains(&gateway))?;
        Some(Severity::Note.says(format!(
            "nothing masquerades on {name}, so the LAN may get no answer from {} (the modem's page) \
             or to `bypass` traffic; add `oifname {name:?} masquerade` to a NAT postrouting chain",
            subnet.net.trunc()
        )))
    })
}

fn outcome<'a>(tests: &'a [InterfaceTest], link: &Link) -> Option<Vec<&'a str>> {
    let index = link.interface.as_ref().map(|interface| interface.index);
    let outcomes = tests.iter().map(|test| test.outcome(&link.name, index));
    Some(outcomes.collect::<Option<Vec<_>>>()?.concat())
}

fn treatment<'a>(rule: &'a Rule, link: &Link) -> Option<Treatment<'a>> {
    Some((&rule.signature, outcome(&rule.exits, link)?))
}

impl<'a> Walk<'a> {
    fn links_where(&self, test: impl Fn(&Link) -> bool) -> LinkSet {
        let links = self.router.links.iter().filter(|link| test(link));
        links.map(|link| link.slot).collect()
    }

    fn each(&self, links: LinkSet) -> impl Iterator<Item = &'a Link> + use<'a> {
        (self.router.links.iter()).filter(move |link| links.contains(link.slot))
    }

    fn names(&self, links: LinkSet) -> Vec<&'a str> {
        self.each(links).map(|link| link.name.as_str()).collect()
    }

    /// A link that has no address at all may yet get either family.
    fn carrying(&self, family: Option<Family>) -> LinkSet {
        self.links_where(|link| {
            family.is_none_or(|family| link.uplink(family).address.is_some())
                || link.uplinks.iter().all(|uplink| uplink.address.is_none())
        })
    }

    fn enter(&mut self, index: usize) {
        let chain = &self.chains[index];
        let Some(base) = chain.base else { return };
        if base.is_nat
            && base.hook == Hook::Postrouting
            && base.priority <= nat_table::PRIORITY
            && !chain.rules.is_empty()
        {
            let text = format!(
                "the NAT chain `{} {}` has priority {}, so it can translate before synrace's at {}, \
                 which ties flows to one link; give it `priority srcnat`",
                chain.table,
                chain.name,
                base.priority,
                nat_table::PRIORITY
            );
            (self.findings).insert((index, 0), Severity::Warning.says(text));
        }
        let all = self.carrying(chain.family);
        let (entrances, exits) = match base.hook {
            Hook::Ingress => (
                all & self.links_where(|link| chain.is_on(&link.name)),
                LinkSet::NONE,
            ),
            Hook::Prerouting | Hook::Input => (all, LinkSet::NONE),
            Hook::Forward => (all, all),
            Hook::Output | Hook::Postrouting | Hook::Egress => (LinkSet::NONE, all),
        };
        let reach = Reach {
            hook: base.hook,
            is_nat: base.is_nat,
            is_early: early::is_before_translation(base),
            is_by_entrance: base.hook == Hook::Ingress,
            entrances,
            exits,
            traffic: Traffic::default(),
        };
        self.follow(index, reach);
    }

    /// The kernel allows no loop, and at most 16 jumps in a row.
    fn follow(&mut self, index: usize, mut reach: Reach) {
        if !self.visited.insert((index, reach)) {
            return;
        }
        let (chains, chain) = (self.chains, &self.chains[index]);
        let treatments: Vec<HashSet<_>> = (self.router.links.iter())
            .map(|link| (chain.rules.iter().filter_map(|rule| treatment(rule, link))).collect())
            .collect();
        for rule in &chain.rules {
            let mut traffic = rule.traffic.within(reach.traffic);
            // The suggested `[[rule]]` does not name the interface that traffic came in on.
            traffic.is_narrower |= !rule.entrances.is_empty();
            let possible = reach.exits & self.carrying(traffic.family);
            let passing = |tests| self.links_where(|link| outcome(tests, link).is_some());
            let matched = Reach {
                entrances: reach.entrances & passing(&rule.entrances),
                exits: possible & passing(&rule.exits),
                traffic,
                is_early: reach.is_early && !rule.passes_replies_by(),
                is_by_entrance: reach.is_by_entrance || !rule.entrances.is_empty(),
                ..reach
            };
            // One rule for each link, all alike, is as good as one for all.
            let is_for_all = |treatment: Treatment| {
                (self.router.links.iter().zip(&treatments)).all(|(link, known)| {
                    !possible.contains(link.slot) || known.contains(&treatment)
                })
            };
            let is_alike =
                (self.each(matched.exits)).all(|link| treatment(rule, link).is_none_or(is_for_all));
            let place = chain.place_of(rule);
            let meets_replies =
                matched.is_early && matched.is_by_entrance && !matched.entrances.is_empty();
            let early = meets_replies
                .then(|| early::judge(self.router, chain, rule))
                .flatten();
            if let Some(finding) = self
                .judge(&place, rule, matched, possible, is_alike)
                .or(early)
            {
                self.findings.entry((index, rule.handle)).or_insert(finding);
            }
            for target in &rule.jumps {
                if let Some(target) = chain.find_target(chains, target) {
                    self.follow(target, matched);
                }
            }
            reach.is_early &= rule.action != Action::Accept
                || !rule.is_only_for_later_packets()
                || rule.passes_replies_by();
            let is_final = matches!(rule.action, Action::Accept | Action::Refuse);
            let on_nothing_else = Traffic {
                family: chain.family,
                ..Traffic::default()
            };
            if is_final && rule.traffic == on_nothing_else && !rule.checks_reverse_path {
                if rule.exits.is_empty() {
                    reach.entrances &= !matched.entrances;
                }
                if rule.entrances.is_empty() && matched.exits == reach.exits {
                    reach.exits = LinkSet::NONE;
                }
            }
        }
    }

    fn judge(
        &mut self,
        place: &str,
        rule: &Rule,
        matched: Reach,
        possible: LinkSet,
        is_alike: bool,
    ) -> Option<Finding> {
        let lookup = reverse_path::lookup_at(matched.hook, rule);
        let drops_replies = |family| {
            let links = self.carrying(Some(family));
            matched.traffic.family.is_none_or(|only| only == family)
                && links.has_several()
                && links.intersects(matched.entrances)
                && !reverse_path::passes_on_links(family, lookup)
        };
        if rule.checks_reverse_path && Family::ALL.into_iter().any(drops_replies) {
            return Some(Severity::Warning.says(format!(
                "{place} is a strict reverse-path check without the mark, which drops IPv6 replies \
                 on all links but one; write it as `fib saddr . mark . iif oif`, in a prerouting chain"
            )));
        }
        if rule.assigns_helper {
            return helpers::in_the_bond(self.router, place, matched.traffic);
        }
        let translates = matches!(rule.action, Action::Masquerade | Action::Snat(_));
        if translates && matched.traffic.family != Some(Family::V6) {
            self.masqueraded |= matched.exits;
        }
        if matched.exits.is_empty() || replacement::is_left_alone(self.router, matched.traffic) {
            return None;
        }
        match rule.action {
            Action::Snat(to) => self.judge_snat(place, to, matched),
            // synrace does both of these itself, for the link that a packet really takes.
            Action::Masquerade | Action::ClampMss => None,
            _ if is_alike || matched.is_nat => None,
            action => Some(self.tells_links_apart(place, action, matched, possible)),
        }
    }

    fn tells_links_apart(
        &self,
        place: &str,
        action: Action,
        matched: Reach,
        all: LinkSet,
    ) -> Finding {
        let problem = format!(
            "{place} tells links apart on the way out ({}), but the firewall sees the link that a \
             packet was routed to, not the one that it takes",
            self.names(matched.exits).join(", ")
        );
        let (cure, via) = match action {
            Action::Refuse => ("remove it", all & !matched.exits),
            _ => ("make it treat all links alike", matched.exits),
        };
        let text = format!("{problem}; {cure}, and if that choice is meant, let synrace make it:");
        let snippet = replacement::via_links(matched.traffic, &self.names(via));
        Severity::Warning.says(text).with(snippet)
    }

    fn judge_snat(&self, place: &str, to: Option<IpAddr>, matched: Reach) -> Option<Finding> {
        let owner = self.links_where(|link| {
            to.is_some_and(|to| link.uplink(Family::of(to)).address == Some(to))
        });
        if owner == matched.exits && replacement::is_whole_lan(self.router, matched.traffic) {
            // A masquerade with the address written out.
            return None;
        }
        let problem = format!("{place} is an SNAT rule that synrace's own translation pre-empts");
        let (cure, snippet) = match owner {
            LinkSet::NONE => (
                "to keep it, leave that traffic to the kernel",
                replacement::bypass(matched.traffic),
            ),
            _ => (
                "to keep that address, remove it and name the link",
                replacement::via_links(matched.traffic, &self.names(owner)),
            ),
        };
        Some((Severity::Warning.says(format!("{problem}; {cure}:"))).with(snippet))
    }
}
