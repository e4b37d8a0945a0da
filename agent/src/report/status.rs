//! The agent's state, as `status` and /metrics show it. The field names are public.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use chrono::NaiveDate;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};
use synrace_bond::BondReport;
use synrace_core::config::{Cancel, FastPath, QuotaAction};
use synrace_core::health::State;
use synrace_net::Family;

use super::bond::BondText;
use super::exemption::Exemption;
use super::text::{bytes, drops_line, milliseconds, printable, word};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub attached: bool,
    pub flows: u64,
    pub max_flows: u32,
    pub lease_seconds: u64,
    /// Whether it is in force.
    pub skip_netfilter: bool,
    pub races: u64,
    pub udp_races: BTreeMap<String, u64>,
    pub cancel: Cancel,
    pub links: Vec<LinkStatus>,
    pub lans: Vec<PortStatus>,
    /// An older agent has none.
    #[serde(default)]
    pub fast_path_exemptions: Vec<Exemption>,
    pub fast_path_packets: BTreeMap<String, u64>,
    pub drops: BTreeMap<String, u64>,
    pub untranslated: BTreeMap<String, u64>,
    pub events_lost: u64,
    pub resets_failed: u64,
    pub quota_file_problem: Option<String>,
    pub bond: Option<BondReport>,
    #[serde(default)]
    pub rules: Vec<RuleStatus>,
    pub log: Option<LogStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleStatus {
    pub name: String,
    /// The flows that it has placed. Those of a `bypass` rule never reach the datapath.
    pub hits: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogStatus {
    pub records: u64,
    /// By where that happened.
    pub lost: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub interface: String,
    pub fast_path: FastPath,
    pub fast_path_reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    #[serde(flatten)]
    pub port: PortStatus,
    pub up: bool,
    /// The better of its two families' states.
    pub state: State,
    /// Why that is not `up`.
    pub reason: Option<String>,
    pub ipv4: FamilyStatus,
    pub ipv6: FamilyStatus,
    pub draining: bool,
    pub tier: u32,
    /// A link of a better tier works, in every family that this one has.
    pub standby: bool,
    /// Why new connections avoid it.
    pub demoted: Option<String>,
    /// What it has been seen to carry, if an algorithm learns.
    pub download_bits_per_second: Option<f64>,
    pub upload_bits_per_second: Option<f64>,
    pub probes_sent: u64,
    pub download_bytes: u64,
    pub upload_bytes: u64,
    pub quota: Option<QuotaStatus>,
    pub mtu: u32,
    pub addresses: Vec<IpAddr>,
    pub gateways: Vec<IpAddr>,
    pub wins: u64,
    pub udp_wins: BTreeMap<String, u64>,
    pub resets_sent: u64,
    pub srtt_seconds: Option<f64>,
    pub rttvar_seconds: Option<f64>,
    pub min_rtt_seconds: Option<f64>,
    /// These three are of its worse family.
    pub queueing_delay_seconds: Option<f64>,
    pub jitter_seconds: Option<f64>,
    pub loss_ratio: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FamilyStatus {
    pub state: State,
    pub reason: Option<String>,
    /// By protocol: why that avoids a link which is alive. An older agent has none.
    #[serde(default)]
    pub failing: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QuotaStatus {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub exhausted: bool,
    pub action: QuotaAction,
    /// `None` until the clock has been set.
    pub resets_on: Option<NaiveDate>,
}

impl fmt::Display for QuotaStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [used, limit] = [self.used_bytes, self.limit_bytes].map(bytes);
        write!(f, "{used} of {limit} used")?;
        (self.resets_on.iter()).try_for_each(|date| write!(f, ", resets on {date}"))
    }
}

impl Status {
    pub fn summary(&self) -> String {
        let (flows, most, races) = (self.flows, self.max_flows, self.races);
        format!("{races} races, {flows} of {most} flows")
    }
}

impl LinkStatus {
    /// In one word.
    pub fn condition(&self) -> &'static str {
        match () {
            () if self.up && self.draining => "draining",
            () if self.up && self.standby => "standby",
            () if self.state == State::Up && self.demoted.is_some() => "demoted",
            () => self.state.into(),
        }
    }

    pub fn notes(&self) -> Vec<String> {
        let quota = self.quota.iter().map(|quota| format!("quota: {quota}"));
        chain!(self.troubles(), quota).collect()
    }

    pub fn troubles(&self) -> Vec<String> {
        let demotion = self.demoted.iter().map(|why| format!("demoted: {why}"));
        chain!(self.faults(), self.failures(), demotion).collect()
    }

    /// Names the family only if the other is spared.
    fn failures(&self) -> impl Iterator<Item = String> {
        let [ipv4, ipv6] = [&self.ipv4.failing, &self.ipv6.failing];
        let in_ipv4 = ipv4
            .iter()
            .map(|(protocol, why)| match ipv6.contains_key(protocol) {
                true => why.clone(),
                false => format!("{}: {why}", Family::V4),
            });
        let only_in_ipv6 = ipv6
            .iter()
            .filter(|(protocol, _)| !ipv4.contains_key(*protocol));
        in_ipv4.chain(only_in_ipv6.map(|(_, why)| format!("{}: {why}", Family::V6)))
    }

    /// What is wrong, leaving out a family that the link simply does not have.
    fn faults(&self) -> Vec<String> {
        if let Some(reason) = &self.reason {
            return vec![reason.clone()];
        }
        let fault = |family, status: &FamilyStatus| {
            chain(&self.gateways, &self.addresses).find(|ip| Family::of(**ip) == family)?;
            Some(format!("{family}: {}", status.reason.as_ref()?))
        };
        chain(fault(Family::V4, &self.ipv4), fault(Family::V6, &self.ipv6)).collect()
    }
}

impl fmt::Display for PortStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = word(self.fast_path);
        let name = printable(&self.interface);
        let reason = printable(&self.fast_path_reason);
        writeln!(f, "  {name:<15} {path:<4} {reason}")
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.summary())?;
        let mut row = |[link, state, srtt, var, min, queue, wins, resets, note]: [&str; 9]| {
            writeln!(
                f,
                "{link:<15} {state:<8} {srtt:>9} {var:>9} {min:>9} {queue:>9} {wins:>9} {resets:>9}  {note}"
            )
        };
        row([
            "LINK",
            "STATE",
            "SRTT",
            "RTTVAR",
            "MIN RTT",
            "QUEUE",
            "WINS",
            "RESETS",
            "ADDRESSES",
        ])?;
        for link in &self.links {
            let addresses = link.addresses.iter().map(IpAddr::to_string);
            let notes = (link.notes().into_iter()).map(|why| format!("({})", printable(&why)));
            row([
                &printable(&link.port.interface),
                link.condition(),
                &milliseconds(link.srtt_seconds),
                &milliseconds(link.rttvar_seconds),
                &milliseconds(link.min_rtt_seconds),
                &milliseconds(link.queueing_delay_seconds),
                &link.wins.to_string(),
                &link.resets_sent.to_string(),
                &addresses.chain(notes).join(" "),
            ])?;
        }
        if let Some(problem) = &self.quota_file_problem {
            writeln!(f, "\n{}", printable(problem))?;
        }
        if !self.rules.is_empty() {
            writeln!(f, "\n{:>12}  RULE", "HITS")?;
        }
        for RuleStatus { name, hits } in &self.rules {
            writeln!(
                f,
                "{:>12}  {}",
                hits.map_or("-".into(), |hits| hits.to_string()),
                printable(name)
            )?;
        }
        if let Some(LogStatus { records, lost }) = &self.log {
            let lost = lost.iter().filter(|(_, count)| **count > 0);
            let lost = lost
                .map(|(place, count)| format!(", {count} lost ({})", printable(place)))
                .join("");
            writeln!(f, "\nFlow log: {records} records{lost}")?;
        }
        if let Some(bond) = &self.bond {
            bond.each_hub()
                .try_for_each(|hub| write!(f, "\nBond with {}", BondText(hub)))?;
        }
        match self.skip_netfilter {
            true => writeln!(
                f,
                "\nFast path; the LANs' Internet traffic skips the firewall"
            )?,
            false => writeln!(f, "\nFast path")?,
        }
        for port in self.lans.iter().chain(self.links.iter().map(|l| &l.port)) {
            write!(f, "{port}")?;
        }
        (self.fast_path_exemptions.iter()).try_for_each(|reason| writeln!(f, "  {reason}"))?;
        (drops_line(&self.drops).iter()).try_for_each(|line| writeln!(f, "\n{line}"))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    /// `wan1` to `wan<count>`, up and unused.
    pub fn status(count: u64) -> super::Status {
        let link = |number| {
            json!({
                "interface": format!("wan{number}"), "fast_path": "tc", "fast_path_reason": "",
                "up": true, "state": "up", "ipv4": { "state": "up" }, "ipv6": { "state": "up" },
                "draining": false, "tier": 1, "standby": false, "mtu": 1500, "addresses": [],
                "gateways": [], "probes_sent": 0, "download_bytes": 0, "upload_bytes": 0,
                "wins": 0, "udp_wins": {}, "resets_sent": 0,
            })
        };
        let status = json!({
            "version": "", "attached": true, "flows": 0, "max_flows": 1000, "lease_seconds": 1,
            "skip_netfilter": false, "races": 0, "cancel": "timed", "links": (1..=count).map(link).collect::<Vec<_>>(),
            "lans": [], "fast_path_packets": {}, "drops": {}, "untranslated": {},
            "events_lost": 0, "resets_failed": 0, "udp_races": {},
        });
        serde_json::from_value(status).unwrap()
    }
}
