//! Brings the machine in line with the configuration: at the start, and after every change.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use synrace_common::{FlowUpdate, Site, UpdateKind};
use synrace_core::config::Config;
use synrace_core::links::{self, Link};
use synrace_core::rules::Book;
use synrace_core::snapshot::Snapshot;
use synrace_core::{lease, routes, selectors, site, sources};
use synrace_linux::cure::{OrCure, UNSUPPORTED};
use synrace_linux::netlink::Netlink;
use synrace_linux::nftables::{Repair, Table};
use synrace_linux::{clock, network};
use synrace_net::Network;
use tokio::sync::mpsc::Receiver;
use tracing::{info, warn};

use super::attachments::Attachments;
use super::bond::{Bond, Plan};
use super::firewall::Firewall;
use super::fitting::Fitting;
use super::usage::Usage;
use crate::config::Options;
use crate::datapath::{Cursor, Datapath, names, pins};
use crate::folders::Folders;
use crate::install::ip_rules::Exceptions;
use crate::install::reverse_path::Checks;
use crate::install::{self, nat_table, routing, sysctls};
use crate::log;
use crate::race::{Notice, RaceThread};

const HOP_CHECK: Duration = Duration::from_millis(synrace_common::HOP_CHECK_MS as u64);

pub struct Settings {
    pub config: Config,
    bond: Option<Plan>,
}

impl Settings {
    pub fn load(options: &Options) -> Result<Self> {
        let (config, bond) = options.load()?;
        let bond = bond.map(|bond| Plan::of(&bond, &config.rule)).transpose()?;
        Ok(Self { config, bond })
    }
}

pub struct Router {
    /// First, so that the heartbeat stops before the bond does.
    pub race: RaceThread,
    pub datapath: Datapath,
    pub attachments: Attachments,
    pub bond: Bond,
    pub usage: Usage,
    pub nat_table: Table,
    pub firewall: Firewall,
    pub fitting: Fitting,
    folders: Folders,
    netlink: Netlink,
    /// What the race thread is to get next, and what it has.
    next: Snapshot,
    published: Arc<Snapshot>,
    /// What the latest rulebook holds.
    rules: Book,
}

impl Router {
    /// Returns the `site` of a datapath to adopt. It changes nothing, and refuses what cannot work.
    pub fn find_installed(
        settings: &Settings,
        is_early: bool,
        folders: &Folders,
    ) -> Result<Option<Site>> {
        let installed = pins::installed_site(&folders.pin_dir)?;
        let network = network::current()?;
        let (config, site) = (&settings.config, &installed.unwrap_or_default());
        if is_early {
            links::check_roles(config, &network, site)?;
            for absence in links::missing(config, &network, site) {
                warn!("starting all the same, in case it is only late: {absence}");
            }
        } else {
            links::check_names(config, &network, site)?;
        }
        if installed.is_none() {
            install::require_absence(&network)?;
        }
        Ok(installed)
    }

    pub fn start(
        settings: Settings,
        folders: &Folders,
        adopted: Option<Site>,
    ) -> Result<(Self, Receiver<Notice>)> {
        Self::install(settings, folders).inspect_err(|_| {
            // An adopted datapath is carrying traffic, and stays.
            if adopted.is_none()
                && let Err(error) = install::remove_all(folders)
            {
                warn!("cannot undo the start: {error:#}");
            }
        })
    }

    fn install(
        Settings { config, bond }: Settings,
        folders: &Folders,
    ) -> Result<(Self, Receiver<Notice>)> {
        let max_flows = config.max_flows;
        let datapath = Datapath::load(&folders.pin_dir, max_flows)?;
        let site = datapath.maps.site.get()?;
        let (race, notices) = RaceThread::spawn(&datapath, &folders.pin_dir)?;
        let mut router = Self {
            bond: Bond::new(bond, race.commands.clone()),
            race,
            datapath,
            attachments: Attachments::new(folders),
            usage: Usage::start(folders)?,
            nat_table: Table::named(nat_table::NAME),
            firewall: Firewall::default(),
            fitting: Fitting::default(),
            folders: folders.clone(),
            netlink: Netlink::route()?,
            next: Snapshot {
                aliases: names::read(&folders.pin_dir)?.into(),
                config,
                site,
                links: Vec::new(),
            },
            published: Arc::new(Snapshot {
                site,
                ..Snapshot::default()
            }),
            rules: Book::default(),
        };
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        router.next.site.report_interval_us = site::report_interval_us(cpus as u32);
        // An agent that was killed while resizing has left the cache frozen.
        router.next.site.frozen = 0;
        if site.lease_jiffies != 0 {
            // The programs that are about to be swapped in count on it from their first packet.
            log::fault(router.prepare_for_offload());
        }
        if router.is_first_pass() {
            // A first start that fails is undone, so it may insist on everything. The table does
            // nothing without the routes, and shows what the kernel lacks before any interface is touched.
            let repair = router.ensure_nat_table()?;
            router.reconcile()?;
            router.take_over_datagram_flows(&repair)?;
        } else {
            // One interface that fails must not keep the rest from working.
            log::fault(router.reconcile());
        }
        // The adopted table is still good to use, if it cannot be resized.
        log::fault(router.resize_flow_table(max_flows));
        Ok((router, notices))
    }

    /// Nothing has ever been put into this datapath.
    fn is_first_pass(&self) -> bool {
        self.published.site.max_flows == 0
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.next
    }

    /// It takes effect with the next `reconcile`.
    pub fn reload(&mut self, Settings { config, bond }: Settings) -> Result<()> {
        links::check_names(&config, &network::read(&mut self.netlink)?, &self.next.site)?;
        self.resize_flow_table(config.max_flows)?;
        self.next.config = config;
        self.bond.follow(bond);
        Ok(())
    }

    /// The order keeps traffic flowing: a link has its programs before it is in the datapath's
    /// tables, and is in those before any route leads to it. One that leaves goes in reverse.
    pub fn reconcile(&mut self) -> Result<()> {
        let is_first = self.is_first_pass();
        // XDP resets most NICs, so it waits for the next pass, whose failure undoes nothing.
        self.attachments.holds_xdp_back = is_first;
        let network = network::read(&mut self.netlink).context("cannot read the network")?;
        let Snapshot {
            config,
            links,
            site,
            ..
        } = &mut self.next;
        let mut found = links::discover(config, &network, site);
        self.usage.count(&mut self.netlink, config, &found);
        links::enforce_quotas(&mut found, |name| self.usage.over_quota(config, name));
        let attached = (self.attachments).attach(&mut self.datapath, config, &network, &mut found);
        let hooked = found.iter().filter_map(Link::attached);
        let staying: Vec<_> = hooked.map(|interface| interface.index).collect();
        routing::leave(&mut self.netlink, &network, &staying).context("cannot remove a route")?;
        *links = found;
        site::place_links(site, links);
        self.attachments.place(site, config, &network, links);
        let owners = site::owners(links);
        self.datapath.maps.add_owners(&owners)?;
        let bond = (self.bond).ensure(&mut self.netlink, &network, &self.datapath, site);
        let has_changed = self.firewall.is_outdated || self.firewall.has_other_legacy_tables();
        let examined = self.fitting.examine(has_changed);
        let rules = (self.write_names(&network))
            .and_then(|()| self.write_rules(&network))
            .and(examined);
        self.publish()?;
        // Any earlier, and a leaving link's own packets would be translated for another link.
        self.datapath.maps.keep_only_owners(&owners)?;
        let repair = self.ensure_nat_table();
        let prepared = rules.and(self.ensure_sysctls()).and(bond).and(attached);
        if is_first && prepared.is_err() {
            // No flow is to begin on routes that are about to be taken back.
            return prepared;
        }
        let checks = self.fitting.checks(&self.next.links, &network);
        let outcomes = [
            prepared,
            self.bond
                .remove_unless_planned(&mut self.netlink, &network, &mut self.datapath.maps),
            self.ensure_routing(&network, checks.clone()),
            self.fitting.ensure_marks(&checks, &network),
            repair.and_then(|repair| self.take_over_datagram_flows(&repair)),
            self.attachments.detach_the_rest(),
        ];
        // Only now does the hub's answer pass the reverse-path check on every link.
        self.bond.set_links(&self.next);
        outcomes.into_iter().collect()
    }

    /// Covers what the kernel does not announce, and costs little however many routes there are.
    pub fn inspect(&mut self) -> Result<()> {
        self.publish()?;
        self.ensure_sysctls()
    }

    /// Hands the race thread whatever has changed, and waits until the datapath has it.
    pub fn publish(&mut self) -> Result<()> {
        let flows = self.datapath.maps.flow_counts()?.live();
        let lease = lease::length(flows, self.firewall.changed_at, Instant::now());
        let Snapshot { config, site, .. } = &mut self.next;
        site::place_settings(site, config);
        self.bond.place(site);
        site.max_flows = config.max_flows.min(self.datapath.sizes.max_flows);
        site.lease_jiffies = u32::from(self.attachments.has_fast_path()) * clock::jiffies(lease);
        site.hop_check_jiffies = clock::jiffies(HOP_CHECK);
        if self.next != *self.published {
            let snapshot = Arc::new(self.next.clone());
            self.race.apply(Arc::clone(&snapshot))?;
            self.published = snapshot;
        }
        Ok(())
    }

    pub fn set_draining(&mut self, name: &str, is_draining: bool) -> Result<()> {
        let link = (self.next.links.iter().find(|link| link.name == name))
            .with_context(|| format!("{name:?} is not a link; `synrace status` lists them"))?;
        self.next.site.draining.set(link.slot, is_draining);
        self.bond.set_links(&self.next);
        self.publish()
    }

    /// Returns whether an address has stopped working or recovered, which calls for a `reconcile`.
    pub fn heed_probes(&mut self, judged: &Site) -> bool {
        sources::heed_probes(&mut self.next.site, judged)
    }

    /// Returns whether a quota has run out or been renewed.
    pub fn count_bytes(&mut self) -> bool {
        (self.usage).count(&mut self.netlink, &self.next.config, &self.next.links)
    }

    pub fn stop(&mut self) {
        self.race.stop();
        self.count_bytes();
        self.usage.save();
    }

    fn write_names(&mut self, network: &Network) -> Result<()> {
        let Snapshot {
            config,
            links,
            aliases,
            site,
        } = &mut self.next;
        let wanted = aliases.following(config, links, network);
        if wanted != **aliases {
            (self.datapath.maps.names.change(aliases, &wanted))
                .context("cannot store the public addresses")?;
            site.names_version = site.names_version.wrapping_add(1);
            *aliases = wanted.into();
        }
        site.aliased = aliases.links();
        Ok(())
    }

    /// They go into the rulebook that is not in force, and take effect all at once when published.
    fn write_rules(&mut self, network: &Network) -> Result<()> {
        let judged = self.firewall.examine(&self.next, network);
        let rules = Book::new(&self.next, network, &self.firewall.exempt);
        if self.rules != rules {
            let book = u8::from(self.published.site.rulebook == 0);
            let site = &mut self.next.site;
            site.exempting_fields =
                (self.datapath.maps.set_rules(book, &rules)).context("cannot store the rules")?;
            (site.rulebook, site.screening) = (book, rules.screening());
            self.rules = rules;
        }
        judged
    }

    fn ensure_nat_table(&mut self) -> Result<Repair> {
        let chains = nat_table::chains(self.bond.forwards());
        self.nat_table.ensure(chains).or_cure(
            "cannot add the nftables table `inet synrace`",
            &[(UNSUPPORTED, "the kernel needs nf_tables with NAT")],
        )
    }

    fn take_over_datagram_flows(&self, repair: &Repair) -> Result<()> {
        match repair.chains.contains(&nat_table::NAT_CHAIN) {
            true => install::take_over_datagram_flows(&self.folders.pin_dir, &self.next.links),
            false => Ok(()),
        }
    }

    fn ensure_sysctls(&self) -> Result<()> {
        let record = self.folders.saved_sysctls();
        let links = self.next.links.iter().map(|link| link.name.as_str());
        sysctls::loosen_rp_filter(&record, links.chain(self.bond.reply_device()))?;
        match self.attachments.has_fast_path() {
            true => self.prepare_for_offload(),
            false => sysctls::end_offload(&record, &self.folders.pin_dir),
        }
    }

    fn prepare_for_offload(&self) -> Result<()> {
        let timeout = self.next.config.timeouts.tcp_established;
        sysctls::prepare_for_offload(&self.folders.saved_sysctls(), timeout)
    }

    fn ensure_routing(&mut self, network: &Network, reverse_path: Checks) -> Result<()> {
        let Snapshot { config, links, .. } = &self.next;
        let wanted = [routes::routes(links), Bond::routes(&self.next, network)].concat();
        let exits = routes::for_other_exits(network, links);
        let interfaces: Vec<_> = network
            .interfaces
            .iter()
            .map(|one| one.name.as_str())
            .collect();
        let guarded = self.fitting.guarded_hosts(links, network);
        let bypassing = selectors::for_bypassing(&config.rule, &interfaces, &guarded);
        if !bypassing.is_exact {
            warn!(
                "with this many interfaces, `not_lan` takes too many `ip rule`s, so some `bypass` rules do not apply; list the LANs with `lan`"
            );
        }
        let exceptions = Exceptions {
            wans: links.iter().map(|link| link.name.as_str()).collect(),
            selectors: [exits, bypassing.selectors].concat(),
            reverse_path,
        };
        routing::ensure(&mut self.netlink, network, &wanted, &exceptions).or_cure(
            "cannot install the routes",
            &[
                (
                    &[libc::EACCES, libc::EINVAL, libc::ENETDOWN],
                    "check that `lo` is up with IPv6 enabled",
                ),
                (
                    UNSUPPORTED,
                    "the kernel needs policy routing, in IPv4 and IPv6",
                ),
            ],
        )
    }

    /// Finishes an upgrade first, or a resize that was cut short.
    fn resize_flow_table(&mut self, max_flows: u32) -> Result<()> {
        (self.finish_migration()).context("cannot move the flows into their new table")?;
        if max_flows == self.datapath.sizes.max_flows {
            return Ok(());
        }
        self.next.site.frozen = 1;
        let outcome = self.publish().and_then(|()| self.move_flows(max_flows));
        self.next.site.frozen = 0;
        (outcome.and(self.publish())).context("cannot resize the flow table")
    }

    fn move_flows(&mut self, max_flows: u32) -> Result<()> {
        // The cache is replaced too, so its counts must reach the flows first.
        let mut cursor = Cursor::Start;
        while !matches!(cursor, Cursor::End) {
            let batch = self.datapath.maps.flows.next_batch(&mut cursor)?;
            let cached = batch.iter().filter(|(_, flow)| flow.is_cached());
            self.datapath
                .update_flows(cached.map(|&(key, _)| FlowUpdate {
                    key,
                    kind: UpdateKind::UNCACHE,
                    ..FlowUpdate::default()
                }))?;
        }
        self.swap_in(self.datapath.successor(max_flows)?);
        self.finish_migration()
    }

    /// Does nothing unless maps are being replaced.
    pub fn finish_migration(&mut self) -> Result<()> {
        let pin_dir = &self.folders.pin_dir;
        if !pins::previous(pin_dir).exists() {
            return Ok(());
        }
        // A resize has failed after its maps had taken their paths.
        if !self.datapath.is_migrating {
            self.swap_in(Datapath::load(pin_dir, self.datapath.sizes.max_flows)?);
        }
        self.race.reopen_flows(&self.folders.pin_dir)?;
        ensure!(
            self.attachments.are_all_swapped(),
            "an interface still has an old program, so the old flow table is kept for now"
        );
        self.swap_in(self.datapath.finish_migration()?);
        let (flows, room) = (
            self.datapath.maps.flow_counts()?,
            self.datapath.sizes.max_flows,
        );
        info!("moved {} flows into a table for {room}", flows.live());
        Ok(())
    }

    /// What fails is tried again by the next `reconcile`.
    fn swap_in(&mut self, datapath: Datapath) {
        self.datapath = datapath;
        self.attachments = Attachments::new(&self.folders);
        log::fault(self.reconcile());
    }
}
