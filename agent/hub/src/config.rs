//! The hub's configuration file.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use itertools::Itertools;
use serde::Deserialize;
use synrace_bond::{HubSettings, MAX_PEERS, MAX_PORT_RANGES, PeerPolicy, PrivateKey, PublicKey};
use synrace_core::config::Ports;

use crate::device::DEVICE;

const MAX_NAME_BYTES: usize = 64;
const DEFAULT_MAX_FLOWS: usize = 50_000;
/// In bits a second. Under this, acknowledgements and keepalives would not fit.
const LEAST_RATE: u64 = 100_000;
/// Servers seldom listen on ports from here up.
const FIRST_MASQUERADE_PORT: u32 = 32_768;
const LEAST_MASQUERADE_PORTS: usize = 1024;

pub struct Config {
    pub settings: HubSettings,
    pub peers: Vec<Peer>,
    pub masquerade_ports: RangeInclusive<u16>,
    pub metrics: Option<SocketAddr>,
    pub key_file: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    hub: Section,
    metrics: Option<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    listen: SocketAddr,
    key_file: PathBuf,
    egress: String,
    #[serde(default)]
    peer: Vec<Peer>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peer {
    pub public_key: PublicKey,
    pub name: Option<String>,
    #[serde(default)]
    pub ports: Vec<Ports>,
    max_flows: Option<usize>,
    max_rate: Option<Rate>,
}

/// In bits a second.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
struct Rate(u64);

impl TryFrom<toml::Value> for Rate {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let read = |text: &str| {
            let text = text.trim().to_lowercase();
            let count = ["bit/s", "bit", "bps"]
                .iter()
                .find_map(|unit| text.strip_suffix(unit))?;
            // Its prefixes are those of sizes.
            format!("{count}b").parse::<ByteSize>().ok()
        };
        let bits = value
            .as_str()
            .and_then(read)
            .filter(|bits| bits.0 >= LEAST_RATE);
        (bits.map(|bits| Self(bits.0)))
            .ok_or("max_rate is a rate of 100 kbit/s or more, such as \"200 Mbit/s\"")
    }
}

impl File {
    pub fn key_file(&self) -> &Path {
        &self.hub.key_file
    }

    /// `key` is what the key file holds.
    pub fn validate(self, key: PrivateKey) -> Result<Config> {
        let Self { hub, metrics } = self;
        hub.validate(key.public())?;
        Ok(Config {
            masquerade_ports: hub.masquerade_ports()?,
            settings: HubSettings {
                listen: hub.listen,
                key,
                egress: hub.egress,
            },
            peers: hub.peer,
            metrics,
            key_file: hub.key_file,
        })
    }
}

impl Section {
    /// The longest run of high ports that nobody listens on. The kernel keeps a source port if it can, so a peer
    /// that sent from SSH's port, the hub's or another peer's would be handed what its destination sends there.
    fn masquerade_ports(&self) -> Result<RangeInclusive<u16>> {
        let listen = self.listen.port();
        let forwarded = self.peer.iter().flat_map(|peer| &peer.ports);
        let taken = (forwarded.map(|ports| (*ports.0.start(), *ports.0.end())))
            .chain([(listen, listen)])
            .map(|(first, last)| u32::from(first)..u32::from(last) + 1)
            .sorted_by_key(|ports| ports.start);
        let (mut free_from, mut longest) = (FIRST_MASQUERADE_PORT, 0..0);
        for ports in taken.chain(std::iter::once(1 << 16..1 << 16)) {
            longest = std::cmp::max_by_key(longest, free_from..ports.start, |run| run.len());
            free_from = free_from.max(ports.end);
        }
        ensure!(
            longest.len() >= LEAST_MASQUERADE_PORTS,
            "the peers' `ports` leave too few for outgoing traffic; keep {LEAST_MASQUERADE_PORTS} ports in a row \
             free, from {FIRST_MASQUERADE_PORT} up"
        );
        Ok(longest.start as u16..=(longest.end - 1) as u16)
    }

    fn validate(&self, own_key: PublicKey) -> Result<()> {
        ensure!(
            self.listen.port() != 0,
            "routers could not know port 0; give `listen` a port such as 7443"
        );
        ensure!(
            ![DEVICE, "lo"].contains(&self.egress.as_str()),
            "{:?} leads nowhere; set `egress` to the interface of the default route",
            self.egress
        );
        let count = self.peer.len();
        ensure!(
            count <= MAX_PEERS,
            "{count} peers are too many; give at most {MAX_PEERS}"
        );
        for (index, peer) in self.peer.iter().enumerate() {
            (peer
                .validate(own_key, &self.peer[..index])
                .and_then(|()| peer.validate_ports(self.listen.port(), &self.peer[..index])))
            .with_context(|| format!("peer {}", index + 1))?;
        }
        Ok(())
    }
}

impl Peer {
    pub fn policy(&self) -> PeerPolicy {
        PeerPolicy {
            key: self.public_key,
            ports: self.ports.iter().map(|ports| ports.0.clone()).collect(),
            max_flows: self.max_flows.unwrap_or(DEFAULT_MAX_FLOWS),
            bytes_per_second: self.max_rate.as_ref().map(|bits| bits.0 / 8),
        }
    }

    fn validate_ports(&self, listen: u16, earlier: &[Peer]) -> Result<()> {
        ensure!(
            self.ports.len() <= MAX_PORT_RANGES,
            "it has more than {MAX_PORT_RANGES} `ports`; join some into ranges"
        );
        for Ports(own) in &self.ports {
            ensure!(
                !own.contains(&listen),
                "port {listen} is the hub's own; take it out of `ports`"
            );
            let shared = |other: &RangeInclusive<u16>| {
                Some(*own.start().max(other.start()))
                    .filter(|port| own.contains(port) && other.contains(port))
            };
            let taken = earlier
                .iter()
                .flat_map(|peer| &peer.ports)
                .find_map(|other| shared(&other.0));
            ensure!(
                taken.is_none(),
                "an earlier peer has port {}; give it to one of them",
                taken.unwrap_or_default()
            );
        }
        Ok(())
    }

    fn validate(&self, own_key: PublicKey, earlier: &[Peer]) -> Result<()> {
        ensure!(
            self.public_key != own_key,
            "that is the hub's own key; give what `synrace keygen` printed on the router"
        );
        let has_same_key = |peer: &Peer| peer.public_key == self.public_key;
        ensure!(
            !earlier.iter().any(has_same_key),
            "an earlier peer has that key; make each router its own with `synrace keygen`"
        );
        if let Some(name) = &self.name {
            ensure!(
                (1..=MAX_NAME_BYTES).contains(&name.len()),
                "its name is empty or too long; use one of 1 to {MAX_NAME_BYTES} bytes"
            );
            ensure!(
                earlier.iter().all(|peer| peer.name != self.name),
                "an earlier peer is named {name:?}; choose another name"
            );
        }
        Ok(())
    }
}
