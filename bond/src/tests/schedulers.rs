use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::network::{Wan, ms, wan};
use super::simulation::Direction::{Down, Up};
use super::simulation::{CLIENT, Direction, Received, SERVER, Simulation, udp};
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

    fn can_stripe(&self) -> bool {
        false
    }

    fn send(&mut self, flow: FlowId, _: Class, path: usize, _: bool) -> usize {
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

#[test]
fn stripe_fills_both_links_with_one_flow_in_order_and_a_thin_one_does_not_wait_for_it() {
    let lossy = Wan {
        loss: 0.01,
        ..wan(4, 60)
    };
    for (dir, second, least) in [
        (Up, wan(4, 60), 8.5),
        (Down, wan(4, 60), 8.5),
        (Down, lossy, 6.0),
    ] {
        let flows = overload(Scheduler::Stripe, dir, &[wan(6, 20), second], &[10.0, 0.1]);
        assert!(flows[0].megabits(RUN) > least, "{}", flows[0].megabits(RUN));
        assert!(flows[0].reordered() == 0, "{}", flows[0].reordered());
        let late = flows[1].delays.iter().filter(|delay| **delay > ms(100));
        assert!(late.count() < flows[1].delays.len() / 10);
    }
}

#[test]
fn a_striped_flow_never_waits_for_a_satellite_link() {
    let lossy = Wan {
        loss: 0.01,
        ..wan(6, 20)
    };
    let flows = overload(Scheduler::Stripe, Down, &[lossy, wan(6, 700)], &[8.0]);
    assert!(flows[0].longest_gap < ms(200), "{:?}", flows[0].longest_gap);
}

#[test]
fn a_striped_flow_keeps_its_order_and_every_packet_when_a_link_dies() {
    let mut sim = Simulation::new(Scheduler::Stripe, &[wan(6, 20), wan(6, 60)], 1);
    let flow = &sim.offer(Down, &[7.0], ms(4000), |sim, time| {
        sim.network.wans[1].is_cut = time > ms(3000)
    })[0];
    let dropped = sim.report(Down).drops["queue_delay"] as usize;
    assert!(
        flow.reordered() == 0 && flow.longest_gap < ms(400),
        "{} {:?}",
        flow.reordered(),
        flow.longest_gap
    );
    assert!(flow.numbers.len() + dropped + 5 >= flow.sent as usize);
}

#[test]
fn priority_gives_a_flow_more_than_its_fair_share_of_a_full_tunnel() {
    for dir in [Up, Down] {
        let received = |priority| {
            let mut sim = Simulation::new(Scheduler::Htmt, &[wan(6, 20), wan(4, 60)], 1);
            let (from, to) = match dir {
                Up => (CLIENT, SERVER),
                Down => (SERVER, sim.mapped()),
            };
            sim.class.priority = priority;
            // This gives the flow its class at the hub too.
            sim.send(Up, udp((CLIENT, 5000), (SERVER, 0), b""));
            sim.pass(ms(100));
            sim.take_delivered(Up);
            let mut next_load = 0;
            let flows = sim.offer(dir, &[2.0, 0.01], ms(5000), |sim, time| {
                let class = std::mem::take(&mut sim.class);
                for flow in (next_load..time.as_millis()).map(|count| (count % 20) as u16) {
                    sim.send(dir, udp((from, 1), (to, 6000 + flow), &[0; 1400]));
                }
                (next_load, sim.class) = (time.as_millis(), class);
            });
            let on_time = flows[0].delays.iter().filter(|delay| **delay < ms(120));
            on_time.count() as f64 / f64::from(flows[0].sent)
        };
        assert!(
            received(false) < 0.5 && received(true) > 0.9,
            "{} {}",
            received(false),
            received(true)
        );
    }
}
