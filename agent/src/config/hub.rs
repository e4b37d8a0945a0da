//! The hub's flags, and the reading of its files.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use synrace_core::config::{self, DEFAULT_METRICS};
use synrace_hub::{Config, File};

use super::{file, key_file};

const DEFAULT_FILE: &str = "/etc/synrace/hub.toml";

#[derive(Clone, clap::Args)]
#[group(id = "hub options")]
pub struct Options {
    /// The configuration file
    #[arg(long, value_name = "FILE", default_value = DEFAULT_FILE)]
    pub config: PathBuf,
    /// Where /metrics is served [default: 127.0.0.1:9747]
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
}

impl Options {
    /// For `check`: if the router's `file` is a hub's after all, or if there is none and a hub's is there.
    pub fn instead_of(file: Option<&Path>, metrics: Option<SocketAddr>) -> Option<Self> {
        let config = file.unwrap_or(DEFAULT_FILE.as_ref());
        let is_hubs = |line: &str| {
            line.trim_start_matches(['\u{feff}', ' ', '\t', '['])
                .strip_prefix("hub")
                .is_some_and(|rest| rest.trim_start().starts_with([']', '.']))
        };
        (file::read(config).is_ok_and(|text| text.lines().any(is_hubs))).then(|| Self {
            config: config.into(),
            metrics,
        })
    }

    /// Also returns where to serve the metrics.
    pub fn load(&self) -> Result<(Config, SocketAddr)> {
        let config = (self.read()).with_context(|| self.config.display().to_string())?;
        let metrics = self.metrics.or(config.metrics).unwrap_or(DEFAULT_METRICS);
        Ok((config, metrics))
    }

    fn read(&self) -> Result<Config> {
        let file: File = config::parse(&file::read(&self.config)?)?;
        let key = key_file::read(file.key_file())?;
        file.validate(key)
    }
}

#[cfg(test)]
mod tests {
    use synrace_bond::MAX_PEERS;

    use super::*;

    const PEER: &str =
        "[[hub.peer]]\npublic_key = '11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo='\n";

    /// `OWN` in the text stands for the hub's public key.
    fn load(edit: impl Fn(String) -> String) -> Result<(Config, SocketAddr)> {
        let folder = tempfile::tempdir()?;
        let (config, key) = (folder.path().join("toml"), folder.path().join("key"));
        let own = key_file::create(&key)?.to_string();
        let text = format!("[hub]\nlisten = '[::]:7443'\nkey_file = {key:?}\negress = 'eth0'\n");
        let text = edit(text + PEER).replace("'OWN'", &format!("'{own}'"));
        std::fs::write(&config, text)?;
        let metrics = None;
        Options { config, metrics }.load()
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let config = load(|text| format!("\u{feff}{text}name = 'café'").replace('\n', "\r\n"));
        let (config, metrics) = config.unwrap();
        assert_eq!(config.peers[0].name.as_deref(), Some("café"));
        assert_eq!(metrics.to_string(), "127.0.0.1:9747");
    }

    #[test]
    fn outgoing_traffic_gets_the_longest_run_of_high_ports_that_nobody_listens_on() {
        for (listen, ports, free) in [
            (":7443", "[8443]", 32_768..=65_535),
            (":40000", "[]", 40_001..=65_535),
            (":65535", "[]", 32_768..=65_534),
            (":7443", "[51820]", 32_768..=51_819),
            (":60000", "['10000-50000', 20000]", 50_001..=59_999),
        ] {
            let config = load(|text| format!("{}ports = {ports}", text.replace(":7443", listen)));
            assert_eq!(config.unwrap().0.masquerade_ports, free);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let twice = PEER.repeat(2);
        for (old, new, complaint) in [
            (
                "egress",
                "egres",
                "line 4: unknown key `egres` (did you mean `egress`?)",
            ),
            ("[hub]", "lan = []\n[hub]", "line 1: unknown key `lan`"),
            ("egress = 'eth0'", "", "needs the key `egress`"),
            ("'eth0'", "'lo'", "leads nowhere"),
            (":7443", ":0", "port 0"),
            ("]:7443", "]", "line 2"),
            ("/key", "/none", "synrace keygen"),
            ("11qY", "", "line 6: a key is"),
            (PEER, &twice, "peer 2: an earlier peer has that key"),
            (PEER, &PEER.repeat(MAX_PEERS + 1), "too many"),
            (PEER, "[[hub.peer]]\npublic_key = 'OWN'", "own key"),
            (
                "public_key",
                "ports = '7000-8000'\npublic_key",
                "port 7443 is the hub's own",
            ),
            (
                "public_key",
                "ports = '8000-65000'\npublic_key",
                "too few for outgoing traffic",
            ),
            ("public_key", "ports = [0]\npublic_key", "line 6: port is"),
            (
                "public_key",
                "max_flows = 0\npublic_key",
                "line 6: max_flows must be a whole number",
            ),
            (
                "public_key",
                "max_rate = '200 MB'\npublic_key",
                "line 6: max_rate is",
            ),
            (
                "public_key",
                "max_rate = 200\npublic_key",
                "line 6: max_rate is",
            ),
            ("public_key", "name = ''\npublic_key", "empty or too long"),
        ] {
            let error = load(|text| text.replace(old, new)).err().unwrap();
            assert!(format!("{error:#}").contains(complaint), "{error:#}");
        }
    }
}
