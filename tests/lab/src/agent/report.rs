//! What `status --json` and `flows --json` print. These are declared apart from the agent's own
//! types, so that a change to the public form fails a test.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Status {
    pub version: String,
    pub flows: u64,
    pub max_flows: u64,
    pub lease_seconds: u64,
    pub races: u64,
    pub cancel: String,
    /// Release 0.1.0 lacks it.
    #[serde(default)]
    pub skip_netfilter: bool,
    pub fast_path_packets: FastPathPackets,
    /// Release 0.1.0 lacks it.
    #[serde(default)]
    pub fast_path_exemptions: Vec<Exemption>,
    pub drops: BTreeMap<String, u64>,
    pub links: Vec<LinkStatus>,
    pub lans: Vec<LanStatus>,
    pub bond: Option<BondStatus>,
}

impl Status {
    /// `link(1)` is `wan1`.
    #[track_caller]
    pub fn link(&self, number: u8) -> &LinkStatus {
        let interface = format!("wan{number}");
        self.links
            .iter()
            .find(|link| link.interface == interface)
            .expect("the status lists the link")
    }
}

#[derive(Debug, Deserialize)]
pub struct FastPathPackets {
    pub xdp: u64,
    pub tc: u64,
}

#[derive(Debug, Deserialize)]
pub struct Exemption {
    pub rule: String,
    pub reason: String,
    pub flows: String,
}

#[derive(Debug, Deserialize)]
pub struct LinkStatus {
    pub interface: String,
    pub up: bool,
    pub state: String,
    pub reason: Option<String>,
    pub ipv4: FamilyStatus,
    pub ipv6: FamilyStatus,
    pub draining: bool,
    pub tier: u32,
    pub standby: bool,
    pub demoted: Option<String>,
    pub download_bits_per_second: Option<f64>,
    pub upload_bits_per_second: Option<f64>,
    pub probes_sent: u64,
    pub download_bytes: u64,
    pub upload_bytes: u64,
    pub quota: Option<QuotaStatus>,
    pub mtu: u32,
    pub addresses: Vec<String>,
    pub gateways: Vec<String>,
    pub wins: u64,
    pub resets_sent: u64,
    pub srtt_seconds: Option<f64>,
    pub rttvar_seconds: Option<f64>,
    pub min_rtt_seconds: Option<f64>,
    pub queueing_delay_seconds: Option<f64>,
    pub jitter_seconds: Option<f64>,
    pub loss_ratio: Option<f64>,
    pub fast_path: String,
    pub fast_path_reason: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct QuotaStatus {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub exhausted: bool,
    pub action: String,
    pub resets_on: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct FamilyStatus {
    /// An earlier release has none.
    #[serde(default)]
    pub failing: BTreeMap<String, String>,
    pub state: String,
    pub reason: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct LanStatus {
    pub interface: String,
    pub fast_path: String,
    pub fast_path_reason: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Flow {
    pub protocol: String,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub wan: String,
    pub translated: SocketAddr,
    pub state: String,
    pub offloaded: bool,
    pub bonded: bool,
    pub idle_seconds: f64,
}

#[derive(Debug, Deserialize)]
pub struct HubStatus {
    pub version: String,
    pub listen: SocketAddr,
    pub public_key: String,
    pub egress: String,
    pub families: Families,
    pub peers: Vec<PeerStatus>,
    pub pending_handshakes: u64,
    pub warnings: Vec<String>,
    pub drops: BTreeMap<String, u64>,
}

#[derive(Debug, Deserialize)]
pub struct PeerStatus {
    pub name: Option<String>,
    #[serde(flatten)]
    pub bond: BondStatus,
}

#[derive(Debug, Deserialize)]
pub struct BondStatus {
    pub public_key: String,
    pub up: bool,
    /// 0.1.0 does not say.
    #[serde(default)]
    pub takes_new_flows: bool,
    pub mode: Option<String>,
    pub scheduler: Option<String>,
    pub families: Families,
    pub sessions: u64,
    pub queued_bytes: u64,
    pub streams: u64,
    pub streams_opened: u64,
    pub streams_refused: u64,
    pub streams_reset: u64,
    pub buffered_bytes: u64,
    pub subtunnels: Vec<SubtunnelStatus>,
    pub drops: BTreeMap<String, u64>,
}

impl BondStatus {
    /// `subtunnel(1)` is that of `wan1`.
    #[track_caller]
    pub fn subtunnel(&self, number: u8) -> &SubtunnelStatus {
        self.find_subtunnel(number)
            .expect("the status lists the subtunnel")
    }

    pub fn find_subtunnel(&self, number: u8) -> Option<&SubtunnelStatus> {
        let link = format!("wan{number}");
        self.subtunnels.iter().find(|found| found.link == link)
    }
}

#[derive(Debug, Deserialize)]
pub struct Families {
    pub ipv4: bool,
    pub ipv6: bool,
}

#[derive(Debug, Deserialize)]
pub struct SubtunnelStatus {
    pub link: String,
    pub state: String,
    pub reason: Option<String>,
    pub remote: Option<SocketAddr>,
    pub srtt_seconds: Option<f64>,
    pub window_bytes: u64,
    pub free_slots: u64,
    pub htmt_weight: f64,
    pub mtu: u32,
    pub sent_packets: u64,
    pub lost_packets: u64,
    pub loss: f64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub send_bits_per_second: f64,
    pub receive_bits_per_second: f64,
}

impl SubtunnelStatus {
    pub fn works(&self) -> bool {
        ["up", "standby"].contains(&self.state.as_str())
    }
}
