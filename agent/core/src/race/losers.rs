//! Decides when each loser of a race gets its one RST.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use synrace_common::{Connection, ConnectionId, Event, LinkSet};

use super::resets::Resets;
use crate::config::Cancel;

/// How long a loser has to answer. An earlier RST closes the state in a modem's NAT, and a slow
/// link's SYN-ACK would never arrive to be timed.
pub const SILENCE: Duration = Duration::from_secs(1);

/// How long a loser that was reset unheard is remembered, so that its late answer gets no second.
const MEMORY: Duration = Duration::from_secs(3);

/// Beyond this many races in either wait, the oldest are cut short, which bounds memory.
const MAX_WAITING: usize = 16_384;

#[derive(Default)]
struct Race {
    connection: Connection,
    /// Empty until the win is known, which another CPU may report after a loss.
    entrants: LinkSet,
    heard: LinkSet,
    needs_no_reset: LinkSet,
}

#[derive(Default)]
pub struct Losers {
    races: HashMap<ConnectionId, Race>,
    awaited: VecDeque<(Instant, ConnectionId)>,
    remembered: VecDeque<(Instant, ConnectionId)>,
}

impl Race {
    fn reset(&mut self, links: LinkSet) -> Option<Resets> {
        let links = links & !self.needs_no_reset;
        self.needs_no_reset |= links;
        (!links.is_empty()).then(|| Resets::withdrawing_syn(&self.connection, links))
    }
}

impl Losers {
    /// Takes a win, a loss or a refusal.
    pub fn on_event(&mut self, now: Instant, event: &Event, cancel: Cancel) -> Option<Resets> {
        let answer = event.answer()?;
        let (id, link) = (answer.connection.id, LinkSet::of(answer.connection.link));
        let race = self.races.entry(id).or_insert_with(|| {
            self.awaited.push_back((now + SILENCE, id));
            Race {
                connection: answer.connection,
                ..Race::default()
            }
        });
        race.heard |= link | answer.refused;
        let resets = match event {
            Event::Won { .. } => {
                race.entrants = answer.entrants;
                race.needs_no_reset |= link | answer.refused;
                match cancel {
                    Cancel::Immediate => race.reset(answer.entrants),
                    Cancel::Timed => None,
                }
            }
            Event::Lost(_) => race.reset(link),
            _ => {
                race.needs_no_reset |= link;
                None
            }
        };
        if !race.entrants.is_empty() && !race.entrants.intersects(!race.heard) {
            self.races.remove(&id);
        }
        resets
    }

    /// Gives up on the losers that have stayed silent.
    pub fn expire(&mut self, now: Instant, mut send: impl FnMut(Resets)) {
        while let Some(id) = pop_due(&mut self.awaited, now) {
            if let Some(race) = self.races.get_mut(&id) {
                race.reset(race.entrants).map(&mut send);
                self.remembered.push_back((now + MEMORY, id));
            }
        }
        while let Some(id) = pop_due(&mut self.remembered, now) {
            self.races.remove(&id);
        }
    }
}

fn pop_due(queue: &mut VecDeque<(Instant, ConnectionId)>, now: Instant) -> Option<ConnectionId> {
    let is_overfull = queue.len() > MAX_WAITING;
    let due = queue.pop_front_if(|(due, _)| is_overfull || *due <= now);
    due.map(|(_, id)| id)
}

#[cfg(test)]
mod tests {
    use synrace_common::Answer;
    use synrace_common::Event::Lost;

    use super::super::examples::{answer, refused, won};
    use super::*;

    type Step = Option<(fn(Answer) -> Event<'static>, usize)>;

    /// The links reset after each step; a step without an event lets the silence pass.
    fn resets(cancel: Cancel, steps: &[Step]) -> Vec<u8> {
        let (mut losers, mut now) = (Losers::default(), Instant::now());
        let mut take_step = |step: &Step| {
            let mut sent = step
                .and_then(|(kind, link)| losers.on_event(now, &kind(answer(0, link, 0)), cancel));
            if step.is_none() {
                now += SILENCE;
                losers.expire(now, |resets| sent = Some(resets));
            }
            sent.map_or(0, |resets| resets.links.0)
        };
        steps.iter().map(&mut take_step).collect()
    }

    #[test]
    fn timed_waits_for_the_answer_or_the_silence_and_resets_once() {
        let steps: [Step; _] = [Some((won, 0)), Some((Lost, 2)), None, Some((Lost, 1)), None];
        assert_eq!(resets(Cancel::Timed, &steps), [0, 0b100, 0b010, 0, 0]);
    }

    #[test]
    fn immediate_resets_at_the_win_and_not_again() {
        let steps: [Step; _] = [Some((won, 1)), Some((Lost, 0)), None, Some((Lost, 2))];
        assert_eq!(resets(Cancel::Immediate, &steps), [0b101, 0, 0, 0]);
    }

    #[test]
    fn a_loss_may_be_reported_before_the_win() {
        let steps: [Step; _] = [Some((Lost, 2)), Some((won, 0)), None];
        assert_eq!(resets(Cancel::Immediate, &steps), [0b100, 0b010, 0]);
    }

    #[test]
    fn a_link_that_refused_has_nothing_to_reset() {
        let steps: [Step; _] = [Some((refused, 1)), Some((won, 0)), Some((refused, 2)), None];
        assert_eq!(resets(Cancel::Timed, &steps), [0, 0, 0, 0]);
    }

    #[test]
    fn a_flood_is_reset_early_and_in_bounded_memory() {
        let (mut losers, now, mut sent) = (Losers::default(), Instant::now(), 0);
        for client_isn in 0..10 * MAX_WAITING as u32 {
            losers.on_event(now, &won(answer(client_isn, 0, 0)), Cancel::Timed);
            losers.expire(now, |_| sent += 1);
            assert!(losers.races.len() <= 2 * MAX_WAITING);
        }
        losers.expire(now + SILENCE, |_| sent += 1);
        assert_eq!(sent, 10 * MAX_WAITING);
    }
}
