use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use super::applications::sending;
use super::network::{Wan, ms, wan};
use super::schedulers::{FakeContext, SLOT};
use super::simulation::Direction::{Down, Up};
use super::simulation::{CLIENT, SERVER, Simulation, udp};
use super::streams::proxy;
use crate::schedule::{FlowId, Schedule};
use crate::{Class, Scheduler};

fn boost(now: Instant) -> Box<dyn Schedule> {
    Scheduler::Boost.build(now, FixedState::default())
}

/// The flows and paths of the packets that are sent, with empty windows at the start.
fn round(
    boost: &mut dyn Schedule,
    now: Instant,
    context: &mut FakeContext,
    backlogs: &[usize],
) -> Vec<(usize, usize)> {
    context.backlogs = backlogs.into();
    context.paths.iter_mut().for_each(|path| path.queued = 0);
    for flow in (0..backlogs.len()).filter(|flow| backlogs[*flow] > 0) {
        boost.wake(now, FlowId::Stream(flow as u64), Class::default());
    }
    boost.run(now, context);
    std::mem::take(&mut context.sent)
}

/// Figure 7 of the paper, with its flows and links counted from 0.
#[test]
fn the_papers_worked_example() {
    let (now, mut context) = (Instant::now(), FakeContext::new(&[(50, 2), (50, 4)]));
    let sent = round(&mut *boost(now), now, &mut context, &[1, 2, 3]);
    let flows_on = |link| Vec::from_iter(sent.iter().filter(|one| one.1 == link).map(|one| one.0));
    assert_eq!(flows_on(0), [0, 2]);
    assert_eq!(flows_on(1), [1, 2, 1, 2]);
    let third = sent.iter().filter(|one| one.0 == 2);
    assert_eq!(Vec::from_iter(third.map(|one| one.1)), [0, 1, 1]);
}

#[test]
fn flows_follow_the_links_rates_every_100_ms_and_idle_ones_leave_after_a_second() {
    let (start, mut context) = (Instant::now(), FakeContext::new(&[(10, 30), (30, 30)]));
    let mut boost = boost(start);
    let mut on_first_link = |time, context: &mut FakeContext, backlogs: &[usize]| {
        let sent = round(&mut *boost, start + ms(time), context, backlogs);
        sent.iter().filter(|one| one.1 == 0).count()
    };
    assert_eq!(on_first_link(0, &mut context, &[1; 8]), 6);
    context.paths[1].window = 270 * SLOT;
    assert_eq!(on_first_link(99, &mut context, &[1; 8]), 6);
    assert_eq!(on_first_link(100, &mut context, &[1; 8]), 2);
    // The first four include both of the first link's flows, until the others no longer count.
    assert_eq!(on_first_link(1000, &mut context, &[1; 4]), 2);
    assert_eq!(on_first_link(1200, &mut context, &[1; 4]), 1);
}

#[test]
fn the_flow_that_has_sent_least_goes_first_but_long_flows_share() {
    let (now, mut context) = (Instant::now(), FakeContext::new(&[(10, 5000)]));
    let mut boost = boost(now);
    let mut of_second = |time, backlogs: &[usize], slots| {
        context.paths[0].window = slots * SLOT;
        let sent = round(&mut *boost, now + ms(time), &mut context, backlogs);
        sent.iter().filter(|one| one.0 == 1).count()
    };
    assert_eq!(of_second(0, &[5000, 0], 5000), 0);
    assert_eq!(of_second(100, &[5000, 5000], 1000), 1000);
    of_second(200, &[5000, 5000], 1000);
    assert_eq!(of_second(300, &[5000, 5000], 1000), 500);
}

#[test]
fn one_download_takes_both_links_and_goes_on_when_the_faster_dies() {
    let (mut sim, mut applications) = proxy(&[wan(6, 20), wan(4, 60)], 1);
    applications.connect(&mut sim, sending(0), sending(u64::MAX));
    let mut megabits = |sim: &mut Simulation, seconds: u64| {
        let before = applications.pairs[0].client.received;
        applications.run_until(sim, |_, _, time| time.as_secs() >= seconds);
        (applications.pairs[0].client.received - before) as f64 * 8e-6 / seconds as f64
    };
    megabits(&mut sim, 1);
    let both = megabits(&mut sim, 6);
    sim.network.wans[0].is_cut = true;
    let one = megabits(&mut sim, 4);
    assert!(both > 9.0 && one > 3.2, "{both} {one}");
}

/// The 95th percentile of a video's delay beside downloads, and how many of its packets are missing.
fn video(class: Class, megabits: f64, cuts_a_link: bool) -> (Duration, usize) {
    let bloated = |megabits, rtt| Wan {
        queue_bytes: 1_500_000,
        ..wan(megabits, rtt)
    };
    let (mut sim, mut applications) = proxy(&[bloated(4, 50), bloated(3, 60)], 2);
    for _ in 0..10 {
        applications.connect(&mut sim, sending(0), sending(u64::MAX));
    }
    applications.run_until(&mut sim, |_, _, time| time > ms(2000));
    sim.class = class;
    sim.send(Up, udp((CLIENT, 5000), (SERVER, 0), b"play"));
    let flow = &mut sim.offer(Down, &[megabits], ms(5000), |sim, time| {
        sim.network.wans[0].is_cut = cuts_a_link && time > ms(2000);
        applications.act(sim);
    })[0];
    flow.delays.sort();
    let missing = flow.sent as usize - flow.numbers.len();
    (flow.delays[flow.delays.len() * 95 / 100], missing)
}

#[test]
fn a_video_with_priority_passes_the_queue_and_a_replicated_one_loses_nothing() {
    let [plain, priority, _, both] = Class::ALL;
    let (ordinary, (quick, _)) = (video(plain, 3.0, false).0, video(priority, 3.0, false));
    assert!(
        video(priority, 1.0, false).0 < ms(120) && quick * 2 < ordinary,
        "{quick:?} {ordinary:?}"
    );
    let (delay, missing) = video(both, 1.0, true);
    assert!(delay < ms(120) && missing == 0, "{delay:?} {missing}");
}

#[test]
fn a_long_call_is_not_starved_by_an_overload_of_new_flows() {
    let (mut sim, mut applications) = proxy(&[wan(2, 50)], 3);
    let mut next = ms(0);
    let connection = &sim.offer(Down, &[0.08], ms(40_000), |sim, time| {
        if time >= next {
            next = time + ms(400);
            applications.connect(sim, sending(0), sending(120_000));
        }
        applications.act(sim);
    })[0];
    assert_eq!(connection.numbers.len(), connection.sent as usize);
}

#[test]
fn a_replicated_flood_leaves_room_on_the_slower_link() {
    for scheduler in [Scheduler::Boost, Scheduler::Htmt] {
        let mut sim = Simulation::new(scheduler, &[wan(4, 20), wan(3, 60)], 4);
        let mapped = sim.mapped();
        // The hub hears of the class only after the flow's first packet.
        sim.send(Down, udp((SERVER, 0), (mapped, 5000), b"early"));
        sim.class = Class::ALL[2];
        sim.send(Up, udp((CLIENT, 5000), (SERVER, 0), b"play"));
        sim.pass(ms(100));
        sim.take_delivered(Down);
        let flows = sim.offer(Down, &[8.0, 0.5, 0.5], ms(4000), |_, _| {});
        assert!(sim.report(Up).drops["duplicate"] > 100);
        for flow in &flows[1..] {
            let share = flow.numbers.len() as f64 / f64::from(flow.sent);
            assert!(share > 0.9, "{scheduler:?}");
        }
    }
}

#[test]
fn a_steady_flow_below_its_fair_share_does_not_wait_behind_short_flows() {
    let (mut sim, mut applications) = proxy(&[wan(12, 20), wan(8, 60)], 4);
    let mut opened = 0;
    let flow = &mut sim.offer(Down, &[1.0], ms(10_000), |sim, _| {
        // Ten clients fetch 200 kB back to back.
        let report = sim.router.peer.streams().report();
        if report.streams < 10 {
            applications.connect(sim, sending(0), sending(200_000));
            opened += 1;
        }
        applications.act(sim);
    })[0];
    flow.delays.sort();
    let delay = flow.delays[flow.delays.len() * 95 / 100];
    assert!(opened > 80 && delay < ms(100), "{opened} {delay:?}");
    assert!(flow.numbers.len() > flow.sent as usize * 98 / 100);
}

#[test]
fn a_steady_connection_catches_up_after_its_first_burst() {
    let (mut sim, mut applications) = proxy(&[wan(12, 20), wan(8, 60)], 4);
    applications.connect(&mut sim, sending(0), sending(u64::MAX));
    // A player fills its buffer, and then takes 1 Mbit/s.
    let written = |time: Duration| 400_000 + time.as_millis() as u64 / 100 * 12_500;
    let length = applications.run_until(&mut sim, |applications, sim, time| {
        if sim.router.peer.streams().report().streams < 11 {
            applications.connect(sim, sending(0), sending(200_000));
        }
        let limit = &mut applications.pairs[0].server.write_limit;
        if limit.replace(written(time)) != Some(written(time)) {
            applications.mark_all_ready(sim);
        }
        time >= ms(12_050)
    });
    let behind = written(length) - applications.pairs[0].client.received;
    assert!(
        behind <= 25_000 && applications.pairs.len() > 80,
        "{behind}"
    );
}
