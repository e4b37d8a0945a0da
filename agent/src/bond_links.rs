//! What the bond is told of the links.

use synrace_common::{Family, LinkSet};
use synrace_core::links::Link;

/// Above every tier.
const DRAINED: u8 = 128;

/// The bond judges its subtunnels itself, so a link's probes have no say here.
pub fn links_for_bond(links: &[Link], draining: LinkSet) -> Vec<synrace_bond::Link> {
    let describe = |link: &Link| {
        let interface = link.attached().filter(|_| !link.is_stopped_by_quota())?;
        let usable = (Family::ALL.into_iter()).filter(|family| link.is_usable(*family));
        let addresses = usable.filter_map(|family| link.uplink(family).address);
        Some(synrace_bond::Link {
            interface: link.name.clone(),
            ifindex: interface.index,
            addresses: addresses.collect(),
            mtu: link.mtu,
            rank: link.tier as u8 + u8::from(draining.contains(link.slot)) * DRAINED,
        })
    };
    links.iter().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use synrace_core::config::QuotaAction;
    use synrace_core::links::discover;
    use synrace_net::example::network;

    use super::*;

    #[test]
    fn ranks_follow_the_tiers_with_drained_links_last_and_stopped_ones_left_out() {
        let mut network = network(4);
        network.interfaces[1].has_carrier = false;
        let mut links = discover(&Default::default(), &network, &Default::default());
        links.sort_by_key(|link| link.name.clone());
        links[1].tier = 102;
        links[3].over_quota = Some(QuotaAction::Stop);
        let links = links_for_bond(&links, LinkSet::of(links[2].slot));
        let facts = links.iter().map(|l| (l.ifindex, l.rank, l.addresses.len()));
        assert_eq!(Vec::from_iter(facts), [(1, 1, 1), (2, 102, 0), (3, 129, 1)]);
    }
}
