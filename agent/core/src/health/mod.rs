//! The health of every link in one address family.
//!
//! A link on which anything is heard is alive. One that falls silent is pinged, and is down once it has
//! lost three probes. A lost probe counts only if the same host answered on another link, or if several
//! hosts that used to answer have all stopped. So a dead destination takes no link down.

mod addresses;
pub mod delays;
pub mod failback;
mod path;
mod protocols;
mod quality;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use synrace_common::{LinkSet, MAX_LINKS, MAX_SOURCES, Probe, ProbeKind, Service, Source};

use crate::config;
use addresses::Addresses;
use path::{LONGEST_TIMEOUT, Path, Probing, RELAXED_TIMEOUT};
use protocols::Protocols;
use targets::Targets;

const TARGETS_PER_ROUND: usize = 3;
/// A probe that is not answered by then is lost, though its answer may still show that the link is slow.
const ROUND_TIMEOUT: Duration = Duration::from_secs(2);
/// Between the routine rounds, which measure loss and delay.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(1);
/// The same while a limit is set, or a figure is in doubt.
const CLOSE_INTERVAL: Duration = Duration::from_millis(200);
const METERED_INTERVAL: Duration = Duration::from_secs(10);
/// Without a limit, routine rounds stop once the LAN has been quiet for this long.
const ACTIVE_FOR: Duration = Duration::from_secs(60);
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
    is_routine: bool,
    is_concluded: bool,
}

#[derive(Clone, Copy)]
struct Gateway {
    address: IpAddr,
    answered_at: Option<Instant>,
    /// Its silence has taken the link down.
    is_missed: bool,
}

#[derive(Default)]
pub struct Health {
    limits: config::Health,
    paths: [Path; MAX_LINKS],
    addresses: [Addresses; MAX_LINKS],
    targets: Targets,
    rounds: VecDeque<Round>,
    sequence: u16,
    pub protocols: Protocols,
    last_routine_round: Option<Instant>,
    last_metered_round: Option<Instant>,
    last_active: Option<Instant>,
    /// A link's delay has just changed.
    pub is_unsettled: bool,
    standby: LinkSet,
    metered: LinkSet,
    /// Of the family's only link, which has no other link to witness its outage.
    gateway: Option<Gateway>,
    /// That link is down only because it is in the other family.
    follows_other_family: bool,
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
        self.protocols.forget(slot);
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

    /// Their bytes are counted, so they join few routine rounds.
    pub fn set_metered(&mut self, links: LinkSet) {
        self.metered = links;
    }

    /// For a family with one usable link.
    pub fn set_gateway(&mut self, address: Option<IpAddr>) {
        if self.gateway.map(|gateway| gateway.address) != address {
            self.gateway = address.map(|address| Gateway {
                address,
                answered_at: None,
                is_missed: false,
            });
        }
    }

    /// A family's only link is taken for dead once it is in the `other` family, unless it is heard.
    pub fn follow(&mut self, now: Instant, other: &Self) {
        let usable = self.usable();
        let Some(slot) = usable.slots().next().filter(|_| !usable.has_several()) else {
            return;
        };
        let (own, theirs) = (&mut self.paths[slot], &other.paths[slot]);
        self.follows_other_family &= own.is_silent();
        if let Some(lost) = theirs.dead_since().filter(|_| !other.follows_other_family) {
            if own.is_alive() && !own.was_heard_since(lost - RELAXED_TIMEOUT / 4) {
                own.fall(now);
                self.follows_other_family = true;
            }
        } else if self.follows_other_family && !theirs.is_silent() {
            own.hear(now);
        }
    }

    /// No link has been heard since it fell.
    pub fn is_lost(&self) -> bool {
        self.paths.iter().all(Path::is_silent)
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
        self.last_active = Some(now);
    }

    pub fn on_destination(&mut self, now: Instant, address: IpAddr, tcp_port: Option<u16>) {
        self.last_active = Some(now);
        if self.limits.probe_destinations {
            self.targets.note_use(now, address, tcp_port);
        }
    }

    pub fn on_handshake(&mut self, now: Instant, slot: usize, rtt: Duration) {
        self.paths[slot].hear_answer(now, rtt);
    }

    /// The winner shows that the server answers, so the SYN counts as a probe on the other links.
    pub fn on_race_won(&mut self, now: Instant, unheard_losers: LinkSet) {
        for slot in unheard_losers.slots() {
            self.paths[slot].note_race_lost(now);
            self.protocols.on_asked(now, slot, Service::SERVICE_TCP);
        }
    }

    /// Returns the RTT, if it is a host's answer to a ping.
    pub fn on_probe_answer(&mut self, now: Instant, answer: Probe) -> Option<Duration> {
        if answer.kind != ProbeKind::Ping {
            if self.protocols.on_answer(now, answer) {
                self.paths[answer.slot].hear(now);
            }
            return None;
        }
        if self.addresses[answer.slot].on_answer(answer) {
            self.targets.note_answer(answer.target, answer.slot);
            return None;
        }
        let round = (self.rounds.iter_mut())
            .find(|round| round.sequence == answer.sequence && round.links.contains(answer.slot))?;
        if !round.targets.contains(&answer.target) {
            let gateway = self
                .gateway
                .as_mut()
                .filter(|own| own.address == answer.target)?;
            gateway.answered_at = Some(now);
            // Otherwise it says nothing of what lies beyond.
            if std::mem::take(&mut gateway.is_missed) && self.paths[answer.slot].is_silent() {
                self.paths[answer.slot].hear(now);
            }
            return None;
        }
        self.targets.note_answer(answer.target, answer.slot);
        let rtt = now.saturating_duration_since(round.sent);
        if round.rtts[answer.slot].is_some() {
            return Some(rtt);
        }
        let is_first = round.rtts.iter().all(Option::is_none);
        round.rtts[answer.slot] = Some(rtt);
        self.paths[answer.slot].hear_answer(now, rtt);
        if !is_first || round.is_routine {
            return Some(rtt);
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
        Some(rtt)
    }

    /// Applies the timeouts that have passed, and returns the probes to send now.
    pub fn advance(&mut self, now: Instant) -> Vec<Probe> {
        let mut rounds = std::mem::take(&mut self.rounds);
        let is_due = |r: &&mut Round| !r.is_concluded && now - r.sent >= ROUND_TIMEOUT;
        for round in rounds.iter_mut().filter(is_due) {
            self.conclude(now, round);
            round.is_concluded = true;
        }
        rounds.retain(|round| now - round.sent < LONGEST_TIMEOUT);
        self.rounds = rounds;
        let usable = self.usable();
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
            let targets = self.targets.choose(now, TARGETS_PER_ROUND, slot);
            probes.extend(self.start_round(now, links, targets, false));
        }
        probes.extend(self.start_routine_round(now));
        probes.extend((self.protocols).advance(now, &self.paths, self.standby, &mut self.targets));
        probes
    }

    fn start_routine_round(&mut self, now: Instant) -> Vec<Probe> {
        let has_passed = |last: Option<Instant>, pause| last.is_none_or(|last| now - last >= pause);
        let mut links = self.links_where(Path::is_alive) & !self.standby;
        let has_limit = self.has_limit(now);
        if !has_limit && !has_passed(self.last_metered_round, METERED_INTERVAL) {
            links &= !self.metered;
        }
        let in_doubt = self.links_where(|path| path.is_timed() && path.quality.is_in_doubt());
        let is_close = has_limit || self.is_unsettled || links.intersects(in_doubt & !self.metered);
        let pause = if is_close {
            CLOSE_INTERVAL
        } else {
            ROUTINE_INTERVAL
        };
        let is_wanted = has_limit || !has_passed(self.last_active, ACTIVE_FOR);
        if !is_wanted || links.is_empty() || !has_passed(self.last_routine_round, pause) {
            return Vec::new();
        }
        let targets = self.targets.take_turn(now);
        if targets.is_empty() {
            return Vec::new();
        }
        (self.last_routine_round, self.is_unsettled) = (Some(now), false);
        if links.intersects(self.metered) {
            self.last_metered_round = Some(now);
        }
        self.start_round(now, links, targets, true)
    }

    /// Returns the probes that compare each link's addresses, with their sources.
    pub fn compare_addresses(&mut self, now: Instant) -> Vec<(IpAddr, Probe)> {
        let mut probes = Vec::new();
        for slot in self.links_where(Path::is_usable).slots() {
            let pause = self.paths[slot].pause(now, self.standby.contains(slot));
            if !self.addresses[slot].is_due(now, pause) || !self.targets.any_is_recent(now) {
                continue;
            }
            let targets = self.targets.choose(now, TARGETS_PER_ROUND, slot);
            probes.extend(self.addresses[slot].start_round(now, || {
                self.sequence = self.sequence.wrapping_add(1);
                let sequence = self.sequence;
                let probe = |&target| Probe {
                    slot,
                    target,
                    sequence,
                    kind: ProbeKind::Ping,
                };
                targets.iter().map(probe).collect()
            }));
        }
        probes
    }

    fn has_limit(&self, now: Instant) -> bool {
        let limit = self.limits.max_loss_percent.or(self.limits.max_delay_ms);
        limit.is_some() && self.targets.any_is_recent(now)
    }

    fn start_round(
        &mut self,
        now: Instant,
        links: LinkSet,
        targets: Vec<IpAddr>,
        is_routine: bool,
    ) -> Vec<Probe> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        let is_wanted =
            |own: &Gateway| !targets.is_empty() && (!is_routine || own.answered_at.is_none());
        let gateway = self.gateway.filter(is_wanted).map(|own| own.address);
        let on_link = |slot| {
            (targets.iter().copied().chain(gateway)).map(move |target| Probe {
                slot,
                target,
                sequence,
                kind: ProbeKind::Ping,
            })
        };
        let probes = links.slots().flat_map(on_link).collect();
        self.rounds.push_back(Round {
            sequence,
            sent: now,
            links,
            targets,
            rtts: Default::default(),
            is_routine,
            is_concluded: false,
        });
        probes
    }

    fn conclude(&mut self, now: Instant, round: &Round) {
        let was_answered = round.rtts.iter().any(Option::is_some);
        let had_standby_link = round.links.intersects(self.standby) && round.links.has_several();
        if had_standby_link && !was_answered && !round.targets.is_empty() {
            self.last_unanswered_round = Some(now);
        }
        let is_alone = !self.usable().has_several();
        for slot in round.links.slots() {
            let path = &mut self.paths[slot];
            // Lost on every link, a probe says more about its target than about any link.
            if round.is_routine && was_answered && path.is_alive() {
                // A host that has never answered on this link may simply refuse its address.
                if round.rtts[slot].is_some() || self.targets.proven_among(&round.targets, slot) > 0
                {
                    path.quality.add(round.rtts[slot], &self.limits);
                }
                path.note_unanswered(now, round.sent);
            }
            if was_answered || round.is_routine || round.targets.is_empty() {
                continue;
            }
            // A family's only link that leads nowhere from the start has no proven host to miss.
            let leads_nowhere =
                is_alone && !path.is_proven() && round.targets.len() == TARGETS_PER_ROUND;
            let has_stopped =
                |own: &&mut Gateway| own.answered_at.is_some_and(|at| at < round.sent);
            let gateway = self.gateway.as_mut().filter(has_stopped);
            if gateway.is_some()
                || leads_nowhere
                || self.targets.proven_among(&round.targets, slot) > 1
            {
                path.expect_answer(round.sent, now.max(round.sent + path.timeout()));
            }
            if let Some(gateway) = gateway {
                gateway.is_missed = true;
            }
        }
    }

    /// Whether something is under way that needs `advance` to be called often.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.has_limit(now) || self.protocols.is_busy() || self.paths.iter().any(Path::is_busy)
    }

    /// Whether a link is being probed because a flow is waiting.
    pub fn is_urgent(&self) -> bool {
        self.paths.iter().any(Path::is_urgent)
    }

    pub fn usable(&self) -> LinkSet {
        self.links_where(Path::is_usable)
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

    /// As a share of the routine probes.
    pub fn loss(&self, slot: usize) -> Option<f64> {
        self.paths[slot].quality.loss()
    }

    /// How long an answer may take, unless the link has never been timed.
    pub fn patience(&self, slot: usize) -> Option<Duration> {
        let path = &self.paths[slot];
        path.is_timed().then(|| path.timeout())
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
