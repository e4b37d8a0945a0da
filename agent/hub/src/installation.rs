//! Brings the machine in line with the configuration: at the start, and after every change.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use synrace_bond::{DEVICE_MTU, Device, Families, Hub, HubPolicy, HubReport};
use synrace_linux::conntrack::Conntrack;
use synrace_linux::cure::{BAD_ADDRESS, LOAD_TUN, OrCure, UNSUPPORTED};
use synrace_linux::netlink::Netlink;
use synrace_linux::nftables::Table;
use synrace_linux::{network, sysctls, tun};
use synrace_net::Network;
use tracing::{info, warn};

use crate::config::Config;
use crate::device::{self, DEVICE};
use crate::{firewall, forwarding, policy};

/// It covers IPv6 too.
const REUSE_PORTS: &str = "net/ipv4/tcp_tw_reuse";

/// The running bond, and what it needs of the machine.
pub struct Installation {
    /// The file that keeps the sysctls' old values.
    record: PathBuf,
    netlink: Netlink,
    table: Table,
    ifindex: u32,
    policy: HubPolicy,
    /// The ports have changed, and conntrack has yet to hear of it.
    may_misdirect: bool,
    /// `None` while it cannot be started again.
    bond: Option<Hub>,
}

impl Installation {
    /// A first start that fails is undone.
    pub fn start(config: &Config, record: PathBuf) -> Result<Self> {
        let mut netlink = Netlink::route()?;
        let (network, egress) = (network::read(&mut netlink)?, &config.settings.egress);
        ensure!(
            network.interface(egress).is_some(),
            "there is no interface {egress:?}; set `egress` to the one that `ip route show default` names"
        );
        let mut installation = Self {
            record,
            netlink,
            table: Table::named(firewall::TABLE),
            ifindex: 0,
            policy: HubPolicy::default(),
            may_misdirect: false,
            bond: None,
        };
        installation.reconcile(config).inspect_err(|_| {
            // What an earlier hub has left is keeping its peers' connections, and stays.
            if network.interface(DEVICE).is_none()
                && let Err(error) = remove_all(&installation.record)
            {
                warn!("cannot undo the start: {error:#}");
            }
        })?;
        Ok(installation)
    }

    pub fn is_running(&self) -> bool {
        self.bond.as_ref().is_some_and(Hub::is_running)
    }

    /// Those in which the egress leads somewhere.
    pub fn families(&self) -> Families {
        self.policy.families
    }

    /// `None` while the bond is not running.
    pub fn report(&self) -> Option<HubReport> {
        let bond = self.bond.as_ref().filter(|bond| bond.is_running())?;
        let mut report = bond.report();
        report.drops.extend(self.table.drops());
        Some(report)
    }

    pub fn reconcile(&mut self, config: &Config) -> Result<()> {
        let network = network::read(&mut self.netlink)?;
        let policy = policy::read(&mut self.netlink, &network, config)?;
        if policy != self.policy {
            let has_ports =
                |policy: &HubPolicy| policy.peers.iter().any(|peer| !peer.ports.is_empty());
            self.may_misdirect |= policy.peers != self.policy.peers
                && (has_ports(&policy) || has_ports(&self.policy));
            // First of all, so that no failure below keeps a removed peer connected.
            (self.bond.iter_mut()).for_each(|bond| bond.set_policy(&policy));
            self.policy = policy;
        }
        match network.interface(DEVICE) {
            Some(device) if device.index == self.ifindex && self.is_running() => {
                self.prepare_device(&network)?;
                self.inspect(config)
            }
            _ => self.start_bond(config),
        }
    }

    fn start_bond(&mut self, config: &Config) -> Result<()> {
        // The old one must give up its port first.
        if self.bond.take().is_some() {
            info!(target: "repair", "starting the bond again, as it has lost its device");
        }
        // The device outlives the process. During a restart replies are then dropped quietly, where
        // without its routes they would be refused or sent back out.
        let device = Device::open_persistent(DEVICE).or_cure(
            format_args!("cannot open the TUN device {DEVICE}"),
            &[LOAD_TUN, (&[nix::libc::EBUSY], "stop any other hub")],
        )?;
        let network = network::read(&mut self.netlink)?;
        self.prepare_device(&network)?;
        self.inspect(config)?;
        let bond = Hub::start(config.settings.clone(), device, self.policy.clone());
        self.bond = Some(bond.or_cure(
            format_args!("cannot listen on {}", config.settings.listen),
            &[(BAD_ADDRESS, "choose another `listen`")],
        )?);
        Ok(())
    }

    fn prepare_device(&mut self, network: &Network) -> Result<()> {
        let cannot = || format!("cannot set up {DEVICE}");
        let device = network.interface(DEVICE).with_context(cannot)?;
        self.ifindex = device.index;
        // A server may turn IPv6 off for new interfaces.
        sysctls::set_if_present(&format!("net/ipv6/conf/{DEVICE}/disable_ipv6"), 0)?;
        tun::prepare(&mut self.netlink, device, DEVICE_MTU).with_context(cannot)
    }

    /// Covers what the kernel does not announce, and costs little however many routes there are.
    pub fn inspect(&mut self, config: &Config) -> Result<()> {
        let (record, egress) = (&self.record, &config.settings.egress);
        let missing = forwarding::missing(policy::each(self.policy.families), egress);
        // The table goes first, so that the machine is never an open router.
        let openings = forwarding::openings(record, &missing, egress)?;
        let chains = firewall::chains(config, &openings);
        let repair = self.table.ensure(chains).or_cure(
            "cannot make the hub's nftables table",
            &[(UNSUPPORTED, "enable CONFIG_NFT_CT and CONFIG_NFT_MASQ")],
        )?;
        if repair.was_damaged {
            warn!("another program changed the hub's nftables table; it is back");
        }
        if std::mem::take(&mut self.may_misdirect) || repair.was_damaged {
            let own = &self.policy.own_addresses;
            let moved = Conntrack::open().and_then(|mut conntrack| {
                conntrack.delete_datagram_flows(|flow| firewall::is_misdirected(config, own, flow))
            });
            if let Err(error) = moved {
                warn!(
                    "cannot ask conntrack ({error}), so a port's UDP callers keep their old way until they pause"
                );
            }
        }
        forwarding::turn_on(record, &missing, egress)?;
        // Otherwise one busy server uses up the ports, and each `connect` searches through them all.
        if sysctls::read(REUSE_PORTS).is_some_and(|value| value != 1) {
            sysctls::change(
                record,
                REUSE_PORTS,
                1,
                "so that closed connections give their ports back in a second",
            )?;
        }
        for family in policy::each(self.policy.families) {
            device::ensure_route(&mut self.netlink, self.ifindex, family).with_context(|| {
                format!("cannot route {} to {DEVICE}", device::nat_pool(family))
            })?;
        }
        Ok(())
    }
}

/// Does nothing on a machine that is no hub.
pub fn remove_all(record: &Path) -> Result<()> {
    let mut netlink = Netlink::route()?;
    if let Some(device) = network::read(&mut netlink)?.interface(DEVICE) {
        tun::remove(&mut netlink, device).with_context(|| format!("cannot remove {DEVICE}"))?;
    }
    // The table stays for as long as forwarding does.
    forwarding::restore(record)?;
    Table::named(firewall::TABLE)
        .remove()
        .context("cannot remove the hub's nftables table")
}
