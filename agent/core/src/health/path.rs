//! One address family on one link: is it alive, and should it be probed?

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::quality::Quality;
use crate::rtt::Rtt;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A link is down once this many probes are lost, with nothing else heard in between.
const MISSES: usize = 3;
/// With no flow waiting there is no hurry, and a radio in power saving answers late.
pub const RELAXED_TIMEOUT: Duration = ms(1000);

/// For a link that has never answered, and may be a satellite's.
const UNTIMED_TIMEOUT: Duration = ms(2000);
pub const LONGEST_TIMEOUT: Duration = ms(4000);

/// A series of probes is one round on the link alone, and then rounds on the other links too.
const ROUNDS: u32 = 1 + MISSES as u32;
/// Between series, so that a stream that is never answered causes only a trickle of probes.
const SERIES_PAUSE: Duration = ms(300);
const WHILE_DOWN: Duration = ms(500);
const WHILE_IDLE: Duration = Duration::from_secs(10);
const WHILE_STANDING_BY: Duration = Duration::from_secs(60);
/// A rule may have put flows on a standby link, and those must not be reset after a blip.
const BRIEF_OUTAGE: Duration = Duration::from_secs(15);

const HOLD_DOWN: Duration = ms(1000);
const HOLD_DOWN_AFTER_FLAPPING: Duration = Duration::from_secs(6);
/// After this a flapping link races again, as nothing else may be able to show that it is back.
const SUPPRESSED_WHILE_DEAD: Duration = Duration::from_secs(3);
const FLAPPING_FALLS: usize = 3;
const FLAPPING_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Liveness {
    /// It lacks carrier, an address or a gateway.
    #[default]
    Unusable,
    Alive,
    Dead,
    /// Heard again since this time.
    Returning(Instant),
}

#[derive(Clone, Copy)]
struct Series {
    rounds: u32,
    next_round: Instant,
    /// A flow is waiting.
    is_urgent: bool,
}

/// Whom a round of probes goes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probing {
    Alone,
    WithOthers,
}

#[derive(Default)]
pub struct Path {
    liveness: Liveness,
    pub quality: Quality,
    rtt: Option<Rtt>,
    /// A link can turn slow at once, which the average takes long to show.
    latest_rtt: Duration,
    /// Since when it is not alive, if it ever was.
    lost_at: Option<Instant>,
    falls: VecDeque<Instant>,
    heard_at: Option<Instant>,
    /// Since when a flow has been waiting for an answer.
    waiting_since: Option<Instant>,
    /// When the probes that should have been answered count as lost.
    misses: Vec<Instant>,
    /// When to probe it because of a race that it has not answered.
    probe_at: Option<Instant>,
    series: Option<Series>,
    last_probed: Option<Instant>,
    has_suppression_ended: bool,
}

impl Path {
    pub fn is_usable(&self) -> bool {
        self.liveness != Liveness::Unusable
    }

    pub fn is_alive(&self) -> bool {
        self.liveness == Liveness::Alive
    }

    /// A carrier alone makes a link alive, but proves nothing.
    pub fn is_proven(&self) -> bool {
        self.is_alive() && self.heard_at.is_some()
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.liveness, Liveness::Dead | Liveness::Unusable)
    }

    /// One that is heard again is not lost, though it is still held down.
    pub fn silent_since(&self) -> Option<Instant> {
        (self.lost_at).filter(|_| !matches!(self.liveness, Liveness::Returning(_)))
    }

    fn is_flapping(&self, now: Instant) -> bool {
        self.falls.len() == FLAPPING_FALLS && now - self.falls[0] < FLAPPING_WITHIN
    }

    /// It flaps, and so is in its longer hold-down or will be once it is heard again.
    pub fn is_damped(&self) -> bool {
        !self.is_alive() && self.lost_at.is_some_and(|lost| self.is_flapping(lost))
    }

    pub fn is_suppressed(&self) -> bool {
        self.is_damped() && !(self.liveness == Liveness::Dead && self.has_suppression_ended)
    }

    pub fn is_urgent(&self) -> bool {
        self.series.is_some_and(|series| series.is_urgent)
    }

    pub fn is_busy(&self) -> bool {
        self.waiting_since.is_some() || self.series.is_some() || !self.misses.is_empty()
    }

    /// For a link that probes have found dead.
    pub fn dead_since(&self) -> Option<Instant> {
        self.lost_at.filter(|_| self.liveness == Liveness::Dead)
    }

    pub fn set_usable(&mut self, now: Instant, is_usable: bool) {
        if is_usable == self.is_usable() {
            return;
        }
        if is_usable {
            self.liveness = Liveness::Returning(now);
            if !self.is_damped() {
                self.revive();
            }
        } else {
            self.fall(now);
            self.liveness = Liveness::Unusable;
        }
    }

    pub fn fall(&mut self, now: Instant) {
        if self.is_alive() {
            self.lost_at = Some(now);
        }
        if self.liveness != Liveness::Dead {
            if self.falls.len() == FLAPPING_FALLS {
                self.falls.pop_front();
            }
            self.falls.push_back(now);
        }
        (self.liveness, self.heard_at) = (Liveness::Dead, None);
        self.quality = Quality::default();
        self.stop_probing();
    }

    fn revive(&mut self) {
        self.liveness = Liveness::Alive;
        self.lost_at = None;
    }

    fn stop_probing(&mut self) {
        (self.waiting_since, self.probe_at, self.series) = (None, None, None);
        self.misses.clear();
    }

    pub fn hear(&mut self, now: Instant) {
        self.heard_at = Some(now);
        self.stop_probing();
        if self.liveness == Liveness::Dead {
            self.liveness = Liveness::Returning(now);
        }
    }

    pub fn hear_answer(&mut self, now: Instant, rtt: Duration) {
        (self.rtt, self.latest_rtt) = (Some(Rtt::after(self.rtt, rtt)), rtt);
        // It was declared down while this answer was on its way: it is slow, not dead.
        if self.is_usable() && self.lost_at.is_some_and(|lost| now - lost < rtt) {
            self.falls.pop_back();
            self.revive();
        }
        self.hear(now);
    }

    pub fn note_flow_waiting(&mut self, now: Instant) {
        if self.is_alive() {
            self.waiting_since.get_or_insert(now);
        }
    }

    /// A probe or a SYN that was sent at `asked_at` has been answered on another link.
    pub fn expect_answer(&mut self, asked_at: Instant, deadline: Instant) {
        if !matches!(self.liveness, Liveness::Alive | Liveness::Returning(_))
            || self.was_heard_since(asked_at)
        {
            return;
        }
        self.misses.push(deadline);
        self.misses.sort();
        self.misses.truncate(MISSES);
    }

    pub fn note_race_lost(&mut self, now: Instant) {
        if self.misses.len() < MISSES {
            self.expect_answer(now, now + self.timeout().max(RELAXED_TIMEOUT));
            self.probe_at.get_or_insert(now + self.round_pause());
        }
    }

    /// One host's silence is no miss, but is worth a series with several.
    pub fn note_unanswered(&mut self, now: Instant, asked_at: Instant) {
        if self.is_alive() && !self.was_heard_since(asked_at) {
            self.probe_at.get_or_insert(now);
        }
    }

    pub fn was_heard_since(&self, then: Instant) -> bool {
        self.heard_at.is_some_and(|heard| heard >= then)
    }

    pub fn is_timed(&self) -> bool {
        self.rtt.is_some()
    }

    fn usual_rtt(&self) -> Duration {
        self.rtt.map_or(ms(200), |rtt| rtt.smoothed)
    }

    /// How long an answer may take while a flow is waiting.
    pub fn timeout(&self) -> Duration {
        self.rtt.map_or(UNTIMED_TIMEOUT, |_| self.round_pause())
    }

    fn round_pause(&self) -> Duration {
        let spread = self.rtt.map_or(Duration::ZERO, |rtt| rtt.variation * 2);
        let usual = self.usual_rtt();
        ((usual + usual.max(spread)).max(self.latest_rtt * 3 / 2)).clamp(ms(80), LONGEST_TIMEOUT)
    }

    /// Between probes that no flow is waiting for.
    pub fn pause(&self, now: Instant, stands_by: bool) -> Duration {
        let is_brief = self.lost_at.is_some_and(|lost| now - lost < BRIEF_OUTAGE);
        match (self.is_alive(), stands_by) {
            (true, false) => WHILE_IDLE,
            (false, _) if is_brief || !stands_by => WHILE_DOWN,
            _ => WHILE_STANDING_BY,
        }
    }

    /// Applies the timeouts that have passed, and says whether to probe now.
    pub fn advance(
        &mut self,
        now: Instant,
        may_probe_idle: bool,
        stands_by: bool,
    ) -> Option<Probing> {
        if self.misses.get(MISSES - 1).is_some_and(|last| *last <= now) {
            self.fall(now);
        }
        let pause = self.pause(now, stands_by);
        let hold_down = match self.is_damped() {
            true => HOLD_DOWN_AFTER_FLAPPING,
            false => HOLD_DOWN,
        };
        let since = |time: Option<Instant>| time.map_or(Duration::MAX, |time| now - time);
        self.has_suppression_ended = since(self.falls.back().copied()) >= SUPPRESSED_WHILE_DEAD;
        let probing = match self.liveness {
            Liveness::Unusable => None,
            Liveness::Returning(heard) if now - heard >= hold_down => {
                self.revive();
                None
            }
            Liveness::Dead => (since(self.last_probed) >= pause).then_some(Probing::Alone),
            Liveness::Returning(_) => {
                (since(self.last_probed) >= WHILE_DOWN).then_some(Probing::WithOthers)
            }
            Liveness::Alive => {
                let silence = (self.usual_rtt() * 3 / 2).clamp(ms(80), ms(150));
                let is_urgent = self.waiting_since.is_some_and(|then| now - then >= silence);
                // A link that carries only datagrams is heard, but its RTT takes a probe.
                let is_idle = since(self.last_probed) >= pause
                    && (self.rtt.is_none() || since(self.heard_at) >= pause);
                let is_due = self.probe_at.is_some_and(|due| due <= now);
                let has_paused = since(self.last_probed) >= SERIES_PAUSE;
                if is_urgent && let Some(series) = &mut self.series {
                    series.is_urgent = true;
                }
                if has_paused && (is_urgent || is_due || is_idle && may_probe_idle) {
                    self.series.get_or_insert(Series {
                        rounds: 0,
                        next_round: now,
                        is_urgent,
                    });
                }
                self.continue_series(now)
            }
        };
        if probing.is_some() {
            self.last_probed = Some(now);
        }
        probing
    }

    fn continue_series(&mut self, now: Instant) -> Option<Probing> {
        let (usual, timeout) = (self.usual_rtt(), self.round_pause());
        let series = self.series.as_mut().filter(|i| i.next_round <= now)?;
        series.rounds += 1;
        let (pause, probing) = match series.rounds {
            1 if series.is_urgent => ((usual * 5 / 4).clamp(ms(30), ms(150)), Probing::Alone),
            1 => (timeout, Probing::Alone),
            2..ROUNDS => (ms(25), Probing::WithOthers),
            ROUNDS => (timeout, Probing::WithOthers),
            // Nobody answers anywhere. The next packet of a flow starts another series.
            _ => {
                (self.series, self.waiting_since, self.probe_at) = (None, None, None);
                return None;
            }
        };
        series.next_round = now + pause;
        Some(probing)
    }
}
