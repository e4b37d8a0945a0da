//! `[[rule]]`: which links some traffic may use, and how one is chosen.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use synrace_common::Mark;
use synrace_net::{Family, ICMP, ICMPV6, TCP, UDP, is_interface_name};

use super::choice::{Affinity, Algorithm};
use super::limits::within;

/// The defaults take the datapath's last place.
pub const MAX_RULES: usize = synrace_common::MAX_RULES - 1;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub source: Option<Prefix>,
    pub destination: Option<Prefix>,
    pub protocol: Option<Protocol>,
    pub port: Option<Ports>,
    pub dscp: Option<u8>,
    pub fwmark: Option<Fwmark>,
    /// The interface that the traffic came in on.
    pub lan: Option<String>,
    pub via: Via,
    pub fallback: Fallback,
    pub algorithm: Option<Algorithm>,
    pub affinity: Option<Affinity>,
    pub priority: Option<Priority>,
    pub replicate: Option<bool>,
    pub fast_path: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Ports(pub RangeInclusive<u16>);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Fwmark(pub Mark);

/// A prefix, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(pub IpNet);

#[derive(
    Clone, Copy, Debug, PartialEq, Deserialize, Serialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Via {
    #[default]
    AnyLink,
    Links(Vec<String>),
    Bond,
    Bypass,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fallback {
    #[default]
    Any,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Priority {
    Normal,
    High,
}

impl Protocol {
    pub fn of(number: u8) -> Option<Self> {
        match number {
            TCP => Some(Self::Tcp),
            UDP => Some(Self::Udp),
            ICMP | ICMPV6 => Some(Self::Icmp),
            _ => None,
        }
    }

    pub fn number(self, family: Family) -> u8 {
        match (self, family) {
            (Self::Tcp, _) => TCP,
            (Self::Udp, _) => UDP,
            (Self::Icmp, Family::V4) => ICMP,
            (Self::Icmp, Family::V6) => ICMPV6,
        }
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let prefix = (text.parse()).or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let prefix = prefix.map_err(|_| {
            format!("{text:?} is not an address or a prefix such as \"192.0.2.0/24\"")
        })?;
        Ok(Self(prefix.trunc()))
    }
}

/// Reads a number, or a string of one or of two with `separator` between them.
fn numbers(value: &toml::Value, separator: char) -> Option<(u32, Option<u32>)> {
    let number = |text: &str| match text.trim().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.trim().parse().ok(),
    };
    let Some(text) = value.as_str() else {
        return Some((value.as_integer()?.try_into().ok()?, None));
    };
    match text.split_once(separator) {
        Some((first, second)) => Some((number(first)?, Some(number(second)?))),
        None => Some((number(text)?, None)),
    }
}

impl TryFrom<toml::Value> for Ports {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let range = numbers(&value, '-').and_then(|(first, last)| {
            Some(u16::try_from(first).ok()?..=u16::try_from(last.unwrap_or(first)).ok()?)
        });
        let ports = range
            .filter(|range| *range.start() > 0 && !range.is_empty())
            .map(Self);
        ports.ok_or("port is a number from 1 to 65535, or a range such as \"6000-6100\"")
    }
}

impl TryFrom<toml::Value> for Fwmark {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let mark = numbers(&value, '/').map(|(value, mask)| Mark {
            value,
            mask: mask.unwrap_or(u32::MAX),
        });
        let mark = mark.filter(|mark| mark.value & !mark.mask == 0 && mark.mask != 0);
        mark.map(Self)
            .ok_or("fwmark is a number, or one inside a mask, such as \"0x100/0xff00\"")
    }
}

impl TryFrom<toml::Value> for Via {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match (value.as_str(), Vec::deserialize(value.clone())) {
            (Some("bond"), _) => Ok(Self::Bond),
            (Some("bypass"), _) => Ok(Self::Bypass),
            (_, Ok(links)) if !links.is_empty() => Ok(Self::Links(links)),
            _ => Err("via is \"bond\", \"bypass\", or a list of links such as [\"wan1\"]"),
        }
    }
}

impl Rule {
    pub fn links(&self) -> &[String] {
        match &self.via {
            Via::Links(links) => links,
            Via::AnyLink | Via::Bond | Via::Bypass => &[],
        }
    }

    pub fn allows_fast_path(&self) -> bool {
        self.fast_path != Some(false)
    }

    /// Each class of bonded traffic has a device of its own.
    pub fn bond_class(&self) -> usize {
        usize::from(self.priority == Some(Priority::High))
            | usize::from(self.replicate == Some(true)) << 1
    }

    /// Whether some packet might match both. In doubt, it might.
    fn overlaps(&self, other: &Self) -> bool {
        fn both<T>(a: Option<T>, b: Option<T>, meet: impl Fn(T, T) -> bool) -> bool {
            a.zip(b).is_none_or(|(a, b)| meet(a, b))
        }
        let nest = |a: Prefix, b: Prefix| a.0.contains(&b.0) || b.0.contains(&a.0);
        both(self.source, other.source, nest)
            && both(self.destination, other.destination, nest)
            && both(self.protocol, other.protocol, |a, b| a == b)
            && both(self.lan.as_ref(), other.lan.as_ref(), |a, b| a == b)
            && both(self.port.as_ref(), other.port.as_ref(), |a, b| {
                a.0.start() <= b.0.end() && b.0.start() <= a.0.end()
            })
            && both(self.fwmark, other.fwmark, |Fwmark(a), Fwmark(b)| {
                (a.value ^ b.value) & a.mask & b.mask == 0
            })
    }

    /// Whether it needs an `ip rule`. The kernel does the bypassing, so it must know each `bypass` rule
    /// and each earlier rule that overlaps one. `from_here` is this rule and those after it.
    pub fn concerns_routing(&self, from_here: &[Self]) -> bool {
        (from_here.iter()).any(|later| later.via == Via::Bypass && self.overlaps(later))
    }

    pub(super) fn validate(&self, from_here: &[Self]) -> Result<()> {
        let is_ipv4 = |prefix: Prefix| prefix.0.addr().is_ipv4();
        ensure!(
            (self.source.zip(self.destination)).is_none_or(|(a, b)| is_ipv4(a) == is_ipv4(b)),
            "its source and destination are of different families; write a rule for each"
        );
        ensure!(
            self.port.is_none() || self.protocol != Some(Protocol::Icmp),
            "ICMP has no ports; remove `port`"
        );
        ensure!(
            (self.lan.iter()).all(|name| is_interface_name(name)),
            "its `lan` cannot be an interface's name; use one of 1 to 15 bytes, from `ip link`"
        );
        ensure!(
            self.via != Via::Bypass || (self.algorithm, self.affinity) == (None, None),
            "synrace chooses no link for traffic that bypasses it; remove `algorithm` and `affinity`"
        );
        ensure!(
            self.via != Via::AnyLink || self.fallback == Fallback::Any,
            "`fallback` is for when a rule's links are down; add `via`"
        );
        ensure!(
            self.via == Via::Bond || (self.priority, self.replicate) == (None, None),
            "`priority` and `replicate` are the bond's; add `via = \"bond\"`, or remove them"
        );
        ensure!(
            self.dscp.is_none() || !self.concerns_routing(from_here),
            "the kernel cannot bypass by DSCP; put the `bypass` rules first, or set a mark in the \
             firewall and match `fwmark`"
        );
        within("dscp", self.dscp.map(u32::from), 0..=63)
    }
}
