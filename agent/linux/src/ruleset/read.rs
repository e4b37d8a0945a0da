//! Fetches the ruleset over netlink.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use netlink_packet_netfilter::nftables::{
    self as nft, ChainAttribute, ChainMessage, DataAttribute, ListAttribute,
    NfTablesMessage as Nft, RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute,
    SetElementList, SetElementMessage, SetMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily as TableFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use synrace_net::Family;

use super::decode::{self, Element};
use super::established::{self, Demand, Passages};
use super::model::{Base, Chain, Hook, Ruleset};
use super::sets::{self, Set};
use super::steps::{self, KeyRange};
use crate::attributes::{attribute, untyped, untyped_text};
use crate::cure::{OrCure, UNSUPPORTED};
use crate::netlink::Netlink;
use crate::nftables::nftables_part;

const NFT_TABLE_F_DORMANT: u32 = 1;
const NFTA_DEVICE_NAME: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_FLOWTABLE_TABLE: u16 = 1;
const NFTA_FLOWTABLE_NAME: u16 = 2;

/// A larger set is taken to hold anything, as its elements would crowd the datapath's tables.
const MOST_ELEMENTS: usize = 8192;

/// Reads one table.
struct Reader {
    netlink: Netlink,
    family: TableFamily,
    table: String,
    sets: BTreeMap<String, Set>,
    /// Of the sets that have been read.
    elements: BTreeMap<String, Vec<Element>>,
}

/// What the firewall needs to see of established flows.
#[derive(Debug, Default)]
pub struct Demands {
    pub rules: Vec<Demand>,
    /// The sets whose elements that rests on.
    pub sets_read: BTreeSet<String>,
}

/// Leaves out the `inet` tables named in `ours`, dormant tables, and those that see no routed packets.
pub fn read(ours: &[&str]) -> anyhow::Result<Ruleset> {
    Ok(read_tables(ours)?.0)
}

pub fn demands(ours: &[&str], passages: &Passages) -> anyhow::Result<Demands> {
    let (ruleset, mut readers) = read_tables(ours)?;
    let mut read_set = |table: &str, name: &str| readers.get_mut(table)?.keys_of(name);
    let rules = established::demands(&ruleset.chains, passages, &mut read_set);
    let read = readers
        .into_values()
        .flat_map(|reader| reader.elements.into_keys());
    Ok(Demands {
        rules,
        sets_read: read.collect(),
    })
}

/// With a reader for each table, by its title. It starts again if a table vanishes meanwhile.
fn read_tables(ours: &[&str]) -> anyhow::Result<(Ruleset, BTreeMap<String, Reader>)> {
    let mut outcome = read_tables_once(ours);
    for _ in 0..3 {
        if (outcome.as_ref()).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            outcome = read_tables_once(ours);
        }
    }
    let cures = [(UNSUPPORTED, "the kernel needs nf_tables")];
    outcome.or_cure("cannot read the firewall", &cures)
}

fn read_tables_once(ours: &[&str]) -> io::Result<(Ruleset, BTreeMap<String, Reader>)> {
    let (mut ruleset, mut readers) = (Ruleset::default(), BTreeMap::new());
    for (family, keyword, only) in [
        (TableFamily::Inet, "inet", None),
        (TableFamily::IPv4, "ip", Some(Family::V4)),
        (TableFamily::IPv6, "ip6", Some(Family::V6)),
        (TableFamily::NetDev, "netdev", None),
    ] {
        for table in Reader::open(family, "")?.tables(ours)? {
            let title = format!("{keyword} {table}");
            let mut reader = Reader::open(family, &table)?;
            let mut chains = reader.chains()?;
            for chain in &mut chains {
                (chain.table, chain.family) = (title.clone(), only);
            }
            reader.add_rules(&mut chains)?;
            ruleset.chains.extend(chains);
            let flowtables = reader.flowtables().into_iter();
            (ruleset.flowtables).extend(flowtables.map(|name| format!("{title} {name}")));
            readers.insert(title, reader);
        }
    }
    Ok((ruleset, readers))
}

impl Reader {
    fn open(family: TableFamily, table: &str) -> io::Result<Self> {
        Ok(Self {
            netlink: Netlink::open(NETLINK_NETFILTER)?,
            family,
            table: table.into(),
            sets: BTreeMap::new(),
            elements: BTreeMap::new(),
        })
    }

    fn dump<T>(&mut self, request: Nft, pick: impl Fn(Nft) -> Option<T>) -> io::Result<Vec<T>> {
        let request = NetfilterMessage::new(NetfilterHeader::new(self.family, 0, 0), request);
        self.netlink
            .dump(request, |message| pick(nftables_part(message)?))
    }

    fn tables(&mut self, ours: &[&str]) -> io::Result<Vec<String>> {
        let is_inet = self.family == TableFamily::Inet;
        let attributes = Vec::new();
        self.dump(Nft::GetTable(TableMessage { attributes }), |message| {
            let Nft::NewTable(TableMessage { attributes }) = message else {
                return None;
            };
            let name = attribute!(attributes, TableAttribute::Name)?;
            let flags = attribute!(attributes, TableAttribute::Flags).map_or(0, |f| f.bits());
            let is_ours = is_inet && ours.contains(&name.as_str());
            (!is_ours && flags & NFT_TABLE_F_DORMANT == 0).then(|| name.clone())
        })
    }

    fn chains(&mut self) -> io::Result<Vec<Chain>> {
        let (family, table) = (self.family, self.table.clone());
        let attributes = Vec::new();
        self.dump(Nft::GetChain(ChainMessage { attributes }), |message| {
            let Nft::NewChain(ChainMessage { attributes }) = message else {
                return None;
            };
            attribute!(attributes, ChainAttribute::Table).filter(|name| **name == table)?;
            Some(Chain {
                name: attribute!(attributes, ChainAttribute::Name)?.clone(),
                base: base(&attributes, family),
                devices: devices(&attributes).unwrap_or_default(),
                ..Chain::default()
            })
        })
    }

    fn sets(&mut self) -> io::Result<BTreeMap<String, Set>> {
        let attributes = vec![SetAttribute::Table(self.table.clone())];
        let sets = self.dump(Nft::GetSet(SetMessage { attributes }), |message| {
            let Nft::NewSet(SetMessage { attributes }) = message else {
                return None;
            };
            let name = attribute!(attributes, SetAttribute::Name)?;
            Some((name.clone(), Set::described_by(&attributes)))
        })?;
        Ok(sets.into_iter().collect())
    }

    fn add_rules(&mut self, chains: &mut [Chain]) -> io::Result<()> {
        let attributes = vec![RuleAttribute::Table(self.table.clone())];
        let request = Nft::GetRule(RuleMessage { attributes });
        let rules = self.dump(request, |message| match message {
            Nft::NewRule(rule) => Some(rule.attributes),
            _ => None,
        })?;
        let sets = self.sets()?;
        let mut chains: HashMap<_, _> = (chains.iter_mut())
            .map(|chain| (chain.name.clone(), chain))
            .collect();
        for attributes in rules {
            let name = attribute!(attributes, RuleAttribute::Chain);
            if let Some(chain) = name.and_then(|name| chains.get_mut(name)) {
                // A set that has gone since has taken its rule along.
                let mut elements = |set: &str| self.elements_of(set).unwrap_or_default().to_vec();
                let mut rule = decode::rule(&attributes, chain.family, &mut elements);
                rule.steps = steps::decode(&attributes, &sets, &mut elements);
                chain.rules.push(rule);
            }
        }
        self.sets = sets;
        Ok(())
    }

    /// `None` for a set that must be taken to hold anything, and whose changes therefore do not matter.
    fn keys_of(&mut self, name: &str) -> Option<Vec<KeyRange>> {
        let set = self.sets.remove(name).filter(|set| !set.is_volatile)?;
        if !self.elements.contains_key(name) {
            let elements = self.fetch_elements(name).ok();
            let elements = elements.filter(|all| all.len() <= MOST_ELEMENTS)?;
            self.elements.insert(name.into(), elements);
        }
        let keys = set
            .ranges(&self.elements[name])
            .map(|(range, _)| range)
            .collect();
        self.sets.insert(name.into(), set);
        Some(keys)
    }

    fn elements_of(&mut self, set: &str) -> io::Result<&[Element]> {
        if !self.elements.contains_key(set) {
            let elements = self.fetch_elements(set)?;
            self.elements.insert(set.into(), elements);
        }
        Ok(&self.elements[set])
    }

    fn fetch_elements(&mut self, set: &str) -> io::Result<Vec<Element>> {
        let attributes = vec![
            SetElementList::Table(self.table.clone()),
            SetElementList::Set(set.into()),
        ];
        let request = Nft::GetSetElement(SetElementMessage { attributes });
        let batches = self.dump(request, |message| {
            let Nft::NewSetElement(SetElementMessage { attributes }) = message else {
                return None;
            };
            let list = attribute!(attributes, SetElementList::Elements)?;
            Some(list.iter().filter_map(element).collect::<Vec<_>>())
        })?;
        Ok(batches.into_iter().flatten().collect())
    }

    /// A kernel without flowtables may refuse the question.
    fn flowtables(&mut self) -> Vec<String> {
        let table = self.table.clone();
        let names = self.dump(Nft::GetFlowTable(Vec::new()), |message| {
            let Nft::NewFlowTable(attributes) = message else {
                return None;
            };
            untyped_text(&attributes, NFTA_FLOWTABLE_TABLE).filter(|name| *name == table)?;
            untyped_text(&attributes, NFTA_FLOWTABLE_NAME)
        });
        names.unwrap_or_default()
    }
}

fn base(attributes: &[ChainAttribute], family: TableFamily) -> Option<Base> {
    use Hook::{Egress, Forward, Ingress, Input, Output, Postrouting, Prerouting};
    let hooks: &[Hook] = match family {
        TableFamily::NetDev => &[Ingress, Egress],
        _ => &[Prerouting, Input, Forward, Output, Postrouting, Ingress],
    };
    let hook = attribute!(attributes, ChainAttribute::Hook)?;
    let number = u32::from(*attribute!(hook, nft::Hook::Number)?);
    Some(Base {
        hook: *hooks.get(number as usize)?,
        priority: attribute!(hook, nft::Hook::Priority)?.cast_signed(),
        is_nat: attribute!(attributes, ChainAttribute::Type)? == "nat",
        drops_the_rest: attribute!(attributes, ChainAttribute::Policy)
            == Some(&(libc::NF_DROP as u32)),
    })
}

fn devices(attributes: &[ChainAttribute]) -> Option<Vec<String>> {
    let hook = attribute!(attributes, ChainAttribute::Hook)?;
    let Some(list) = attribute!(hook, nft::Hook::NetDevices) else {
        return Some(vec![attribute!(hook, nft::Hook::NetDeviceName)?.clone()]);
    };
    (list
        .chunks(1)
        .map(|device| untyped_text(device, NFTA_DEVICE_NAME)))
    .collect()
}

pub(super) fn element(item: &ListAttribute<SetElementAttribute>) -> Option<Element> {
    let ListAttribute::Element(attributes) = item else {
        return None;
    };
    let key = match attribute!(attributes, SetElementAttribute::Key) {
        Some(DataAttribute::Value(key)) => key.clone(),
        _ => Vec::new(),
    };
    let flags = attribute!(attributes, SetElementAttribute::Flags).map_or(0, |f| f.bits());
    Some(Element {
        key,
        last_key: attribute!(attributes, SetElementAttribute::KeyEnd)
            .and_then(|nest| untyped(nest, NFTA_DATA_VALUE)),
        ends_interval: flags & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0,
        value: attribute!(attributes, SetElementAttribute::Data).cloned(),
        has_meter: attribute!(attributes, SetElementAttribute::Expression)
            .is_some_and(sets::is_meter)
            || attribute!(attributes, SetElementAttribute::ListExpressions)
                .is_some_and(|list| sets::has_meter(list)),
    })
}
