//! A bond's state, as `status` and /metrics show it. The field names are public.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::keys::PublicKey;
use crate::schedule::Scheduler;
use crate::settings::{Families, Mode, Transport};

/// One end's view of what it shares with another. Its counters last as long as that end runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BondReport {
    /// The other end's.
    pub public_key: PublicKey,
    /// Whether a subtunnel works.
    pub up: bool,
    /// On a hub, `None` until the router has connected.
    pub mode: Option<Mode>,
    pub scheduler: Option<Scheduler>,
    /// The families in which the hub can reach the Internet.
    pub families: Families,
    /// Counts up whenever an end has restarted or timed out.
    pub sessions: u64,
    pub queued_bytes: u64,
    #[serde(flatten)]
    pub proxy: ProxyReport,
    pub subtunnels: Vec<SubtunnelReport>,
    /// Packets, by reason.
    pub drops: BTreeMap<String, u64>,
    /// These three are only on a router. An older agent has none.
    #[serde(default)]
    pub takes_new_flows: bool,
    #[serde(default)]
    pub forwards: Vec<ForwardReport>,
    #[serde(default)]
    pub backups: Vec<BondReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ForwardReport {
    pub protocol: Transport,
    pub port: u16,
    pub to: SocketAddr,
    /// Why it is not open.
    pub refused: Option<String>,
}

impl BondReport {
    /// This one, and then its backups.
    pub fn each_hub(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.backups)
    }
}

/// All zero in tunnel mode.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProxyReport {
    pub streams: u64,
    pub streams_opened: u64,
    /// Refused by the server, by the hub's policy, or at the limit on streams.
    pub streams_refused: u64,
    pub streams_reset: u64,
    /// Waiting for a subtunnel or for a reader.
    pub buffered_bytes: u64,
    /// Waiting behind a gap.
    pub reorder_bytes: u64,
    pub stream_sent_bytes: u64,
    pub resent_bytes: u64,
}

/// What `synrace measure` found on one link.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub link: String,
    pub download: Vec<Estimate>,
    pub upload: Vec<Estimate>,
    /// Why the measurement ended early, or never began.
    pub problem: Option<String>,
}

/// The capacity that one packet train showed, counting IP headers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Estimate {
    pub at_seconds: f64,
    pub bits_per_second: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SubtunnelState {
    Up,
    /// It works, but is unused because a link of a better rank works too.
    Standby,
    /// What it sent has gone unacknowledged for too long.
    Stalled,
    Connecting,
    #[default]
    Down,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SubtunnelReport {
    /// The router's interface. On a hub this is untrusted text from the peer.
    pub link: String,
    pub state: SubtunnelState,
    /// Why its last connection ended, while it has none that works.
    pub reason: Option<String>,
    pub remote: Option<SocketAddr>,
    pub srtt_seconds: Option<f64>,
    pub window_bytes: u64,
    pub free_slots: u64,
    /// `ln(free_slots) / srtt_seconds`.
    pub htmt_weight: f64,
    /// The largest packet that travels whole.
    pub mtu: u32,
    pub sent_packets: u64,
    pub lost_packets: u64,
    /// The share of the recent packets that was lost.
    pub loss: f64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// Over the last second.
    pub send_bits_per_second: f64,
    pub receive_bits_per_second: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HubReport {
    pub peers: Vec<BondReport>,
    pub pending_handshakes: u64,
    /// Packets that belong to no peer, by reason.
    pub drops: BTreeMap<String, u64>,
}
