//! The datapath gives a reply its LAN address before netfilter sees it, and `masquerade` does so only at
//! `dstnat`. So a rule that guards private addresses before conntrack, as Docker's does, would drop every reply.
//! Those hosts' traffic is left to the kernel.

use ipnet::IpNet;
use synrace_core::links::Link;
use synrace_linux::ruleset::{Action, Chain, Hook, Rule, Traffic};
use synrace_net::{Address, Network};

/// The router's addresses on its LANs and bridges.
pub fn inside<'a>(links: &'a [Link], network: &'a Network) -> impl Iterator<Item = &'a Address> {
    let links = || links.iter().filter_map(|link| link.interface.as_ref());
    (network.addresses.iter()).filter(move |address| {
        !address.ip().is_loopback() && links().all(|link| link.index != address.ifindex)
    })
}

/// The destination, if that and the interface are all that the rule asks about, and conntrack comes later.
fn guarded_by(chain: &Chain, rule: &Rule) -> Option<IpNet> {
    let base = chain.base?;
    let is_for_some_interfaces = match base.hook {
        Hook::Ingress => true,
        Hook::Prerouting => base.priority < libc::NF_IP_PRI_CONNTRACK && !rule.entrances.is_empty(),
        _ => false,
    };
    let Traffic {
        family,
        destination,
        ..
    } = rule.traffic;
    let is_plain = rule.traffic
        == Traffic {
            family,
            destination,
            ..Traffic::default()
        };
    destination.filter(|_| {
        is_for_some_interfaces
            && is_plain
            && rule.action == Action::Refuse
            && !rule.checks_reverse_path
    })
}

/// The hosts inside that the rule would cut off.
pub fn hosts(chain: &Chain, rule: &Rule, links: &[Link], network: &Network) -> Option<IpNet> {
    let net = guarded_by(chain, rule)?;
    let is_met = (links.iter().filter_map(|link| link.interface.as_ref())).any(|link| {
        chain.is_on(&link.name)
            && (rule.entrances.iter())
                .all(|test| test.outcome(&link.name, Some(link.index)).is_some())
    });
    let has_hosts = inside(links, network).any(|own| {
        (own.net.contains(&net) || net.contains(&own.net)) && net != IpNet::from(own.ip())
    });
    (is_met && has_hosts).then_some(net)
}

/// Keeps only what `hosts` can find anything in.
pub fn among(mut chains: Vec<Chain>) -> Vec<Chain> {
    for chain in &mut chains {
        let rules = std::mem::take(&mut chain.rules).into_iter();
        chain.rules = rules
            .filter(|rule| guarded_by(chain, rule).is_some())
            .collect();
    }
    chains.retain(|chain| !chain.rules.is_empty());
    chains
}
