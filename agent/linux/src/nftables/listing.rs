//! What the kernel says that a table holds, in a form that can be compared.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, ExpressionAttribute, Expressions, ListAttribute,
    NfTablesMessage as Nft, RuleAttribute, RuleMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::rule::{NFTA_COUNTER_PACKETS, USER_DATA_COMMENT};
use crate::attributes::{attribute, untyped};
use crate::netlink::Netlink;

/// A rule's expressions and its comment.
type ListedRule = (Vec<ListAttribute<ExpressionAttribute>>, Option<String>);

/// It leaves out handles and counts, which differ between tables that do the same.
#[derive(Default, PartialEq)]
pub struct Listing {
    /// The table's flags, and how many chains and sets it has.
    table: Vec<TableAttribute>,
    /// By name: the hook, priority, type and policy, and then the rules.
    chains: BTreeMap<String, (Vec<ChainAttribute>, Vec<ListedRule>)>,
}

/// Packets by the comment of the rule that counted them.
pub type Drops = BTreeMap<String, u64>;

pub fn in_inet(message: Nft) -> NetfilterMessage {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0);
    NetfilterMessage::new(header, message)
}

impl Listing {
    /// Asks for `chains` by name, as another firewall may have thousands. What is missing is left out.
    pub fn read(table: &str, chains: &[&str]) -> io::Result<(Self, Drops)> {
        let (mut listing, mut drops) = (Self::default(), Drops::new());
        let mut netlink = Netlink::open(NETLINK_NETFILTER)?;
        let mut get = |request| match netlink.get(in_inet(request)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            answer => answer.map(nftables_part),
        };
        let attributes = vec![TableAttribute::Name(table.into())];
        if let Some(Nft::NewTable(found)) = get(Nft::GetTable(TableMessage { attributes }))? {
            listing.table = found.attributes;
            (listing.table)
                .retain(|a| matches!(a, TableAttribute::Flags(_) | TableAttribute::Use(_)));
        }
        for name in chains {
            use ChainAttribute::{Hook, Name, Policy, Table, Type};
            let attributes = vec![Table(table.into()), Name((*name).into())];
            if let Some(Nft::NewChain(mut found)) = get(Nft::GetChain(ChainMessage { attributes }))?
            {
                (found.attributes).retain(|a| matches!(a, Hook(_) | Policy(_) | Type(_)));
                listing
                    .chains
                    .insert((*name).into(), (found.attributes, Vec::new()));
            }
        }
        let attributes = vec![RuleAttribute::Table(table.into())];
        let request = in_inet(Nft::GetRule(RuleMessage { attributes }));
        for message in netlink.dump(request, nftables_part)? {
            if let Nft::NewRule(rule) = message {
                listing.add_rule(&rule.attributes, &mut drops);
            }
        }
        Ok((listing, drops))
    }

    fn add_rule(&mut self, rule: &[RuleAttribute], drops: &mut Drops) {
        let chain = attribute!(rule, RuleAttribute::Chain)
            .cloned()
            .unwrap_or_default();
        let mut steps = attribute!(rule, RuleAttribute::Expressions)
            .cloned()
            .unwrap_or_default();
        let comment = attribute!(rule, RuleAttribute::UserData).and_then(|data| match &data[..] {
            [USER_DATA_COMMENT, _, text @ .., 0] => {
                Some(String::from_utf8_lossy(text).into_owned())
            }
            _ => None,
        });
        let packets = steps.iter_mut().find_map(take_count);
        if let Some((reason, packets)) = comment.clone().zip(packets) {
            *drops.entry(reason).or_default() += packets;
        }
        self.chains
            .entry(chain)
            .or_default()
            .1
            .push((steps, comment));
    }

    pub fn rules(&self) -> usize {
        self.chains.values().map(|(_, rules)| rules.len()).sum()
    }

    /// Whether the chain did the same in both. In a dormant table it does nothing.
    pub fn agrees_on(&self, chain: &str, other: &Self) -> bool {
        attribute!(self.table, TableAttribute::Flags)
            == attribute!(other.table, TableAttribute::Flags)
            && self.chains.get(chain) == other.chains.get(chain)
    }
}

fn nftables_part(message: NetfilterMessage) -> Option<Nft> {
    match message.inner {
        NetfilterMessageInner::NfTables(message) => Some(message),
        _ => None,
    }
}

/// Empties the step if it is a counter.
fn take_count(step: &mut ListAttribute<ExpressionAttribute>) -> Option<u64> {
    use ExpressionAttribute::{Data, Name};
    let ListAttribute::Element(parts) = step else {
        return None;
    };
    match &mut parts[..] {
        [Name(name), Data(Expressions::Other { attributes, .. })] if name == "counter" => {
            let packets = untyped(&std::mem::take(attributes), NFTA_COUNTER_PACKETS)?;
            Some(u64::from_be_bytes(packets.try_into().ok()?))
        }
        _ => None,
    }
}
