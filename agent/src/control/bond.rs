//! Runs the bond beside the races: starts and repairs it, and tells the datapath what it reaches.

use std::collections::BTreeMap;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use synrace_bond::{
    BondReport, Class, Families, Forward, Listeners, Reachability, Router, RouterSettings,
};
use synrace_common::{ArrivalKey, BOND_CLASSES, BondedFlow, Family, FlowState, Site};
use synrace_core::config::Rule;
use synrace_core::expiry::is_live_in_bond;
use synrace_core::names::BOND_DEVICES;
use synrace_core::routes::{self, Route};
use synrace_core::site::hub_addresses;
use synrace_core::snapshot::Snapshot;
use synrace_linux::netlink::Netlink;
use synrace_linux::sysctls::has_ipv6;
use synrace_linux::{clock, network};
use synrace_net::{Network, TCP};
use tokio::sync::Notify;
use tracing::info;

use crate::bond_links::links_for_bond;
use crate::config;
use crate::datapath::Datapath;
use crate::datapath::maps::{Maps, Table};
use crate::install::bond_devices;
use crate::race::{Command, Commands};
use crate::report::bond::stopped;

/// Opening and closing a device is a change of the network, so a bond that fails at once would
/// otherwise be started again without end.
const LEAST_RUN: Duration = Duration::from_secs(1);

/// A bond runs for as long as this stays the same.
#[derive(Clone, PartialEq)]
pub struct Plan {
    settings: RouterSettings,
    hub_addresses: Vec<IpAddr>,
    /// Those that need a device, by the datapath's number for them.
    classes: BTreeMap<usize, Class>,
}

impl Plan {
    pub fn of(bond: &config::bond::Bond, rules: &[Rule]) -> Result<Self> {
        let class = |rule: &Rule| (rule.bond_class(), Class::ALL[rule.bond_class()]);
        Ok(Self {
            settings: bond.settings()?,
            hub_addresses: bond
                .hubs()
                .flat_map(|hub| hub.addresses())
                .map(|hub| hub.ip())
                .collect(),
            classes: rules.iter().chain([&Rule::default()]).map(class).collect(),
        })
    }

    /// Their ifindexes by class, if all exist. A flow may outlive its class's device, and then takes
    /// the default's.
    fn devices(&self, network: &Network) -> Option<[u32; BOND_CLASSES]> {
        let index = |class: usize| Some(network.interface(BOND_DEVICES[class])?.index);
        let mut devices = [index(0)?; BOND_CLASSES];
        for class in self.classes.keys() {
            devices[*class] = index(*class)?;
        }
        Some(devices)
    }

    fn prepare_devices(&self, netlink: &mut Netlink, network: &Network) -> Result<()> {
        (self.classes.keys())
            .filter_map(|class| network.interface(BOND_DEVICES[*class]))
            .try_for_each(|device| bond_devices::prepare(netlink, device))
    }
}

pub struct Bond {
    race: Commands,
    plan: Option<Plan>,
    router: Option<Router>,
    tried_at: Option<Instant>,
    /// A bond that was removed still has entries in `bonded`.
    has_left_flows: bool,
    /// The bond's thread signals this when the hub becomes reachable or is lost.
    pub changed: Arc<Notify>,
}

impl Bond {
    pub fn new(plan: Option<Plan>, race: Commands) -> Self {
        Self {
            race,
            plan,
            router: None,
            tried_at: None,
            has_left_flows: false,
            changed: Arc::default(),
        }
    }

    /// It takes effect with the next `ensure`.
    pub fn follow(&mut self, plan: Option<Plan>) {
        if plan != self.plan {
            (self.plan, self.router, self.tried_at) = (plan, None, None);
        }
    }

    pub fn is_planned(&self) -> bool {
        self.plan.is_some()
    }

    /// `None` without a bond.
    pub fn forwards(&self) -> Option<&[Forward]> {
        Some(&self.plan.as_ref()?.settings.forwards)
    }

    pub fn reply_device(&self) -> Option<&str> {
        self.is_planned().then_some(BOND_DEVICES[0])
    }

    /// Starts the bond, unless it is running on the devices that `site` names.
    pub fn ensure(
        &mut self,
        netlink: &mut Netlink,
        network: &Network,
        datapath: &Datapath,
        site: &mut Site,
    ) -> Result<()> {
        let Some(plan) = &self.plan else {
            self.has_left_flows |= mem::take(&mut site.bond).devices[0] != 0;
            return Ok(());
        };
        if self.router.is_some() && plan.devices(network) == Some(site.bond.devices) {
            return plan.prepare_devices(netlink, network);
        }
        self.router = None;
        if self.tried_at.is_some_and(|at| at.elapsed() < LEAST_RUN) {
            bail!("the bond is not running, and will be started again");
        }
        let is_retry = self.tried_at.replace(Instant::now()).is_some();
        let open = |(number, class): (&usize, &Class)| Ok((*class, bond_devices::open(*number)?));
        let opened = plan.classes.iter().map(open).collect::<Result<_>>()?;
        let network = network::read(netlink)?;
        plan.prepare_devices(netlink, &network)?;
        site.bond.devices = (plan.devices(&network)).context("a device of the bond is gone")?;
        let classes: Vec<_> = plan.classes.keys().copied().collect();
        bond_devices::keep_only(netlink, &network, &classes)?;
        let (race, changed) = (self.race.clone(), Arc::clone(&self.changed));
        let on_change = move |families| {
            // This fails only while the agent is stopping.
            let _ = race.send(Command::BondReaches(family_bits(families)));
            changed.notify_one();
        };
        let mut bonded = Table::open(&datapath.pin_dir, "bonded")?;
        let on_forward = move |protocol, host, caller: SocketAddr| {
            let flow = BondedFlow {
                last_seen: clock::seconds(),
                // The entry for any caller is no flow, and so must not be listed.
                state: match caller.ip().is_unspecified() {
                    true => FlowState::CLOSED,
                    false => FlowState::OPENING,
                },
                ..BondedFlow::default()
            };
            // The map makes room by itself, and the flow is announced again in a second.
            let mut key = ArrivalKey::new(protocol, host, caller);
            if caller.ip().is_unspecified() {
                key.remote_address = Default::default();
            }
            let _ = bonded.insert(key, flow);
        };
        let listeners = Listeners {
            on_change: Box::new(on_change),
            on_forward: Box::new(on_forward),
        };
        let router = Router::start(
            plan.settings.clone(),
            opened,
            connections(&datapath.maps, site)?,
            listeners,
        );
        self.router = Some(router.context("cannot start the bond")?);
        let key = plan.settings.key.public();
        match is_retry {
            true => info!(target: "repair", "bonding as {key}"),
            false => info!("bonding as {key}"),
        }
        Ok(())
    }

    /// For after the datapath has heard that there is no bond.
    pub fn remove_unless_planned(
        &mut self,
        netlink: &mut Netlink,
        network: &Network,
        maps: &mut Maps,
    ) -> Result<()> {
        if self.is_planned() {
            return Ok(());
        }
        // A later bond must not capture flows that have moved to a link since.
        if mem::take(&mut self.has_left_flows) {
            maps.bonded.clear()?;
        }
        bond_devices::keep_only(netlink, network, &[]).context("cannot remove the bond's device")
    }

    pub fn has_died(&mut self) -> bool {
        self.router.take_if(|router| !router.is_running()).is_some()
    }

    pub fn set_links(&self, snapshot: &Snapshot) {
        if let Some(router) = &self.router {
            router.set_links(links_for_bond(&snapshot.links, snapshot.site.draining));
        }
    }

    /// Tells the datapath what the bond reaches at this moment.
    pub fn place(&self, site: &mut Site) {
        let reached =
            (self.router.as_ref()).map_or_else(Reachability::default, Router::reachability);
        let configured = self.plan.iter().flat_map(|plan| plan.hub_addresses.clone());
        site.bond.hub_addresses = hub_addresses(configured.chain(reached.hub_addresses));
        site.bond.families = family_bits(reached.families);
    }

    pub fn report(&self) -> Option<BondReport> {
        let settings = &self.plan.as_ref()?.settings;
        Some((self.router.as_ref()).map_or_else(|| stopped(settings), Router::report))
    }

    /// For the families that only the bond carries.
    pub fn routes(snapshot: &Snapshot, network: &Network) -> Vec<Route> {
        let is_possible = |route: &Route| {
            let link = (network.interfaces.iter()).find(|link| link.index == route.ifindex);
            route.family == Family::V4
                || link.is_some_and(|link| has_ipv6(&link.name) && has_ipv6("lo"))
        };
        (Family::ALL.into_iter())
            .filter(|family| snapshot.site.bond.reaches(*family))
            .flat_map(|family| routes::routes_for_bond(&snapshot.links, family, network))
            .filter(is_possible)
            .collect()
    }
}

fn family_bits(families: Families) -> u8 {
    u8::from(families.ipv4) << Family::V4 as u8 | u8::from(families.ipv6) << Family::V6 as u8
}

/// The client and the server of each TCP connection in the bond.
fn connections(maps: &Maps, site: &Site) -> Result<Vec<(SocketAddr, SocketAddr)>> {
    let (mut found, now) = (Vec::new(), clock::seconds());
    maps.bonded.for_each(|key, flow| {
        if key.protocol() == TCP && is_live_in_bond(&key, &flow, &site.timeouts, now) {
            found.push((key.local(), key.remote()));
        }
        Ok(())
    })?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_without_a_device_takes_the_defaults() {
        let folder = tempfile::tempdir().unwrap();
        let text = config::bond::tests::section("'hub:1'") + "[[rule]]\nreplicate = true";
        let mut bond = config::bond::Bond::parse(&text).unwrap().unwrap();
        bond.key_file = folder.path().join("key");
        config::key_file::create(&bond.key_file).unwrap();
        let config: synrace_core::config::Config =
            synrace_core::config::Config::parse(&text).unwrap();
        let plan = Plan::of(&bond, &config.rule).unwrap();
        let mut network = synrace_net::example::network(2);
        network.interfaces[0].name = "synrace0".into();
        assert_eq!(plan.devices(&network), None);
        network.interfaces[1].name = "synrace2".into();
        assert_eq!(plan.devices(&network), Some([1, 1, 2, 1]));
    }
}
