//! Decodes and judges a table without a kernel to ask. The fuzzer enters here.

use std::collections::BTreeMap;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_netfilter::nftables::{
    NfTablesMessage as Nft, RuleAttribute, SetAttribute, SetElementList,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterProtoFamily as TableFamily};
use synrace_net::{Family, example};

use super::established::{self, Demand, Passages};
use super::model::{Base, Chain, Hook};
use super::sets::Set;
use super::{decode, read, steps};
use crate::attributes::attribute;
use crate::netlink::messages_in;
use crate::nftables::nftables_part;

/// `dump` has the netlink messages of sets, of the elements that they all hold, and then of rules.
/// The first rule's chain is taken to be at the forward hook, between `wan1` and `wan2`.
pub fn from_bytes(dump: &[u8]) -> (Vec<Chain>, Vec<Demand>) {
    let (mut chains, mut sets, mut elements) = (Vec::new(), BTreeMap::new(), Vec::new());
    for (family, message) in parts_of(dump) {
        match message {
            Nft::NewSet(set) => {
                let name = attribute!(set.attributes, SetAttribute::Name).cloned();
                sets.insert(name.unwrap_or_default(), Set::described_by(&set.attributes));
            }
            Nft::NewSetElement(batch) => {
                let list = attribute!(batch.attributes, SetElementList::Elements);
                elements.extend(list.into_iter().flatten().filter_map(read::element));
            }
            Nft::NewRule(message) => {
                let (attributes, mut elements_of) =
                    (message.attributes, |_: &str| elements.clone());
                let mut rule = decode::rule(&attributes, family, &mut elements_of);
                rule.steps = steps::decode(&attributes, &sets, &mut elements_of);
                let name = attribute!(attributes, RuleAttribute::Chain).map_or("", |name| name);
                chain_named(&mut chains, name, family).rules.push(rule);
            }
            _ => {}
        }
    }
    let mut lans = example::network(2).interfaces;
    let passages = Passages {
        links: lans.split_off(1),
        lans,
        has_qdiscs: true,
        has_prefixes: true,
    };
    let mut keys_of = |_: &str, name: &str| {
        let ranges = sets.get(name)?.ranges(&elements);
        Some(ranges.map(|(range, _)| range).collect())
    };
    let demands = established::demands(&chains, &passages, &mut keys_of);
    (chains, demands)
}

fn chain_named<'a>(
    chains: &'a mut Vec<Chain>,
    name: &str,
    family: Option<Family>,
) -> &'a mut Chain {
    let place = chains.iter().position(|chain| chain.name == name);
    let place = place.unwrap_or_else(|| {
        chains.push(Chain {
            name: name.into(),
            family,
            base: chains.is_empty().then_some(Base {
                hook: Hook::Forward,
                priority: 0,
                is_nat: false,
                drops_the_rest: false,
            }),
            ..Chain::default()
        });
        chains.len() - 1
    });
    &mut chains[place]
}

fn parts_of(dump: &[u8]) -> impl Iterator<Item = (Option<Family>, Nft)> {
    messages_in::<NetfilterMessage>(dump).filter_map(|message| {
        let NetlinkPayload::InnerMessage(message) = message.payload else {
            return None;
        };
        let family = match message.header.family {
            TableFamily::IPv4 => Some(Family::V4),
            TableFamily::IPv6 => Some(Family::V6),
            _ => None,
        };
        Some((family, nftables_part(message)?))
    })
}
