//! Diagnoses a hub's file, and the server that it is for.

use std::io::ErrorKind;
use std::net::{Ipv6Addr, TcpListener, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result};
use synrace_bond::Families;
use synrace_hub::{Config, nat_pool, other_firewalls};
use synrace_linux::{network, sysctls};
use synrace_net::{Family, Network};

use super::finding::{Finding, Severity, failure};
use super::{bond, verdict};
use crate::config::hub::Options;
use crate::config::sandbox;
use crate::{hub, preflight};

pub fn diagnose(options: &Options) -> Vec<Finding> {
    let loaded = options.load();
    let mut findings = vec![verdict(&loaded, "the hub's configuration is valid")];
    if let Ok((config, _)) = &loaded {
        findings.extend(
            [&options.config, &config.key_file]
                .into_iter()
                .filter_map(|file| {
                    let obstacle = sandbox::obstacle(file)?;
                    Some(Severity::Warning.says(format!(
                        "synrace-hub.service cannot read {file:?}: {obstacle}"
                    )))
                }),
        );
        findings.extend(examine(config).unwrap_or_else(|error| vec![failure(&error)]));
    }
    findings
}

fn examine(config: &Config) -> Result<Vec<Finding>> {
    let (network, egress) = (
        network::current().context("cannot read the network")?,
        &config.settings.egress,
    );
    let families = synrace_hub::families(&network, egress);
    let key = format!(
        "this hub's key is {}; each router needs it as `hub_key`",
        config.settings.key.public()
    );
    let mut findings = vec![Severity::Ok.says(key), way_out(&network, egress, families)];
    findings.extend(bond::tun(Path::new("/dev/net/tun")));
    findings.extend(addresses_in_pool(&network));
    findings.extend(busy_ports(config));
    findings.extend(room_for_flows(
        config,
        sysctls::read("net/netfilter/nf_conntrack_max"),
    ));
    findings.extend(
        (config.peers.is_empty())
            .then(|| Severity::Warning.says("no router may connect; add a [[hub.peer]] for each")),
    );
    let warnings = match preflight::require_network_privileges() {
        Ok(()) => other_firewalls::warnings(&other_firewalls::Needs::of(config, families)),
        Err(error) => vec![format!("the firewall was not checked: {error:#}")],
    };
    findings.extend(
        warnings
            .into_iter()
            .map(|text| Severity::Warning.says(text)),
    );
    Ok(findings)
}

fn way_out(network: &Network, egress: &str, families: Families) -> Finding {
    let cure = "set `egress` to the interface that `ip route show default` names";
    match (families.ipv4, families.ipv6) {
        _ if network.interface(egress).is_none() => {
            Severity::Error.says(format!("there is no interface {egress:?}; {cure}"))
        }
        (false, false) => {
            Severity::Error.says(format!("no default route leads out by {egress}; {cure}"))
        }
        (true, true) => Severity::Ok.says(format!("IPv4 and IPv6 leave by {egress}")),
        (ipv4, _) => {
            let missing = if ipv4 { Family::V6 } else { Family::V4 };
            Severity::Note.says(format!(
                "{egress} has no default route for {missing}, so routers cannot bond that family"
            ))
        }
    }
}

fn addresses_in_pool(network: &Network) -> impl Iterator<Item = Finding> {
    network.addresses.iter().map(|own| own.net.addr()).filter_map(|address| {
        let pool = Some(nat_pool(Family::of(address))).filter(|pool| pool.contains(&address))?;
        Some(Severity::Error.says(format!("the hub needs {pool} for itself, and this machine has {address}; renumber that network")))
    })
}

/// A trial `bind` sends nothing, and finds a service on any address.
fn busy_ports(config: &Config) -> Vec<Finding> {
    let listen = config.settings.listen;
    // A port under 1024 may take a privilege that the service has and this command lacks.
    let obstacle = UdpSocket::bind(listen)
        .err()
        .filter(|error| match error.kind() {
            ErrorKind::AddrInUse => !hub::is_installed(),
            kind => kind != ErrorKind::PermissionDenied,
        });
    let own = obstacle.map(|error| {
        Severity::Error.says(format!(
            "cannot listen on {listen} ({error}); choose another `listen`"
        ))
    });
    let is_served = |port: &u16| {
        let any = (Ipv6Addr::UNSPECIFIED, *port);
        [TcpListener::bind(any).err(), UdpSocket::bind(any).err()]
            .iter()
            .flatten()
            .any(|error| error.kind() == ErrorKind::AddrInUse)
    };
    let given = config
        .peers
        .iter()
        .flat_map(|peer| &peer.ports)
        .flat_map(|ports| ports.0.clone());
    let hidden = given.filter(is_served).map(|port| {
        Severity::Warning.says(format!("a program here listens on port {port}, whose callers would go to a peer; take it out of `ports`"))
    });
    own.into_iter().chain(hidden).collect()
}

fn room_for_flows(config: &Config, conntrack_max: Option<u64>) -> Option<Finding> {
    let (most, room) = (
        config
            .peers
            .iter()
            .map(|peer| peer.policy().max_flows as u64)
            .max()?,
        conntrack_max?,
    );
    (config.peers.len() > 1 && 2 * most > room).then(|| {
        Severity::Warning.says(format!(
            "one peer's {most} flows can take most of conntrack's {room} entries; lower `max_flows`, or raise net.netfilter.nf_conntrack_max"
        ))
    })
}
