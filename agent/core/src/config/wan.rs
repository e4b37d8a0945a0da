//! `[[wan]]`: one Internet link.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::quota::{self, Quota, QuotaAction};
use super::reading::Lines;
use super::values::Prefix;

const MAX_PREFIXES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wan {
    pub interface: String,
    /// The interface may be missing at start, as a PPP or LTE link often is.
    #[serde(default)]
    pub optional: bool,
    /// For a link that has no default route to take them from.
    #[serde(default)]
    pub gateways: Vec<IpAddr>,
    /// Routed to this link by its provider, and so not translated on it.
    #[serde(default)]
    pub prefixes: Vec<Prefix>,
    /// What it translates to, in place of its own address.
    #[serde(default)]
    pub pool: Vec<Prefix>,
    pub tier: Option<u32>,
    /// Its bytes cost money, so it stands by unless it has a tier.
    #[serde(default)]
    pub metered: bool,
    pub weight: Option<u32>,
    #[serde(default)]
    pub handicap_ms: u32,
    pub quota: Option<quota::Size>,
    pub quota_reset_day: Option<u8>,
    pub quota_action: Option<QuotaAction>,
    #[serde(skip)]
    pub lines: Lines,
}

impl Wan {
    pub fn named(interface: &str) -> Self {
        Self {
            interface: interface.to_owned(),
            ..Self::default()
        }
    }

    pub fn quota(&self) -> Option<Quota> {
        Some(Quota {
            bytes: self.quota?.0,
            reset_day: self.quota_reset_day.unwrap_or(1),
            action: self.quota_action.unwrap_or_default(),
        })
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.prefixes.len().max(self.pool.len()) <= MAX_PREFIXES,
            "it has too many prefixes; give it at most {MAX_PREFIXES}, and as many in its pool"
        );
        ensure!(
            self.quota.is_some() || self.quota_reset_day.is_none() && self.quota_action.is_none(),
            "it has a quota_reset_day or quota_action but no quota; add one, such as \"50 GB\""
        );
        Ok(())
    }
}
