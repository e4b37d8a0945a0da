//! When a flow has been idle for too long, and how often to look.

use std::time::Duration;

use synrace_common::{
    ArrivalKey, BondedFlow, CLOSED_SECONDS, DNS_PORT, Flow, FlowCounts, FlowKey, FlowState, Host,
    Timeouts,
};
use synrace_net::{ICMP, ICMPV6, TCP, UDP};

/// Most DNS flows are one exchange, and RFC 4787 allows a shorter time for a well-known port.
const DNS_SECONDS: u32 = 30;

pub fn idle_seconds(flow: &Flow, now: u32) -> u32 {
    now.saturating_sub(flow.last_seen)
}

pub fn has_expired(
    key: &FlowKey,
    flow: &Flow,
    timeouts: &Timeouts,
    lease: Duration,
    now: u32,
) -> bool {
    let timeout = match key.protocol {
        TCP if flow.state == FlowState::ESTABLISHED => timeouts.tcp_established,
        TCP if flow.state == FlowState::CLOSED => CLOSED_SECONDS,
        TCP => timeouts.tcp_transitory,
        ICMP | ICMPV6 => timeouts.icmp,
        UDP if key.remote_port == DNS_PORT => timeouts.udp.min(DNS_SECONDS),
        _ => timeouts.udp,
    };
    // The fast path notes the time only when it renews a lease.
    let unnoticed = u32::from(flow.offloaded != 0 && flow.state == FlowState::ESTABLISHED)
        * lease.as_secs() as u32;
    idle_seconds(flow, now) > timeout + unnoticed
}

/// By the timeouts of a flow on a link. The datapath sees only what the client sends.
pub fn is_live_in_bond(
    key: &ArrivalKey,
    bonded: &BondedFlow,
    timeouts: &Timeouts,
    now: u32,
) -> bool {
    let key = FlowKey {
        protocol: key.protocol(),
        remote_port: key.remote_port,
        ..FlowKey::default()
    };
    let flow = Flow {
        state: bonded.state,
        last_seen: bonded.last_seen,
        ..Flow::default()
    };
    flow.state != FlowState::CLOSED && !has_expired(&key, &flow, timeouts, Default::default(), now)
}

/// Keeps sweeping under a quarter of a percent of a core, unless flows are being turned away.
pub fn pause_after_sweep(took: Duration, timeouts: &Timeouts, is_overflowing: bool) -> Duration {
    let tcp = timeouts.tcp_established.min(timeouts.tcp_transitory);
    let shortest = tcp.min(timeouts.udp).min(timeouts.icmp);
    let usual = Duration::from_secs((shortest / 2).clamp(1, 10).into());
    usual.max(took * if is_overflowing { 20 } else { 400 })
}

/// Without an agent the map evicts flows uncounted. A flow that was there when a sweep began was
/// either seen or removed during it, so this many at least are missing.
pub fn evicted(before: FlowCounts, seen: u64, after: FlowCounts) -> u64 {
    let removed = after.removed.saturating_sub(before.removed);
    before.live().saturating_sub(seen + removed)
}

/// The same for one host's flows. A host that was itself evicted meanwhile has started afresh.
pub fn evicted_of_host(before: Host, seen: u32, after: Host) -> u32 {
    let since = |then: u32, now: u32| u32::try_from(now.wrapping_sub(then).cast_signed()).ok();
    let held = since(before.ended, before.opened).unwrap_or(0);
    let ended = since(before.opened, after.opened).and(since(before.ended, after.ended));
    ended.map_or(0, |ended| held.saturating_sub(seen.saturating_add(ended)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUTS: Timeouts = Timeouts {
        tcp_established: 7440,
        tcp_transitory: 240,
        udp: 300,
        icmp: 60,
        affinity: 1800,
    };

    #[test]
    fn each_kind_of_flow_lives_for_its_own_time() {
        let lease = Duration::from_secs(2);
        for (protocol, remote_port, state, offloaded, seconds) in [
            (TCP, 443, FlowState::ESTABLISHED, 0, 7440),
            (TCP, 443, FlowState::ESTABLISHED, 1, 7442),
            (TCP, 443, FlowState::CLOSING, 0, 240),
            (TCP, 443, FlowState::CLOSED, 1, 60),
            (UDP, 443, FlowState::ESTABLISHED, 0, 300),
            (UDP, 53, FlowState::ESTABLISHED, 0, 30),
            (ICMPV6, 0, FlowState::ESTABLISHED, 0, 60),
        ] {
            let key = FlowKey {
                protocol,
                remote_port,
                ..FlowKey::default()
            };
            let flow = Flow {
                state,
                offloaded,
                last_seen: 100,
                ..Flow::default()
            };
            let is_over = |now| has_expired(&key, &flow, &TIMEOUTS, lease, now);
            assert!(!is_over(99), "seen since `now`");
            assert!(!is_over(100 + seconds) && is_over(101 + seconds));
        }
    }

    #[test]
    fn churn_during_a_sweep_is_not_taken_for_eviction() {
        let counts = |created, removed| FlowCounts { created, removed };
        assert_eq!(evicted(counts(100, 0), 70, counts(500, 30)), 0);
        assert_eq!(evicted(counts(100, 0), 60, counts(100, 30)), 10);
        let host = |opened: u32, ended: u32| Host {
            opened: opened.wrapping_sub(110),
            ended: ended.wrapping_sub(110),
            ..Host::default()
        };
        assert_eq!(evicted_of_host(host(100, 0), 70, host(500, 30)), 0);
        assert_eq!(evicted_of_host(host(100, 0), 60, host(500, 30)), 10);
        assert_eq!(evicted_of_host(host(100, 0), 60, host(5, 0)), 0);
    }
}
