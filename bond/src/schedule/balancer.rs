//! Keeps each busy flow on the subtunnel that gives it the highest rate.
//!
//! HTMT's rule lets a flow move to a slower subtunnel at any time, but back only after a pause as
//! long as the difference in RTT. A download never pauses, so it would end up on the slowest link.
//! Instead, a busy flow is assigned to one path, and moves only when another offers more.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::context::{Context, Path};

/// A flow is busy if it sends this many packets between two reviews.
const BUSY_PACKETS: u32 = 4;
/// A flow of smaller packets, such as a call or ACKs, needs low delay and not capacity.
const BULK_PACKET: u64 = 500;
/// A move stalls the flow briefly, so it must gain this factor, and is not repeated soon.
const MIN_GAIN: f64 = 1.12;
const HOLD_DOWN: Duration = Duration::from_secs(2);

const SAMPLES: usize = 7;
const PROBE_ROUND_TRIPS: u32 = 20;
const SHORTEST_PROBE: Duration = Duration::from_secs(1);
const LONGEST_PROBE: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Assignment {
    pub path: Option<usize>,
    /// It has packets queued. Such a flow is not idle even if it sent nothing, as after a move.
    pub is_waiting: bool,
    packets: u32,
    bytes: u64,
    /// Bytes a second, smoothed.
    rate: f64,
    is_bulk: bool,
    moved: Option<Instant>,
}

impl Assignment {
    pub fn on_sent(&mut self, path_id: usize, bytes: usize) {
        self.packets += 1;
        self.bytes += bytes as u64;
        if self.packets >= BUSY_PACKETS || self.path.is_some() {
            self.path = Some(path_id);
        }
    }

    fn close_period(&mut self, seconds: f64) {
        let packets = std::mem::take(&mut self.packets);
        let bytes = std::mem::take(&mut self.bytes);
        self.rate += (bytes as f64 / seconds - self.rate) / 2.0;
        if packets >= BUSY_PACKETS {
            self.is_bulk = bytes >= BULK_PACKET * u64::from(packets);
        } else if !self.is_waiting {
            (self.path, self.is_bulk) = (None, false);
        }
    }
}

/// A subtunnel's measured capacity and current load.
#[derive(Default)]
struct PathLoad {
    delivered_bytes: u64,
    samples: VecDeque<f64>,
    /// For how many reviews in a row it has been the bottleneck.
    full_reviews: u32,
    probe: Option<Range<Instant>>,
    pause: Duration,
    bulk_flows: u32,
    rate: f64,
}

impl PathLoad {
    /// The median, since a stall of either machine spoils two samples.
    fn capacity(&self) -> f64 {
        let mut sorted = Vec::from(self.samples.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied().unwrap_or(0.0)
    }

    fn sample(&mut self, period: &Range<Instant>, path: &Path) {
        let before = std::mem::replace(&mut self.delivered_bytes, path.delivered_bytes);
        let bytes = path.delivered_bytes.saturating_sub(before);
        let rate = bytes as f64 / (period.end - period.start).as_secs_f64();
        let is_queueing = path.srtt > path.min_rtt * 5 / 4 + Duration::from_millis(5);
        let is_full = path.last_full.is_some_and(|at| at >= period.start) || is_queueing;
        let is_full = is_full && (self.bulk_flows > 0 || self.is_probed(period.start));
        self.full_reviews = if is_full { self.full_reviews + 1 } else { 0 };
        if is_full || rate > self.capacity() {
            if self.samples.len() == SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(rate);
        }
    }

    fn is_probed(&self, now: Instant) -> bool {
        self.bulk_flows == 0 && (self.probe.as_ref()).is_some_and(|probe| probe.contains(&now))
    }

    /// An idle link's capacity is unknown, so fill it with padding briefly, at growing intervals.
    fn consider_probe(&mut self, now: Instant, path: &Path) {
        if self.bulk_flows > 0 {
            self.pause = FIRST_PAUSE;
        } else if (self.probe.as_ref()).is_none_or(|last| now >= last.end + self.pause) {
            let length = (path.min_rtt * PROBE_ROUND_TRIPS).clamp(SHORTEST_PROBE, LONGEST_PROBE);
            self.probe = Some(now..now + length);
            self.pause = (self.pause * 3).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            self.samples.clear();
        }
    }

    /// The rate that a flow from `origin` would get here: the spare capacity, or else an equal
    /// share. Moving to an idle link counts for more, and leaving one idle for less, by what the
    /// other flows gain or lose.
    fn expected_rate(&self, origin: &Self, sharers: u32) -> f64 {
        let capacity = self.capacity();
        let share = capacity / f64::from(self.bulk_flows + 1);
        match (self.bulk_flows, origin.bulk_flows) {
            (0, _) => capacity * gain_from_leaving(sharers),
            (_, 1) => (capacity - self.rate).max(share / gain_from_leaving(self.bulk_flows)),
            _ => (capacity - self.rate).max(share),
        }
    }

    fn is_bottleneck(&self) -> bool {
        self.bulk_flows > 0 && self.full_reviews >= 2
    }
}

#[derive(Default)]
pub struct Balancer {
    loads: BTreeMap<usize, PathLoad>,
}

impl Balancer {
    pub fn review(
        &mut self,
        period: Range<Instant>,
        paths: &[Path],
        mut flows: Vec<&mut Assignment>,
    ) {
        let now = period.end;
        for flow in &mut flows {
            flow.close_period((now - period.start).as_secs_f64());
        }
        // Keep the samples of a path that has only stalled, but do not let old paths pile up.
        if self.loads.len() > 4 * paths.len().max(8) {
            (self.loads).retain(|path_id, _| paths.iter().any(|path| path.id == *path_id));
        }
        self.loads.values_mut().for_each(|load| load.bulk_flows = 0);
        for path in paths {
            let load = self.loads.entry(path.id).or_default();
            let here = || flows.iter().filter(|flow| flow.path == Some(path.id));
            load.bulk_flows = here().filter(|flow| flow.is_bulk).count() as u32;
            load.rate = here().map(|flow| flow.rate).sum();
            load.sample(&period, path);
        }
        if self.loads.values().any(PathLoad::is_bottleneck) {
            self.move_one_bulk_flow(now, paths, &mut flows);
            for path in paths {
                (self.loads.entry(path.id).or_default()).consider_probe(now, path);
            }
        }
        move_light_flows(now, paths, &mut flows);
    }

    /// One at a time, so that each move is judged by the effect of the last.
    fn move_one_bulk_flow(&self, now: Instant, paths: &[Path], flows: &mut [&mut Assignment]) {
        let load = |path_id| self.loads.get(&path_id);
        let gains = flows.iter().enumerate().filter_map(|(index, flow)| {
            let here = load(flow.path?).filter(|here| here.is_bottleneck())?;
            let share = (here.capacity() / f64::from(here.bulk_flows)).max(flow.rate);
            // Flows that use far less than this one would not gain from its leaving.
            let sharers = (2.0 * (here.rate / flow.rate - 1.0)) as u32;
            let sharers = sharers.min(here.bulk_flows - 1);
            let others = paths.iter().filter(|path| Some(path.id) != flow.path);
            let rates =
                others.filter_map(|to| Some((to.id, load(to.id)?.expected_rate(here, sharers))));
            let (path_id, rate) = rates.max_by(|a, b| a.1.total_cmp(&b.1))?;
            let should_move = flow.is_bulk && may_move(flow, now) && rate > share * MIN_GAIN;
            should_move.then_some((rate / share, path_id, index))
        });
        if let Some((_, path_id, index)) = gains.max_by(|a, b| a.0.total_cmp(&b.0)) {
            (flows[index].path, flows[index].moved) = (Some(path_id), Some(now));
        }
    }

    pub fn probe(&self, now: Instant, context: &mut dyn Context) {
        for index in 0..context.paths().len() {
            let load = self.loads.get(&context.paths()[index].id);
            if load.is_some_and(|load| load.is_probed(now)) {
                (0..context.paths()[index].free_slots()).for_each(|_| context.pad(index));
            }
        }
    }
}

/// The factor by which the product of these flows' rates grows when another leaves their link.
fn gain_from_leaving(flows: u32) -> f64 {
    (1.0 + 1.0 / f64::from(flows.max(1))).powf(flows.into())
}

fn may_move(flow: &Assignment, now: Instant) -> bool {
    flow.moved.is_none_or(|at| now >= at + HOLD_DOWN)
}

fn move_light_flows(now: Instant, paths: &[Path], flows: &mut [&mut Assignment]) {
    let Some(fastest) = paths.iter().min_by_key(|path| path.srtt) else {
        return;
    };
    let is_slow = |path: &&Path| path.srtt > 2 * fastest.srtt + Duration::from_millis(5);
    for path in paths.iter().filter(is_slow) {
        for flow in flows.iter_mut() {
            if flow.path == Some(path.id) && !flow.is_bulk && may_move(flow, now) {
                (flow.path, flow.moved) = (Some(fastest.id), Some(now));
            }
        }
    }
}
