//! What passes between the two threads. They share nothing that changes.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use synrace_common::{Flow, FlowKey, MAX_LINKS, RefusedHost};
use synrace_core::grades::Figures;
use synrace_core::learning::Memory;
use synrace_core::race::recent::Race;
use synrace_core::rtt::Rtt;
use synrace_core::snapshot::{Snapshot, Verdicts};

use crate::datapath::maps::Table;

/// To the race thread, from the control thread unless stated.
pub enum Command {
    /// The reply comes once the datapath has it.
    Apply(Arc<Snapshot>, Sender<Result<()>>),
    Report(Sender<Report>),
    Remember(Sender<Memory>),
    /// What an earlier agent saved, so long ago.
    Restore(Box<Memory>, Duration),
    /// From the bond's thread, so that the hub's loss need not wait for the control thread.
    BondReaches(u8),
    /// After a resize.
    UseFlows(Box<Table<FlowKey, Flow>>),
    Stop,
}

/// From the race thread.
pub enum Notice {
    Verdicts(Box<Verdicts>),
    HostRefused(RefusedHost),
    Info(String),
    Fault(anyhow::Error),
}

pub struct Report {
    pub verdicts: Verdicts,
    pub links: [LinkFigures; MAX_LINKS],
    pub resets_failed: u64,
    pub notices_lost: u64,
    /// The newest first.
    pub races: Vec<Race>,
}

pub struct LinkFigures {
    pub rtt: Option<Rtt>,
    pub quality: Figures,
    pub why_demoted: Option<String>,
    /// Download, then upload.
    pub bytes_per_second: [Option<f64>; 2],
    pub probes_sent: u64,
    pub resets_sent: u64,
}
