//! Why some flows stay off the fast path. The field names are public.

use std::fmt;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use synrace_linux::ruleset::{Demand, Flows};
use synrace_net::{Family, TCP};

use super::text::printable;

/// Of a longer list, the rest is only counted.
const MOST_NAMED: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exemption {
    /// Of the firewall or of the configuration.
    pub rule: String,
    pub reason: String,
    pub flows: String,
}

impl Exemption {
    pub fn of(demand: &Demand) -> Self {
        let kinds = demand.flows.iter().flatten().map(describe).collect_vec();
        // What holds in both families needs neither named.
        let is_in_both = |text: &String| {
            (Family::ALL.iter()).all(|family| kinds.contains(&(*family, text.clone())))
        };
        let texts = kinds.iter().map(|(family, text)| match is_in_both(text) {
            true => text.clone(),
            false => format!("{family} {text}"),
        });
        Self {
            rule: demand.rule.clone(),
            reason: demand.why.clone(),
            flows: match demand.flows {
                Some(_) => some_of(texts.unique().collect(), "; "),
                None => "all flows".into(),
            },
        }
    }

    pub fn of_rule(rule: &synrace_core::config::Rule) -> Self {
        Self {
            rule: rule.label(),
            reason: "has fast_path = false".into(),
            flows: "its flows".into(),
        }
    }
}

fn some_of(items: Vec<String>, separator: &str) -> String {
    let named = items.iter().take(MOST_NAMED).join(separator);
    match items.len().saturating_sub(MOST_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

fn describe(flows: &Flows) -> (Family, String) {
    let nets = |word, nets: &[IpNet]| {
        let named = nets.iter().map(ToString::to_string).collect();
        let is_narrower = nets.iter().all(|net| net.prefix_len() > 0);
        is_narrower.then(|| format!("{word} {}", some_of(named, ", ")))
    };
    let ports = |word, ranges: &[RangeInclusive<u16>]| {
        let bounds =
            |range: &RangeInclusive<u16>| [range.start(), range.end()].iter().dedup().join("-");
        let named = ranges.iter().map(bounds).collect();
        (ranges != [0..=u16::MAX]).then(|| format!("{word} port {}", some_of(named, ", ")))
    };
    let protocol = flows.protocols.iter().exactly_one().ok();
    let words = [
        protocol.map(|number| if *number == TCP { "TCP" } else { "UDP" }.into()),
        Some("flows".into()),
        nets("from", &flows.sources),
        ports("from", &flows.source_ports),
        nets("to", &flows.destinations),
        ports("to", &flows.destination_ports),
    ];
    let family = (flows.sources.first()).map_or(Family::V4, |net| Family::of(net.addr()));
    (family, words.into_iter().flatten().join(" "))
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rule, reason) = (printable(&self.rule), printable(&self.reason));
        write!(
            f,
            "{rule} {reason}, so these stay off the fast path: {}",
            self.flows
        )
    }
}
