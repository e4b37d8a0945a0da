//! Picks the link for connections that have a conntrack helper. The kernel translates those before
//! the datapath sees their first packet, so they cannot be raced.

use std::net::IpAddr;

use synrace_common::{Family, LinkSet};

use crate::config::{Fallback, Rule, Via};
use crate::links::Link;
use crate::selectors::{Selector, Spelling};
use crate::snapshot::Verdicts;

/// The source that the first selector to match gives a connection. With none it is left to the
/// datapath, which bonds or drops it.
pub fn sources(verdicts: &Verdicts) -> Vec<(Selector, Option<IpAddr>)> {
    let defaults = Rule::default();
    let rules = verdicts.snapshot.config.rule.iter().chain([&defaults]);
    let steered = rules.filter(|rule| rule.via != Via::Bypass);
    let for_rule = |rule: &'_ Rule| {
        let Spelling {
            selectors,
            is_exact,
        } = Spelling::of(rule, &[]);
        // What the kernel cannot match is passed over, unless its flows must never take another link.
        (selectors.into_iter())
            .filter(|_| is_exact || rule.fallback != Fallback::Any)
            .map(move |selector| {
                let link = link_for(rule, selector.family, verdicts).filter(|_| is_exact);
                let source = link.and_then(|link| link.uplink(selector.family).address);
                (selector, source)
            })
            .collect::<Vec<_>>()
    };
    steered.flat_map(for_rule).collect()
}

/// The addresses of the links that a datagram flow need not leave.
pub fn tenable_addresses(verdicts: &Verdicts) -> Vec<IpAddr> {
    let of_family = |family: Family| {
        let [_, drops_udp] = verdicts.dropping[family as usize];
        let healthy = verdicts.site.healthy[family as usize] & !drops_udp;
        (verdicts.snapshot.links.iter())
            .filter(move |link| healthy.contains(link.slot) && !verdicts.is_outranked(link, family))
            .filter_map(move |link| link.uplink(family).address)
    };
    Family::ALL.into_iter().flat_map(of_family).collect()
}

/// Round-trip times play no part, since each change of mind rewrites the kernel's table.
fn link_for<'a>(rule: &Rule, family: Family, verdicts: &'a Verdicts) -> Option<&'a Link> {
    let (site, index) = (&verdicts.site, family as usize);
    let falls_back = rule.fallback == Fallback::Any;
    if rule.via == Via::Bond && (!falls_back || site.bond.families >> index & 1 != 0) {
        return None;
    }
    let place = |link: &Link| rule.links().iter().position(|name| *name == link.name);
    // The same rule may cover TCP and UDP.
    let [drops_tcp, drops_udp] = verdicts.dropping[index];
    let failing = site.distrust.lying | drops_tcp | drops_udp;
    let is_in = |set: LinkSet, link: &Link| set.contains(link.slot);
    (verdicts.snapshot.links.iter())
        .filter(|link| is_in(site.usable[index], link) && (falls_back || place(link).is_some()))
        .min_by_key(|link| {
            (
                is_in(site.shunned[index], link),
                !is_in(site.healthy[index], link),
                is_in(failing, link),
                place(link).is_none(),
                link.tier,
                is_in(site.benched[index] | site.demoted, link),
                place(link),
                link.handicap,
            )
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::tests::verdicts;

    fn link_number(rule: &str, change: impl Fn(&mut Verdicts)) -> Option<usize> {
        let mut verdicts = verdicts(3, "");
        change(&mut verdicts);
        let link = link_for(&Rule::of(rule), Family::V4, &verdicts);
        link.map(|link| link.slot + 1)
    }

    #[test]
    fn a_rule_falls_back_only_if_it_may() {
        let only_wan2_works = |verdicts: &mut Verdicts| verdicts.site.healthy[0] = LinkSet::of(1);
        let (named, confined) = (
            "via = ['wan3', 'wan1']",
            "via = ['wan3']\nfallback = 'drop'",
        );
        assert_eq!(link_number(named, |_| {}), Some(3));
        assert_eq!(link_number(named, only_wan2_works), Some(2));
        assert_eq!(link_number(confined, only_wan2_works), Some(3));
        assert_eq!(
            link_number(confined, |v| v.site.usable[0] = LinkSet::of(1)),
            None
        );
        assert_eq!(
            link_number("", |v| v.site.shunned[0] = LinkSet::of(0)),
            Some(2)
        );
    }

    #[test]
    fn a_rule_that_the_kernel_cannot_match_costs_only_its_own_hosts_their_helpers() {
        let rule =
            "[[rule]]\nsource = '192.0.2.0/24'\nnot_lan = 'a'\nvia = ['wan2']\nfallback = 'drop'";
        let all = sources(&verdicts(3, rule));
        let of_ipv4 = all.iter().filter(|(one, _)| one.family == Family::V4);
        let found: Vec<_> = of_ipv4
            .map(|(one, to)| (one.source, to.is_some()))
            .collect();
        assert_eq!(found, [("192.0.2.0/24".parse().ok(), false), (None, true)]);
    }

    #[test]
    fn the_bond_keeps_its_traffic() {
        assert_eq!(
            link_number("via = 'bond'", |v| v.site.bond.families = 1),
            None
        );
        assert_eq!(link_number("via = 'bond'\nfallback = 'drop'", |_| {}), None);
        assert_eq!(link_number("via = 'bond'", |_| {}), Some(1));
    }
}
