//! The latest races and each link's time in them, for `synrace top`.

use std::time::{Duration, Instant};

use smart_default::SmartDefault;
use synrace_common::{Answer, ConnectionId, Event, LinkSet, MAX_LINKS};

const KEPT: usize = 64;
/// A race keeps its place for this long, so that its slower links are heard too. Of more than
/// `KEPT` races in that time, the rest are left out.
const LEAST_STAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Race {
    pub first: Answer,
    pub heard_at: Instant,
    pub rtts: [Option<Duration>; MAX_LINKS],
    pub winner: Option<usize>,
    pub answered: LinkSet,
    pub refused: LinkSet,
}

#[derive(SmartDefault)]
pub struct RecentRaces {
    /// Apart from the races, so that the search for one reads four cache lines.
    #[default([0; KEPT])]
    client_isns: [u32; KEPT],
    #[default([None; KEPT])]
    races: [Option<Race>; KEPT],
    oldest: usize,
}

impl RecentRaces {
    pub fn on_event(&mut self, now: Instant, event: &Event) -> Option<()> {
        let answer = event.answer()?;
        let is_first = !matches!(event, Event::Lost(_)) && answer.entrants.has_several();
        let place = (self.find(answer.connection.id))
            .or_else(|| is_first.then(|| self.admit(now, answer))?)?;
        let (race, slot) = (self.races[place].as_mut()?, answer.connection.link);
        match event {
            Event::Refused { .. } => race.refused.set(slot, true),
            _ => race.answered.set(slot, true),
        }
        // An answer that was held is reported again at its release.
        race.rtts[slot] = race.rtts[slot].or(answer.rtt);
        if let Event::Won { .. } = event {
            race.winner = Some(slot);
        }
        Some(())
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Race> {
        let (newer, older) = self.races.split_at(self.oldest);
        older.iter().chain(newer).rev().flatten()
    }

    fn find(&self, id: ConnectionId) -> Option<usize> {
        if !self.client_isns.contains(&id.client_isn) {
            return None;
        }
        (0..KEPT).find(|&place| {
            self.client_isns[place] == id.client_isn
                && (self.races[place].as_ref()).is_some_and(|race| race.first.connection.id == id)
        })
    }

    fn admit(&mut self, now: Instant, first: &Answer) -> Option<usize> {
        let place = self.oldest;
        if (self.races[place].as_ref()).is_some_and(|race| now < race.heard_at + LEAST_STAY) {
            return None;
        }
        self.oldest = (place + 1) % KEPT;
        self.client_isns[place] = first.connection.id.client_isn;
        self.races[place] = Some(Race {
            first: *first,
            heard_at: now,
            rtts: [None; MAX_LINKS],
            winner: None,
            answered: LinkSet::NONE,
            refused: LinkSet::NONE,
        });
        Some(place)
    }
}

#[cfg(test)]
mod tests {
    use super::super::examples::{answer, held, ms, refused, won};
    use super::*;

    #[test]
    fn each_link_keeps_the_time_of_its_first_answer() {
        let (mut races, now) = (RecentRaces::default(), Instant::now());
        for event in [
            refused(answer(0, 2, 0)),
            held(answer(0, 1, 9)),
            won(answer(0, 1, 19)),
            Event::Lost(answer(0, 0, 30)),
        ] {
            races.on_event(now, &event);
        }
        let [race] = races.newest_first().collect::<Vec<_>>()[..] else {
            panic!("these were one race");
        };
        assert_eq!(race.rtts[..3], [Some(ms(30)), Some(ms(9)), None]);
        assert_eq!(race.winner, Some(1));
        assert_eq!((race.answered.0, race.refused.0), (0b11, 0b100));
    }

    #[test]
    fn a_flood_is_sampled_and_the_samples_are_whole() {
        let (mut races, start) = (RecentRaces::default(), Instant::now());
        for number in 1..=3500 {
            let now = start + ms(number.into());
            races.on_event(now, &won(answer(number + 200, 0, 1)));
            races.on_event(now, &Event::Lost(answer(number, 1, 200)));
        }
        let kept: Vec<_> = races.newest_first().collect();
        assert_eq!(kept.len(), KEPT);
        assert!(kept.is_sorted_by(|a, b| a.heard_at > b.heard_at));
        let is_whole =
            |race: &&Race| race.first.connection.id.client_isn > 3000 && race.answered.0 == 0b11;
        assert!(kept.iter().all(is_whole));
    }
}
