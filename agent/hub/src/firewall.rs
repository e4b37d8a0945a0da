//! The hub's nftables table. Peers' traffic may leave by the egress, masqueraded, and only its
//! replies and the callers of their ports may come back.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use itertools::iproduct;
use synrace_bond::forward_address;
use synrace_linux::conntrack::DatagramFlow;
use synrace_linux::nftables::{Chain, ESTABLISHED, Hook, NEW, RELATED, Rule};
use synrace_net::{Family, TCP, UDP};

use crate::config::{Config, Peer};
use crate::device::{DEVICE, nat_pool};
use crate::forwarding::Opening;

pub const TABLE: &str = "synrace_hub";

const FILTER_PRIORITY: i32 = 0;
/// Ahead of `srcnat`, so that a rule of the user's can neither miss nor shadow it.
const NAT_PRIORITY: i32 = 90;
/// After `dstnat`, so that the server's own port forwards go first.
const DNAT_PRIORITY: i32 = -90;

/// IPv4 would forward these, and a cloud's metadata service is among them.
const LINK_LOCAL: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16));

fn target_of(config: &Config, peer: &Peer, family: Family) -> IpAddr {
    forward_address(
        &config.settings.key,
        peer.public_key,
        nat_pool(family).addr(),
    )
}

/// Whether a caller's flow goes elsewhere than its port now leads. The kernel translates only a flow's first
/// packet, so a VPN that keeps retrying would never get through.
pub fn is_misdirected(config: &Config, own_addresses: &[IpAddr], flow: &DatagramFlow) -> bool {
    let Some(port) = flow
        .destination_port
        .filter(|_| own_addresses.contains(&flow.destination))
    else {
        return false;
    };
    let family = Family::of(flow.destination);
    let has_port = |peer: &&Peer| peer.ports.iter().any(|ports| ports.0.contains(&port));
    let owner = config.peers.iter().find(has_port);
    let wanted = owner.map_or(flow.destination, |peer| target_of(config, peer, family));
    let is_ours =
        flow.answered_by == flow.destination || nat_pool(family).contains(&flow.answered_by);
    is_ours && flow.answered_by != wanted
}

/// Sends the callers of each peer's ports into the device.
fn port_forwards(config: &Config) -> Vec<Rule> {
    let mut rules = Vec::new();
    for (peer, family) in iproduct!(
        config.peers.iter().filter(|peer| !peer.ports.is_empty()),
        Family::ALL
    ) {
        let address = target_of(config, peer, family);
        for (ports, protocol) in iproduct!(&peer.ports, [TCP, UDP]) {
            let callers = Rule::default()
                .entering_by(&config.settings.egress)
                .family(family);
            rules.push(
                callers
                    .protocol(protocol)
                    .to_ports(&ports.0)
                    .for_this_host()
                    .dnat_to(address),
            );
        }
    }
    rules
}

pub fn chains(config: &Config, openings: &[Opening]) -> Vec<Chain> {
    let (settings, port_forwards) = (&config.settings, port_forwards(config));
    let egress = &settings.egress;
    let from_peers = || Rule::default().entering_by(DEVICE);
    let to_peers = || Rule::default().leaving_by(DEVICE);
    let outbound = |family| Rule::default().source(nat_pool(family)).leaving_by(egress);

    let mut forward = vec![from_peers().destination(LINK_LOCAL).drop("not_onward")];
    // What conntrack cannot follow would leave with an address of the pool as the source.
    for family in Family::ALL {
        let onward = outbound(family).entering_by(DEVICE);
        forward.push(onward.in_states(NEW | ESTABLISHED | RELATED).accept());
    }
    forward.push(from_peers().leaving_by(egress).drop("untracked"));
    forward.push(from_peers().drop("not_onward"));
    forward.extend(
        (!port_forwards.is_empty()).then(|| to_peers().entering_by(egress).after_dnat().accept()),
    );
    forward.extend(Rule::only_replies(to_peers));
    forward.extend(openings.iter().map(|opening| {
        let through = match opening {
            Opening::V4From(interface) => Rule::default().family(Family::V4).entering_by(interface),
            Opening::V6 => Rule::default().family(Family::V6),
        };
        through.drop("not_a_router")
    }));

    let ports = &config.masquerade_ports;
    let mut translations = Vec::new();
    for family in Family::ALL {
        for protocol in [TCP, UDP] {
            translations.push(outbound(family).protocol(protocol).masquerade_to(ports));
        }
        translations.push(outbound(family).masquerade());
    }

    let filter = |name, hook, rules| Chain {
        name,
        kind: "filter",
        hook,
        priority: FILTER_PRIORITY,
        rules,
    };
    let input = vec![from_peers().drop("not_onward")];
    let output = Rule::only_replies(to_peers).into();
    let nat = |name, hook, priority, rules| Chain {
        name,
        kind: "nat",
        hook,
        priority,
        rules,
    };
    let mut chains = vec![
        filter("input", Hook::LocalIn, input),
        filter("forward", Hook::Forward, forward),
        filter("output", Hook::LocalOut, output),
        nat("postrouting", Hook::PostRouting, NAT_PRIORITY, translations),
    ];
    chains.extend(
        (!port_forwards.is_empty())
            .then(|| nat("prerouting", Hook::PreRouting, DNAT_PRIORITY, port_forwards)),
    );
    chains
}
