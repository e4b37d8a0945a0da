//! Judges the races in which a SYN-ACK is being held. An answer counts as having come later by its
//! link's handicap, and wins once no link that has yet to answer could still beat it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use synrace_common::{
    Affinity, Algorithm, Answer, BULK_HEAD_START_PERCENT, Connection, ConnectionId, LinkSet, Plan,
    Site,
};

use crate::learning::Handicaps;
use crate::snapshot::Verdicts;

/// After the first answer. The client repeats its SYN a second after it began, which ends the wait.
pub const LONGEST_WAIT: Duration = Duration::from_millis(700);

/// For a link that may win only if the proper ones stay silent.
const LAST_RESORT: Duration = Duration::from_millis(500);

/// Beyond these, the first answer wins, which bounds memory.
const MAX_RACES: usize = 8192;

struct HeldAnswer {
    slot: usize,
    frame: Vec<u8>,
    rtt: Option<Duration>,
    at: Instant,
}

pub struct HeldRace {
    pub latest: Answer,
    /// The link that the affinity remembers.
    remembered: LinkSet,
    answers: Vec<HeldAnswer>,
    pub plan: Plan,
    /// Its place in `deadlines`.
    due: Option<(Instant, u64)>,
    /// An answer has been sent on, and the datapath has yet to report the win.
    is_decided: bool,
}

#[derive(Default)]
pub struct HeadStarts {
    races: HashMap<ConnectionId, HeldRace>,
    deadlines: BTreeMap<(Instant, u64), ConnectionId>,
    serial: u64,
}

impl HeldRace {
    pub fn is_new(&self) -> bool {
        self.due.is_none()
    }

    /// The links that have answered, or work and may yet.
    pub fn contenders(&self, site: &Site) -> LinkSet {
        let working = site.working_for_tcp(self.latest.connection.remote());
        self.latest.entrants & working & !self.latest.refused | self.held()
    }

    fn first_rtt(&self) -> Duration {
        (self.answers.first().and_then(|answer| answer.rtt)).unwrap_or_default()
    }

    fn held(&self) -> LinkSet {
        self.answers.iter().map(|answer| answer.slot).collect()
    }

    /// Adds to what `adaptive` has `learned` what follows from the configuration: fixed handicaps, tiers
    /// and affinity.
    pub fn handicaps(&self, verdicts: &Verdicts, learned: Handicaps) -> Handicaps {
        let (config, connection) = (&verdicts.snapshot.config, self.latest.connection);
        let mut handicaps = learned;
        (verdicts.snapshot.links.iter()).for_each(|link| handicaps[link.slot] += link.handicap);
        let soft = match self.answers.first() {
            Some(first) if self.plan.is_bulk != 0 => {
                (self.first_rtt() + handicaps[first.slot]) * BULK_HEAD_START_PERCENT / 100
            }
            _ => Duration::from_millis(config.soft_affinity_ms.into())
                .max(self.first_rtt() * config.soft_affinity_percent / 100),
        };
        let others = if self.remembered.is_empty() {
            LinkSet::NONE
        } else {
            !self.remembered
        };
        let is_soft = connection.affinity == Affinity::SOFT;
        (others.slots()).for_each(|slot| handicaps[slot] += soft * is_soft.into());
        let outranking = verdicts.site.outranking[connection.id.key.family()];
        let standby = LinkSet::ALL.filter(|slot| outranking[slot].intersects(self.latest.entrants));
        // Each kind of last resort comes after all that is left, however large those handicaps are.
        let mut left = self.contenders(&verdicts.site);
        let mut ranks = Vec::new();
        let against_affinity = if is_soft { LinkSet::NONE } else { others };
        let is_adaptive = connection.algorithm == Algorithm::ADAPTIVE;
        let (demoted, trial) = (
            verdicts.site.demoted.filter(|_| is_adaptive),
            self.plan.trial,
        );
        let untried = (!trial).filter(|_| !trial.is_empty());
        for last_resorts in [standby, against_affinity, demoted & !trial, untried] {
            if left.intersects(last_resorts) && left.intersects(!last_resorts) {
                ranks.push(left & last_resorts);
                left &= !last_resorts;
            }
        }
        for rank in ranks.into_iter().rev() {
            let worst = left.slots().map(|slot| handicaps[slot]).max();
            let extra = worst.unwrap_or_default() + LAST_RESORT;
            rank.slots().for_each(|slot| handicaps[slot] += extra);
            left |= rank;
        }
        handicaps
    }

    /// The place of the answer that leads, and when nothing can overtake it any more.
    fn leader(&self, handicaps: &Handicaps, contenders: LinkSet) -> Option<(usize, Instant)> {
        let first = self.answers.iter().map(|answer| answer.at).min()?;
        let score = |answer: &HeldAnswer| answer.at - first + handicaps[answer.slot];
        let (place, leader) =
            (self.answers.iter().enumerate()).min_by_key(|(_, answer)| score(answer))?;
        // No link answers sooner than it ever has.
        let silent = (contenders & !self.held()).filter(|slot| {
            let soonest = Duration::from_micros(self.plan.least_rtt_us[slot].into());
            let is_timed = !self.first_rtt().is_zero();
            !is_timed || soonest.saturating_sub(self.first_rtt()) + handicaps[slot] < score(leader)
        });
        let awaited = silent.slots().map(|slot| handicaps[slot]).min();
        let wait = awaited.map_or(Duration::ZERO, |least| score(leader).saturating_sub(least));
        Some((place, first + wait.min(LONGEST_WAIT)))
    }
}

impl HeadStarts {
    /// Takes a held SYN-ACK that came `at` that time. The race then needs `judge`.
    pub fn hold(
        &mut self,
        at: Instant,
        answer: &Answer,
        remembered: LinkSet,
        frame: &[u8],
    ) -> &mut HeldRace {
        let race = self.races.entry(answer.connection.id).or_insert(HeldRace {
            latest: *answer,
            remembered,
            answers: Vec::new(),
            plan: Plan::default(),
            due: None,
            is_decided: false,
        });
        (race.latest, race.remembered) = (*answer, remembered);
        race.answers.push(HeldAnswer {
            slot: answer.connection.link,
            frame: frame.to_vec(),
            rtt: answer.rtt,
            at,
        });
        race
    }

    /// The race, if it is being held, then needs `judge`.
    pub fn on_refusal(&mut self, answer: &Answer) {
        if let Some(race) = self.races.get_mut(&answer.connection.id) {
            race.latest.refused |= answer.refused;
        }
    }

    /// Returns the links whose answers were still being held, and have now lost.
    pub fn on_win(&mut self, winner: &Connection) -> LinkSet {
        if self.races.is_empty() {
            return LinkSet::NONE;
        }
        let held = self.forget(winner.id).map(|race| race.held());
        held.unwrap_or_default() & !LinkSet::of(winner.link)
    }

    fn forget(&mut self, id: ConnectionId) -> Option<HeldRace> {
        let race = self.races.remove(&id)?;
        race.due.and_then(|due| self.deadlines.remove(&due));
        Some(race)
    }

    /// Returns the winner and its frame, if the race is decided now.
    pub fn judge(
        &mut self,
        now: Instant,
        id: ConnectionId,
        site: &Site,
        handicaps: impl FnOnce(&HeldRace) -> Handicaps,
    ) -> Option<(Connection, Vec<u8>)> {
        let is_overfull = self.races.len() > MAX_RACES;
        let race = self.races.get_mut(&id).filter(|race| !race.is_decided)?;
        let (place, mut due) = race.leader(&handicaps(race), race.contenders(site))?;
        race.is_decided = due <= now || is_overfull;
        let winner = race.is_decided.then(|| race.answers.remove(place));
        let decision = winner.map(|won| (race.latest.connection.on_link(won.slot), won.frame));
        if is_overfull {
            self.forget(id);
            return decision;
        }
        // The flow may be gone, and then no win is ever reported.
        if race.is_decided {
            due = now + LONGEST_WAIT;
        }
        self.serial += 1;
        if let Some(old) = race.due.replace((due, self.serial)) {
            self.deadlines.remove(&old);
        }
        self.deadlines.insert((due, self.serial), id);
        decision
    }

    pub fn due(&self) -> Option<Instant> {
        self.deadlines.first_key_value().map(|((due, _), _)| *due)
    }

    /// A race whose wait is over, and which needs `judge`.
    pub fn next_due(&mut self, now: Instant) -> Option<ConnectionId> {
        loop {
            let first = self.deadlines.first_entry();
            let id = first.filter(|first| first.key().0 <= now)?.remove();
            if self.races.get(&id).is_some_and(|race| !race.is_decided) {
                return Some(id);
            }
            self.forget(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::examples::{answer, ms};
    use super::*;
    use crate::snapshot::tests::verdicts;

    const NONE: LinkSet = LinkSet::NONE;

    fn first_is_handicapped(_: &HeldRace) -> Handicaps {
        [100, 0, 0, 0, 0, 0, 0, 0].map(ms)
    }

    /// Which of three links wins and when, if they answer at these times with these handicaps.
    fn outcome(times: [Option<u64>; 3], handicaps: [u64; 3]) -> (usize, u64) {
        let (mut held, start, site) = (HeadStarts::default(), Instant::now(), verdicts(3, "").site);
        let handicaps =
            |_: &HeldRace| std::array::from_fn(|slot| ms(*handicaps.get(slot).unwrap_or(&0)));
        let decide = |time| {
            let (now, mut due) = (start + ms(time), None);
            for link in (0..3).filter(|link| times[*link] == Some(time)) {
                let race = held.hold(now, &answer(0, link, time), NONE, &[link as u8]);
                due = Some(race.latest.connection.id);
            }
            let id = due.or_else(|| held.next_due(now))?;
            let (winner, frame) = held.judge(now, id, &site, handicaps)?;
            assert_eq!(frame, [winner.link as u8]);
            Some((winner.link, time))
        };
        (0..2000).find_map(decide).unwrap()
    }

    #[test]
    fn the_least_time_plus_handicap_wins_as_soon_as_that_is_certain() {
        for (times, handicaps, expected) in [
            ([Some(10), Some(25), Some(90)], [20, 0, 0], (1, 25)),
            ([Some(10), Some(35), Some(90)], [20, 0, 0], (0, 30)),
            ([Some(10), Some(15), None], [30, 10, 0], (1, 25)),
            ([Some(10), Some(15), Some(20)], [90, 50, 60], (1, 15)),
            ([Some(10), Some(15), Some(20)], [50, 90, 45], (0, 15)),
            ([Some(10), None, None], [5000, 0, 0], (0, 710)),
        ] {
            assert_eq!(outcome(times, handicaps), expected);
        }
    }

    #[test]
    fn nobody_waits_for_a_link_that_is_dead_or_has_refused() {
        let (mut held, now, first) = (HeadStarts::default(), Instant::now(), answer(0, 0, 10));
        let (id, site) = (first.connection.id, verdicts(2, "").site);
        held.hold(now, &first, NONE, &[]);
        assert!(held.judge(now, id, &site, first_is_handicapped).is_none());
        held.on_refusal(&Answer {
            refused: LinkSet::of(1),
            ..first
        });
        assert!(held.judge(now, id, &site, first_is_handicapped).is_some());
        assert_eq!(held.next_due(now + ms(5000)), None);
        assert!(held.races.is_empty() && held.deadlines.is_empty());
    }

    #[test]
    fn a_win_makes_losers_of_the_held_answers_and_a_flood_is_not_held() {
        let (mut held, now, site) = (HeadStarts::default(), Instant::now(), verdicts(3, "").site);
        let passed = (0..3 * MAX_RACES as u32).filter_map(|client_isn| {
            let first = answer(client_isn, 0, 10);
            held.hold(now, &first, NONE, &[]);
            held.judge(now, first.connection.id, &site, first_is_handicapped)
        });
        assert_eq!(passed.count(), 2 * MAX_RACES);
        assert_eq!(held.deadlines.len(), MAX_RACES);
        assert_eq!(held.on_win(&answer(0, 1, 20).connection), LinkSet::of(0));
        assert_eq!(held.races.len(), MAX_RACES - 1);
    }

    #[test]
    fn a_last_resort_comes_after_a_link_with_any_handicap() {
        let (mut held, mut verdicts) = (HeadStarts::default(), verdicts(3, ""));
        verdicts.site.outranking[0][2] = LinkSet(0b011);
        verdicts.site.demoted = LinkSet::of(0);
        let mut first = answer(0, 0, 10);
        first.connection.algorithm = Algorithm::ADAPTIVE;
        let race = held.hold(Instant::now(), &first, NONE, &[]);
        let handicaps = race.handicaps(&verdicts, [0, 9000, 0, 0, 0, 0, 0, 0].map(ms));
        assert_eq!(handicaps[..3], [9500, 9000, 10_000].map(ms));
    }

    #[test]
    fn soft_affinity_is_worth_10_ms_or_a_quarter_of_the_rtt() {
        for (affinity, rtt, head_start) in [
            (Affinity::SOFT, 20, 10),
            (Affinity::SOFT, 200, 50),
            (Affinity::BY_PAIR, 20, 500),
        ] {
            let (mut held, mut first) = (HeadStarts::default(), answer(0, 0, rtt));
            first.connection.affinity = affinity;
            let race = held.hold(Instant::now(), &first, LinkSet::of(1), &[]);
            let handicaps = race.handicaps(&verdicts(2, ""), Handicaps::default());
            assert_eq!(handicaps[..2], [ms(head_start), ms(0)]);
        }
    }

    #[test]
    fn only_a_host_that_serves_files_loses_most_of_its_soft_affinity() {
        let (mut held, mut first) = (HeadStarts::default(), answer(0, 0, 100));
        first.connection.affinity = Affinity::SOFT;
        let race = held.hold(Instant::now(), &first, LinkSet::of(1), &[]);
        race.plan.is_bulk = 1;
        assert_eq!(
            race.handicaps(&verdicts(2, ""), Handicaps::default())[..2],
            [ms(3), ms(0)]
        );
    }

    #[test]
    fn nobody_waits_for_a_link_that_has_never_been_quick_enough() {
        for (least_ms, is_decided) in [(109, false), (110, true)] {
            let (mut held, now, first) = (HeadStarts::default(), Instant::now(), answer(0, 0, 10));
            held.hold(now, &first, NONE, &[]).plan.least_rtt_us[1] = least_ms * 1000;
            let decision = held.judge(
                now,
                first.connection.id,
                &verdicts(2, "").site,
                first_is_handicapped,
            );
            assert_eq!(decision.is_some(), is_decided);
        }
    }
}
