//! What `reading` must know of the keys, beyond their types. They are those of the hub's file too.

use std::ops::RangeInclusive;

use crate::tables::MOST_FLOWS;
use Kind::*;

pub enum Kind {
    Whole(RangeInclusive<u32>),
    /// One of a few, in any case.
    Word,
    /// One value will do for a list of one.
    List,
    /// Such a list, in which host bits get a warning.
    Prefixes,
    /// It is listed only as a key that belongs at the top.
    Other,
}

/// A client and a server both try again after a second, which ends any wait.
const HEAD_START_MS: Kind = Whole(0..=500);

/// Takes a key with its sections, such as `wan.tier`.
pub fn kind_of(key: &str) -> Option<&'static Kind> {
    let key = key.replace("rule.not_", "rule.");
    Some(match key.as_str() {
        "max_flows" => &const { Whole(16..=MOST_FLOWS) },
        "max_flows_per_host" => &const { Whole(1..=MOST_FLOWS) },
        "soft_affinity_ms" | "wan.handicap_ms" => &HEAD_START_MS,
        "soft_affinity_percent" => &const { Whole(0..=200) },
        "refusal_wait_ms" => &const { Whole(0..=10_000) },
        "timeouts.tcp_established"
        | "timeouts.tcp_transitory"
        | "timeouts.udp"
        | "timeouts.icmp"
        | "timeouts.affinity" => &const { Whole(1..=30 * 86_400) },
        "wan.tier" => &const { Whole(1..=100) },
        "wan.weight" => &const { Whole(1..=10_000) },
        "wan.quota_reset_day" => &const { Whole(1..=31) },
        "health.max_loss_percent" => &const { Whole(1..=99) },
        "health.max_delay_ms" => &const { Whole(1..=1900) },
        "health.grace_seconds" => &const { Whole(0..=86_400) },
        "log.interval_seconds" => &const { Whole(1..=86_400) },
        "bond.forward.port" => &const { Whole(1..=65_535) },
        "hub.peer.max_flows" => &const { Whole(1..=MOST_FLOWS) },
        "hub.peer.ports" => &List,
        "bond.forward.protocol" => &Word,
        "algorithm" | "affinity" | "cancel" | "fast_path" | "wan.quota_action" | "bond.mode"
        | "bond.scheduler" => &Word,
        "rule.algorithm" | "rule.affinity" | "rule.fallback" | "rule.priority" => &Word,
        "lan" | "wan.gateways" | "health.targets" | "web.names" | "rule.public_address" => &List,
        "rule.protocol" | "rule.port" | "rule.source_port" | "rule.dscp" | "rule.fwmark"
        | "rule.lan" | "rule.mac" => &List,
        "rule.source_file" | "rule.destination_file" => &List,
        "wan.prefixes" | "wan.pool" | "rule.source" | "rule.destination" => &Prefixes,
        "metrics" | "on_link_change" | "race_dns" | "race_quic" | "skip_netfilter" => &Other,
        _ => return None,
    })
}
