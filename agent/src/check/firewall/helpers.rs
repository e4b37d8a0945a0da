//! Finds the conntrack helpers whose connections are bonded. The hub translates those, and not the
//! kernel here, so no helper rewrites the addresses inside them.

use synrace_core::config::{Rule, Via};
use synrace_core::selection::{Field, Selection};
use synrace_linux::ruleset::Traffic;

use super::replacement;
use crate::check::finding::{Finding, Severity};
use crate::check::router::Router;

pub fn in_the_bond(router: Router, place: &str, traffic: Traffic) -> Option<Finding> {
    let might_match = |rule: &Rule| {
        rule.selection
            .overlaps(&Selection::default().with(Field::Port, traffic.port))
    };
    let mut earlier = router
        .config
        .rule
        .iter()
        .take_while(|rule| rule.via == Via::Bond || !replacement::covers(rule, traffic));
    earlier.find(|rule| rule.via == Via::Bond && might_match(rule))?;
    let links: Vec<_> = router.links.iter().map(|link| link.name.as_str()).collect();
    let text = format!(
        "{place} assigns a conntrack helper, which cannot rewrite the connections that go through \
         the bond; to send them by a link, put this before the bond's rule:"
    );
    Some((Severity::Warning.says(text)).with(replacement::via_links(traffic, &links)))
}
