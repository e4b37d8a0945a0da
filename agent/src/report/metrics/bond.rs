//! The series of bonds: a router's with each hub, or each of a hub's. The label `peer` is the other end's key.

use anyhow::Result;
use synrace_bond::{BondReport, Mode, SubtunnelReport, SubtunnelState};

use super::page::Rows;
use crate::report::text::word;

fn works(subtunnel: &SubtunnelReport) -> bool {
    [SubtunnelState::Up, SubtunnelState::Standby].contains(&subtunnel.state)
}

#[rustfmt::skip] // One series a line reads as the table that it is.
pub fn add(bonds: &Rows<&BondReport>) -> Result<()> {
    bonds.gauge("bond_up", "Whether a subtunnel works.", |bond| Some(bond.up.into()))?;
    bonds.counter("bond_sessions_total", "Sessions begun; a restart of the other end begins one.", |bond| bond.sessions)?;
    bonds.gauge("bond_queued_bytes", "What waits for a subtunnel's window.", |bond| Some(bond.queued_bytes as f64))?;
    let drops = bonds.by("reason", |bond| &bond.drops);
    drops.counter("bond_drops_total", "Packets that the bond dropped.", |count| *count)?;

    let proxies = bonds.filter_map(|bond| (bond.mode == Some(Mode::Proxy)).then_some(&bond.proxy));
    proxies.gauge("bond_streams", "TCP connections that the proxy carries.", |proxy| Some(proxy.streams as f64))?;
    proxies.counter("bond_streams_opened_total", "Streams begun.", |proxy| proxy.streams_opened)?;
    proxies.counter("bond_streams_refused_total", "Streams that the server or a limit refused.", |proxy| proxy.streams_refused)?;
    proxies.counter("bond_streams_reset_total", "Streams that ended in a reset.", |proxy| proxy.streams_reset)?;
    proxies.gauge("bond_buffered_bytes", "The streams' data that waits for a subtunnel or a reader.", |proxy| Some(proxy.buffered_bytes as f64))?;
    proxies.gauge("bond_reorder_bytes", "The streams' data that waits behind a gap.", |proxy| Some(proxy.reorder_bytes as f64))?;
    proxies.counter("bond_stream_sent_bytes_total", "The streams' data that was sent for the first time.", |proxy| proxy.stream_sent_bytes)?;
    proxies.counter("bond_resent_bytes_total", "The streams' data that was sent again.", |proxy| proxy.resent_bytes)?;

    let subtunnels = bonds.by("wan", |bond| bond.subtunnels.iter().map(|sub| (&sub.link, sub)));
    subtunnels.gauge("subtunnel_up", "Whether it works, in use or standing by.", |sub| Some(works(sub).into()))?;
    subtunnels.gauge("subtunnel_srtt_seconds", "Its smoothed round-trip time.", |sub| sub.srtt_seconds)?;
    subtunnels.gauge("subtunnel_window_bytes", "Its congestion window.", |sub| Some(sub.window_bytes as f64))?;
    subtunnels.gauge("subtunnel_free_slots", "Packets that its window has room for.", |sub| Some(sub.free_slots as f64))?;
    subtunnels.gauge("subtunnel_htmt_weight", "The logarithm of its free slots, over its SRTT.", |sub| Some(sub.htmt_weight))?;
    subtunnels.gauge("subtunnel_loss_ratio", "The share of its recent packets that was lost.", |sub| Some(sub.loss))?;
    subtunnels.counter("subtunnel_sent_packets_total", "Packets that it sent.", |sub| sub.sent_packets)?;
    subtunnels.counter("subtunnel_lost_packets_total", "Packets that it sent and that were lost.", |sub| sub.lost_packets)?;
    let states = subtunnels.by("state", |sub| [(word(sub.state), ())]);
    states.gauge("subtunnel_state", "1 for the state that it is in.", |()| Some(1.0))?;
    let traffic = subtunnels.by("direction", |sub| [
        ("sent", (sub.sent_bytes, sub.send_bits_per_second)),
        ("received", (sub.received_bytes, sub.receive_bits_per_second)),
    ]);
    traffic.counter("subtunnel_bytes_total", "Bytes that it carried.", |(bytes, _)| bytes)?;
    traffic.gauge("subtunnel_throughput_bytes_per_second", "What it carried in the last second.", |(_, bits)| Some(bits / 8.0))
}

#[cfg(test)]
mod tests {
    use super::super::page::page;
    use super::*;
    use crate::report::bond::tests::bond;

    #[test]
    fn each_subtunnel_has_its_series_and_a_peers_text_stays_in_its_label() {
        let bond = bond("a\"}\nb");
        let text = page(&bond, |root| add(&root.by("peer", |bond| [("K", bond)]))).unwrap();
        for line in [
            r#"synrace_bond_up{peer="K"} 1"#,
            r#"synrace_bond_drops_total{peer="K",reason="queue_full"} 3"#,
            r#"synrace_subtunnel_srtt_seconds{peer="K",wan="wan1"} 0.02"#,
            r#"synrace_subtunnel_bytes_total{direction="sent",peer="K",wan="wan1"} 5000"#,
            r#"synrace_subtunnel_state{peer="K",state="down",wan="a\"}\nb"} 1"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
    }
}
