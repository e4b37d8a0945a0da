//! What a walk through the flow table does with each flow.

use std::time::Duration;

use synrace_common::{Flow, FlowKey, FlowPath, FlowState, FlowUpdate, Site, UpdateKind};
use synrace_net::TCP;

use crate::race::SILENCE;
use crate::snapshot::Verdicts;
use crate::{expiry, packets, sources};

#[derive(Default)]
pub struct Findings {
    pub updates: Vec<FlowUpdate>,
    /// TCP flows that have timed out, and whose end conntrack may not know of.
    pub expired: Vec<(FlowKey, Flow)>,
    /// Frames that make the silent client of a stranded flow speak, and so be reset. Each comes with
    /// the interface that it is to arrive on, or the LAN that it is to leave by.
    pub keepalives: Vec<(u32, Vec<u8>)>,
}

/// `now` is the time of `CLOCK_MONOTONIC`.
pub fn examine(
    flows: &[(FlowKey, Flow)],
    verdicts: &Verdicts,
    lease: Duration,
    now: Duration,
) -> Findings {
    let (mut findings, seconds) = (Findings::default(), now.as_secs() as u32);
    for &(key, flow) in flows {
        let (site, is_tcp) = (&verdicts.site, key.protocol == TCP);
        let mut timeouts = site.timeouts;
        let mut update = |kind, expected| {
            findings.updates.push(FlowUpdate {
                key,
                kind,
                expected,
                ..FlowUpdate::default()
            })
        };
        if is_tcp
            && flow.is_open()
            && sources::of_flow(&key, &flow, site, &verdicts.snapshot.aliases).is_none()
        {
            timeouts.tcp_established = timeouts.tcp_transitory;
            findings.keepalives.extend(keepalive(&key, &flow, site));
        } else if is_tcp
            && flow.is_open()
            && (verdicts.must_fail_back(&key, &flow) || is_disowned(&key, &flow, verdicts))
        {
            update(UpdateKind::STRAND, flow.client_isn);
            findings.keepalives.extend(keepalive(&key, &flow, site));
        }
        if expiry::has_expired(&key, &flow, &timeouts, lease, seconds) {
            update(UpdateKind::EXPIRE, flow.last_seen);
            (findings.expired)
                .extend((is_tcp && may_be_in_conntrack(&flow)).then_some((key, flow)));
            continue;
        }
        if flow.is_cached() && u64::from(expiry::idle_seconds(&flow, seconds)) > lease.as_secs() {
            update(UpdateKind::UNCACHE, 0);
        }
        if is_tcp && has_unreset_losers(&flow, now) {
            update(UpdateKind::RESET_LOSERS, 0);
        }
    }
    findings
}

/// It is not translated, and its link has lost the prefix or the address that it comes from.
fn is_disowned(key: &FlowKey, flow: &Flow, verdicts: &Verdicts) -> bool {
    let mut links = verdicts.snapshot.links.iter();
    flow.keeps_address != 0
        && links.any(|link| {
            link.slot == usize::from(flow.link)
                && link.is_usable(key.remote_address.family())
                && !link.owns(flow.lan_address.ip())
                && flow.alias == 0
        })
}

/// Conntrack follows FINs by itself, but may mistrust an RST after packets that it has not seen.
fn may_be_in_conntrack(flow: &Flow) -> bool {
    let was_reset = flow.state == FlowState::CLOSED && flow.sent_fin != [1, 1];
    flow.path != FlowPath::DIRECT && (flow.is_open() || was_reset && flow.offloaded != 0)
}

fn has_unreset_losers(flow: &Flow, now: Duration) -> bool {
    let age_us = (now.as_micros() as u32).wrapping_sub(flow.race.started_us);
    let is_young = age_us.cast_signed().unsigned_abs() < SILENCE.as_micros() as u32;
    flow.reported == 0 && !is_young && !flow.race.silent_losers().is_empty()
}

pub fn keepalive(key: &FlowKey, flow: &Flow, site: &Site) -> Option<(u32, Vec<u8>)> {
    if flow.path == FlowPath::DIRECT && site.skips_netfilter != 0 {
        let lan = site.lans.get(usize::from(flow.lan))?;
        let mut frame = packets::keepalive(lan, key, flow).filter(|_| lan.ifindex != 0)?;
        frame[..flow.lan_mac.len()].copy_from_slice(&flow.lan_mac);
        return Some((lan.ifindex, frame));
    }
    // A link that its quota has stopped may be the last.
    let slot = (site.usable[key.family()].slots().next()).unwrap_or(flow.link.into());
    let port = Some(site.links.get(slot)?.port).filter(|port| port.ifindex != 0)?;
    Some((port.ifindex, packets::keepalive(&port, key, flow)?))
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use synrace_common::{LinkSet, Race, Resource};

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
            let found = examine(
                &[(key, flow)],
                &verdicts,
                Duration::ZERO,
                Duration::from_secs(idle),
            );
            assert_eq!(found.updates.first().map(|update| update.kind), update);
            assert_eq!(found.keepalives.len(), keepalives);
        }
    }

    #[test]
    fn an_idle_flow_leaves_the_cache_and_a_silent_loser_is_reset_after_its_time() {
        let (verdicts, lease) = (verdicts(2, ""), Duration::from_secs(2));
        let key = FlowKey {
            remote_address: IpAddr::from([192, 0, 2, 1]).into(),
            protocol: TCP,
            ..FlowKey::default()
        };
        let cached = Resource::CACHE_SLOT.0;
        for (resources, reported, answers, age_ms, update) in [
            (cached, 1, 0b01, 2000, None),
            (cached, 1, 0b01, 3000, Some(UpdateKind::UNCACHE)),
            (0, 0, 0b01, 999, None),
            (0, 0, 0b01, 1000, Some(UpdateKind::RESET_LOSERS)),
            (0, 0, 0b11, 1000, None),
        ] {
            let flow = Flow {
                state: FlowState::ESTABLISHED,
                link_epoch: 1,
                resources,
                reported,
                race: Race {
                    entrants: LinkSet(0b11),
                    answers,
                    ..Race::default()
                },
                ..Flow::default()
            };
            let now = Duration::from_millis(age_ms);
            let found = examine(&[(key, flow)], &verdicts, lease, now);
            assert_eq!(found.updates.first().map(|update| update.kind), update);
        }
    }
}
