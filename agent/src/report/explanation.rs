//! What `explain` asks and is told. The answer's field names are public.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use synrace_core::config::{Affinity, Algorithm, Protocol};

use super::text::{printable, word};

#[derive(Debug, Serialize, Deserialize, clap::Args)]
pub struct Question {
    /// The client's address, with a port if it matters; 0.0.0.0 or :: for the router itself
    #[arg(value_name = "SRC", value_parser = |text: &str| endpoint(text, 49152))]
    pub source: SocketAddr,
    /// The server's address, with a port unless it is 443
    #[arg(value_name = "DST", value_parser = |text: &str| endpoint(text, 443))]
    pub destination: SocketAddr,
    /// The connection's protocol [possible values: tcp, udp, icmp, any other name or number]
    #[arg(long, default_value = "tcp")]
    pub protocol: Protocol,
    /// The DSCP of its first packet, from 0 to 63
    #[arg(long, default_value = "0", value_parser = clap::value_parser!(u8).range(..64))]
    pub dscp: u8,
    /// The mark that the firewall gives it, in decimal or as 0x...
    #[arg(long, value_name = "MARK", default_value = "0", value_parser = mark)]
    pub fwmark: u32,
    /// The interface that it comes in on [default: the one that leads to SRC]
    #[arg(long, value_name = "IF")]
    pub lan: Option<String>,
}

fn endpoint(text: &str, default_port: u16) -> Result<SocketAddr, &'static str> {
    let bare = text.strip_prefix('[').and_then(|ip| ip.strip_suffix(']'));
    let with_default = |ip: IpAddr| SocketAddr::new(ip, default_port);
    let parsed = (text.parse()).or_else(|_| bare.unwrap_or(text).parse().map(with_default));
    let parsed = parsed.ok().filter(|address| address.port() != 0);
    (parsed.map(|address| SocketAddr::new(address.ip().to_canonical(), address.port())))
        .ok_or("give an address, not a name, such as 192.0.2.1, 192.0.2.1:80 or [2001:db8::1]:80")
}

fn mark(text: &str) -> Result<u32, std::num::ParseIntError> {
    (text.strip_prefix("0x")).map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// Among the links that take part.
    Raced,
    /// On one of them, without a race.
    Placed,
    Bonded,
    Dropped,
    Bypassed,
    /// By a route of the user's.
    LeftAlone,
    Unroutable,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// `None` for the router's own.
    pub lan: Option<String>,
    pub outcome: Outcome,
    pub reason: String,
    /// Counted from 1.
    pub rule: Option<usize>,
    pub rule_name: Option<String>,
    /// The kernel's, for what synrace does not steer.
    pub route: Option<KernelRoute>,
    pub algorithm: Option<Algorithm>,
    pub affinity: Option<Affinity>,
    pub remembered: Option<String>,
    pub links: Vec<Part>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct KernelRoute {
    pub table: u32,
    pub prefix: IpNet,
    pub interface: Option<String>,
    pub gateway: Option<IpAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Part {
    pub interface: String,
    pub takes_part: bool,
    /// Why it does not.
    pub reason: Option<String>,
    pub handicap_seconds: f64,
}

impl fmt::Display for KernelRoute {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.prefix)?;
        (self.gateway.iter()).try_for_each(|ip| write!(f, " via {ip}"))?;
        (self.interface.iter()).try_for_each(|name| write!(f, " dev {name}"))?;
        match u8::try_from(self.table) {
            Ok(libc::RT_TABLE_MAIN) => write!(f, " table main"),
            Ok(libc::RT_TABLE_LOCAL) => write!(f, " table local"),
            _ => write!(f, " table {}", self.table),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [from, to] = [self.source, self.destination].map(|end| match self.protocol {
            Protocol::Icmp | Protocol::Other(_) => end.ip().to_string(),
            Protocol::Tcp | Protocol::Udp => end.to_string(),
        });
        let lan = self.lan.as_deref().unwrap_or("the router");
        let flow = format!("{} from {from} on {lan} to {to}", self.protocol);
        let outcome = word(self.outcome).replace('-', " ");
        let name = self
            .rule_name
            .iter()
            .map(|name| format!(" ({name})"))
            .collect::<String>();
        let rule = self.rule.map(|number| format!("{number}{name}"));
        let is_steered = self.algorithm.is_some();
        let or_none = |text: Option<String>| text.or_else(|| is_steered.then(|| "none".into()));
        for (label, text) in [
            ("Flow", Some(flow)),
            ("Outcome", Some(format!("{outcome}: {}", self.reason))),
            ("Rule", or_none(rule)),
            ("Route", self.route.as_ref().map(ToString::to_string)),
            ("Algorithm", self.algorithm.map(word)),
            ("Affinity", self.affinity.map(word)),
            ("Remembered", or_none(self.remembered.clone())),
        ] {
            (text.iter()).try_for_each(|text| writeln!(f, "{label:<11} {}", printable(text)))?;
        }
        if !self.links.is_empty() {
            writeln!(f, "\n{:<15} {:>8}  TAKES PART", "LINK", "HANDICAP")?;
        }
        for link in &self.links {
            let (name, handicap) = (printable(&link.interface), link.handicap_seconds * 1e3);
            let part = (link.reason.as_ref()).map_or("yes".into(), |why| format!("no: {why}"));
            writeln!(f, "{name:<15} {handicap:>5.0} ms  {}", printable(&part))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_may_have_a_port() {
        for (text, meaning) in [
            ("192.0.2.1", Some("192.0.2.1:443")),
            ("192.0.2.1:80", Some("192.0.2.1:80")),
            ("2001:db8::1:80", Some("[2001:db8::1:80]:443")),
            ("[2001:db8::1]", Some("[2001:db8::1]:443")),
            ("[::ffff:192.0.2.1]:80", Some("192.0.2.1:80")),
            ("192.0.2.1:0", None),
            ("192.0.2.0/24", None),
            ("example.org", None),
        ] {
            let parsed = super::endpoint(text, 443).ok();
            let parsed = parsed.map(|address| address.to_string());
            assert_eq!(parsed.as_deref(), meaning);
        }
    }
}
