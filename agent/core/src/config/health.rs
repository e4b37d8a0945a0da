//! `[health]`: how links are judged.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use serde::Deserialize;
use smart_default::SmartDefault;
use synrace_common::Family;

const MAX_TARGETS: usize = 16;

#[derive(Clone, Debug, SmartDefault, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// Hosts that may always be pinged.
    pub targets: Vec<IpAddr>,
    /// Whether the hosts that the LAN is talking to may be pinged too.
    #[default = true]
    pub probe_destinations: bool,
    pub max_loss_percent: Option<u32>,
    pub max_delay_ms: Option<u32>,
    /// How long TCP flows wait for a dead link before they are reset.
    #[default = 10]
    pub grace_seconds: u32,
}

impl Health {
    pub fn for_family(&self, family: Family) -> Self {
        let mut health = self.clone();
        (health.targets).retain(|target| Family::of(*target) == family);
        health
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.targets.len() <= MAX_TARGETS,
            "there are too many health targets; name at most {MAX_TARGETS}"
        );
        for target in &self.targets {
            ensure!(
                !target.is_multicast()
                    && !target.is_unspecified()
                    && !target.is_loopback()
                    && target.to_canonical() == *target,
                "the health target {target} is not a host on the Internet; name one that is"
            );
        }
        Ok(())
    }
}
