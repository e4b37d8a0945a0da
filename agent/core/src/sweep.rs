//! What a walk through the flow table does with each flow.

use std::time::Duration;

use synrace_common::{Flow, FlowKey, FlowUpdate, Site, UpdateKind};
use synrace_net::TCP;

use crate::snapshot::Verdicts;
use crate::{expiry, packets};

#[derive(Default)]
pub struct Findings {
    pub updates: Vec<FlowUpdate>,
    /// TCP flows that have timed out, whose conntrack entries must go too.
    pub expired: Vec<(FlowKey, Flow)>,
    /// Frames that make the silent client of a stranded flow speak, and so be reset. Each comes with
    /// the interface that it is to arrive on.
    pub keepalives: Vec<(u32, Vec<u8>)>,
}

/// `now` is in the flows' seconds.
pub fn examine(
    flows: &[(FlowKey, Flow)],
    verdicts: &Verdicts,
    lease: Duration,
    now: u32,
) -> Findings {
    let mut findings = Findings::default();
    for &(key, flow) in flows {
        let (site, is_tcp) = (&verdicts.site, key.protocol == TCP);
        let mut timeouts = site.timeouts;
        let mut update = |kind, expected| {
            findings.updates.push(FlowUpdate {
                key,
                kind,
                expected,
            })
        };
        if is_tcp && expiry::is_stranded(&key, &flow, site) {
            timeouts.tcp_established = timeouts.tcp_transitory;
            findings.keepalives.extend(keepalive(&key, &flow, site));
        } else if is_tcp && verdicts.must_fail_back(&key, &flow) {
            update(UpdateKind::STRAND, flow.client_isn);
            findings.keepalives.extend(keepalive(&key, &flow, site));
        }
        if expiry::has_expired(&key, &flow, &timeouts, lease, now) {
            update(UpdateKind::EXPIRE, flow.last_seen);
            findings.expired.extend(is_tcp.then_some((key, flow)));
        }
    }
    findings
}

fn keepalive(key: &FlowKey, flow: &Flow, site: &Site) -> Option<(u32, Vec<u8>)> {
    // A link that its quota has stopped may be the last.
    let slot = (site.usable[key.family()].slots().next()).unwrap_or(flow.link.into());
    let port = Some(site.links.get(slot)?.port).filter(|port| port.ifindex != 0)?;
    Some((port.ifindex, packets::keepalive(&port, key, flow)?))
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use synrace_common::{FlowState, LinkSet};

    use super::*;
    use crate::snapshot::tests::verdicts;

    #[test]
    fn a_connection_ends_when_it_is_idle_or_its_link_is_gone_or_a_better_one_is_back() {
        let mut verdicts = verdicts(2, "");
        verdicts.site.outranking[0][1] = LinkSet::of(0);
        verdicts.failback = verdicts.site.outranking;
        let host = IpAddr::from([192, 0, 2, 1]).into();
        let key = FlowKey {
            remote_address: host,
            protocol: TCP,
            ..FlowKey::default()
        };
        for (link, link_epoch, choices, idle, update, keepalives) in [
            (0, 1, 0b11, 7440, None, 0),
            (0, 1, 0b11, 7441, Some(UpdateKind::EXPIRE), 0),
            (0, 0, 0b11, 240, None, 1),
            (0, 0, 0b11, 241, Some(UpdateKind::EXPIRE), 1),
            (1, 1, 0b11, 0, Some(UpdateKind::STRAND), 1),
            (1, 1, 0b10, 0, None, 0),
        ] {
            let flow = Flow {
                lan_address: host,
                state: FlowState::ESTABLISHED,
                link,
                link_epoch,
                choices: LinkSet(choices),
                ..Flow::default()
            };
            let found = examine(&[(key, flow)], &verdicts, Duration::ZERO, idle);
            assert_eq!(found.updates.first().map(|update| update.kind), update);
            assert_eq!(found.keepalives.len(), keepalives);
        }
    }
}
