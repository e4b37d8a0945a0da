//! The router's configuration: its keys, their defaults, and what may go together.

mod choice;
mod cross_checks;
mod health;
mod keys;
mod outputs;
mod quota;
mod reading;
mod rule;
#[cfg(test)]
mod tests;
mod values;
mod wan;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize};
use smart_default::SmartDefault;
use synrace_common::{MAX_LANS, MAX_LINKS};
use synrace_net::is_interface_name;

use crate::names::BOND_DEVICES;
pub use choice::{Affinity, Algorithm};
pub use health::Health;
pub use outputs::{Log, Web};
pub use quota::{Quota, QuotaAction};
use reading::Document;
pub use reading::{parse, with_commas};
pub use rule::{Fallback, Priority, Rule, Via};
use rule::{MAX_RULES, ReadFile};
pub use values::{Ports, Prefix, Protocol};
pub use wan::Wan;

pub const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9747);

#[derive(Clone, Debug, SmartDefault, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "lan_names")]
    pub lan: Vec<String>,
    /// Those of them that may be missing at the start.
    #[serde(skip)]
    pub optional_lans: Vec<String>,
    pub wan: Vec<Wan>,
    pub rule: Vec<Rule>,
    pub bond: Option<BondSection>,
    pub health: Health,
    pub on_link_change: Option<String>,
    #[default(Algorithm::Race)]
    pub algorithm: Algorithm,
    #[default(Affinity::Soft)]
    pub affinity: Affinity,
    #[default = 10]
    pub soft_affinity_ms: u32,
    #[default = 25]
    pub soft_affinity_percent: u32,
    #[default(Cancel::Timed)]
    pub cancel: Cancel,
    #[default = true]
    pub race_dns: bool,
    pub race_quic: bool,
    #[default(FastPath::Auto)]
    pub fast_path: FastPath,
    pub skip_netfilter: bool,
    #[default(DEFAULT_METRICS)]
    pub metrics: SocketAddr,
    #[default = 250_000]
    pub max_flows: u32,
    pub max_flows_per_host: Option<u32>,
    #[default = 250]
    pub refusal_wait_ms: u32,
    pub timeouts: Timeouts,
    pub log: Log,
    pub web: Option<Web>,
    /// About what the file says, and probably does not mean.
    #[serde(skip)]
    pub warnings: Vec<String>,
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

/// Idle times, in seconds. Those of flows default to what RFC 5382, RFC 4787 and RFC 5508 ask for.
#[derive(Clone, Copy, Debug, SmartDefault, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    #[default = 7440]
    pub tcp_established: u32,
    #[default = 240]
    pub tcp_transitory: u32,
    #[default = 300]
    pub udp: u32,
    #[default = 60]
    pub icmp: u32,
    #[default = 1800]
    pub affinity: u32,
}

/// An entry of `lan`.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a LAN is an interface's name, or { interface = \"NAME\", optional = true }"
)]
enum Lan {
    Name(String),
    Table {
        interface: String,
        #[serde(default)]
        optional: bool,
    },
}

fn lan_names<'de, D: Deserializer<'de>>(lans: D) -> Result<Vec<String>, D::Error> {
    let name = |(Lan::Name(interface) | Lan::Table { interface, .. })| interface;
    Ok(Vec::deserialize(lans)?.into_iter().map(name).collect())
}

impl Config {
    /// For a configuration that names no files.
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text, &|_| bail!("it cannot be read"))
    }

    pub fn read(text: &str, read_file: ReadFile) -> Result<Self> {
        #[derive(Deserialize)]
        struct Lans {
            #[serde(default)]
            lan: Vec<Lan>,
        }
        let mut document = Document::read(text)?;
        let mut config: Self = document.deserialize()?;
        ensure!(
            config.rule.len() <= MAX_RULES,
            "{} rules are too many; give at most {MAX_RULES}",
            config.rule.len()
        );
        for lan in document.deserialize::<Lans>()?.lan {
            if let Lan::Table {
                interface,
                optional: true,
            } = lan
            {
                config.optional_lans.push(interface);
            }
        }
        for (wan, lines) in config.wan.iter_mut().zip(document.lines_of_each("wan")) {
            wan.lines = lines;
        }
        for (number, (rule, lines)) in
            (1..).zip(config.rule.iter_mut().zip(document.lines_of_each("rule")))
        {
            (rule.number, rule.lines) = (number, lines);
            rule.select(read_file, &mut document.warnings)?;
        }
        config.warnings = [document.warnings, config.likely_mistakes()].concat();
        Ok(config)
    }

    pub fn wan(&self, interface: &str) -> Option<&Wan> {
        self.wan.iter().find(|wan| wan.interface == interface)
    }

    pub fn tier_of(&self, wan: &Wan) -> u32 {
        let tiers = self.wan.iter().filter_map(|wan| wan.tier);
        let last = tiers.max().unwrap_or(1);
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
            (wan.validate()).with_context(|| format!("{}{:?}", wan.lines.of(""), wan.interface))?;
        }
        self.validate_addresses()?;
        self.validate_rules()?;
        self.health.validate()?;
        self.log.validate()?;
        self.web.iter().try_for_each(Web::validate)?;
        ensure!(
            !self.skip_netfilter || !self.lan.is_empty(),
            "skip_netfilter applies only to the LAN interfaces, and none is named; add --lan"
        );
        ensure!(
            !self.skip_netfilter || self.fast_path != FastPath::Off,
            "skip_netfilter needs the fast path, which is off; remove one of the two settings"
        );
        Ok(())
    }
}
