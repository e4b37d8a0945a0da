//! Every scenario. Their parameters come from the papers and from real links, never from how a
//! contender fares with them.

mod lte;
mod office;
mod ofrp;
mod ours;
mod two_syn;

use anyhow::{Context, Result};

use super::scenario::Scenario;

pub const ALL: [&Scenario; 20] = [
    &two_syn::PROPAGATION,
    &two_syn::QUEUEING,
    &two_syn::DROP,
    &two_syn::WEB,
    &two_syn::WEB_DROP,
    &two_syn::CONGESTION_DOWN,
    &two_syn::CONGESTION_UP,
    &two_syn::BANDITS,
    &two_syn::BANDITS_DROP,
    &ofrp::OFRP,
    &ours::CALIBRATION,
    &ours::THIN_WIDE,
    &ours::LOSSY,
    &ours::PROXY,
    &ours::BURST,
    &office::RATE,
    &office::RTT,
    &office::BOTH,
    &office::BACKUP,
    &lte::TRACES,
];

pub fn named(name: &str) -> Result<&'static Scenario> {
    let found = ALL.into_iter().find(|scenario| scenario.name == name);
    found.with_context(|| format!("there is no scenario {name}"))
}
