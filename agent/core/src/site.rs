//! Turns the configuration and the links into what the datapath's `site` and `owners` are to hold.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use synrace_common::{
    Address, Family, MAX_HUB_ADDRESSES, Owner, Port, RacedProtocol, Site, Timeouts,
};

use crate::config::{Algorithm, Config};
use crate::links::Link;
use crate::routes::route_mtu;
use crate::selection::Field;
use crate::sources;

/// How many races a second the agent hears of. The datapath resets the losers of any more.
const REPORTED_RACES: u32 = 1000;
/// For each CPU, since one of them may get all the traffic.
const LEAST_REPORTED_RACES: u32 = 100;

pub fn report_interval_us(cpus: u32) -> u32 {
    1_000_000 / (REPORTED_RACES / cpus.max(1)).max(LEAST_REPORTED_RACES)
}

pub fn place_settings(site: &mut Site, config: &Config) {
    // Replies that skip netfilter would skip a link's other ingress programs too.
    site.skips_netfilter = (config.skip_netfilter && site.watched.is_empty()).into();
    site.max_flows_per_host = config.max_flows_per_host.unwrap_or(0);
    site.measuring = config.uses(Algorithm::learns).into();
    site.logs_flows = config.log.is_on().into();
    site.notes_macs = (config
        .rule
        .iter()
        .any(|rule| rule.selection.asks_about(Field::Mac)))
    .into();
    site.refusal_wait_ms = config.refusal_wait_ms;
    site.raced_protocols = u8::from(config.race_dns) << RacedProtocol::RACED_DNS.0
        | u8::from(config.race_quic) << RacedProtocol::RACED_QUIC.0;
    site.timeouts = Timeouts {
        tcp_established: config.timeouts.tcp_established,
        tcp_transitory: config.timeouts.tcp_transitory,
        udp: config.timeouts.udp,
        icmp: config.timeouts.icmp,
        affinity: config.timeouts.affinity,
    };
}

/// A link that is only down keeps its epochs, so its flows resume if it returns.
pub fn place_links(site: &mut Site, links: &[Link]) {
    for (slot, stored) in site.links.iter_mut().enumerate() {
        let link = links.iter().find(|link| link.slot == slot);
        let is_replaced = stored.port.name() != link.map_or("", |link| &link.name);
        if is_replaced {
            site.draining.set(slot, false);
        }
        let handicap = link.map(|link| link.handicap);
        let is_ahead = |other: &&Link| Some(other.handicap) < handicap;
        let ahead = links.iter().filter(is_ahead);
        site.less_handicapped[slot] = ahead.map(|link| link.slot).collect();
        site.weights[slot] = link.map_or(0, |link| link.weight);
        stored.port = link.map_or_else(Port::default, |link| Port {
            mtu: link.mtu,
            ..Port::new(&link.name, link.attached())
        });
        for (family, stored) in Family::ALL.into_iter().zip(&mut stored.uplinks) {
            let uplink = link.map(|link| *link.uplink(family)).unwrap_or_default();
            let table = &mut site.sources[family as usize][slot];
            sources::prepare(stored, table);
            if is_replaced {
                sources::clear(stored, table);
            } else if link.is_some_and(Link::is_stopped_by_quota)
                && site.usable[family as usize].contains(slot)
            {
                sources::advance(stored, table, [1; _]);
            }
            if let Some(link) = link {
                link.sources[family as usize].place(stored, table);
            }
            stored.gateway = uplink.gateway.map(Address::from).unwrap_or_default();
        }
    }
    for family in Family::ALL {
        let usable = links.iter().filter(|link| link.is_usable(family));
        site.usable[family as usize] = usable.map(|link| link.slot).collect();
        site.route_mtu[family as usize] = route_mtu(links, family);
    }
}

pub fn owners(links: &[Link]) -> BTreeMap<IpNet, Owner> {
    let mut owners = BTreeMap::<_, Owner>::new();
    for link in links {
        let borrowed = link.uplinks.iter().filter_map(|uplink| uplink.address);
        let addresses = link.addresses.iter().copied().chain(borrowed);
        let prefixes = (link.prefixes.iter().chain(&link.pool)).map(|prefix| (*prefix, false));
        for (net, is_address) in prefixes.chain(addresses.map(|ip| (ip.into(), true))) {
            let owner = owners.entry(net).or_default();
            owner.links.set(link.slot, true);
            owner.is_link_address |= u8::from(is_address);
        }
    }
    owners
}

/// Takes the first `MAX_HUB_ADDRESSES` that differ.
pub fn hub_addresses(all: impl IntoIterator<Item = IpAddr>) -> [Address; MAX_HUB_ADDRESSES] {
    let mut slots = [Address::default(); MAX_HUB_ADDRESSES];
    for address in all.into_iter().map(Address::from) {
        let is_fitting = |slot: &&mut Address| [address, Address::default()].contains(slot);
        if let Some(slot) = slots.iter_mut().find(is_fitting) {
            *slot = address;
        }
    }
    slots
}

#[cfg(test)]
mod tests {
    use synrace_common::LinkSet;
    use synrace_net::Network;
    use synrace_net::example::{address, network};

    use super::*;
    use crate::config::Wan;
    use crate::links::discover;

    fn apply(site: &mut Site, wans: &[&str], network: &Network) -> [u8; 2] {
        let config = Config {
            wan: wans.iter().map(|name| Wan::named(name)).collect(),
            ..Config::default()
        };
        let links = discover(&config, network, site);
        place_links(site, &links);
        [0, 1].map(|slot| site.links[slot].uplinks[0].epoch)
    }

    #[test]
    fn flows_are_stranded_only_by_a_new_address_or_a_new_link() {
        let (mut site, mut network) = (Site::default(), network(3));
        assert_eq!(apply(&mut site, &["wan1", "wan2"], &network), [1, 1]);
        assert_eq!(apply(&mut site, &["wan2", "wan1"], &network), [1, 1]);

        let taken = network.addresses.remove(0);
        assert_eq!(apply(&mut site, &["wan1", "wan2"], &network), [1, 1]);
        assert_eq!(site.usable, [0b10, 0].map(LinkSet));
        network.addresses.push(taken);
        assert_eq!(apply(&mut site, &["wan1", "wan2"], &network), [1, 1]);

        network.addresses[2] = address(1, "198.18.1.3/24");
        assert_eq!(apply(&mut site, &["wan1", "wan2"], &network), [2, 1]);
        assert_eq!(apply(&mut site, &["wan3", "wan1"], &network), [2, 2]);
        assert_eq!(site.links[1].port.name(), "wan3");
    }

    #[test]
    fn repeated_addresses_take_one_place_and_too_many_are_cut() {
        let address = |n: u8| IpAddr::from([192, 0, 2, n]);
        let kept = hub_addresses((0..200).map(|n| address(n / 2)));
        assert!(kept.map(Address::ip).into_iter().eq((0..32).map(address)));
    }
}
