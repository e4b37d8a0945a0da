//! The hub's configuration file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use synrace_bond::{HubSettings, MAX_PEERS, PrivateKey, PublicKey};

use crate::device::DEVICE;

const MAX_NAME_BYTES: usize = 64;

pub struct Config {
    pub settings: HubSettings,
    pub peers: Vec<Peer>,
    pub metrics: Option<SocketAddr>,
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
            settings: HubSettings {
                listen: hub.listen,
                key,
                egress: hub.egress,
            },
            peers: hub.peer,
            metrics,
        })
    }
}

impl Section {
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
            (peer.validate(own_key, &self.peer[..index]))
                .with_context(|| format!("peer {}", index + 1))?;
        }
        Ok(())
    }
}

impl Peer {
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
