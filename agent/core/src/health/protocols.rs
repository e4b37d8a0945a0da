//! Finds a link that is alive, and yet drops all TCP or all UDP.
//!
//! When a protocol goes unanswered on a link, the latest hosts are probed with that protocol, on that link
//! and on others. A round is missed only if none of them answers on the link, and one does elsewhere.

use std::time::{Duration, Instant};

use synrace_common::{LinkSet, MAX_LINKS, PROBE_PORTS, Probe, ProbeKind, Service};

use super::TARGETS_PER_ROUND;
use super::path::Path;
use super::targets::Targets;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The protocols that are judged, as indexes of the datapath's `enum service`.
const TCP: usize = Service::SERVICE_TCP.0 as usize;
const UDP: usize = Service::SERVICE_UDP.0 as usize;

/// Longer than a delayed ACK.
const SILENCE: Duration = ms(400);
const LEAST_TIMEOUT: Duration = ms(250);
/// Enough that a lossy link passes, and too few for a host's limit on its ICMP errors.
const MISSES: u8 = 4;
/// A stream that is never answered causes ever fewer checks.
const FIRST_PAUSE: Duration = ms(1000);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const WHILE_FAILING: Duration = ms(1000);

/// A UDP probe is answered by ICMP, and so passes a link that drops only incoming UDP. That shows when two
/// hosts that used to answer are both sent to for this long, and nothing comes back.
const PEERS_SILENT_FOR: Duration = ms(2000);
/// Only flows can show that it is over, so they are let back.
const FIRST_RETRY: Duration = Duration::from_secs(30);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

struct Round {
    sequence: u16,
    sent: Instant,
    answered_elsewhere: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    MissesProbes,
    /// Until this time.
    LosesReplies(Instant),
}

/// One protocol on one link.
#[derive(Default)]
struct Watch {
    /// Since when a flow has been waiting for an answer, and since when a DNS query has.
    asked_at: [Option<Instant>; 2],
    /// Since the last answer: when flows that used to be answered last sent, by their host's hash.
    peers: Vec<(usize, Instant)>,
    last_asked: Option<Instant>,
    round: Option<Round>,
    misses: u8,
    pause: Duration,
    not_before: Option<Instant>,
    fault: Option<Fault>,
    failed_at: Option<Instant>,
    /// For a link that has lost replies and has had none since: how long it sat out.
    retry: Option<Duration>,
    /// The peers were as silent on another link.
    is_excused: bool,
}

#[derive(Default)]
pub struct Protocols {
    watches: [[Watch; MAX_LINKS]; 2],
    sequence: u16,
}

impl Watch {
    fn waiting_since(&self) -> Option<Instant> {
        self.asked_at.iter().flatten().min().copied()
    }

    fn end_check(&mut self, now: Instant) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        (self.round, self.misses, self.not_before) = (None, 0, Some(now + self.pause));
        if self.peers.is_empty() && self.retry.is_none() {
            self.asked_at = [None; 2];
        }
    }

    fn fail(&mut self, now: Instant, fault: Fault) {
        *self = Self {
            fault: Some(fault),
            failed_at: Some(now),
            retry: self.retry,
            ..Self::default()
        };
    }

    fn loses_replies(&self, now: Instant) -> bool {
        let is_recent = |then: Instant| now - then < PEERS_SILENT_FOR / 4;
        let is_suspect = match self.retry {
            Some(_) => self.last_asked.is_some_and(is_recent),
            None => self.peers.iter().filter(|(_, at)| is_recent(*at)).count() > 1,
        };
        is_suspect && self.asked_at[0].is_some_and(|since| now - since >= PEERS_SILENT_FOR)
    }
}

impl Protocols {
    pub fn forget(&mut self, slot: usize) {
        (self.watches.iter_mut()).for_each(|watches| watches[slot] = Watch::default());
    }

    fn watch(&mut self, slot: usize, service: Service) -> Option<(&mut Watch, usize)> {
        match service {
            Service::SERVICE_TCP => Some((&mut self.watches[TCP][slot], 0)),
            Service::SERVICE_UDP => Some((&mut self.watches[UDP][slot], 0)),
            Service::SERVICE_DNS => Some((&mut self.watches[UDP][slot], 1)),
            _ => None,
        }
    }

    pub fn on_asked(&mut self, now: Instant, slot: usize, service: Service) {
        if let Some((watch, clock)) = self.watch(slot, service) {
            watch.asked_at[clock].get_or_insert(now);
            watch.last_asked = Some(now);
        }
    }

    pub fn on_peer_asked(&mut self, now: Instant, slot: usize, peer: usize) {
        self.on_asked(now, slot, Service::SERVICE_UDP);
        let peers = &mut self.watches[UDP][slot].peers;
        peers.retain(|(other, _)| *other != peer);
        peers.push((peer, now));
    }

    /// Many a link lets DNS through and no other UDP, so that vouches only for itself.
    pub fn on_heard(&mut self, slot: usize, service: Service) {
        match self.watch(slot, service) {
            Some((watch, 0)) => *watch = Watch::default(),
            Some((watch, clock)) => watch.asked_at[clock] = None,
            None => {}
        }
    }

    /// Returns whether it answers a round that is under way.
    pub fn on_answer(&mut self, now: Instant, answer: Probe) -> bool {
        let protocol = if answer.kind == ProbeKind::Datagram {
            UDP
        } else {
            TCP
        };
        let is_its = |round: &Round| round.sequence == answer.sequence;
        let mut watches = self.watches[protocol].iter_mut().enumerate();
        let Some((slot, watch)) = watches.find(|(_, own)| own.round.as_ref().is_some_and(is_its))
        else {
            return false;
        };
        if slot == answer.slot {
            watch.fault.take_if(|fault| *fault == Fault::MissesProbes);
            watch.end_check(now);
        } else if let Some(round) = &mut watch.round {
            round.answered_elsewhere.get_or_insert(now);
        }
        true
    }

    /// Returns the probes to send now.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        paths: &[Path; MAX_LINKS],
        standby: LinkSet,
        targets: &mut Targets,
    ) -> Vec<Probe> {
        let alive = LinkSet::ALL.filter(|slot| paths[slot].is_alive());
        let is_lost = paths.iter().all(Path::is_silent);
        self.judge_replies(now, paths, alive);
        let mut probes = Vec::new();
        for (protocol, slot) in [TCP, UDP]
            .into_iter()
            .flat_map(|p| (0..MAX_LINKS).map(move |s| (p, s)))
        {
            let (path, others) = (&paths[slot], alive & !LinkSet::of(slot));
            let witnesses = if others.intersects(!standby) {
                others & !standby
            } else {
                others
            };
            // While its family is lost no connection starts, so only these can find a link that ignores pings.
            let stands_in = is_lost && protocol == TCP && path.is_usable();
            let watch = &mut self.watches[protocol][slot];
            if !path.is_alive() && !stands_in {
                *watch = Watch::default();
                continue;
            }
            let slowest = (witnesses | LinkSet::of(slot))
                .slots()
                .map(|slot| paths[slot].timeout());
            let timeout = slowest.fold(LEAST_TIMEOUT, Duration::max);
            // Once a quick witness has answered, a slow one is not waited for.
            let own = LEAST_TIMEOUT.max(path.timeout());
            let is_over = |round: &mut Round| {
                let is_late =
                    |answered: Instant| now - round.sent >= own && now - answered >= own / 2;
                now - round.sent >= timeout || round.answered_elsewhere.is_some_and(is_late)
            };
            if let Some(round) = watch.round.take_if(is_over) {
                let is_heard = watch
                    .waiting_since()
                    .is_some_and(|since| path.was_heard_since(since));
                match round.answered_elsewhere.is_some() {
                    _ if watch.fault.is_some() || stands_in => {
                        watch.not_before = Some(round.sent + WHILE_FAILING)
                    }
                    true if watch.misses + 1 >= MISSES && is_heard => {
                        watch.fail(now, Fault::MissesProbes)
                    }
                    true => watch.misses = watch.misses.saturating_add(1),
                    false => watch.end_check(now),
                }
            }
            let silence = SILENCE.max(path.timeout());
            let links = match watch.fault {
                _ if watch.round.is_some() || watch.not_before.is_some_and(|due| now < due) => {
                    continue;
                }
                _ if stands_in => LinkSet::of(slot),
                Some(Fault::MissesProbes) => LinkSet::of(slot),
                None if !witnesses.is_empty()
                    && watch
                        .waiting_since()
                        .is_some_and(|since| now - since >= silence) =>
                {
                    witnesses | LinkSet::of(slot)
                }
                _ => continue,
            };
            let hosts = targets
                .latest(now)
                .filter_map(|(target, port)| match protocol {
                    TCP => Some((target, ProbeKind::Syn(port?))),
                    _ => Some((target, ProbeKind::Datagram)),
                });
            let hosts: Vec<_> = hosts.take(TARGETS_PER_ROUND).collect();
            if hosts.is_empty() {
                continue;
            }
            self.sequence = (self.sequence + 1) % PROBE_PORTS;
            let sequence = self.sequence;
            watch.round = Some(Round {
                sequence,
                sent: now,
                answered_elsewhere: None,
            });
            for (target, kind) in hosts {
                probes.extend(links.slots().map(|slot| Probe {
                    slot,
                    target,
                    sequence,
                    kind,
                }));
            }
        }
        probes
    }

    fn judge_replies(&mut self, now: Instant, paths: &[Path; MAX_LINKS], alive: LinkSet) {
        let watches = &mut self.watches[UDP];
        for slot in alive.slots() {
            let watch = &mut watches[slot];
            watch.fault.take_if(|fault| match fault {
                Fault::LosesReplies(until) => *until <= now,
                // The link may drop only the ICMP errors that answer the probes.
                Fault::MissesProbes => watch.failed_at.is_some_and(|at| now - at >= LONGEST_RETRY),
            });
            let is_heard =
                watch.asked_at[0].is_some_and(|since| paths[slot].was_heard_since(since));
            if watch.fault.is_some() || watch.is_excused || !is_heard || !watch.loses_replies(now) {
                continue;
            }
            // Flows that have just been moved here and are as silent clear the link that they came from.
            let is_origin = |other: &Watch| {
                matches!(other.fault, Some(Fault::LosesReplies(_)))
                    && other
                        .failed_at
                        .is_some_and(|at| now - at < PEERS_SILENT_FOR * 2)
            };
            if let Some(origin) = watches.iter_mut().find(|other| is_origin(other)) {
                (*origin, origin.is_excused) = (Watch::default(), true);
                watches[slot].is_excused = true;
            } else if alive
                .slots()
                .any(|other| other != slot && watches[other].fault.is_none())
            {
                let watch = &mut watches[slot];
                let pause = watch
                    .retry
                    .map_or(FIRST_RETRY, |old| (old * 2).min(LONGEST_RETRY));
                watch.retry = Some(pause);
                watch.fail(now, Fault::LosesReplies(now + pause));
            }
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        (self.watches.as_flattened().iter())
            .any(|watch| watch.round.is_some() && watch.fault.is_none())
    }

    /// The links that drop TCP, and those that drop UDP.
    pub fn failing(&self) -> [LinkSet; 2] {
        (self.watches.each_ref())
            .map(|watches| LinkSet::ALL.filter(|slot| watches[slot].fault.is_some()))
    }

    pub fn drops_tcp_since(&self, slot: usize) -> Option<Instant> {
        let watch = &self.watches[TCP][slot];
        watch.fault.and(watch.failed_at)
    }
}
