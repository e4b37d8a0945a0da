//! The agent's part in the races: which held frames to replay, and which servers to reset.

mod early_fragments;
#[cfg(test)]
pub(crate) mod examples;
mod head_starts;
mod losers;
pub mod recent;
mod refusals;
mod resets;

use std::time::{Duration, Instant};

use synrace_common::{Algorithm, ConnectionId, Event, LinkSet, MAX_LINKS};

use crate::config;
use crate::learning::{Handicaps, Learning, Memory};
use crate::rtt::Rtt;
use crate::snapshot::{Snapshot, Verdicts};
use early_fragments::EarlyFragments;
use head_starts::HeadStarts;
use losers::Losers;
pub use losers::SILENCE;
use recent::RecentRaces;
use refusals::Refusals;
pub use resets::ResetQueue;
use resets::Resets;

#[derive(Default)]
pub struct Races {
    head_starts: HeadStarts,
    losers: Losers,
    refusals: Refusals,
    early_fragments: EarlyFragments,
    pub learning: Box<Learning>,
    pub recent: RecentRaces,
    pub rtts: [Option<Rtt>; MAX_LINKS],
    /// For the caller to send.
    pub resets: ResetQueue,
    /// For the caller to let arrive once more, each on its link.
    pub replays: Vec<(usize, Vec<u8>)>,
}

fn uses_adaptive(config: &config::Config) -> bool {
    config.uses(|used| used == config::Algorithm::Adaptive)
}

impl Races {
    /// `at` is when the datapath saw it. A refusal's wait counts from `now`, which must not be earlier,
    /// since the datapath has to find that wait over.
    pub fn on_event(&mut self, now: Instant, at: Instant, event: &Event, verdicts: &Verdicts) {
        let site = &verdicts.site;
        let refusal_wait = Duration::from_millis(site.refusal_wait_ms.into());
        if site.measuring != 0 {
            self.learning.on_event(at, event, site);
        }
        self.recent.on_event(now, event);
        if let Some(answer) = event.answer()
            && let Some(sample) = answer.rtt
        {
            let rtt = &mut self.rtts[answer.connection.link];
            *rtt = Some(Rtt::after(*rtt, sample));
        }
        match *event {
            Event::Won { answer, .. } => {
                self.note_loser(now, event, verdicts);
                for link in self.head_starts.on_win(&answer.connection).slots() {
                    let mut lost = answer;
                    lost.connection.link = link;
                    self.note_loser(now, &Event::Lost(lost), verdicts);
                }
            }
            Event::Lost(_) => self.note_loser(now, event, verdicts),
            Event::Held {
                answer,
                remembered,
                frame,
            } => {
                let race = self.head_starts.hold(at, &answer, remembered, frame);
                if race.is_new() && answer.connection.algorithm == Algorithm::ADAPTIVE {
                    race.plan = self.learning.plan(at, answer.connection.remote());
                }
                self.judge(now.max(at), answer.connection.id, verdicts);
            }
            Event::Refused { answer, frame } => {
                self.note_loser(now, event, verdicts);
                self.head_starts.on_refusal(&answer);
                self.judge(now, answer.connection.id, verdicts);
                (self.refusals).hold(now, refusal_wait, answer.connection.link, frame);
            }
            Event::DatagramRefused { link, frame } => {
                self.refusals.hold_datagram(now, refusal_wait, link, frame);
            }
            Event::FailedBack(connection) => {
                self.resets.push(verdicts, &Resets::ending(&connection))
            }
            Event::StayedSilent(connection, links) => {
                (self.resets).push(verdicts, &Resets::withdrawing_syn(&connection, links))
            }
            Event::EarlyFragment { datagram, frame } => {
                self.early_fragments.hold(now, datagram, frame)
            }
            Event::FirstFragment(datagram) => {
                let frames = self.early_fragments.release(now, datagram).into_iter();
                self.replays
                    .extend(frames.map(|frame| (datagram.link, frame)));
            }
            _ => {}
        }
    }

    /// When `advance` is next needed. What may be a quarter of a second late is left out.
    pub fn due(&self) -> Option<Instant> {
        let deadlines = [self.head_starts.due(), self.refusals.due()];
        deadlines.into_iter().flatten().min()
    }

    pub fn advance(&mut self, now: Instant, verdicts: &Verdicts) {
        self.end_waits(now, now, verdicts);
        self.replays
            .extend(std::iter::from_fn(|| self.refusals.next_due(now)));
        self.learning.advance(now, &verdicts.site);
    }

    /// For an agent that is stopping: releases every held SYN-ACK, and resets every silent loser.
    pub fn finish(&mut self, now: Instant, verdicts: &Verdicts) {
        let of_answers = now + head_starts::LONGEST_WAIT;
        self.end_waits(of_answers, now + SILENCE, verdicts);
    }

    fn end_waits(&mut self, of_answers: Instant, of_losers: Instant, verdicts: &Verdicts) {
        while let Some(race) = self.head_starts.next_due(of_answers) {
            self.judge(of_answers, race, verdicts);
        }
        let send = |resets| self.resets.push(verdicts, &resets);
        self.losers.expire(of_losers, send);
    }

    /// For a slot that another link has taken over.
    pub fn forget(&mut self, slot: usize) {
        self.rtts[slot] = None;
        self.learning.forget(slot);
    }

    pub fn demoted(&self, now: Instant, config: &config::Config) -> LinkSet {
        self.learning.demoted(now).filter(|_| uses_adaptive(config))
    }

    pub fn memory(&self, now: Instant, snapshot: &Snapshot) -> Memory {
        match uses_adaptive(&snapshot.config) {
            true => self.learning.memory(now, &snapshot.links),
            false => Memory::default(),
        }
    }

    fn note_loser(&mut self, now: Instant, event: &Event, verdicts: &Verdicts) {
        let cancel = verdicts.snapshot.config.cancel;
        if let Some(resets) = self.losers.on_event(now, event, cancel) {
            self.resets.push(verdicts, &resets);
        }
    }

    fn judge(&mut self, now: Instant, race: ConnectionId, verdicts: &Verdicts) {
        let decision = self.head_starts.judge(now, race, &verdicts.site, |race| {
            let learned = match race.latest.connection.algorithm {
                Algorithm::ADAPTIVE => self.learning.handicaps(now, &race.plan),
                _ => Handicaps::default(),
            };
            race.handicaps(verdicts, learned)
        });
        if let Some((winner, frame)) = decision {
            if winner.algorithm == Algorithm::ADAPTIVE {
                self.learning.on_chosen(now, &winner);
            }
            self.replays.push((winner.link, frame));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::examples::{answer, held, ms, refused, won};
    use super::*;
    use crate::snapshot::tests::verdicts;

    /// The link and the sequence number of each RST.
    fn take_resets(races: &mut Races) -> Vec<(usize, Vec<u8>)> {
        let mut sent = Vec::new();
        races.resets.flush(|_, slot, packets| {
            let count = packets.len();
            sent.extend(packets.map(|packet| (slot, packet[24..28].to_vec())));
            count
        });
        sent
    }

    #[test]
    fn a_held_answer_goes_on_when_its_wait_is_over_and_then_the_silent_links_are_reset() {
        let (mut races, now) = (Races::default(), Instant::now());
        let verdicts = verdicts(2, "[[wan]]\ninterface = 'wan3'\nhandicap_ms = 30");
        races.on_event(now, now, &held(answer(u32::MAX, 0, 10)), &verdicts);
        assert_eq!((races.due(), races.replays.len()), (Some(now + ms(30)), 0));
        races.advance(now + ms(30), &verdicts);
        assert_eq!(races.replays, [(0, b"syn-ack".into())]);
        races.on_event(now, now, &won(answer(u32::MAX, 0, 0)), &verdicts);
        assert_eq!(take_resets(&mut races), []);
        races.finish(now, &verdicts);
        assert_eq!(take_resets(&mut races), [(1, vec![0; 4]), (2, vec![0; 4])]);
    }

    #[test]
    fn a_refusal_is_replayed_after_the_other_links_have_had_their_time() {
        let (mut races, now, verdicts) = (Races::default(), Instant::now(), verdicts(3, ""));
        races.on_event(now, now, &refused(answer(0, 1, 0)), &verdicts);
        races.advance(now + ms(249), &verdicts);
        assert!(races.replays.is_empty());
        races.advance(now + ms(250), &verdicts);
        assert_eq!(races.replays, [(1, b"rst".into())]);
    }
}
