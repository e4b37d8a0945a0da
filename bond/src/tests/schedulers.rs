use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::network::{Wan, ms, wan};
use super::simulation::Direction::{Down, Up};
use super::simulation::{Direction, Received, Simulation};
use crate::queue::MAX_QUEUED_BYTES;
use crate::schedule::{Context, FlowId, Path, Schedule};
use crate::{Class, Scheduler};

/// Paths that never acknowledge, and flows with so many packets each.
pub struct FakeContext {
    pub paths: Vec<Path>,
    pub backlogs: Vec<usize>,
    /// Flows and paths, in order.
    pub sent: Vec<(usize, usize)>,
}

pub const SLOT: u64 = 1000;

impl FakeContext {
    /// Each path has an SRTT in milliseconds and a window in slots.
    pub fn new(paths: &[(u64, u64)]) -> Self {
        let path = |(id, (srtt, slots)): (usize, &(u64, u64))| Path {
            id,
            srtt: ms(*srtt),
            slot: SLOT,
            window: slots * SLOT,
            ..Path::default()
        };
        Self {
            paths: paths.iter().enumerate().map(path).collect(),
            backlogs: Vec::new(),
            sent: Vec::new(),
        }
    }

    /// The paths that flow 0's packets take.
    fn paths_for(&mut self, schedule: &mut dyn Schedule, now: Instant, count: usize) -> Vec<usize> {
        self.backlogs = vec![count];
        schedule.wake(now, FlowId::Packets(0), Class::default());
        schedule.run(now, self);
        self.sent.drain(..).map(|(_, path)| path).collect()
    }
}

fn index((FlowId::Packets(number) | FlowId::Stream(number)): FlowId) -> usize {
    number as usize
}

impl Context for FakeContext {
    fn paths(&self) -> &[Path] {
        &self.paths
    }

    fn backlog(&self, flow: FlowId) -> usize {
        self.backlogs.get(index(flow)).copied().unwrap_or(0)
    }

    fn send(&mut self, flow: FlowId, _: Class, path: usize) -> usize {
        self.backlogs[index(flow)] -= 1;
        self.paths[path].queued += SLOT;
        self.sent.push((index(flow), path));
        SLOT as usize
    }

    fn pad(&mut self, path: usize) {
        self.paths[path].queued += SLOT;
    }
}

fn placement(scheduler: Scheduler, paths: &[(u64, u64)], packets: usize) -> Vec<usize> {
    let now = Instant::now();
    let mut schedule = scheduler.build(now, FixedState::default());
    FakeContext::new(paths).paths_for(&mut *schedule, now, packets)
}

#[test]
fn htmt_takes_the_largest_log_of_free_slots_over_srtt() {
    // ln 2 / 10 is 0.069, ln 7 / 30 is 0.065, and ln 9 / 30 is 0.073.
    assert_eq!(placement(Scheduler::HtmtPlain, &[(10, 2), (30, 7)], 1), [0]);
    assert_eq!(placement(Scheduler::HtmtPlain, &[(10, 2), (30, 9)], 1), [1]);
    // With one free slot each, both weights are 0.
    assert_eq!(placement(Scheduler::HtmtPlain, &[(30, 1), (10, 1)], 1), [1]);
}

#[test]
fn htmt_waits_until_a_packet_cannot_overtake() {
    let (now, mut context) = (Instant::now(), FakeContext::new(&[(10, 0), (30, 1)]));
    let mut htmt = Scheduler::HtmtPlain.build(now, FixedState::default());
    assert_eq!(context.paths_for(&mut *htmt, now, 1), [1]);
    context.paths[0].window = 50 * SLOT;
    assert_eq!(context.paths_for(&mut *htmt, now + ms(19), 1), []);
    assert_eq!(context.paths_for(&mut *htmt, now + ms(21), 1), [0]);
}

#[test]
fn the_rivals_follow_their_rules() {
    let paths = [(100, 2), (10, 2)];
    assert_eq!(placement(Scheduler::Lowrtt, &paths, 5), [1, 1, 0, 0]);
    assert_eq!(placement(Scheduler::RoundRobin, &paths, 5), [0, 1, 0, 1]);
    // Four further round trips on the quick path are still sooner than half of one on the slow.
    let otias = placement(Scheduler::Otias, &paths, 11);
    assert_eq!(otias, [[1; 10].as_slice(), &[0]].concat());
    // Once on the slow path, AFMT may not come back.
    let afmt = placement(Scheduler::Afmt, &paths, 12);
    assert_eq!(afmt, [[1; 10].as_slice(), &[0, 0]].concat());
}

const RUN: Duration = Duration::from_secs(8);

fn overload(scheduler: Scheduler, dir: Direction, wans: &[Wan], rates: &[f64]) -> Vec<Received> {
    let mut sim = Simulation::new(scheduler, wans, 1);
    sim.offer(dir, rates, RUN, |sim, _| {
        let queued = sim.router.peer.session.buffers.queues.bytes();
        assert!(queued <= MAX_QUEUED_BYTES);
    })
}

fn total(flows: &[Received]) -> f64 {
    flows.iter().map(|flow| flow.megabits(RUN)).sum()
}

#[test]
fn htmt_fills_both_links_in_both_directions_and_keeps_order_where_lowrtt_does_not() {
    let wans = [wan(6, 20), wan(4, 60)];
    let reordered = |flows: &[Received]| flows.iter().map(Received::reordered).sum::<usize>();
    for dir in [Up, Down] {
        let htmt = overload(Scheduler::Htmt, dir, &wans, &[2.5; 5]);
        let lowrtt = overload(Scheduler::Lowrtt, dir, &wans, &[2.5; 5]);
        assert!(total(&htmt) > 8.5, "{}", total(&htmt));
        assert!(reordered(&htmt) * 50 < reordered(&lowrtt));
    }
}

#[test]
fn one_flow_finds_the_best_link_even_if_it_is_the_slower_to_answer() {
    let lossy = Wan {
        loss: 0.01,
        ..wan(2, 80)
    };
    for wans in [[wan(10, 10), lossy], [wan(2, 10), wan(10, 60)]] {
        let flow = &overload(Scheduler::Htmt, Down, &wans, &[11.0])[0];
        let late = |number: &&u32| **number > flow.sent / 2;
        let share = flow.numbers.iter().filter(late).count() as f64 / f64::from(flow.sent / 2);
        assert!(share * 11.0 > 8.5, "{share}");
    }
}

#[test]
fn a_flood_costs_only_its_own_flow() {
    let thin = Wan {
        queue_bytes: 20_000,
        ..wan(4, 20)
    };
    let flows = overload(Scheduler::Htmt, Up, &[thin], &[60.0, 8.0, 0.2]);
    let (flood, greedy) = (flows[0].megabits(RUN), flows[1].megabits(RUN));
    assert!((flood / greedy - 1.0).abs() < 0.15, "{flood} {greedy}");
    assert!(flows[2].numbers.len() as f64 > 0.9 * f64::from(flows[2].sent));
    assert!(flows[2].delays.iter().all(|delay| *delay < ms(150)));
}

#[test]
fn a_seeded_run_repeats_exactly() {
    let rough = Wan {
        loss: 0.02,
        jitter: ms(5),
        ..wan(3, 30)
    };
    let run = |seed| {
        let mut sim = Simulation::new(Scheduler::Htmt, &[rough.clone(), wan(2, 50)], seed);
        sim.offer(Down, &[2.0, 2.0], ms(2000), |_, _| {})
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn a_thin_third_link_is_not_left_idle() {
    let wans = [wan(6, 20), wan(4, 40), wan(2, 80)];
    let flows = overload(Scheduler::Htmt, Down, &wans, &[3.5; 5]);
    assert!(total(&flows) > 10.0, "{}", total(&flows));
}

#[test]
fn a_video_does_not_push_a_download_off_the_best_link() {
    let links = [wan(9, 20), wan(6, 60)];
    let flows = overload(Scheduler::Htmt, Down, &links, &[10.0, 0.5]);
    assert!(flows[0].megabits(RUN) > 7.5, "{}", flows[0].megabits(RUN));
}
