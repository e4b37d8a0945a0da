//! The links' further public addresses, and the labels by which flows know their rules. Flows hold on to
//! both by number, so each keeps its number for as long as it exists.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use bytemuck::Zeroable;
use ipnet::IpNet;
use synrace_common::{
    Address, Alias, Family, Label, LinkSet, MAX_ALIASES, MAX_LINKS, MAX_RULE_LABELS, POOL_SHARES,
    Pool,
};
use synrace_net::Network;

use crate::config::{Config, Rule};
use crate::links::Link;
use crate::names::router_source;

/// Of an IPv6 prefix, which could never be used up.
const MOST_OF_AN_IPV6_PREFIX: usize = 256;

/// What the datapath's maps of these names hold, less the entries that have never been used.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Aliases {
    pub aliases: BTreeMap<u32, Alias>,
    pub pools: BTreeMap<u32, Box<Pool>>,
    pub labels: BTreeMap<u32, Label>,
}

pub fn pool_addresses(net: IpNet) -> impl Iterator<Item = IpAddr> {
    let (first, bits) = (
        u128::from_be_bytes(Address::from(net.network()).octets),
        net.max_prefix_len() - net.prefix_len(),
    );
    let count = match net {
        IpNet::V4(_) => 1 << bits,
        IpNet::V6(_) => (1 << bits.min(32)).min(MOST_OF_AN_IPV6_PREFIX as u128),
    };
    // The first of an IPv6 subnet is its routers' anycast address.
    (u128::from(bits >= 64)..count).map(move |step| {
        Address {
            octets: (first + step).to_be_bytes(),
        }
        .ip()
    })
}

/// The gateway would ask for it on the link, and nobody would answer.
fn is_unanswered(address: IpAddr, link: &Link, network: &Network) -> bool {
    let ifindex = (link.interface.as_ref())
        .filter(|interface| interface.mac.is_some())
        .map(|interface| interface.index);
    let mut subnets = network
        .addresses
        .iter()
        .filter(|own| Some(own.ifindex) == ifindex);
    subnets.any(|own| own.net.contains(&address)) && !link.addresses.contains(&address)
}

/// Each of the rule's addresses with its link, or why it cannot be used.
fn fixed_addresses(
    rule: &Rule,
    links: &[Link],
    network: &Network,
) -> Vec<Result<(IpAddr, usize), String>> {
    let mut taken = BTreeSet::new();
    let place = |address: &IpAddr| {
        let fault = |text: &str| {
            format!(
                "{}: {address} is not used, as {text}",
                rule.place("public_address")
            )
        };
        let link = links
            .iter()
            .find(|link| link.pool.iter().any(|net| net.contains(address)));
        let link =
            (link.or_else(|| links.iter().find(|link| link.owns(*address)))).ok_or_else(|| {
                fault("no link has it; add it to a link's interface, or to its `pool`")
            })?;
        match () {
            () if is_unanswered(*address, link, network) => Err(fault(&format!(
                "it is in the subnet of {}; add it to that interface",
                link.name
            ))),
            () if !taken.insert((link.slot, address.is_ipv4())) => Err(fault(&format!(
                "the rule has another on {}; keep one",
                link.name
            ))),
            () => Ok((*address, link.slot)),
        }
    };
    rule.public_address.iter().map(place).collect()
}

/// The configured addresses that are left unused.
pub fn problems(config: &Config, links: &[Link], network: &Network) -> Vec<String> {
    let of_pool = |link: &Link| {
        let mut all = link.pool.iter().copied().flat_map(pool_addresses);
        let address = all.find(|address| is_unanswered(*address, link, network))?;
        let (line, name) = (config.wan(&link.name)?.lines.of("pool"), &link.name);
        Some(format!(
            "{line}{address} is not used, as it is in the subnet of {name}; add each such address to that interface"
        ))
    };
    let of_rules = (config.rule.iter()).flat_map(|rule| fixed_addresses(rule, links, network));
    links
        .iter()
        .filter_map(of_pool)
        .chain(of_rules.filter_map(Result::err))
        .collect()
}

/// Gives each tag an equal number of shares, and moves as few as that allows.
fn share_out(old: Option<&Pool>, tags: &[u16]) -> Box<Pool> {
    let mut pool = Box::new(old.copied().unwrap_or(Pool::zeroed()));
    let most = (POOL_SHARES as usize).div_ceil(tags.len());
    let mut counts: BTreeMap<_, _> = tags.iter().map(|tag| (*tag, 0)).collect();
    let mut totals = counts.clone();
    pool.tags
        .iter()
        .for_each(|tag| _ = totals.entry(*tag).and_modify(|total| *total += 1));
    let mut seen = counts.clone();
    // A tag that has too many keeps every so manyth, so that it loses hosts from all over the LAN.
    for tag in &mut pool.tags {
        let keeps = seen.get_mut(tag).is_some_and(|seen| {
            *seen += 1;
            *seen * most / totals[tag] > (*seen - 1) * most / totals[tag]
        });
        match counts.get_mut(tag).filter(|_| keeps) {
            Some(count) => *count += 1,
            None => *tag = 0,
        }
    }
    let mut neediest: BTreeSet<_> = (0..)
        .zip(tags)
        .map(|(order, tag)| (counts[tag], order, *tag))
        .collect();
    for share in pool.tags.iter_mut().filter(|tag| **tag == 0) {
        if let Some((count, order, tag)) = neediest.pop_first() {
            *share = tag;
            neediest.insert((count + 1, order, tag));
        }
    }
    pool
}

/// Unused IDs come first, so that a removed entry can still explain its flows.
fn free_ids<T>(
    table: &BTreeMap<u32, T>,
    count: usize,
    is_wanted: impl Fn(&T) -> bool,
) -> std::vec::IntoIter<u32> {
    let unused = (1..count as u32).filter(|id| !table.contains_key(id));
    let unwanted = table
        .iter()
        .filter(|(_, entry)| !is_wanted(entry))
        .map(|(id, _)| *id);
    unused.chain(unwanted).collect::<Vec<_>>().into_iter()
}

impl Aliases {
    /// What the maps are to hold next.
    pub fn following(&self, config: &Config, links: &[Link], network: &Network) -> Self {
        let fixed = |rule| fixed_addresses(rule, links, network).into_iter().flatten();
        let reserved: BTreeMap<_, _> = config.rule.iter().flat_map(fixed).collect();
        let pooled: BTreeMap<_, _> = (links.iter())
            .flat_map(|link| {
                let all = link.pool.iter().copied().flat_map(pool_addresses);
                all.filter(|ip| !reserved.contains_key(ip) && !is_unanswered(*ip, link, network))
                    .map(|ip| (ip, link.slot))
            })
            .collect();
        let mut next = self.clone();
        let tags = next.number_addresses(reserved.into_iter().chain(pooled.clone()).collect());
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (address, slot) in pooled {
            members
                .entry(pool_index(Family::of(address), slot))
                .or_default()
                .extend(tags.get(&address));
        }
        let pool = |(index, tags): (u32, Vec<u16>)| {
            (
                index,
                share_out(self.pools.get(&index).map(Box::as_ref), &tags),
            )
        };
        next.pools = members.into_iter().map(pool).collect();
        let labels = config.rule.iter().map(|rule| {
            let mut label = Label::named(&rule.label());
            for (address, slot) in fixed(rule) {
                label.aliases[Family::of(address) as usize][slot] =
                    tags.get(&address).copied().unwrap_or(0);
                label.is_for_one_host = rule.selection.is_for_one_host().into();
            }
            (rule.label(), label)
        });
        next.number_labels(labels.collect());
        next
    }

    /// Takes each address with its link, and returns its tag.
    fn number_addresses(&mut self, mut wanted: BTreeMap<IpAddr, usize>) -> BTreeMap<IpAddr, u16> {
        let mut tags = BTreeMap::new();
        for alias in self.aliases.values_mut() {
            let address = alias.address.ip();
            let stays = alias.is_in_use != 0 && wanted.get(&address) == Some(&alias.link.into());
            alias.is_in_use = stays.into();
            tags.extend(stays.then_some((address, alias.tag)));
        }
        wanted.retain(|address, _| !tags.contains_key(address));
        let free = free_ids(&self.aliases, MAX_ALIASES, |alias| alias.is_in_use != 0);
        for ((address, slot), id) in wanted.into_iter().zip(free) {
            let tag = (self.aliases.get(&id))
                .map_or(id as u16, |old| old.tag.wrapping_add(MAX_ALIASES as u16));
            let alias = Alias {
                address: address.into(),
                tag,
                link: slot as u8,
                is_in_use: 1,
                ..Alias::default()
            };
            self.aliases.insert(id, alias);
            tags.insert(address, tag);
        }
        tags
    }

    /// Takes them by name.
    fn number_labels(&mut self, mut wanted: BTreeMap<String, Label>) {
        for label in self.labels.values_mut() {
            let unused = || Label {
                is_in_use: 0,
                ..Label::named(&label.name())
            };
            *label = wanted.remove(&label.name()).unwrap_or_else(unused);
        }
        let free = free_ids(&self.labels, MAX_RULE_LABELS, |label| label.is_in_use != 0);
        self.labels.extend(free.zip(wanted.into_values()));
    }

    /// For each rule.
    pub fn label_ids(&self, rules: &[Rule]) -> Vec<u16> {
        let ids: BTreeMap<_, _> = self
            .labels
            .iter()
            .map(|(id, label)| (label.name(), *id as u16))
            .collect();
        rules
            .iter()
            .map(|rule| ids.get(&rule.label()).copied().unwrap_or(0))
            .collect()
    }

    pub fn rule_name(&self, label: u16) -> Option<String> {
        self.labels.get(&label.into()).map(Label::name)
    }

    /// It may have been removed.
    pub fn alias(&self, tag: u16) -> Option<&Alias> {
        self.aliases.get(&(u32::from(tag) % MAX_ALIASES as u32))
    }

    /// As `alias_for()` in the datapath.
    pub fn tag_for(&self, host: Address, label: u16, slot: usize) -> u16 {
        let fixed = self
            .labels
            .get(&label.into())
            .map(|label| label.aliases[host.family() as usize][slot]);
        let words = host
            .octets
            .as_chunks()
            .0
            .iter()
            .map(|word| u32::from_be_bytes(*word));
        let sum = words.fold(0, u32::wrapping_add);
        let share = sum.wrapping_add((sum >> 16) * 257) % POOL_SHARES;
        let pool = self
            .pools
            .get(&pool_index(host.family(), slot))
            .filter(|_| host.ip() != router_source(host.family()));
        (fixed
            .filter(|tag| *tag != 0)
            .or(pool.map(|pool| pool.tags[share as usize])))
        .unwrap_or(0)
    }

    /// By family.
    pub fn links(&self) -> [LinkSet; 2] {
        Family::ALL.map(|family| {
            let in_use = (self.aliases.values())
                .filter(|alias| alias.is_in_use != 0 && alias.address.family() == family);
            in_use
                .map(|alias| usize::from(alias.link) % MAX_LINKS)
                .collect()
        })
    }
}

fn pool_index(family: Family, slot: usize) -> u32 {
    (family as usize * MAX_LINKS + slot) as u32
}

#[cfg(test)]
mod tests {
    use synrace_net::example::network;

    use super::*;
    use crate::links::discover;

    /// Of the hosts from 10.0.0.0 on, as the last byte of their addresses on `wan1`.
    fn follow(aliases: &mut Aliases, pool: &str, rules: &str) -> Vec<u8> {
        let config = Config::parse(&format!(
            "[[wan]]\ninterface = 'wan1'\npool = {pool}\n{rules}"
        ))
        .unwrap();
        let links = discover(&config, &network(1), &Default::default());
        *aliases = aliases.following(&config, &links, &network(1));
        let tag = |host| aliases.tag_for(IpAddr::from([10, 0, 0, host]).into(), 0, 0);
        (0..=u8::MAX)
            .map(|host| aliases.alias(tag(host)).unwrap().address.octets[15])
            .collect()
    }

    #[test]
    fn hosts_are_spread_evenly_and_move_only_as_far_as_a_change_needs() {
        let aliases = &mut Aliases::default();
        let four = follow(aliases, "'192.0.2.8/30'", "");
        assert!(
            four[4..]
                .chunks(4)
                .all(|next| next.iter().collect::<BTreeSet<_>>().len() == 4)
        );
        let three = follow(aliases, "['192.0.2.8/31', '192.0.2.11']", "");
        assert!(
            four.iter()
                .zip(&three)
                .all(|(old, new)| (old == new) == (*old != 10))
        );
        let five = follow(aliases, "['192.0.2.8/30', '192.0.2.20']", "");
        assert!(
            three
                .iter()
                .zip(&five)
                .all(|(old, new)| old == new || [10, 20].contains(new))
        );
        for address in [8, 9, 10, 11, 20] {
            assert!(
                (45..58).contains(&five.iter().filter(|own| **own == address).count()),
                "{five:?}"
            );
        }
        assert_eq!(follow(aliases, "['192.0.2.8/30', '192.0.2.20']", ""), five);
    }

    #[test]
    fn a_rule_keeps_its_label_and_its_address_is_nobody_elses() {
        let (aliases, mail) = (
            &mut Aliases::default(),
            "[[rule]]\nname = 'mail'\npublic_address = '192.0.2.9'\n",
        );
        assert!(!follow(aliases, "'192.0.2.8/30'", mail).contains(&9));
        let before = aliases.clone();
        follow(
            aliases,
            "'192.0.2.8/30'",
            &format!("[[rule]]\nport = 1\n{mail}"),
        );
        assert!(aliases.labels[&1] == before.labels[&1] && aliases.aliases == before.aliases);
        let tag = aliases.tag_for(IpAddr::from([10, 0, 0, 1]).into(), 1, 0);
        assert_eq!(aliases.alias(tag).unwrap().address.octets[15], 9);
    }
}
