//! Each LAN host's traffic, as `hosts`, `top` and the status page show it. The field names are public.

use std::fmt;
use std::iter::Sum;
use std::net::IpAddr;

use serde::Serialize;

use super::text::{bit_rate, bytes, printable};

pub const TITLES: [&str; 5] = ["FLOWS", "DOWN", "UP", "DOWNLOADED", "UPLOADED"];

#[derive(Clone, Default, Serialize)]
pub struct Hosts(pub Vec<Host>);

#[derive(Clone, Serialize)]
pub struct Host {
    pub address: IpAddr,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub links: Vec<OnLink>,
}

#[derive(Clone, Serialize)]
pub struct OnLink {
    pub interface: String,
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Traffic {
    pub flows: u64,
    pub download_bytes: u64,
    pub upload_bytes: u64,
    pub download_bits_per_second: f64,
    pub upload_bits_per_second: f64,
}

impl Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            flows: sum.flows + part.flows,
            download_bytes: sum.download_bytes + part.download_bytes,
            upload_bytes: sum.upload_bytes + part.upload_bytes,
            download_bits_per_second: sum.download_bits_per_second + part.download_bits_per_second,
            upload_bits_per_second: sum.upload_bits_per_second + part.upload_bits_per_second,
        })
    }
}

impl Traffic {
    /// Under `TITLES`.
    pub fn columns(&self) -> [String; 5] {
        [
            self.flows.to_string(),
            bit_rate(self.download_bits_per_second),
            bit_rate(self.upload_bits_per_second),
            bytes(self.download_bytes),
            bytes(self.upload_bytes),
        ]
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let width = (self.0.iter().map(|host| host.address.to_string().len())).fold(17, usize::max);
        let mut row = |name: &str, [flows, down, up, downloaded, uploaded]: [String; 5]| {
            writeln!(
                f,
                "{name:<width$} {flows:>7} {down:>13} {up:>13} {downloaded:>11} {uploaded:>11}"
            )
        };
        row("HOST", TITLES.map(String::from))?;
        for host in &self.0 {
            row(&host.address.to_string(), host.traffic.columns())?;
            for link in &host.links {
                row(
                    &format!("  {}", printable(&link.interface)),
                    link.traffic.columns(),
                )?;
            }
        }
        Ok(())
    }
}
