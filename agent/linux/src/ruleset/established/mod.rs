//! Finds the rules that need every packet of a forwarded TCP or UDP flow, such as a rate limit, and
//! the flows that can reach them. In doubt, a rule does and a flow can.

mod packets;
mod walk;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use itertools::iproduct;
use synrace_net::{Family, Interface, TCP, UDP};

use super::steps::{ESTABLISHED, End, INVALID, KeyRange, Keys, UNTRACKED};
use super::{Base, Chain, Hook};
use packets::{Packets, Passing, Scope, Values};
use walk::{Finding, TooLarge, Walk};

/// Bounds the time that a firewall with very many paths takes, to about a second.
const MOST_RULES_VISITED: usize = 2_000_000;

/// The flows leave one of the `lans` by one of the `links`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Passages {
    pub lans: Vec<Interface>,
    pub links: Vec<Interface>,
    /// One of those has a qdisc that could sort packets by their marks.
    pub has_qdiscs: bool,
    /// A link routes a prefix, so the answer to a datagram from outside looks like a new flow.
    pub has_prefixes: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    /// As `nft -a list ruleset` shows it.
    pub rule: String,
    /// Completes "the rule ...".
    pub why: String,
    /// `None` for all flows.
    pub flows: Option<Vec<Flows>>,
}

/// As their outbound packets show them.
#[derive(Clone, Debug, PartialEq)]
pub struct Flows {
    pub lans: BTreeSet<u32>,
    pub protocols: BTreeSet<u8>,
    pub sources: Vec<IpNet>,
    pub destinations: Vec<IpNet>,
    pub source_ports: Vec<RangeInclusive<u16>>,
    pub destination_ports: Vec<RangeInclusive<u16>>,
}

/// Gives the keys of a named set, by its table and its name, if they can be relied on.
pub type ReadSet<'a> = dyn FnMut(&str, &str) -> Option<Vec<KeyRange>> + 'a;

/// By rule, with why.
type Found = BTreeMap<String, (String, BTreeMap<(Family, Scope), Flows>)>;

pub fn demands(chains: &[Chain], passages: &Passages, read_set: &mut ReadSet) -> Vec<Demand> {
    let Ok(found) = find(chains, passages, read_set) else {
        return vec![Demand::for_all(
            "the ruleset",
            "has too many paths to examine",
        )];
    };
    let demand = |(rule, (why, flows)): (_, (_, BTreeMap<_, _>))| Demand {
        rule,
        why,
        flows: Some(flows.into_values().collect()),
    };
    found.into_iter().map(demand).collect()
}

impl Demand {
    pub fn for_all(rule: &str, why: &str) -> Self {
        Self {
            rule: rule.into(),
            why: why.into(),
            flows: None,
        }
    }
}

fn find(chains: &[Chain], passages: &Passages, read_set: &mut ReadSet) -> Result<Found, TooLarge> {
    let by_name: HashMap<_, _> = (chains.iter())
        .map(|chain| ((chain.table.as_str(), chain.name.as_str()), chain))
        .collect();
    // A NAT chain sees only a flow's first packet.
    let mut bases: Vec<_> = (chains.iter())
        .filter_map(|chain| Some((chain, chain.base.filter(|base| !base.is_nat)?)))
        .collect();
    bases.sort_by_key(|(_, base)| is_tracked_by(base));
    let (mut found, mut rules_left) = (Found::new(), MOST_RULES_VISITED);
    let (lans, links) = (&passages.lans, &passages.links);
    let openings = [(TCP, false), (UDP, false), (UDP, true)];
    let openings = &openings[..2 + usize::from(passages.has_prefixes)];
    for (lan, link, family, &(protocol, is_opened_outside), is_reply) in
        iproduct!(lans, links, Family::ALL, openings, [false, true])
    {
        let (entrance, exit) = if is_reply { (link, lan) } else { (lan, link) };
        let mut untracked = None;
        for (chain, base) in bases
            .iter()
            .filter(|(chain, _)| chain.family.is_none_or(|only| only == family))
        {
            let is_on = |interface: &Interface| chain.is_on(&interface.name);
            let exit = match base.hook {
                Hook::Ingress if is_on(entrance) => None,
                Hook::Prerouting => None,
                Hook::Egress if is_on(exit) => Some(exit),
                Hook::Forward | Hook::Postrouting => Some(exit),
                _ => continue,
            };
            let state = if is_tracked_by(base) {
                ESTABLISHED
            } else {
                INVALID
            };
            let states = [
                (state, Some(Scope::default())),
                (UNTRACKED, untracked.clone()),
            ];
            for (state, scope) in states
                .into_iter()
                .filter_map(|(state, scope)| Some((state, scope?)))
            {
                let mut walk = Walk {
                    packets: Packets {
                        family,
                        protocol,
                        is_reply,
                        is_opened_outside,
                        state,
                        entrance,
                        exit,
                    },
                    chains: &by_name,
                    has_qdiscs: passages.has_qdiscs,
                    rules_left: &mut rules_left,
                    findings: Vec::new(),
                    untracked: untracked.take(),
                    survived: 0,
                    unread: Vec::new(),
                };
                walk.enter(chain, scope)?;
                untracked = walk.untracked;
                for finding in walk.findings {
                    record(&mut found, finding, walk.packets, lan, read_set);
                }
            }
        }
    }
    Ok(found)
}

/// Whether conntrack has seen a packet by the time that it enters this chain.
fn is_tracked_by(base: &Base) -> bool {
    match base.hook {
        Hook::Ingress => false,
        Hook::Prerouting => base.priority > libc::NF_IP_PRI_CONNTRACK,
        _ => true,
    }
}

fn record(
    found: &mut Found,
    finding: Finding,
    packets: Packets,
    lan: &Interface,
    read_set: &mut ReadSet,
) -> Option<()> {
    let mut passing = Passing {
        scope: Cow::Owned(finding.scope),
        is_exact: false,
        varies: false,
    };
    for test in finding.unread {
        if let Keys::Set(name) = &test.keys
            && let Some(keys) = read_set(&finding.chain.table, name)
        {
            passing = packets.test(test, &keys, passing)?;
        }
    }
    let place = finding.chain.place_of(finding.rule);
    let (_, by_scope) =
        (found.entry(place)).or_insert_with(|| (finding.why.into(), BTreeMap::new()));
    let flows = (by_scope.entry((packets.family, passing.scope.into_owned()))).or_insert_with_key(
        |(family, Scope(ends))| Flows {
            lans: BTreeSet::new(),
            protocols: BTreeSet::new(),
            sources: prefixes(*family, &ends[End::Source as usize]),
            destinations: prefixes(*family, &ends[End::Destination as usize]),
            source_ports: ports(&ends[End::SourcePort as usize]),
            destination_ports: ports(&ends[End::DestinationPort as usize]),
        },
    );
    flows.lans.insert(lan.index);
    flows.protocols.insert(packets.protocol);
    Some(())
}

fn prefixes(family: Family, values: &Values) -> Vec<IpNet> {
    let ipv4 = |value: u128| Ipv4Addr::from((value >> 96) as u32);
    let of_range = |range: &RangeInclusive<u128>| -> Vec<IpNet> {
        let (first, last) = (*range.start(), *range.end());
        match family {
            Family::V4 => Ipv4Subnets::new(ipv4(first), ipv4(last), 0)
                .map(IpNet::V4)
                .collect(),
            Family::V6 => {
                (Ipv6Subnets::new(Ipv6Addr::from(first), last.into(), 0).map(IpNet::V6)).collect()
            }
        }
    };
    values.iter().flat_map(of_range).collect()
}

fn ports(values: &Values) -> Vec<RangeInclusive<u16>> {
    let port = |value: &u128| (value >> 112) as u16;
    (values
        .iter()
        .map(|range| port(range.start())..=port(range.end())))
    .collect()
}
