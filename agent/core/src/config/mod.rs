//! The router's configuration: its keys, their defaults, and what may go together.

mod choice;
mod health;
mod limits;
mod quota;
mod rule;
#[cfg(test)]
mod tests;
mod wan;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use synrace_common::{MAX_LANS, MAX_LINKS};
use synrace_net::is_interface_name;

use crate::names::BOND_DEVICES;
pub use choice::{Affinity, Algorithm};
pub use health::Health;
use limits::{HEAD_START_MS, within};
pub use quota::{Quota, QuotaAction};
pub use rule::{Fallback, Prefix, Priority, Protocol, Rule, Via};
pub use wan::Wan;

pub const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9747);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub lan: Vec<String>,
    pub wan: Vec<Wan>,
    pub rule: Vec<Rule>,
    pub bond: Option<BondSection>,
    pub health: Health,
    pub on_link_change: Option<String>,
    pub algorithm: Algorithm,
    pub affinity: Affinity,
    pub soft_affinity_ms: u32,
    pub soft_affinity_percent: u32,
    pub cancel: Cancel,
    pub race_dns: bool,
    pub race_quic: bool,
    pub fast_path: FastPath,
    pub metrics: SocketAddr,
    pub max_flows: u32,
    pub refusal_wait_ms: u32,
    pub timeouts: Timeouts,
}

/// Only says that the file has a `[bond]`. Its keys are of the bond's types, so the binary reads them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct BondSection {}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cancel {
    Timed,
    Immediate,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum FastPath {
    Auto,
    Xdp,
    Tc,
    Off,
}

/// Idle times, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    pub tcp_established: u32,
    pub tcp_transitory: u32,
    pub udp: u32,
    pub icmp: u32,
    pub affinity: u32,
}

impl Default for Timeouts {
    /// For flows, what RFC 5382, RFC 4787 and RFC 5508 ask for.
    fn default() -> Self {
        Self {
            tcp_established: 7440,
            tcp_transitory: 240,
            udp: 300,
            icmp: 60,
            affinity: 1800,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            lan: Vec::new(),
            wan: Vec::new(),
            rule: Vec::new(),
            bond: None,
            health: Health::default(),
            on_link_change: None,
            algorithm: Algorithm::Race,
            affinity: Affinity::Soft,
            soft_affinity_ms: 10,
            soft_affinity_percent: 25,
            cancel: Cancel::Timed,
            race_dns: true,
            race_quic: false,
            fast_path: FastPath::Auto,
            metrics: DEFAULT_METRICS,
            max_flows: 250_000,
            refusal_wait_ms: 250,
            timeouts: Timeouts::default(),
        }
    }
}

/// Reads any TOML file, and names the line of a mistake.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|b| *b == b'\n').count() + 1;
        let problem = error.message().trim_end().replace('\n', ", ");
        anyhow!("line {line}: {problem}; correct that line")
    })
}

impl Config {
    pub fn wan(&self, interface: &str) -> Option<&Wan> {
        self.wan.iter().find(|wan| wan.interface == interface)
    }

    pub fn tier_of(&self, wan: &Wan) -> u32 {
        let last = self
            .wan
            .iter()
            .filter_map(|wan| wan.tier)
            .max()
            .unwrap_or(1);
        wan.tier.unwrap_or(if wan.metered { last + 1 } else { 1 })
    }

    pub fn uses(&self, is_wanted: impl Fn(Algorithm) -> bool) -> bool {
        let of_rules = self.rule.iter().filter_map(|rule| rule.algorithm);
        of_rules.chain([self.algorithm]).any(is_wanted)
    }

    pub fn validate(&self) -> Result<()> {
        for (count, most, kind) in [
            (self.wan.len(), MAX_LINKS, "links"),
            (self.lan.len(), MAX_LANS, "LAN interfaces"),
            (self.rule.len(), rule::MAX_RULES, "rules"),
        ] {
            ensure!(
                count <= most,
                "{count} {kind} are too many; give at most {most}"
            );
        }
        let wans = self.wan.iter().map(|wan| &wan.interface);
        let names: Vec<_> = wans.chain(&self.lan).collect();
        for (index, name) in names.iter().enumerate() {
            ensure!(
                is_interface_name(name),
                "{name:?} cannot be an interface's name; use one of 1 to 15 bytes, from `ip link`"
            );
            ensure!(
                !names[..index].contains(name),
                "interface {name:?} is named twice; name it once, as a LAN or as a WAN"
            );
            ensure!(
                !BOND_DEVICES.contains(&name.as_str()),
                "{name:?} is the bond's own device; remove it, and use `via = \"bond\"` in a rule"
            );
        }
        for wan in &self.wan {
            wan.validate()
                .with_context(|| format!("{:?}", wan.interface))?;
        }
        self.validate_prefixes()?;
        for (index, rule) in self.rule.iter().enumerate() {
            let checked = rule.validate(&self.rule[index..]);
            checked.with_context(|| format!("rule {}", index + 1))?;
            ensure!(
                rule.via != Via::Bond || self.bond.is_some(),
                "rule {} goes via the bond, and there is none; add a [bond] section",
                index + 1
            );
        }
        within("soft_affinity_ms", self.soft_affinity_ms, &HEAD_START_MS)?;
        within(
            "soft_affinity_percent",
            self.soft_affinity_percent,
            &(0..=200),
        )?;
        self.health.validate()?;
        let seconds = 1..=30 * 86_400;
        let timeouts = self.timeouts;
        within("max_flows", self.max_flows, &(16..=16_000_000))?;
        within("refusal_wait_ms", self.refusal_wait_ms, &(0..=10_000))?;
        within("tcp_established", timeouts.tcp_established, &seconds)?;
        within("tcp_transitory", timeouts.tcp_transitory, &seconds)?;
        within("udp", timeouts.udp, &seconds)?;
        within("affinity", timeouts.affinity, &seconds)?;
        within("icmp", timeouts.icmp, &seconds)
    }

    /// Two untranslated copies of a SYN would be one connection, which the loser's RST would end.
    fn validate_prefixes(&self) -> Result<()> {
        for (index, wan) in self.wan.iter().enumerate() {
            for Prefix(prefix) in &wan.prefixes {
                let mut earlier = self.wan[..index].iter().flat_map(|other| &other.prefixes);
                ensure!(
                    !earlier.any(|other| other.0 == *prefix),
                    "two links have the prefix {prefix}; give it to one of them"
                );
            }
        }
        Ok(())
    }
}
