//! Every metric of a router and of a hub. The names and the labels are public.

mod bond;
mod page;

use anyhow::Result;
use itertools::Itertools;
use synrace_bond::BondReport;
use synrace_core::health::State;

use super::hub::HubStatus;
use super::status::Status;
use page::{Rows, page};

pub fn of_router(status: &Status) -> Result<String> {
    page(status, |router| add_router(&router))
}

pub fn of_hub(status: &HubStatus) -> Result<String> {
    page(status, |hub| add_hub(&hub))
}

#[rustfmt::skip] // One series a line reads as the table that it is.
fn add_router(router: &Rows<&Status>) -> Result<()> {
    let links = router.by("wan", |status| status.links.iter().map(|link| (&link.port.interface, link)));
    router.counter("races_total", "Connections whose SYN was sent on more than one link.", |status| status.races)?;
    links.counter("wins_total", "Races that the link won.", |link| link.wins)?;
    router.by("protocol", |status| &status.udp_races).counter("udp_races_total", "DNS queries and QUIC handshakes that were sent on more than one link.", |count| *count)?;
    links.by("protocol", |link| &link.udp_wins).counter("udp_wins_total", "Races of DNS or QUIC that the link won.", |wins| *wins)?;
    links.counter("resets_sent_total", "RSTs sent to withdraw the link's lost races.", |link| link.resets_sent)?;
    router.counter("resets_failed_total", "RSTs that the agent could not send.", |status| status.resets_failed)?;
    links.gauge("link_up", "Whether the link reaches the Internet.", |link| Some(link.up.into()))?;
    links.gauge("link_ipv4_up", "Whether the link reaches the Internet over IPv4.", |link| Some((link.ipv4.state != State::Down).into()))?;
    links.gauge("link_ipv6_up", "Whether the link reaches the Internet over IPv6.", |link| Some((link.ipv6.state != State::Down).into()))?;
    links.gauge("link_degraded", "Whether the link is past a limit on loss or delay.", |link| Some([link.ipv4.state, link.ipv6.state].contains(&State::Degraded).into()))?;
    links.gauge("link_draining", "Whether the link is being drained.", |link| Some(link.draining.into()))?;
    links.gauge("link_standby", "Whether the link is unused because a better tier works.", |link| Some(link.standby.into()))?;
    links.gauge("link_demoted", "Whether new connections avoid the link for answering connections itself, or for being far too slow.", |link| Some(link.demoted.is_some().into()))?;
    let protocols = links.by("protocol", |link| ["tcp", "udp", "dns"].map(|protocol| (protocol, [&link.ipv4, &link.ipv6].iter().any(|family| family.failing.contains_key(protocol)))));
    protocols.gauge("link_protocol_failing", "Whether the link drops or intercepts the protocol, in either family.", |fails| Some(fails.into()))?;
    let capacities = links.by("direction", |link| [("download", link.download_bits_per_second), ("upload", link.upload_bits_per_second)]);
    capacities.gauge("capacity_bytes_per_second", "What the link has lately been seen to carry, if an algorithm learns.", |bits| Some(bits? / 8.0))?;
    links.counter("probes_sent_total", "Probes sent to check the link.", |link| link.probes_sent)?;
    links.gauge("srtt_seconds", "The link's smoothed handshake time.", |link| link.srtt_seconds)?;
    links.gauge("rttvar_seconds", "The variation of the link's handshake time.", |link| link.rttvar_seconds)?;
    links.gauge("min_rtt_seconds", "The link's shortest handshake time.", |link| link.min_rtt_seconds)?;
    links.gauge("queueing_delay_seconds", "How long packets stand in the link's queues.", |link| link.queueing_delay_seconds)?;
    links.gauge("jitter_seconds", "How much one RTT usually differs from the one before.", |link| link.jitter_seconds)?;
    links.gauge("loss_ratio", "The share of the latest probes that the link lost.", |link| link.loss_ratio)?;
    let bytes = links.by("direction", |link| [("download", link.download_bytes), ("upload", link.upload_bytes)]);
    bytes.counter("link_bytes_total", "Bytes by the interface's counters.", |bytes| bytes)?;
    links.gauge("quota_bytes", "The link's monthly quota.", |link| Some(link.quota.as_ref()?.limit_bytes as f64))?;
    links.gauge("quota_used_bytes", "What the link has carried since its reset day.", |link| Some(link.quota.as_ref()?.used_bytes as f64))?;
    links.gauge("quota_exhausted", "Whether the link has used up its quota.", |link| Some(link.quota.as_ref()?.exhausted.into()))?;
    router.gauge("quota_file_ok", "Whether the quotas' counts were read and are being saved.", |status| Some(status.quota_file_problem.is_none().into()))?;
    router.gauge("flows", "Established flows that count toward max_flows.", |status| Some(status.flows as f64))?;
    router.gauge("max_flows", "The flow table's capacity.", |status| Some(status.max_flows.into()))?;
    router.by("path", |status| &status.fast_path_packets).counter("fast_path_packets_total", "Packets that a fast path forwarded.", |count| *count)?;
    router.by("reason", |status| &status.drops).counter("drops_total", "Packets that the datapath dropped.", |count| *count)?;
    router.by("reason", |status| &status.untranslated).counter("untranslated_total", "Unreadable packets left to the kernel.", |count| *count)?;
    router.counter("events_lost_total", "Events that the agent had no room for.", |status| status.events_lost)?;
    let rules = router.by("rule", |status| status.rules.iter().filter_map(|rule| Some((&rule.name, rule.hits?))));
    rules.counter("rule_hits_total", "Flows that the rule has placed.", |hits| hits)?;
    let log = router.filter_map(|status| status.log.as_ref());
    log.counter("log_records_total", "Records that the flow log has made.", |log| log.records)?;
    log.by("place", |log| &log.lost).counter("log_records_lost_total", "Records that found no room, or could not be written or sent.", |count| *count)?;
    bond::add(&router.by("peer", |status| status.bond.iter().flat_map(BondReport::each_hub).map(|bond| (bond.public_key, bond)).unique_by(|(key, _)| *key)))
}

#[rustfmt::skip]
fn add_hub(hub: &Rows<&HubStatus>) -> Result<()> {
    hub.gauge("hub_ipv4_up", "Whether IPv4 can leave by the egress.", |hub| Some(hub.families.ipv4.into()))?;
    hub.gauge("hub_ipv6_up", "Whether IPv6 can leave by the egress.", |hub| Some(hub.families.ipv6.into()))?;
    hub.gauge("hub_pending_handshakes", "Connections whose sender has yet to prove its key.", |hub| Some(hub.pending_handshakes as f64))?;
    hub.by("reason", |hub| &hub.drops).counter("hub_drops_total", "Packets of no peer, and those that the hub's table stopped.", |count| *count)?;
    let peers = hub.by("peer", |hub| hub.peers.iter().map(|peer| (peer.bond.public_key, peer)));
    let names = peers.by("name", |peer| [(peer.name.as_deref().unwrap_or_default(), ())]);
    names.gauge("hub_peer_info", "1 for each peer, with its name.", |()| Some(1.0))?;
    bond::add(&peers.filter_map(|peer| Some(&peer.bond)))
}
