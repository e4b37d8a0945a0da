//! A bond as text, for `status` at either end and for `top`.

use std::fmt;

use bytesize::ByteSize;
use itertools::Itertools;
use synrace_bond::{BondReport, Mode, ProxyReport, RouterSettings, SubtunnelReport};

use super::text::{bit_rate, drops_line, milliseconds, printable, word};

/// Each column's title and width. The first `TEXT_COLUMNS` are text, and the rest are figures.
pub const COLUMNS: [(&str, usize); 9] = [
    ("LINK", 13),
    ("STATE", 10),
    ("SRTT", 9),
    ("WINDOW", 9),
    ("FREE", 4),
    ("WEIGHT", 6),
    ("LOSS", 6),
    ("RECEIVING", 12),
    ("SENDING", 12),
];
pub const TEXT_COLUMNS: usize = 2;

pub fn cells(subtunnel: &SubtunnelReport) -> [String; COLUMNS.len()] {
    [
        printable(&subtunnel.link),
        word(subtunnel.state),
        milliseconds(subtunnel.srtt_seconds),
        ByteSize(subtunnel.window_bytes).display().si().to_string(),
        subtunnel.free_slots.to_string(),
        format!("{:.1}", subtunnel.htmt_weight),
        format!("{:.1}%", subtunnel.loss * 100.0),
        bit_rate(subtunnel.receive_bits_per_second),
        bit_rate(subtunnel.send_bits_per_second),
    ]
}

/// As in "up, tunnel, htmt, IPv4 and IPv6".
pub fn summary(bond: &BondReport) -> String {
    let families = match (bond.families.ipv4, bond.families.ipv6) {
        _ if !bond.up => None,
        (true, true) => Some("IPv4 and IPv6"),
        (true, false) => Some("IPv4 only"),
        (false, true) => Some("IPv6 only"),
        (false, false) => Some("the hub has no route onward"),
    };
    let facts = [
        Some(if bond.up { "up" } else { "down" }.into()),
        bond.mode.map(word),
        bond.scheduler.map(word),
        families.map(String::from),
    ];
    facts.into_iter().flatten().join(", ")
}

/// The lines below the table.
pub fn notes(bond: &BondReport) -> Vec<String> {
    let reasons = bond.subtunnels.iter().filter_map(|subtunnel| {
        let (link, reason) = (&subtunnel.link, subtunnel.reason.as_ref()?);
        Some(printable(&format!("{link}: {reason}")))
    });
    let mut notes: Vec<_> = reasons.collect();
    if bond.mode == Some(Mode::Proxy) {
        notes.extend(streams(&bond.proxy));
    }
    notes.extend(bond.forwards.iter().map(|forward| {
        let state = forward
            .refused
            .as_ref()
            .map_or("open".into(), |why| format!("refused: {why}"));
        printable(&format!(
            "Forward of {} port {} to {}: {state}",
            word(forward.protocol),
            forward.port,
            forward.to
        ))
    }));
    notes.extend((1..).zip(&bond.backups).map(|(number, backup)| {
        let role = if backup.takes_new_flows {
            ", and takes the new flows"
        } else {
            ""
        };
        format!("Backup {number}: {}{role}", summary(backup))
    }));
    notes.extend(drops_line(&bond.drops));
    notes
}

fn streams(proxy: &ProxyReport) -> [String; 2] {
    let size = |bytes| ByteSize(bytes).display().si();
    let (buffered, reordered) = (size(proxy.buffered_bytes), size(proxy.reorder_bytes));
    let (sent, resent) = (size(proxy.stream_sent_bytes), size(proxy.resent_bytes));
    [
        format!(
            "Streams: {} open, {} in all, {} refused, {} reset",
            proxy.streams, proxy.streams_opened, proxy.streams_refused, proxy.streams_reset
        ),
        format!(
            "Their data: {buffered} buffered, {reordered} behind a gap, {sent} sent, {resent} again"
        ),
    ]
}

/// For a router whose bond is not running.
pub fn stopped(settings: &RouterSettings) -> BondReport {
    BondReport {
        public_key: settings.hub_key,
        up: false,
        mode: Some(settings.mode),
        scheduler: Some(settings.scheduler),
        families: Default::default(),
        sessions: 0,
        queued_bytes: 0,
        proxy: Default::default(),
        subtunnels: Vec::new(),
        drops: Default::default(),
        takes_new_flows: false,
        forwards: Vec::new(),
        backups: Vec::new(),
    }
}

/// Its first line starts with the other end's key, for the caller to put a title before.
pub struct BondText<'a>(pub &'a BondReport);

impl fmt::Display for BondText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bond = self.0;
        writeln!(f, "{}: {}", bond.public_key, summary(bond))?;
        let titles = (!bond.subtunnels.is_empty()).then(|| COLUMNS.map(|(title, _)| title.into()));
        for row in titles.into_iter().chain(bond.subtunnels.iter().map(cells)) {
            write!(f, " ")?;
            for (column, (cell, (_, width))) in row.iter().zip(COLUMNS).enumerate() {
                match column < TEXT_COLUMNS {
                    true => write!(f, " {cell:<width$}")?,
                    false => write!(f, " {cell:>width$}")?,
                }
            }
            writeln!(f)?;
        }
        (notes(bond).iter()).try_for_each(|note| writeln!(f, "  {note}"))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;
    use synrace_bond::SubtunnelState;

    use super::*;

    pub const KEY: &str = "11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=";

    /// A busy subtunnel on `wan1`, and one that is down on `other_link`.
    pub fn bond(other_link: &str) -> BondReport {
        let busy = SubtunnelReport {
            link: "wan1".into(),
            state: SubtunnelState::Up,
            srtt_seconds: Some(0.02),
            window_bytes: 84_000,
            free_slots: 12,
            htmt_weight: 124.2,
            loss: 0.015,
            sent_bytes: 5000,
            send_bits_per_second: 8e5,
            receive_bits_per_second: 27e6,
            ..SubtunnelReport::default()
        };
        let down = SubtunnelReport {
            link: other_link.into(),
            reason: Some("timed out".into()),
            ..SubtunnelReport::default()
        };
        let bond = json!({
            "public_key": KEY, "up": true, "mode": "tunnel", "scheduler": "htmt",
            "families": { "ipv4": true, "ipv6": false }, "sessions": 1, "queued_bytes": 0,
            "subtunnels": [busy, down], "drops": { "queue_full": 3, "malformed": 0 },
            "streams": 1, "streams_opened": 9, "streams_refused": 2, "streams_reset": 3,
            "buffered_bytes": 4000, "reorder_bytes": 500, "stream_sent_bytes": 6_000_000,
            "resent_bytes": 7000,
        });
        serde_json::from_value(bond).unwrap()
    }

    #[test]
    fn a_bond_is_a_table_in_which_a_peers_text_stays_text() {
        let text = BondText(&bond("a\n\x1b[2J")).to_string();
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(
            text.lines().map(words).collect::<Vec<_>>(),
            [
                &format!("{KEY}: up, tunnel, htmt, IPv4 only"),
                "LINK STATE SRTT WINDOW FREE WEIGHT LOSS RECEIVING SENDING",
                "wan1 up 20.0 ms 84.0 kB 12 124.2 1.5% 27.0 Mbit/s 800.0 kbit/s",
                "a\\n\\u{1b}[2J down - 0 B 0 0.0 0.0% 0.0 kbit/s 0.0 kbit/s",
                "a\\n\\u{1b}[2J: timed out",
                "Drops: 3 queue_full",
            ]
        );
    }

    #[test]
    fn a_proxy_has_its_streams_too() {
        let mut bond = bond("wan2");
        bond.mode = Some(Mode::Proxy);
        assert_eq!(
            notes(&bond)[1..3],
            [
                "Streams: 1 open, 9 in all, 2 refused, 3 reset",
                "Their data: 4.0 kB buffered, 500 B behind a gap, 6.0 MB sent, 7.0 kB again"
            ]
        );
    }
}
