//! The health of every link in one address family.
//!
//! A link on which anything is heard is alive. One that falls silent is pinged, and is down once it has
//! lost three probes. A lost probe counts only if the same host answered on another link, or if several
//! hosts that used to answer have all stopped. So a dead destination takes no link down.

mod addresses;
pub mod failback;
mod path;
mod quality;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use synrace_common::{LinkSet, MAX_LINKS, MAX_SOURCES, Probe, Source};

use crate::config;
use addresses::Addresses;
use path::{Path, Probing, RELAXED_TIMEOUT};
use targets::Targets;

const TARGETS_PER_ROUND: usize = 3;
/// A probe that is not answered by then is lost.
const ROUND_TIMEOUT: Duration = Duration::from_secs(2);
/// Between the probes that measure loss and delay, when a limit is set.
const QUALITY_INTERVAL: Duration = Duration::from_millis(200);
/// A standby link that took part in a round which nobody answered is spared such rounds for this long.
const STANDBY_PAUSE: Duration = Duration::from_secs(30);

/// From best to worst.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Up,
    Degraded,
    #[default]
    Down,
}

/// The same pings, sent at one moment on each of some links.
struct Round {
    sequence: u16,
    sent: Instant,
    links: LinkSet,
    targets: Vec<IpAddr>,
    rtts: [Option<Duration>; MAX_LINKS],
    is_for_quality: bool,
}

#[derive(Default)]
pub struct Health {
    limits: config::Health,
    paths: [Path; MAX_LINKS],
    addresses: [Addresses; MAX_LINKS],
    targets: Targets,
    rounds: VecDeque<Round>,
    sequence: u16,
    last_quality_round: Option<Instant>,
    standby: LinkSet,
    last_unanswered_round: Option<Instant>,
}

impl Health {
    /// `limits.targets` must be of this family.
    pub fn configure(&mut self, limits: config::Health) {
        self.targets.set_named(&limits.targets);
        if !limits.probe_destinations {
            self.targets.forget_destinations();
        }
        if limits != self.limits {
            (self.paths.iter_mut()).for_each(|path| path.quality = Default::default());
        }
        self.limits = limits;
    }

    /// For a slot that another link has taken over.
    pub fn forget(&mut self, slot: usize) {
        self.paths[slot] = Path::default();
    }

    pub fn set_usable(&mut self, now: Instant, links: LinkSet) {
        for (slot, path) in self.paths.iter_mut().enumerate() {
            path.set_usable(now, links.contains(slot));
        }
    }

    pub fn set_sources(&mut self, sources: &[[Source; MAX_SOURCES]; MAX_LINKS]) {
        for (addresses, sources) in self.addresses.iter_mut().zip(sources) {
            addresses.configure(sources);
        }
    }

    /// Whether the address at this place in `Site::sources` has stopped working.
    pub fn is_silent(&self, slot: usize, place: usize) -> bool {
        self.addresses[slot].is_silent(place)
    }

    /// Their bytes may cost money, so they are probed rarely.
    pub fn set_standby(&mut self, links: LinkSet) {
        self.standby = links;
    }

    /// Takes over an earlier agent's verdict.
    pub fn assume_down(&mut self, now: Instant, links: LinkSet) {
        for slot in (links & self.links_where(Path::is_usable)).slots() {
            self.paths[slot].fall(now);
        }
    }

    pub fn on_heard(&mut self, now: Instant, slot: usize) {
        self.paths[slot].hear(now);
    }

    pub fn on_flow_waiting(&mut self, now: Instant, slot: usize) {
        self.paths[slot].note_flow_waiting(now);
    }

    pub fn on_destination(&mut self, now: Instant, address: IpAddr) {
        if self.limits.probe_destinations {
            self.targets.note_use(now, address);
        }
    }

    pub fn on_handshake(&mut self, now: Instant, slot: usize, rtt: Duration) {
        self.paths[slot].hear_answer(now, rtt);
    }

    /// The winner shows that the server answers, so the SYN counts as a probe on the other links.
    pub fn on_race_won(&mut self, now: Instant, unheard_losers: LinkSet) {
        for slot in unheard_losers.slots() {
            self.paths[slot].note_race_lost(now);
        }
    }

    pub fn on_probe_answer(&mut self, now: Instant, answer: Probe) {
        if self.addresses[answer.slot].on_answer(answer) {
            return self.targets.note_answer(answer.target, answer.slot);
        }
        let Some(round) = self.rounds.iter_mut().find(|round| {
            round.sequence == answer.sequence
                && round.links.contains(answer.slot)
                && round.targets.contains(&answer.target)
        }) else {
            return;
        };
        self.targets.note_answer(answer.target, answer.slot);
        if round.rtts[answer.slot].is_some() {
            return;
        }
        let is_first = round.rtts.iter().all(Option::is_none);
        round.rtts[answer.slot] = Some(now - round.sent);
        self.paths[answer.slot].hear_answer(now, now - round.sent);
        if !is_first {
            return;
        }
        for slot in (round.links & !LinkSet::of(answer.slot)).slots() {
            let path = &mut self.paths[slot];
            let timeout = match path.is_urgent() {
                true => path.timeout(),
                false => path.timeout().max(RELAXED_TIMEOUT),
            };
            // A far target takes long on every link, so the other link's time counts too.
            path.expect_answer(round.sent, (round.sent + timeout).max(now + timeout / 2));
        }
    }

    /// Applies the timeouts that have passed, and returns the probes to send now.
    pub fn advance(&mut self, now: Instant) -> Vec<Probe> {
        while let Some(round) = self.rounds.pop_front_if(|r| now - r.sent >= ROUND_TIMEOUT) {
            self.conclude(now, &round);
        }
        let usable = self.links_where(Path::is_usable);
        let is_active = self.targets.any_is_recent(now);
        let others = match self.last_unanswered_round {
            Some(then) if now - then < STANDBY_PAUSE => usable & !self.standby,
            _ => usable,
        };
        let mut probes = Vec::new();
        for slot in 0..MAX_LINKS {
            let stands_by = self.standby.contains(slot);
            let links = match self.paths[slot].advance(now, is_active, stands_by) {
                Some(Probing::Alone) => LinkSet::of(slot),
                Some(Probing::WithOthers) => others | LinkSet::of(slot),
                None => continue,
            };
            let targets = self.targets.choose(now, TARGETS_PER_ROUND, Some(slot));
            probes.extend(self.start_round(now, links, targets, false));
        }
        let is_recent = |last| now - last < QUALITY_INTERVAL;
        if self.measures_quality(now) && !self.last_quality_round.is_some_and(is_recent) {
            self.last_quality_round = Some(now);
            let targets = self.targets.choose(now, 1, None);
            let in_use = self.links_where(Path::is_alive) & !self.standby;
            probes.extend(self.start_round(now, in_use, targets, true));
        }
        probes
    }

    /// Returns the probes that compare each link's addresses, with their sources.
    pub fn compare_addresses(&mut self, now: Instant) -> Vec<(IpAddr, Probe)> {
        let mut probes = Vec::new();
        for slot in self.links_where(Path::is_usable).slots() {
            let pause = self.paths[slot].pause(now, self.standby.contains(slot));
            if !self.addresses[slot].is_due(now, pause) || !self.targets.any_is_recent(now) {
                continue;
            }
            let targets = self.targets.choose(now, TARGETS_PER_ROUND, Some(slot));
            probes.extend(self.addresses[slot].start_round(now, || {
                self.sequence = self.sequence.wrapping_add(1);
                let sequence = self.sequence;
                let probe = |&target| Probe {
                    slot,
                    target,
                    sequence,
                };
                targets.iter().map(probe).collect()
            }));
        }
        probes
    }

    fn measures_quality(&self, now: Instant) -> bool {
        let limit = self.limits.max_loss_percent.or(self.limits.max_delay_ms);
        limit.is_some() && self.targets.any_is_recent(now)
    }

    fn start_round(
        &mut self,
        now: Instant,
        links: LinkSet,
        targets: Vec<IpAddr>,
        is_for_quality: bool,
    ) -> Vec<Probe> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        let on_link = |slot| {
            (targets.iter()).map(move |&target| Probe {
                slot,
                target,
                sequence,
            })
        };
        let probes = links.slots().flat_map(on_link).collect();
        self.rounds.push_back(Round {
            sequence,
            sent: now,
            links,
            targets,
            rtts: Default::default(),
            is_for_quality,
        });
        probes
    }

    fn conclude(&mut self, now: Instant, round: &Round) {
        let was_answered = round.rtts.iter().any(Option::is_some);
        let had_standby_link = round.links.intersects(self.standby) && round.links.has_several();
        if had_standby_link && !was_answered && !round.targets.is_empty() {
            self.last_unanswered_round = Some(now);
        }
        for slot in round.links.slots() {
            let path = &mut self.paths[slot];
            // Lost on every link, a probe says more about its target than about any link.
            if round.is_for_quality && was_answered && path.is_alive() {
                path.quality.add(round.rtts[slot], &self.limits);
            }
            if !was_answered && self.targets.proven_among(&round.targets, slot) > 1 {
                path.expect_answer(round.sent, now);
            }
        }
    }

    /// Whether something is under way that needs `advance` to be called often.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.measures_quality(now) || self.paths.iter().any(Path::is_busy)
    }

    /// Whether a link is being probed because a flow is waiting.
    pub fn is_urgent(&self) -> bool {
        self.paths.iter().any(Path::is_urgent)
    }

    /// The links that have answered since they last came up.
    pub fn proven(&self) -> LinkSet {
        self.links_where(Path::is_proven)
    }

    fn links_where(&self, test: impl Fn(&Path) -> bool) -> LinkSet {
        LinkSet::ALL.filter(|slot| test(&self.paths[slot]))
    }

    /// With the reason, unless it is up or unusable.
    pub fn state(&self, slot: usize) -> (State, Option<&'static str>) {
        let path = &self.paths[slot];
        match path.quality.fault {
            _ if !path.is_usable() => (State::Down, None),
            _ if path.is_damped() => (State::Down, Some("flapping")),
            _ if !path.is_alive() => (State::Down, Some("nothing answers")),
            Some(fault) => (State::Degraded, Some(fault)),
            None => (State::Up, None),
        }
    }

    /// Since when a link that was alive no longer is, unless it is on its way back.
    pub fn lost_at(&self, slot: usize) -> Option<Instant> {
        self.paths[slot].silent_since()
    }

    /// A link is avoided only while that leaves another that works.
    pub fn link_sets(&self, draining: LinkSet, tiers: &[u32; MAX_LINKS]) -> LinkSets {
        let alive = self.links_where(Path::is_alive);
        let degraded = self.links_where(|path| path.quality.fault.is_some());
        let shunned = if (alive & !draining).is_empty() && !alive.is_empty() {
            LinkSet::NONE
        } else {
            draining
        };
        let working = alive & !shunned;
        // A worse tier is for when the better ones are down, not for when they are poor.
        let sound = working & !degraded;
        let has_substitute = |slot: usize| sound.slots().any(|other| tiers[other] <= tiers[slot]);
        let replaced = degraded.filter(has_substitute);
        let outranking = tiers.map(|tier| working.filter(|other| tiers[other] < tier));
        let damped = if alive.is_empty() {
            LinkSet::NONE
        } else {
            self.links_where(Path::is_suppressed)
        };
        LinkSets {
            healthy: alive & !replaced,
            shunned,
            benched: replaced | damped,
            outranking,
        }
    }
}

/// The datapath's sets of links, as `struct site` describes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkSets {
    pub healthy: LinkSet,
    pub shunned: LinkSet,
    pub benched: LinkSet,
    pub outranking: [LinkSet; MAX_LINKS],
}
