//! Which of a link's addresses new flows take, and which ones older flows may keep.

use std::net::IpAddr;
use std::time::Duration;

use synrace_common::{Address as Stored, Flow, FlowKey, MAX_SOURCES, Served, Site, Source, Uplink};
use synrace_net::{Address, DefaultRoute};

use crate::aliases::Aliases;

/// Added to an epoch, it ends that epoch's flows and leaves its place in `Site::sources` as it is.
pub const EPOCH_STEP: u8 = MAX_SOURCES as u8;

type Table = [Source; MAX_SOURCES];

pub fn place_of(epoch: u8) -> usize {
    usize::from(epoch) % MAX_SOURCES
}

/// The flow's address on its link, unless it is stranded.
pub fn of_flow(key: &FlowKey, flow: &Flow, site: &Site, aliases: &Aliases) -> Option<Stored> {
    let (slot, epoch) = (usize::from(flow.link), flow.link_epoch);
    let uplink = site.links.get(slot)?.uplinks[key.family()];
    let source = site.sources[key.family()][slot][place_of(epoch)];
    let (address, serves) = match () {
        () if uplink.epoch == epoch => (uplink.address, Served::ALL_FLOWS),
        () if source.epoch == epoch => (source.address, source.serves),
        () => return None,
    };
    let own = match aliases.alias(flow.alias) {
        Some(alias) => {
            Some((alias.tag == flow.alias && alias.is_in_use != 0).then_some(alias.address)?)
        }
        None => (flow.keeps_address != 0).then_some(flow.lan_address),
    };
    match own {
        None => (serves == Served::ALL_FLOWS).then_some(address),
        Some(_) => own.filter(|_| serves != Served::NO_FLOWS),
    }
}

/// One family's addresses on a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    /// For new flows.
    pub best: Option<IpAddr>,
    /// Others that may do. They are probed, in case the best does not work.
    alternatives: Vec<IpAddr>,
    /// All that are still valid.
    valid: Vec<IpAddr>,
}

impl Sources {
    /// The address in use stays, unless it is the worse one or a newer lease has arrived. Renewing a
    /// lease does not make it new, so two that are both kept up do not take turns.
    pub fn choose(
        candidates: &[&Address],
        ifindex: u32,
        route: Option<&DefaultRoute>,
        (uplink, table): (&Uplink, &Table),
    ) -> Self {
        let (preferred, gateway) = route.map_or((None, None), |r| (r.preferred_source, r.gateway));
        let is_temporary = |address: &Address| address.is_secondary && address.ip().is_ipv6();
        let flaws = |address: &Address| {
            (
                Some(address.ip()) != preferred,
                address.is_deprecated,
                matches!(address.ip(), IpAddr::V6(v6) if v6.is_unique_local()),
                !gateway.is_some_and(|gateway| address.net.contains(&gateway)),
                is_temporary(address),
            )
        };
        let is_silent = |address: &Address| {
            let silent = table.iter().filter(|source| source.is_silent != 0);
            (silent.map(|source| source.address.ip()))
                .any(|ip| ip == address.ip() || is_temporary(address) && address.net.contains(&ip))
        };
        let current = candidates.iter().find(|a| a.ip() == uplink.address.ip());
        let is_news = |address: &Address| {
            let ages = address.lease_age.zip(current.and_then(|old| old.lease_age));
            ages.is_some_and(|(own, old)| own < old) && find(table, address.ip()).is_none()
        };
        let best = candidates.iter().min_by_key(|address| {
            (
                is_silent(address),
                flaws(address),
                !is_news(address),
                address.ip() != uplink.address.ip(),
                address.ifindex != ifindex,
                address.lease_age.unwrap_or(Duration::MAX),
                address.is_secondary,
            )
        });
        let is_alternative = |address: &&&Address| {
            let (_, is_deprecated, is_local, ..) = flaws(address);
            // A static IPv4 address beside the best is for a server, or for reaching the modem.
            let is_for_all =
                address.lease_age.is_some() || address.ip().is_ipv6() && address.ifindex == ifindex;
            is_for_all && !is_deprecated && !is_local && !is_temporary(address)
                || address.lease_age.is_some()
                    && best.is_some_and(|best| flaws(best) == flaws(address))
        };
        Self {
            best: best.map(|address| address.ip()),
            alternatives: (candidates.iter().filter(is_alternative).map(|a| a.ip())).collect(),
            valid: candidates.iter().map(|address| address.ip()).collect(),
        }
    }

    /// A link that has no address at all keeps its table, so that its flows resume if it returns.
    pub fn place(&self, uplink: &mut Uplink, table: &mut Table) {
        let Some(best) = self.best else { return };
        for source in table.iter_mut() {
            if source.serves == Served::ALL_FLOWS && !self.valid.contains(&source.address.ip()) {
                *source = Source {
                    epoch: source.epoch,
                    serves: Served::UNTRANSLATED_FLOWS,
                    ..Source::default()
                };
            }
        }
        let place = find(table, best).unwrap_or_else(|| {
            let place = least_needed(table, uplink.epoch);
            replace(&mut table[place], Some(best));
            place
        });
        (uplink.address, uplink.epoch) = (best.into(), table[place].epoch);
        for &address in &self.alternatives {
            let place = least_needed(table, uplink.epoch);
            if find(table, address).is_none() && table[place].serves != Served::ALL_FLOWS {
                replace(&mut table[place], Some(address));
            }
        }
    }
}

fn find(table: &Table, address: IpAddr) -> Option<usize> {
    table.iter().position(|s| s.usable() == Some(address))
}

/// Among equals the places take turns, so that an epoch is slow to come round again.
fn least_needed(table: &Table, epoch: u8) -> usize {
    let places = (1..=EPOCH_STEP).map(|step| place_of(epoch.wrapping_add(step)));
    let least = places.min_by_key(|place| (table[*place].serves.0, table[*place].is_silent == 0));
    least.unwrap_or_default()
}

fn replace(source: &mut Source, address: Option<IpAddr>) {
    let step = u8::from(source.serves != Served::NO_FLOWS) * EPOCH_STEP;
    *source = Source {
        address: address.map(Stored::from).unwrap_or_default(),
        epoch: source.epoch.wrapping_add(step),
        serves: address.map_or(Served::NO_FLOWS, |_| Served::ALL_FLOWS),
        ..Source::default()
    };
}

/// Fills in a blank table, which a first start and an upgrade from layout 1 both have.
pub fn prepare(uplink: &Uplink, table: &mut Table) {
    if (table.iter().enumerate()).all(|(place, source)| place_of(source.epoch) == place) {
        return;
    }
    for epoch in (0..EPOCH_STEP).map(|step| uplink.epoch.wrapping_add(step)) {
        table[place_of(epoch)].epoch = epoch;
    }
    let address = (uplink.address != Stored::default()).then(|| uplink.address.ip());
    replace(&mut table[place_of(uplink.epoch)], address);
}

/// Ends every flow, and forgets the addresses.
pub fn clear(uplink: &mut Uplink, table: &mut Table) {
    table.iter_mut().for_each(|source| replace(source, None));
    uplink.address = Stored::default();
    uplink.epoch = table[place_of(uplink.epoch)].epoch;
}

/// Adds so many steps to the epoch in each place, which ends the flows there.
pub fn advance(uplink: &mut Uplink, table: &mut Table, steps: [u8; MAX_SOURCES]) {
    let added = steps.map(|count| count.wrapping_mul(EPOCH_STEP));
    uplink.epoch = uplink.epoch.wrapping_add(added[place_of(uplink.epoch)]);
    for (source, added) in table.iter_mut().zip(added) {
        source.epoch = source.epoch.wrapping_add(added);
    }
}

/// Takes over which addresses the race thread has found silent. Returns whether that is news.
pub fn heed_probes(site: &mut Site, judged: &Site) -> bool {
    let before = site.sources;
    let sources = site.sources.as_flattened_mut().as_flattened_mut();
    for (source, judged) in (sources.iter_mut()).zip(judged.sources.as_flattened().as_flattened()) {
        if source.address == judged.address {
            source.is_silent = judged.is_silent;
        }
    }
    site.sources != before
}

#[cfg(test)]
mod tests {
    use synrace_net::example::address;

    use super::*;

    /// The IPv6 side of the first link.
    #[derive(Default)]
    struct Link(Site);

    fn leased(prefix: u8, age: u64) -> Address {
        Address {
            lease_age: Some(Duration::from_secs(age)),
            ..address(1, &format!("2001:db8:{prefix}::2/64"))
        }
    }

    impl Link {
        /// Returns a flow that begins once the link has these addresses.
        fn follow(&mut self, addresses: &[Address]) -> Flow {
            let (uplink, table) = (&mut self.0.links[0].uplinks[1], &mut self.0.sources[1][0]);
            prepare(uplink, table);
            Sources::choose(&Vec::from_iter(addresses), 1, None, (uplink, table))
                .place(uplink, table);
            Flow {
                link_epoch: uplink.epoch,
                ..Flow::default()
            }
        }

        fn prefix_of(&self, flow: &Flow) -> Option<u8> {
            Some(of_flow(&FlowKey::default(), flow, &self.0, &Aliases::default())?.octets[5])
        }

        fn chooses(&mut self, addresses: &[Address]) -> Option<u8> {
            let flow = self.follow(addresses);
            self.prefix_of(&flow)
        }
    }

    #[test]
    fn a_flow_keeps_its_address_through_any_number_of_later_ones() {
        let mut link = Link::default();
        let first = link.follow(&[leased(1, 0)]);
        for prefix in [2, 3].into_iter().cycle().take(600) {
            assert_eq!(
                link.chooses(&[leased(1, 9), leased(prefix, 0)]),
                Some(prefix)
            );
            assert_eq!(link.prefix_of(&first), Some(1));
        }
        link.follow(&[leased(3, 0)]);
        assert_eq!(link.prefix_of(&first), None);
        let untranslated = Flow {
            keeps_address: 1,
            ..first
        };
        assert!(link.prefix_of(&untranslated).is_some());
    }

    #[test]
    fn neither_a_temporary_nor_a_static_address_displaces_the_one_in_use() {
        let temporary = Address {
            is_secondary: true,
            ..leased(2, 0)
        };
        let mut link = Link::default();
        link.follow(&[leased(1, 0)]);
        let all = [temporary, address(1, "2001:db8:3::2/64"), leased(1, 9)];
        assert_eq!(link.chooses(&all), Some(1));
    }

    #[test]
    fn a_silent_address_is_left_and_not_taken_again_when_it_recovers() {
        let (mut link, both) = (Link::default(), [leased(1, 9), leased(2, 0)]);
        let place = place_of(link.follow(&both).link_epoch);
        assert_eq!(link.chooses(&both), Some(2));
        for is_silent in [1, 0] {
            link.0.sources[1][0][place].is_silent = is_silent;
            assert_eq!(link.chooses(&both), Some(1));
        }
    }

    #[test]
    fn more_addresses_than_places_cause_no_flapping() {
        let mut link = Link::default();
        for newest in 1..=9 {
            let all = Vec::from_iter((1..=newest).map(|n| leased(n, (newest - n).into())));
            assert_eq!(link.chooses(&all), Some(newest));
            let settled = link.0;
            link.follow(&all);
            assert!(link.0 == settled);
        }
    }

    #[test]
    fn the_flows_of_layout_1_go_on_and_its_stranded_ones_stay_so() {
        let mut link = Link::default();
        let uplink = &mut link.0.links[0].uplinks[1];
        (uplink.address, uplink.epoch) = (leased(1, 0).ip().into(), 255);
        link.follow(&[leased(1, 9), leased(2, 5), leased(3, 1), leased(4, 0)]);
        let prefixes = [252, 253, 254, 255].map(|link_epoch| {
            link.prefix_of(&Flow {
                link_epoch,
                ..Flow::default()
            })
        });
        assert_eq!(prefixes, [None, None, None, Some(1)]);
    }
}
