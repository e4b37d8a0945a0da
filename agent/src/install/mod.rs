//! What synrace puts on the machine. Each part compares what is there with what is wanted, so
//! starting, adopting and repairing are the same thing.

pub mod bond_devices;
pub mod early_drops;
pub mod helpers;
pub mod ip_rules;
pub mod nat_table;
pub mod reverse_path;
pub mod routing;
pub mod sysctls;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use synrace_common::{ArrivalKey, BondedFlow, Call, FlowPath, PairKey};
use synrace_core::links::Link;
use synrace_core::names::ROUTING_TABLE;
use synrace_linux::clock;
use synrace_linux::conntrack::{Conntrack, DatagramFlow};
use synrace_linux::cure::{LOAD_CONNTRACK, OrCure};
use synrace_linux::files::remove_if_present;
use synrace_linux::netlink::Netlink;
use synrace_linux::network;
use synrace_linux::nftables::Table;
use synrace_net::Network;

use crate::datapath::{Stored, hooks, maps, pins};
use crate::folders::Folders;

/// Our nftables tables, all of the `inet` family.
const TABLES: [&str; 3] = [nat_table::NAME, helpers::NAME, reverse_path::NAME];

/// With the hub's, these are the tables that are no part of the user's firewall.
pub fn all_tables() -> Vec<&'static str> {
    [&TABLES[..], &[synrace_hub::TABLE]].concat()
}

pub fn remove_all(folders: &Folders) -> Result<()> {
    let mut netlink = Netlink::route()?;
    // Routes go first: without the hooks, they lead nowhere.
    routing::remove(&mut netlink).context("cannot remove synrace's routes")?;
    [
        (TABLES
            .iter()
            .try_for_each(|name| Table::named(name).remove()))
        .context("cannot remove synrace's nftables tables"),
        release_flows(&folders.pin_dir).context("cannot delete the flows' conntrack entries"),
        sysctls::end_offload(&folders.saved_sysctls(), &folders.pin_dir),
        hooks::remove_all(&folders.hooks()),
        (network::read(&mut netlink))
            .and_then(|network| bond_devices::keep_only(&mut netlink, &network, &[]))
            .context("cannot remove the bond's device"),
        pins::remove_all(&folders.pin_dir),
        synrace_linux::sysctls::restore(&folders.saved_sysctls()),
        remove_if_present(&folders.socket()),
    ]
    .into_iter()
    .collect()
}

/// A call that began without our chain or our routes is masqueraded, and so tied to one link for as
/// long as its keepalives last. Once conntrack forgets it, its next packet is ours.
pub fn take_over_datagram_flows(pin_dir: &Path, links: &[Link]) -> Result<()> {
    let mut calls = maps::Table::open(pin_dir, "calls")?;
    let take_over = |flow: &DatagramFlow| {
        let owns = |link: &&Link| {
            flow.translated_to
                .is_some_and(|to| link.addresses.contains(&to))
        };
        let Some(link) = links.iter().find(owns) else {
            return false;
        };
        let pair = PairKey {
            source: flow.source.into(),
            destination: flow.destination.into(),
        };
        let call = Call {
            last_seen: clock::seconds(),
            link: link.slot as u8,
            ..Call::default()
        };
        // This keeps the call from moving to a better link. Without it, it is still to be taken over.
        let _ = calls.insert(pair, call);
        true
    };
    (Conntrack::open()?.delete_datagram_flows(take_over))
        .or_cure("cannot ask conntrack", &[LOAD_CONNTRACK])
}

/// Our chain has bound each flow to its LAN source. Unless conntrack forgets that, `masquerade`
/// never takes the flow over, and a call with keepalives would stay cut off for good.
fn release_flows(pin_dir: &Path) -> Result<()> {
    if pins::layout(pin_dir).unwrap_or(None).is_none() {
        return Ok(());
    }
    let mut conntrack = Conntrack::open()?;
    pins::for_each_flow(pin_dir, |key, flow| {
        if flow.keeps_address == 0 && flow.path != FlowPath::DIRECT {
            conntrack.delete(key.protocol, flow.client(), key.remote())?;
        }
        Ok(())
    })?;
    let release = |batch: Vec<(ArrivalKey, BondedFlow)>| {
        let mut keys = batch.iter().map(|(key, _)| key);
        Ok(keys.try_for_each(|key| conntrack.delete(key.protocol(), key.local(), key.remote()))?)
    };
    let bonded = Stored::open_if_present(&pin_dir.join("bonded"))?;
    bonded.map_or(Ok(()), |bonded| bonded.for_each_batch(release))
}

/// Routes are shared by all agents in a network namespace, whatever their folders.
pub fn require_absence(network: &Network) -> Result<()> {
    ensure!(
        (network.default_routes.iter()).all(|route| route.table != ROUTING_TABLE),
        "routing table {ROUTING_TABLE} is in use, probably by a synrace with another --pin-dir; \
         give this one the same, or run `synrace down` first"
    );
    Ok(())
}
