//! Which of a link's addresses its provider still routes, if it has several.
//!
//! The same hosts are pinged from each. A round counts against an address only if another was
//! answered, so an outage of the link or of the hosts condemns none.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use synrace_common::{MAX_SOURCES, Probe, Source};

use super::ROUND_TIMEOUT;

/// More than for a link, as an address's connections are then reset without a grace period.
const MISSES: u8 = 6;
const WHILE_IN_DOUBT: Duration = Duration::from_millis(400);

#[derive(Clone, Copy)]
struct Known {
    address: IpAddr,
    /// Rounds in a row.
    misses: u8,
}

/// One address's part of a round.
struct Question {
    from: IpAddr,
    sent: Instant,
    probe: Probe,
}

#[derive(Default)]
pub struct Addresses {
    /// By their place in `Site::sources`.
    known: [Option<Known>; MAX_SOURCES],
    questions: VecDeque<Question>,
    last_round: Option<Instant>,
    last_answered_round: Option<Instant>,
}

impl Addresses {
    pub fn configure(&mut self, sources: &[Source; MAX_SOURCES]) {
        let has_several = sources.iter().filter_map(Source::usable).count() > 1;
        for (known, source) in self.known.iter_mut().zip(sources) {
            let address = source.usable().filter(|_| has_several);
            if known.map(|known| known.address) != address {
                // An earlier agent's verdict holds.
                let misses = source.is_silent.min(1) * MISSES;
                *known = address.map(|address| Known { address, misses });
                self.last_round = None;
            }
        }
    }

    pub fn is_silent(&self, place: usize) -> bool {
        self.known[place].is_some_and(|known| known.misses >= MISSES)
    }

    /// `pause` is the time between rounds while none has been missed.
    pub fn is_due(&self, now: Instant, pause: Duration) -> bool {
        let mut known = self.known.iter().flatten();
        let is_in_doubt = known.clone().any(|own| (1..MISSES).contains(&own.misses));
        let pause = if is_in_doubt { WHILE_IN_DOUBT } else { pause };
        known.next().is_some() && self.last_round.is_none_or(|last| now - last >= pause)
    }

    /// `probes` is called for each address, and must give each a sequence number of its own.
    pub fn start_round(
        &mut self,
        now: Instant,
        mut probes: impl FnMut() -> Vec<Probe>,
    ) -> Vec<(IpAddr, Probe)> {
        self.last_round = Some(now);
        (self.questions).retain(|question| now - question.sent < ROUND_TIMEOUT);
        let mut round = Vec::new();
        for known in self.known.iter().flatten() {
            round.extend(probes().into_iter().map(|probe| (known.address, probe)));
        }
        (self.questions).extend(round.iter().map(|&(from, probe)| Question {
            from,
            sent: now,
            probe,
        }));
        round
    }

    /// Returns whether it answers one of these rounds.
    pub fn on_answer(&mut self, answer: Probe) -> bool {
        let Some(question) = self.questions.iter().find(|own| own.probe == answer) else {
            return false;
        };
        let is_first = self.last_answered_round < Some(question.sent);
        self.last_answered_round = self.last_answered_round.max(Some(question.sent));
        for known in self.known.iter_mut().flatten() {
            known.misses = match known.address == question.from {
                true => 0,
                false => known.misses.saturating_add(is_first.into()),
            };
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use synrace_common::Served;

    use super::*;

    fn host(number: u8) -> IpAddr {
        [192, 0, 2, number].into()
    }

    #[test]
    fn an_address_is_silent_only_while_another_is_answered() {
        let (mut addresses, mut now) = (Addresses::default(), Instant::now());
        addresses.configure(&[1, 2, 0, 0].map(|number| Source {
            address: host(number).into(),
            serves: [Served::ALL_FLOWS, Served::NO_FLOWS][usize::from(number == 0)],
            ..Source::default()
        }));
        let mut sequence = 0;
        for (working, rounds, silent) in [
            (&[1, 2][..], 20, [false, false]),
            (&[], 20, [false, false]),
            (&[2], MISSES - 1, [false, false]),
            (&[2], 1, [true, false]),
            (&[], 20, [true, false]),
            (&[1], MISSES, [false, true]),
        ] {
            for _ in 0..rounds {
                now += WHILE_IN_DOUBT;
                let round = addresses.start_round(now, || {
                    sequence += 1;
                    let (slot, target) = (0, host(9));
                    vec![Probe {
                        slot,
                        target,
                        sequence,
                        kind: synrace_common::ProbeKind::Ping,
                    }]
                });
                for (from, probe) in round {
                    if working.iter().any(|number| host(*number) == from) {
                        assert!(addresses.on_answer(probe));
                    }
                }
            }
            assert_eq!([0, 1].map(|place| addresses.is_silent(place)), silent);
        }
    }
}
