//! Finds a link that completes handshakes and then carries little or nothing. It takes a host that
//! does far better over another link, so a slow or a silent host demotes none.

use std::time::{Duration, Instant};

use synrace_common::{LinkSet, MAX_LINKS};

use super::destinations::Destination;
use super::estimate::LIFETIME;
use super::load::{DOWN, UP};

/// Room for a redirect or a TLS alert, and too little for a certificate.
const NEXT_TO_NOTHING: u64 = 2048;
const EMPTY_FLOWS_TO_SUSPECT: u32 = 2;
/// A suspicion is confirmed by so many flows in a row on another link that each receive so many times
/// as much.
const FLOWS_TO_CONFIRM: u8 = 2;
const TIMES_AS_MUCH: u64 = 8;
const CONFIRMATIONS: u32 = 2;

/// Each retry costs somebody a connection.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// A link is demoted at this many times slower than another, and restored at half as many.
const TIMES_SLOWER: f64 = 25.0;

#[derive(Default)]
pub struct Demotions([Record; MAX_LINKS]);

#[derive(Clone, Copy, Default)]
struct Record {
    /// Flows in a row that carried next to nothing.
    empty_flows: u32,
    confirmations: u32,
    /// For a link that carries nothing: when to try it again, and the pause before that.
    retry: Option<(Instant, Duration)>,
    /// By direction: when it was last found slow, its bytes a second, and another link's.
    slow: [Option<(Instant, f64, f64)>; 2],
}

impl Record {
    fn is_black_hole(&self) -> bool {
        self.retry.is_some()
    }

    fn slowness(&self, now: Instant) -> Option<(f64, f64)> {
        let mut findings = self.slow.iter().flatten();
        let (_, own, other) = findings.find(|(at, ..)| now < *at + LIFETIME)?;
        Some((*own, *other))
    }

    fn is_demoted(&self, now: Instant) -> bool {
        self.is_black_hole() || self.slowness(now).is_some()
    }

    fn is_suspect(&self) -> bool {
        self.empty_flows >= EMPTY_FLOWS_TO_SUSPECT && !self.is_black_hole()
    }
}

impl Demotions {
    pub fn forget(&mut self, slot: usize) {
        self.0[slot] = Record::default();
    }

    /// The links that carry next to nothing.
    pub fn black_holes(&self) -> LinkSet {
        LinkSet::ALL.filter(|slot| self.0[slot].is_black_hole())
    }

    pub fn demoted(&self, now: Instant) -> LinkSet {
        LinkSet::ALL.filter(|slot| self.0[slot].is_demoted(now))
    }

    pub fn why_demoted(&self, now: Instant, slot: usize) -> Option<String> {
        let record = &self.0[slot];
        if record.is_black_hole() {
            return Some("it completes handshakes, but next to no data follows".into());
        }
        let (own, other) = record.slowness(now)?;
        let [own, other] = [own, other].map(|rate| rate * 8.0 / 1e6);
        Some(format!(
            "it carries {own:.2} Mbit/s where another link carries {other:.0}"
        ))
    }

    pub fn on_delivery(
        &mut self,
        now: Instant,
        known: &mut Destination,
        slot: usize,
        bytes: [u64; 2],
    ) {
        let is_empty = bytes[DOWN] < NEXT_TO_NOTHING && bytes[UP] < NEXT_TO_NOTHING * TIMES_AS_MUCH;
        let record = &mut self.0[slot];
        known.paths[slot].empty_bytes = is_empty.then_some(bytes[DOWN] as u16);
        if is_empty {
            record.empty_flows = record.empty_flows.saturating_add(1);
        } else {
            (record.empty_flows, record.confirmations, record.retry) = (0, 0, None);
        }
        for other in (0..MAX_LINKS).filter(|other| *other != slot) {
            let (path, record) = (&mut known.paths[other], &mut self.0[other]);
            let Some(there) = path.empty_bytes.filter(|_| record.is_suspect()) else {
                continue;
            };
            // A FIN counts as a byte, so even silence is not quite 0.
            if bytes[DOWN] < TIMES_AS_MUCH * (u64::from(there) + 1) {
                (known.empty_everywhere_at, path.better_flows) = (Some(now), 0);
                continue;
            }
            path.better_flows += 1;
            if path.better_flows == FLOWS_TO_CONFIRM {
                (path.empty_bytes, path.better_flows) = (None, 0);
                record.confirmations += 1;
            }
            if record.confirmations >= CONFIRMATIONS {
                record.retry = Some((now + FIRST_RETRY, FIRST_RETRY));
            }
        }
    }

    /// A second opinion on a link under suspicion, or another chance for a demoted one.
    pub fn trial(
        &mut self,
        now: Instant,
        known: &Destination,
        contenders: LinkSet,
    ) -> Option<usize> {
        let is_recent = |then| now < then + LIFETIME;
        if known.empty_everywhere_at.is_some_and(is_recent) {
            return None;
        }
        for slot in contenders.slots() {
            if let Some((due, pause)) = self.0[slot].retry.as_mut().filter(|(due, _)| *due <= now) {
                *pause = (*pause * 2).min(LONGEST_RETRY);
                *due = now + *pause;
                return Some(slot);
            }
        }
        let has_failed_here =
            |slot: &usize| self.0[*slot].is_suspect() && known.paths[*slot].empty_bytes.is_some();
        contenders.slots().find(has_failed_here)?;
        contenders
            .slots()
            .filter(|slot| !has_failed_here(slot) && !self.0[*slot].is_demoted(now))
            .min_by_key(|slot| known.paths[*slot].rtt.unwrap_or(Duration::MAX))
    }

    /// `capacities` are the links' bytes a second in that direction.
    pub fn judge_speeds(
        &mut self,
        now: Instant,
        known: &Destination,
        direction: usize,
        capacities: [Option<f64>; MAX_LINKS],
    ) {
        let speeds = known.paths.map(|path| {
            let (speed, _) = path.speeds[direction].filter(|(speed, _)| speed.is_fresh(now))?;
            Some(speed.bytes_per_second())
        });
        let best =
            |rates: [Option<f64>; MAX_LINKS]| rates.into_iter().flatten().fold(0.0, f64::max);
        for slot in 0..MAX_LINKS {
            let Some(own) = capacities[slot] else {
                continue;
            };
            let finding = &mut self.0[slot].slow[direction];
            if own * TIMES_SLOWER / 2.0 > best(capacities) {
                *finding = None;
            } else if speeds[slot].is_some() && own * TIMES_SLOWER <= best(speeds) {
                *finding = Some((now, own, best(speeds)));
            }
        }
    }
}
