//! Runs the bond beside the races: starts and repairs it, and tells the datapath what it reaches.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use synrace_bond::{BondReport, Class, Reachability, Router, RouterSettings};
use synrace_common::{BOND_CLASSES, Family};
use tokio::sync::Notify;
use tracing::{info, warn};

use super::Agent;
use crate::config::Config;
use crate::decide::bond::{family_bits, hub_addresses, is_live, links_for_bond};
use crate::decide::expiry::TCP;
use crate::decide::site;
use crate::install::bond_devices::{self, NAMES};
use crate::install::nat_chain;
use crate::install::routing::Route;
use crate::install::sysctls::has_ipv6;
use crate::kernel::clock;
use crate::kernel::network::Network;
use crate::kernel::nftables;
use crate::kernel::watch::Change;
use crate::report::bond::stopped;

/// Opening and closing a device is a change of the network, so a bond that fails at once would
/// otherwise be started again without end.
const LEAST_RUN: Duration = Duration::from_secs(1);

/// A bond runs for as long as this stays the same.
#[derive(Clone, PartialEq)]
pub struct Plan {
    settings: RouterSettings,
    /// Those that have a device, the default's first.
    classes: Vec<usize>,
}

impl Plan {
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let is_used = |class: &usize| {
            *class == 0
                || config
                    .rule
                    .iter()
                    .any(|rule| rule.class().index() == *class)
        };
        let plan = |settings| Self {
            settings,
            classes: (0..BOND_CLASSES).filter(is_used).collect(),
        };
        (config.bond.as_ref().map(|bond| bond.settings().map(plan))).transpose()
    }
}

#[derive(Default)]
pub struct Bond {
    plan: Option<Plan>,
    router: Option<Router>,
    tried_at: Option<Instant>,
    /// The bond's thread rings this when its reach changes.
    pub bell: Arc<Notify>,
}

impl Bond {
    /// It takes effect at the next reconciliation.
    pub fn follow(&mut self, plan: Option<Plan>) {
        if plan != self.plan {
            (self.plan, self.router, self.tried_at) = (plan, None, None);
        }
    }

    pub fn reply_device(&self) -> Option<&str> {
        self.plan.as_ref().map(|_| NAMES[0])
    }
}

impl Agent {
    /// The datapath hears of the outcome, good or bad, when `site` is next published.
    pub(super) fn ensure_bond(&mut self, network: &Network) -> Result<()> {
        let outcome = match self.bond.plan.clone() {
            Some(plan) => self.run_bond(&plan, network),
            None => self.remove_bond(network),
        };
        self.take_reach();
        outcome
    }

    fn run_bond(&mut self, plan: &Plan, network: &Network) -> Result<()> {
        if self.bond.router.is_some() && devices(plan, network) == Some(self.site.bond.devices) {
            return self.prepare_devices(plan, network);
        }
        self.bond.router = None;
        if (self.bond.tried_at).is_some_and(|at| at.elapsed() < LEAST_RUN) {
            bail!("the bond is not running, and will be started again");
        }
        self.bond.tried_at = Some(Instant::now());
        let open = |class: &usize| Ok((Class::ALL[*class], bond_devices::open(*class)?));
        let opened = plan.classes.iter().map(open).collect::<Result<_>>()?;
        let network = Network::read(&mut self.netlink)?;
        self.prepare_devices(plan, &network)?;
        self.site.bond.devices = devices(plan, &network).context("a device of the bond is gone")?;
        bond_devices::keep_only(&mut self.netlink, &network, &plan.classes)?;
        let bell = Arc::clone(&self.bond.bell);
        let (settings, orphans) = (plan.settings.clone(), self.bonded_connections()?);
        let router = Router::start(settings, opened, orphans, move || bell.notify_one());
        self.bond.router = Some(router.context("cannot start the bond")?);
        info!("bonding as {}", plan.settings.key.public());
        Ok(())
    }

    /// The client and the server of each.
    fn bonded_connections(&self) -> Result<Vec<(SocketAddr, SocketAddr)>> {
        let (mut found, now) = (Vec::new(), clock::seconds());
        self.datapath.maps.bonded.for_each(|key, flow| {
            if key.protocol() == TCP && is_live(&key, &flow, &self.site.timeouts, now) {
                found.push((key.local(), key.remote()));
            }
            Ok(())
        })?;
        Ok(found)
    }

    fn prepare_devices(&mut self, plan: &Plan, network: &Network) -> Result<()> {
        (plan.classes.iter())
            .filter_map(|class| network.interface(NAMES[*class]))
            .try_for_each(|device| bond_devices::prepare(&mut self.netlink, device))
    }

    fn remove_bond(&mut self, network: &Network) -> Result<()> {
        if self.site.bond.devices[0] != 0 {
            self.site.bond = Default::default();
            self.publish_site()?;
            // A later bond must not capture flows that have moved to a link since.
            self.datapath.maps.bonded.clear()?;
        }
        bond_devices::keep_only(&mut self.netlink, network, &[])
            .context("cannot remove the bond's device")
    }

    pub(super) fn give_links_to_bond(&self) {
        if let Some(router) = &self.bond.router {
            router.set_links(links_for_bond(&self.links, self.site.draining));
        }
    }

    fn take_reach(&mut self) {
        let reach =
            (self.bond.router.as_ref()).map_or_else(Reachability::default, Router::reachability);
        let configured = self.config.bond.iter().flat_map(|bond| bond.addresses());
        let known = configured.map(|hub| hub.ip()).chain(reach.hub_addresses);
        self.site.bond.hub_addresses = hub_addresses(known);
        self.site.bond.families = family_bits(reach.families);
    }

    pub(super) fn follow_reach(&mut self) -> Result<()> {
        self.take_reach();
        // A family that no link has is routed only while the bond reaches it.
        self.upkeep.notice(Change::Network);
        self.publish_site()
    }

    /// Whoever reads that the bond is up may count on new flows going into it.
    pub(super) fn bond_report(&mut self) -> Result<Option<BondReport>> {
        let Some(plan) = &self.bond.plan else {
            return Ok(None);
        };
        let router = self.bond.router.as_ref();
        let mut report = router.map_or_else(|| stopped(&plan.settings), Router::report);
        // The table may be missing for a moment.
        (report.drops).extend(nftables::drops(nat_chain::TABLE).unwrap_or_default());
        self.take_reach();
        self.publish_site().map(|()| Some(report))
    }

    pub(super) fn routes_for_bond(&self, network: &Network) -> Vec<Route> {
        let takes = |route: &Route| {
            let link = (network.interfaces.iter()).find(|link| link.index == route.ifindex);
            route.family == Family::V4
                || link.is_some_and(|link| has_ipv6(&link.name) && has_ipv6("lo"))
        };
        (Family::ALL.into_iter())
            .filter(|family| self.site.bond.reaches(*family))
            .flat_map(|family| site::routes_for_bond(&self.links, family, network))
            .filter(takes)
            .collect()
    }

    pub(super) fn watch_bond(&mut self, _: Instant) -> Result<()> {
        if (self.bond.router.take_if(|router| !router.is_running())).is_none() {
            return Ok(());
        }
        warn!("the bond will be started again");
        self.follow_reach()
    }
}

/// Their ifindexes by class, if all exist. A flow may outlive its class's device, and then takes the
/// default's.
fn devices(plan: &Plan, network: &Network) -> Option<[u32; BOND_CLASSES]> {
    let index = |class: usize| Some(network.interface(NAMES[class])?.index);
    let mut devices = [index(0)?; BOND_CLASSES];
    for class in &plan.classes {
        devices[*class] = index(*class)?;
    }
    Some(devices)
}
