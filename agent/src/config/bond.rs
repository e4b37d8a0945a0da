//! `[bond]`: the hub, and how to talk to it.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;
use synrace_bond::{Forward, MAX_BACKUPS, Mode, PublicKey, RouterSettings, Scheduler};

use super::key_file;

/// Of one hub.
const MAX_HUBS: usize = 8;
const MAX_FORWARDS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bond {
    pub hub: Endpoints,
    pub hub_key: PublicKey,
    pub key_file: PathBuf,
    #[serde(default)]
    pub mode: Mode,
    pub scheduler: Option<Scheduler>,
    #[serde(default)]
    pub backup: Vec<Backup>,
    #[serde(default)]
    pub forward: Vec<Forward>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    hub: Endpoints,
    hub_key: PublicKey,
}

/// The ways to one hub. Each is an address or a name, with a port.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Endpoints(pub Vec<String>);

impl TryFrom<toml::Value> for Endpoints {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let all = (value.as_str().map(|one| vec![one.to_owned()]))
            .or_else(|| value.try_into().ok())
            .filter(|all: &Vec<_>| (1..=MAX_HUBS).contains(&all.len()))
            .ok_or(format!("hub is a string, or a list of 1 to {MAX_HUBS}"))?;
        match all.iter().find(|text| !is_endpoint(text)) {
            None => Ok(Self(all)),
            Some(text) => Err(format!(
                "{text:?} is not an address or a name with a port, such as \"192.0.2.1:7443\", \
                 \"[2001:db8::1]:7443\" or \"hub.example:7443\""
            )),
        }
    }
}

fn is_endpoint(text: &str) -> bool {
    if let Ok(address) = text.parse::<SocketAddr>() {
        let ip = address.ip().to_canonical();
        return address.port() != 0 && !ip.is_unspecified() && !ip.is_multicast();
    }
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && (label.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    text.rsplit_once(':').is_some_and(|(name, port)| {
        port.parse::<u16>().is_ok_and(|port| port != 0)
            && name.strip_suffix('.').unwrap_or(name).split('.').all(is_label)
            // A mistyped address is no name.
            && name.bytes().any(|byte| byte.is_ascii_alphabetic())
    })
}

impl Bond {
    /// Picks the section out of the whole configuration file.
    pub fn parse(file: &str) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct File {
            bond: Option<Bond>,
        }
        let bond = synrace_core::config::parse::<File>(file)?.bond;
        bond.iter().try_for_each(Self::validate).map(|()| bond)
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            self.backup.len() <= MAX_BACKUPS,
            "there are too many [[bond.backup]]s; give at most {MAX_BACKUPS}"
        );
        ensure!(
            self.forward.len() <= MAX_FORWARDS,
            "there are too many [[bond.forward]]s; give at most {MAX_FORWARDS}"
        );
        for (index, forward) in self.forward.iter().enumerate() {
            let (number, host) = (index + 1, forward.to.ip());
            ensure!(
                is_endpoint(&forward.to.to_string())
                    && !host.is_loopback()
                    && host == host.to_canonical(),
                "forward {number}: `to` must be a LAN host with a port, such as \"192.168.1.2:443\""
            );
            let entrance =
                |forward: &Forward| (forward.protocol, forward.port, forward.to.is_ipv4());
            ensure!(
                self.forward[..index]
                    .iter()
                    .all(|earlier| entrance(earlier) != entrance(forward)),
                "forward {number}: an earlier one has that protocol, port and family; remove one of them"
            );
        }
        Ok(())
    }

    /// Reads the key file, which takes the privileges that loading the configuration does not.
    pub fn settings(&self) -> Result<RouterSettings> {
        let key = key_file::read(&self.key_file)?;
        ensure!(
            self.backup
                .iter()
                .map(|backup| backup.hub_key)
                .chain([self.hub_key])
                .all(|hub_key| hub_key != key.public()),
            "hub_key is this router's own key; give the one that `synrace keygen` printed on the hub"
        );
        Ok(RouterSettings {
            hub: self.hub.0.clone(),
            hub_key: self.hub_key,
            key,
            mode: self.mode,
            scheduler: self.scheduler.unwrap_or(self.mode.default_scheduler()),
            backups: self
                .backup
                .iter()
                .map(|backup| (backup.hub.0.clone(), backup.hub_key))
                .collect(),
            forwards: self.forward.clone(),
        })
    }

    pub fn hubs(&self) -> impl Iterator<Item = &Endpoints> {
        [&self.hub]
            .into_iter()
            .chain(self.backup.iter().map(|backup| &backup.hub))
    }
}

impl Endpoints {
    /// Those that need no name server.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().filter_map(|text| text.parse().ok())
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const KEY: &str = "11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=";

    pub fn section(hub: &str) -> String {
        format!("[bond]\nhub = {hub}\nhub_key = '{KEY}'\nkey_file = '/absent'\n")
    }

    #[test]
    fn a_hub_is_an_address_or_a_name_with_a_port() {
        for good in [
            "192.0.2.1:1",
            "[2001:db8::1]:7443",
            "hub:1",
            "a-1.example.:65535",
        ] {
            assert!(is_endpoint(good), "{good}");
        }
        for bad in [
            "",
            "192.0.2.1",
            "192.0.2.1:0",
            "192.0.2.256:1",
            "0.0.0.0:1",
            "2001:db8::1:7443",
            "hub",
            "hub:65536",
            "a..b:1",
            "a b:1",
            "udp://hub:1",
        ] {
            assert!(!is_endpoint(bad), "{bad}");
        }
    }

    #[test]
    fn mistakes_are_refused_with_their_line() {
        let complaint = |text: &str| Bond::parse(text).unwrap_err().to_string();
        let bond = |hub, keys| complaint(&(section(hub) + keys));
        assert!(complaint("[bond]\nhub = 'hub:1'").contains("needs the key `hub_key`"));
        assert!(complaint("[bond]\nhub_key = '...'").starts_with("line 2: a key is 44"));
        assert!(bond("[]", "").starts_with("line 2: hub is"));
        assert!(bond("['hub:1', 'hub']", "").starts_with("line 2: \"hub\" is not"));
        assert!(bond("'hub:1'", "scheduler = 'best'").contains("`round-robin`"));
    }

    #[test]
    fn a_forward_names_one_host_for_each_port_and_family() {
        let parse = |forwards: &[(&str, &str)]| {
            let forward = |(port, to): &(_, _)| {
                format!("[[bond.forward]]\nprotocol = 'TCP'\nport = {port}\nto = '{to}'\n")
            };
            let text = section("'hub:1'") + &forwards.iter().map(forward).collect::<String>();
            Bond::parse(&text).map_or_else(|error| error.to_string(), |_| String::new())
        };
        assert_eq!(
            parse(&[
                ("1", "10.0.0.1:1"),
                ("1", "[fd00::1]:1"),
                ("2", "10.0.0.1:1")
            ]),
            ""
        );
        assert!(
            parse(&[("1", "10.0.0.1:1"), ("1", "10.0.0.2:1")]).starts_with("forward 2: an earlier")
        );
        assert!(parse(&[("0", "10.0.0.1:1")]).contains("from 1 to 65,535"));
        assert!(parse(&[("1", "10.0.0.1")]).contains("an address with a port"));
        assert!(parse(&[("1", "127.0.0.1:1")]).contains("a LAN host"));
    }

    #[test]
    fn the_hubs_key_is_not_our_own() {
        let folder = tempfile::tempdir().unwrap();
        let mut bond = Bond::parse(&section("'hub:1'")).unwrap().unwrap();
        bond.key_file = folder.path().join("key");
        let own = key_file::create(&bond.key_file).unwrap();
        assert_eq!(bond.settings().unwrap().scheduler, Scheduler::Htmt);
        bond.hub_key = own;
        assert!(bond.settings().unwrap_err().to_string().contains("own key"));
    }
}
