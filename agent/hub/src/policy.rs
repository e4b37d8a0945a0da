//! What the bond must know of the machine.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::address::AddressMessage;
use synrace_bond::{Families, HubPolicy};
use synrace_linux::netlink::Netlink;
use synrace_linux::network;
use synrace_net::{Family, Network};

use crate::config::{Config, Peer};

pub fn read(netlink: &mut Netlink, network: &Network, config: &Config) -> io::Result<HubPolicy> {
    Ok(HubPolicy {
        peers: config.peers.iter().map(Peer::policy).collect(),
        families: families(network, &config.settings.egress),
        own_addresses: every_address(netlink)?,
    })
}

/// Those in which the egress leads somewhere.
pub fn families(network: &Network, egress: &str) -> Families {
    let [ipv4, ipv6] = Family::ALL.map(|family| leads_out(network, egress, family));
    Families { ipv4, ipv6 }
}

pub fn each(families: Families) -> impl Iterator<Item = Family> {
    let both = Family::ALL.into_iter().zip([families.ipv4, families.ipv6]);
    both.filter_map(|(family, is_there)| is_there.then_some(family))
}

/// A route alone would not do: `masquerade` needs an address.
fn leads_out(network: &Network, egress: &str, family: Family) -> bool {
    network.interface(egress).is_some_and(|egress| {
        (network.default_routes.iter()).any(|r| (r.ifindex, r.family) == (egress.index, family))
            && (network.addresses.iter()).any(|a| Family::of(a.net.addr()) == family)
    })
}

/// Unlike [`Network`], of any scope and in any state.
fn every_address(netlink: &mut Netlink) -> io::Result<Vec<IpAddr>> {
    let request = Rtnl::GetAddress(AddressMessage::default());
    netlink.dump(request, |message| match message {
        Rtnl::NewAddress(address) => network::own_address(&address.attributes),
        _ => None,
    })
}
