//! The two ends of a bond: the real `synrace hub`, and an agent that is told of it.

use std::ops::{Deref, DerefMut};
use std::path::Path;

use super::binary::binary_of;
use super::daemon::Agent;
use super::report::{BondStatus, HubStatus};
use crate::{Family, Host, Lab, addresses};

/// The rule that bonds everything.
pub const BOND_ALL: &str = "[[rule]]\nvia = 'bond'\n";
/// Where each host keeps its private key.
pub const KEY_FILE: &str = "/run/bond.key";
const PUBLIC_KEY_FILE: &str = "/run/bond.pub";
const HUB_CONFIG: &str = "/run/hub.toml";

impl Host {
    /// The host's key is made when it is first asked for.
    pub fn public_key(&self) -> String {
        if !self.enter(|| Path::new(KEY_FILE).exists()) {
            let made = self.synrace(&format!("keygen {KEY_FILE}"));
            assert!(made.succeeded(), "{made:?}");
            self.write(PUBLIC_KEY_FILE, made.stdout.trim());
        }
        self.read(PUBLIC_KEY_FILE)
    }
}

impl Lab {
    /// Starts the hub, with this lab's router as its peer.
    #[track_caller]
    pub fn start_hub(&self) -> Hub {
        self.start_hub_for(&[&self.router])
    }

    /// The peers are named `peer1`, `peer2` and so on.
    #[track_caller]
    pub fn start_hub_for(&self, routers: &[&Host]) -> Hub {
        Hub::start(self.hub(), self.write_hub_config(routers))
    }

    /// Saves the hub's file, and returns its path there.
    pub fn write_hub_config(&self, routers: &[&Host]) -> &'static str {
        self.hub().public_key();
        let port = addresses::HUB_PORT;
        let mut config =
            format!("[hub]\nlisten = '[::]:{port}'\nkey_file = '{KEY_FILE}'\negress = 'eth0'\n");
        for (number, router) in (1..).zip(routers) {
            let key = router.public_key();
            config += &format!("[[hub.peer]]\nname = 'peer{number}'\npublic_key = '{key}'\n");
        }
        self.hub().write(HUB_CONFIG, &config);
        HUB_CONFIG
    }

    /// A router's file: `rest`, and then `[bond]` with `keys`, such as `scheduler = 'lowrtt'`.
    /// Unless they start with a `hub`, it is reached over IPv4.
    pub fn bond_config(&self, keys: &str, rest: &str) -> String {
        self.router.public_key();
        let hub = match keys.starts_with("hub =") {
            true => String::new(),
            false => format!("hub = '{}'\n", addresses::hub_socket(Family::V4)),
        };
        let hub_key = self.hub().public_key();
        format!("{rest}\n[bond]\n{hub}hub_key = '{hub_key}'\nkey_file = '{KEY_FILE}'\n{keys}\n")
    }

    /// Starts an agent with [`Lab::bond_config`], and waits until every subtunnel works.
    #[track_caller]
    pub fn start_bonded_agent(&self, keys: &str, rest: &str) -> Agent {
        let agent = self.start_agent_with_config(&self.bond_config(keys, rest));
        agent.await_bond();
        agent
    }
}

/// A running hub. It is stopped, asked for metrics and given orders as an [`Agent`] is.
pub struct Hub(Agent);

impl Hub {
    /// Starts `synrace hub` with the file at `config`, and waits until it answers.
    #[track_caller]
    pub fn start(host: &Host, config: &str) -> Hub {
        Hub(Agent::launch(
            &binary_of(host),
            host,
            &format!("hub --config {config}"),
        ))
    }

    #[track_caller]
    pub fn status(&self) -> HubStatus {
        self.0.query("status --json")
    }

    /// `peer(1)` is `peer1`.
    #[track_caller]
    pub fn peer(&self, number: u8) -> BondStatus {
        let name = Some(format!("peer{number}"));
        let mut peers = self.status().peers.into_iter();
        let peer = peers.find(|peer| peer.name == name);
        peer.expect("the status lists the peer").bond
    }
}

impl Deref for Hub {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.0
    }
}

impl DerefMut for Hub {
    fn deref_mut(&mut self) -> &mut Agent {
        &mut self.0
    }
}
