//! Follows flows by the datapath's reports of how much each side has acknowledged.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use smart_default::SmartDefault;
use synrace_common::{Address, Connection, ConnectionId, MAX_LINKS};

use super::estimate::Sums;
use super::load::{DOWN, Load, Reservation, UP};

const MAX_FLOWS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();

/// Ten segments.
pub const INITIAL_WINDOW: f64 = 14_600.0;
/// For a flow whose handshake was not timed.
const ASSUMED_RTT: Duration = Duration::from_millis(50);

/// Less than this in one direction is no step of a transfer, but the other direction's requests.
const LEAST_STEP: u64 = 4096;

const SHORTEST_SAMPLE: Duration = Duration::from_millis(250);
/// A flow that has made no step for this long has finished, or is waiting for its application.
const QUIET: Duration = Duration::from_secs(2);

/// The round trips in which a window that doubles with each has carried this much.
pub fn slow_start_rounds(bytes: f64) -> f64 {
    (bytes / INITIAL_WINDOW + 1.0).log2()
}

/// A piece of one flow's transfer in one direction.
pub struct Sample {
    pub remote: Address,
    pub slot: usize,
    pub direction: usize,
    pub rtt: Duration,
    pub own: Sums,
    /// The same time, with the bytes of all the link's flows.
    pub link: Sums,
    /// There was a loss or a queue, so it was the network that set the pace.
    pub met_a_limit: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Report {
    Progress,
    Loss,
    Finish,
}

pub enum Observation {
    Sample(Sample),
    /// The bytes of a flow's first transfer, by direction.
    Size(Address, [u64; 2]),
    /// With its bytes a second, from the first answer on.
    Finished(Connection, f64),
}

#[derive(Clone, Copy)]
struct Point {
    at: Instant,
    bytes: u64,
    link_bytes: u64,
}

/// Steps that follow each other without a pause.
#[derive(Clone, Copy)]
struct Run {
    /// The flow's bytes when its window began to grow.
    origin: u64,
    /// The end of the previous sample.
    from: Point,
    last: Point,
    last_gap: Duration,
    steps: u32,
    is_sampled: bool,
}

#[derive(Default)]
struct Direction {
    bytes: u64,
    expected: f64,
    run: Option<Run>,
    reservation: Option<Reservation>,
}

#[derive(Default)]
struct Transfer {
    slot: usize,
    rtt: Duration,
    /// `None` if it began unseen.
    opened_at: Option<Instant>,
    /// `None` until the win is reported.
    acks: Option<[u32; 2]>,
    directions: [Direction; 2],
    lost_at: Option<Instant>,
    has_reported_size: bool,
    is_watched: bool,
}

#[derive(SmartDefault)]
pub struct Transfers {
    #[default(LruCache::new(MAX_FLOWS))]
    flows: LruCache<ConnectionId, Transfer>,
    /// When to look whether each has gone quiet.
    watch: VecDeque<(Instant, ConnectionId)>,
    links: Links,
}

#[derive(Default)]
struct Links {
    loads: [[Load; 2]; MAX_LINKS],
    queued_at: [Option<Instant>; MAX_LINKS],
}

impl Transfer {
    fn bytes(&self) -> [u64; 2] {
        [DOWN, UP].map(|direction| self.directions[direction].bytes)
    }

    fn count(&mut self, now: Instant, acks: [u32; 2], links: &mut Links) {
        let mut known = self.acks.unwrap_or(acks);
        for direction in [DOWN, UP] {
            // Reports from two CPUs may overtake each other.
            let step = acks[direction].wrapping_sub(known[direction]);
            if let Ok(new) = u64::try_from(step.cast_signed()) {
                known[direction] = acks[direction];
                self.directions[direction].bytes += new;
                links.loads[self.slot][direction].deliver(now, new);
            }
        }
        self.acks = Some(known);
    }

    fn reserve(&mut self, now: Instant, direction: usize, gap: Duration, links: &mut Links) {
        let own = &mut self.directions[direction];
        let load = &mut links.loads[self.slot][direction];
        if let Some(reservation) = own.reservation.take() {
            load.release(reservation);
        }
        let timeout = (self.rtt.max(gap) * 4).clamp(Duration::from_millis(100), QUIET * 2);
        own.reservation = Some(load.reserve(now, timeout, own.expected, own.bytes as f64));
    }

    fn step(
        &mut self,
        now: Instant,
        id: ConnectionId,
        direction: usize,
        links: &mut Links,
    ) -> Option<Observation> {
        let own = &self.directions[direction];
        let point = Point {
            at: now,
            bytes: own.bytes,
            link_bytes: links.loads[self.slot][direction].delivered,
        };
        let before = own.run.map_or(0, |run| run.last.bytes);
        if point.bytes - before < LEAST_STEP {
            return None;
        }
        let gap = own.run.map_or(Duration::ZERO, |run| {
            now.saturating_duration_since(run.last.at)
        });
        let goes_on = own.run.is_some_and(|run| {
            let is_recovering = self.lost_at.is_some_and(|lost| lost >= run.from.at);
            // A slow link's steps are all far apart. A pause is much longer than the step before it.
            gap <= self.rtt * 4 + Duration::from_millis(100) + run.last_gap * 4
                || gap <= QUIET && (is_recovering || run.steps == 0)
        });
        self.reserve(now, direction, gap, links);
        if let Some(run) = self.directions[direction].run.as_mut().filter(|_| goes_on) {
            (run.last, run.last_gap) = (point, gap);
            run.steps += 1;
            let is_long = now - run.from.at >= SHORTEST_SAMPLE.max(self.rtt * 4);
            return is_long.then(|| self.sample(id, direction, links)).flatten();
        }
        let ended = self.sample(id, direction, links);
        self.directions[direction].run = Some(Run {
            origin: before,
            from: point,
            last: point,
            last_gap: gap.min(QUIET),
            steps: 0,
            is_sampled: false,
        });
        ended
    }

    /// Takes what the run has carried since its previous sample.
    fn sample(&mut self, id: ConnectionId, direction: usize, links: &Links) -> Option<Observation> {
        let run = self.directions[direction].run.as_mut()?;
        let (from, last) = (run.from, run.last);
        if run.steps < 2 || last.at <= from.at {
            return None;
        }
        let rounds_until = |point: Point| slow_start_rounds((point.bytes - run.origin) as f64);
        // Bytes come a window at a time, so any start may be out by a round.
        let rounds = rounds_until(last) - rounds_until(from) + f64::from(!run.is_sampled);
        (run.from, run.is_sampled) = (last, true);
        let seconds = (last.at - from.at).as_secs_f64();
        let sums = |bytes: u64| Sums {
            bytes: bytes as f64,
            seconds,
            excess: seconds - rounds * self.rtt.as_secs_f64(),
        };
        let troubles = [self.lost_at, links.queued_at[self.slot]];
        Some(Observation::Sample(Sample {
            remote: id.key.remote_address,
            slot: self.slot,
            direction,
            rtt: self.rtt,
            own: sums(last.bytes - from.bytes),
            link: sums((last.link_bytes - from.link_bytes).max(last.bytes - from.bytes)),
            met_a_limit: troubles.iter().flatten().any(|at| *at >= from.at),
        }))
    }

    /// For a flow that has finished or gone quiet.
    fn close(&mut self, id: ConnectionId, links: &mut Links) -> Vec<Observation> {
        let is_first = !std::mem::replace(&mut self.has_reported_size, true);
        let size = is_first.then(|| Observation::Size(id.key.remote_address, self.bytes()));
        let samples = [DOWN, UP].map(|direction| self.sample(id, direction, links));
        for (own, load) in self.directions.iter_mut().zip(&mut links.loads[self.slot]) {
            if let Some(reservation) = own.reservation.take() {
                load.release(reservation);
            }
        }
        samples.into_iter().chain([size]).flatten().collect()
    }
}

impl Transfers {
    pub fn knows(&self, id: ConnectionId) -> bool {
        self.flows.contains(&id)
    }

    pub fn load(&self, slot: usize, direction: usize) -> &Load {
        &self.links.loads[slot][direction]
    }

    pub fn note_queueing(&mut self, now: Instant, slot: usize) {
        self.links.queued_at[slot] = Some(now);
    }

    pub fn open(
        &mut self,
        now: Instant,
        connection: &Connection,
        rtt: Option<Duration>,
        expected: [f64; 2],
    ) {
        let mut flow = Transfer {
            slot: connection.link,
            rtt: rtt.unwrap_or(ASSUMED_RTT),
            opened_at: Some(now),
            directions: expected.map(|expected| Direction {
                expected,
                ..Direction::default()
            }),
            ..Transfer::default()
        };
        for direction in [DOWN, UP] {
            flow.reserve(now, direction, Duration::ZERO, &mut self.links);
        }
        self.flows.put(connection.id, flow);
    }

    /// For a flow that is under way, whose size can no longer be known.
    pub fn adopt(&mut self, now: Instant, connection: &Connection, expected: [f64; 2]) {
        self.open(now, connection, None, expected);
        if let Some(flow) = self.flows.get_mut(&connection.id) {
            flow.opened_at = None;
            flow.has_reported_size = true;
        }
    }

    pub fn on_report(
        &mut self,
        now: Instant,
        connection: &Connection,
        report: Report,
    ) -> Vec<Observation> {
        let (id, links) = (connection.id, &mut self.links);
        let Some(flow) = self.flows.get_mut(&id) else {
            return Vec::new();
        };
        // The datapath may have let another link win before the chosen one's answer was replayed.
        if flow.slot != connection.link {
            (flow.directions.iter_mut()).for_each(|own| own.reservation = None);
            flow.slot = connection.link;
        }
        flow.count(now, connection.acks, links);
        if report == Report::Finish {
            let mut observations = flow.close(id, links);
            let bytes = flow.bytes().iter().sum::<u64>() as f64;
            if let Some(opened_at) = flow.opened_at {
                let lasted = now.saturating_duration_since(opened_at) + flow.rtt;
                let rate = bytes / lasted.as_secs_f64();
                observations.push(Observation::Finished(*connection, rate));
            }
            self.flows.pop(&id);
            return observations;
        }
        if !flow.is_watched && self.watch.len() < MAX_FLOWS.get() {
            flow.is_watched = true;
            self.watch.push_back((now + QUIET, id));
        }
        if report == Report::Loss {
            flow.lost_at = Some(now);
            return Vec::new();
        }
        let samples = [DOWN, UP].map(|direction| flow.step(now, id, direction, links));
        samples.into_iter().flatten().collect()
    }

    pub fn look_at_quiet_flows(&mut self, now: Instant) -> Vec<Observation> {
        let mut observations = Vec::new();
        while let Some((_, id)) = self.watch.pop_front_if(|(due, _)| *due <= now) {
            let Some(flow) = self.flows.peek_mut(&id) else {
                continue;
            };
            let runs = flow.directions.iter().filter_map(|own| own.run);
            flow.is_watched = runs.map(|run| run.last.at).any(|step| now < step + QUIET);
            if flow.is_watched {
                self.watch.push_back((now + QUIET, id));
                continue;
            }
            observations.extend(flow.close(id, &mut self.links));
        }
        observations
    }
}
