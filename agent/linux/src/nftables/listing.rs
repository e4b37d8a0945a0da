//! What the kernel says that a table holds, in a form that can be compared.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_core::NetlinkPayload;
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
use crate::netlink::{Netlink, messages_in};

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
                let chain = (found.attributes, Vec::new());
                listing.chains.insert((*name).into(), chain);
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
        let chain = attribute!(rule, RuleAttribute::Chain).cloned();
        let steps = attribute!(rule, RuleAttribute::Expressions).cloned();
        let (chain, mut steps) = (chain.unwrap_or_default(), steps.unwrap_or_default());
        let comment = attribute!(rule, RuleAttribute::UserData).and_then(|data| match &data[..] {
            [USER_DATA_COMMENT, _, text @ .., 0] => {
                Some(String::from_utf8_lossy(text).into_owned())
            }
            _ => None,
        });
        let packets = steps.iter_mut().find_map(take_count);
        let (rule, (_, rules)) = ((steps, comment), self.chains.entry(chain).or_default());
        // Loading a saved ruleset without a flush repeats each rule, with its old count.
        if let (Some(reason), Some(packets), false) = (&rule.1, packets, rules.contains(&rule)) {
            let count = drops.entry(reason.clone()).or_default();
            *count = count.saturating_add(packets);
        }
        rules.push(rule);
    }

    pub fn has_table(&self) -> bool {
        !self.table.is_empty()
    }

    pub fn rules(&self) -> usize {
        self.chains.values().map(|(_, rules)| rules.len()).sum()
    }

    /// Whether the chain did all that it does in `wanted`. In a dormant table it does nothing.
    pub fn does_the_work_of(&self, wanted: &Self, chain: &str) -> bool {
        let flags = [self, wanted].map(|listing| attribute!(listing.table, TableAttribute::Flags));
        let chains = self.chains.get(chain).zip(wanted.chains.get(chain));
        flags[0] == flags[1]
            && chains.is_some_and(|(own, wanted)| own.0 == wanted.0 && own.1.starts_with(&wanted.1))
    }
}

/// What a dump of rules has counted. The fuzzer enters here.
pub fn drops_in(datagram: &[u8]) -> Drops {
    let (mut listing, mut drops) = (Listing::default(), Drops::new());
    for message in messages_in(datagram) {
        if let NetlinkPayload::InnerMessage(message) = message.payload
            && let Some(Nft::NewRule(rule)) = nftables_part(message)
        {
            listing.add_rule(&rule.attributes, &mut drops);
        }
    }
    drops
}

pub(crate) fn nftables_part(message: NetfilterMessage) -> Option<Nft> {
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

#[cfg(test)]
mod tests {
    use super::super::rule::Rule;
    use super::*;

    fn listing(rules: &[(&Rule, u64)]) -> (Listing, Drops) {
        let (mut listing, mut drops) = (Listing::default(), Drops::new());
        for (rule, packets) in rules {
            listing.add_rule(
                &rule.message("table", "chain", *packets).attributes,
                &mut drops,
            );
        }
        (listing, drops)
    }

    #[test]
    fn rules_are_compared_by_what_they_do_and_a_repeated_one_is_counted_once() {
        let [ours, other] =
            ["wan1", "wan2"].map(|name| Rule::default().entering_by(name).drop("why"));
        let (wanted, _) = listing(&[(&ours, 0)]);
        assert!(listing(&[(&ours, 7)]).0 == wanted);
        assert!(!listing(&[(&other, 0)]).0.does_the_work_of(&wanted, "chain"));
        let (repeated, drops) = listing(&[(&ours, 7), (&ours, 5)]);
        assert!(repeated != wanted && repeated.does_the_work_of(&wanted, "chain"));
        assert_eq!(drops["why"], 7);
    }
}
