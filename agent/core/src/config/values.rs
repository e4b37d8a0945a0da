//! The values that rules match by.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use etherparse::IpNumber;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use synrace_common::Mark;
use synrace_net::{Family, ICMP, ICMPV6, TCP, UDP};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Ports(pub RangeInclusive<u16>);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Fwmark(pub Mark);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Dscp(pub u8);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mac(pub u64);

/// A prefix, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(pub IpNet);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub enum Protocol {
    Tcp,
    Udp,
    /// In both families.
    Icmp,
    Other(u8),
}

/// What people call these, beside IANA's keywords.
const PROTOCOL_NAMES: [(&str, u8); 4] = [
    ("icmpv6", ICMPV6),
    ("ipip", 4),
    ("ipencap", 4),
    ("ospf", 89),
];

impl Protocol {
    pub fn of(number: u8) -> Self {
        match number {
            TCP => Self::Tcp,
            UDP => Self::Udp,
            ICMP | ICMPV6 => Self::Icmp,
            _ => Self::Other(number),
        }
    }

    pub fn number(self, family: Family) -> u8 {
        match (self, family) {
            (Self::Tcp, _) => TCP,
            (Self::Udp, _) => UDP,
            (Self::Icmp, Family::V4) => ICMP,
            (Self::Icmp, Family::V6) => ICMPV6,
            (Self::Other(number), _) => number,
        }
    }

    pub fn has_ports(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp => f.write_str("tcp"),
            Self::Udp => f.write_str("udp"),
            Self::Icmp => f.write_str("icmp"),
            Self::Other(number) => number.fmt(f),
        }
    }
}

impl From<Protocol> for String {
    fn from(protocol: Protocol) -> Self {
        protocol.to_string()
    }
}

impl FromStr for Protocol {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let keywords =
            (0..=u8::MAX).filter_map(|number| Some((IpNumber(number).keyword_str()?, number)));
        let named = (PROTOCOL_NAMES.into_iter().chain(keywords))
            .find(|(name, _)| name.eq_ignore_ascii_case(text));
        match (named, text.parse()) {
            (Some((_, ICMP)), _) => Ok(Self::Icmp),
            (Some((_, number @ ICMPV6)), _) | (_, Ok(number @ (ICMP | ICMPV6))) => {
                Ok(Self::Other(number))
            }
            (Some((_, number)), _) | (_, Ok(number)) => Ok(Self::of(number)),
            _ => Err(
                "protocol is a name such as \"tcp\", \"udp\", \"icmp\", \"gre\" or \"esp\", or a number up to 255",
            ),
        }
    }
}

impl TryFrom<toml::Value> for Protocol {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        (value
            .as_str()
            .map_or_else(|| value.to_string(), String::from))
        .parse()
    }
}

impl FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let prefix = (text.parse()).or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let prefix = prefix.map_err(|_| {
            let start: String = text.chars().take(60).collect();
            format!("{start:?} is not an address or a prefix such as \"192.0.2.0/24\"")
        })?;
        Ok(Self(prefix.trunc()))
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parts: Vec<_> = text.split([':', '-']).collect();
        let is_byte =
            |part: &&str| part.len() == 2 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
        let mac = u64::from_str_radix(&parts.concat(), 16).ok();
        (mac.filter(|mac| *mac != 0 && parts.len() == 6 && parts.iter().all(is_byte))
            .map(Self))
        .ok_or(format!(
            "{text:?} is not a MAC address such as \"02:00:00:00:00:01\""
        ))
    }
}

impl TryFrom<toml::Value> for Dscp {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value.as_integer() {
            Some(dscp @ 0..=63) => Ok(Self(dscp as u8)),
            _ => Err("dscp must be a whole number from 0 to 63"),
        }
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
