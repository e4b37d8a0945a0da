//! `[log]` and `[web]`: where the agent tells what it has seen.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;
use smart_default::SmartDefault;

#[derive(Clone, Debug, SmartDefault, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub flows: Option<PathBuf>,
    pub ipfix: Option<SocketAddr>,
    /// Between the records of a flow that lasts.
    #[default = 60]
    pub interval_seconds: u32,
}

#[derive(Clone, Debug, SmartDefault, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Web {
    #[default(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9748))]
    pub listen: SocketAddr,
    pub token_file: Option<PathBuf>,
    /// By which browsers may ask for the page, beside addresses and the router's host name.
    pub names: Vec<String>,
}

impl Log {
    pub fn is_on(&self) -> bool {
        self.flows.is_some() || self.ipfix.is_some()
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.ipfix
                .is_none_or(|to| to.port() != 0 && !to.ip().is_unspecified()),
            "`ipfix` needs the collector's address and port, such as \"192.0.2.50:4739\""
        );
        Ok(())
    }
}

impl Web {
    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.token_file.is_some() || self.listen.ip().to_canonical().is_loopback(),
            "the status page shows who talks to whom, so on {} it needs a token; add `token_file` to [web]",
            self.listen
        );
        Ok(())
    }
}
