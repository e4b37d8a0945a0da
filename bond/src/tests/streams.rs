//! Proxy mode's streams, under whatever the links do.

use std::time::Duration;

use fastrand::Rng;

use super::applications::{Application, Applications, Pair, listening, sending};
use super::network::{Wan, ms, wan};
use super::simulation::Direction::{Down, Up};
use super::simulation::{Simulation, settings};
use crate::Scheduler::{Boost, Htmt, Otias};
use crate::frame::{Frame, Message};
use crate::streams::PumpStatus;
use crate::streams::credit::{Charge, MIN_CREDIT, SESSION_CREDIT, STREAM_CREDIT, limit};
use crate::{MAX_STREAMS, Mode, RouterSettings, Scheduler};

fn proxy_with(scheduler: Scheduler, wans: &[Wan], seed: u64) -> (Simulation, Applications) {
    let settings = RouterSettings {
        mode: Mode::Proxy,
        ..settings(scheduler)
    };
    let mut sim = Simulation::unconnected(settings, wans, seed).connected();
    let mut applications = Applications::default();
    applications.act(&mut sim);
    (sim, applications)
}

pub fn proxy(wans: &[Wan], seed: u64) -> (Simulation, Applications) {
    proxy_with(Boost, wans, seed)
}

#[track_caller]
fn assert_whole(Pair { client, server, .. }: &Pair) {
    for (reader, writer) in [(client, server), (server, client)] {
        assert_eq!(reader.received, writer.length);
        assert!(reader.saw_end.is_some() && reader.closed == Some(PumpStatus::Finished));
    }
}

/// Two or three links of any kind, and some connections that send both ways.
fn random_site(random: &mut Rng) -> (Simulation, Applications) {
    let wans: Vec<_> = (0..random.usize(2..=3))
        .map(|_| Wan {
            loss: random.choice([0.0, 0.005, 0.04]).unwrap(),
            jitter: ms(random.choice([0, 3, 20]).unwrap()),
            queue_bytes: random.usize(10_000..300_000),
            largest_packet: random.choice([1472, 1300]).unwrap(),
            ..wan(random.u32(1..6), random.u64(5..150))
        })
        .collect();
    let schedulers = [Boost, Boost, Htmt, Otias];
    let (mut sim, mut applications) =
        proxy_with(random.choice(schedulers).unwrap(), &wans, random.u64(..));
    for _ in 0..random.usize(1..6) {
        let mut length = || random.choice([0, 1, 5000, 100_000, 400_000]).unwrap();
        let (client, mut server) = (sending(length()), sending(length()));
        server.listens_first = random.bool();
        applications.connect(&mut sim, client, server);
    }
    (sim, applications)
}

/// Now and then a link dies, returns, is rebound or changes its MTU. Often all are dead at once.
fn disrupt(mut random: Rng) -> impl FnMut(&mut Simulation, Duration) {
    let mut next = ms(random.u64(..500));
    move |sim, time| {
        if time >= next {
            next = time + ms(random.u64(..1500));
            let wans = &mut sim.network.wans;
            let one = random.usize(..wans.len());
            match random.u8(..8) {
                0 => wans[one].port_shift += 1,
                1 => wans[one].largest_packet = random.usize(1200..=1472),
                2 => wans.iter_mut().for_each(|wan| wan.is_cut = true),
                3 | 4 => wans[one].is_cut = true,
                _ => wans[one].is_cut = false,
            }
        }
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SYNRACE_SEEDS").map_or(20, |count| count.parse().unwrap())
}

#[test]
fn every_byte_arrives_through_loss_reordering_and_dying_links() {
    let mut resent = 0;
    for seed in seeds() {
        eprintln!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let ((mut sim, mut applications), mut disrupt) =
            (random_site(&mut random), disrupt(random));
        applications.run_until(&mut sim, |applications, sim, time| {
            disrupt(sim, time);
            applications.are_closed()
        });
        applications.pairs.iter().for_each(assert_whole);
        for report in [Up, Down].map(|dir| sim.report(dir)) {
            let left = (report.proxy.streams, report.proxy.buffered_bytes);
            assert_eq!(
                (report.sessions, left, report.drops["unexpected_frame"]),
                (1, (0, 0), 0)
            );
            resent += report.proxy.resent_bytes;
        }
    }
    assert!(resent > 0);
}

#[test]
fn a_lost_session_ends_in_resets_and_never_in_a_short_stream() {
    let mut broken = 0;
    for seed in seeds() {
        eprintln!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let (mut sim, mut applications) = random_site(&mut random);
        let moment = ms(random.u64(..1500));
        applications.run_until(&mut sim, |_, _, time| time >= moment);
        match seed % 3 {
            0 => sim.restart_hub(),
            1 => sim.restart_router(),
            _ => (sim.network.wans.iter_mut()).for_each(|wan| wan.is_cut = true),
        }
        if seed % 3 < 2 {
            applications.lose(seed % 3 == 0);
        }
        applications.run(&mut sim);
        for Pair { client, server, .. } in &applications.pairs {
            for (reader, writer) in [(client, server), (server, client)] {
                assert!(reader.saw_end.is_none() || reader.received == writer.length);
                assert!(reader.saw_end.is_some() || reader.closed != Some(PumpStatus::Finished));
                broken += usize::from(reader.closed == Some(PumpStatus::Broken));
            }
        }
    }
    assert!(broken > 10);
}

#[test]
fn opening_takes_the_one_round_trip_that_tcp_would() {
    let (mut sim, mut applications) = proxy(&[wan(10, 100)], 1);
    let start = sim.now();
    applications.connect(&mut sim, sending(100), listening(1000));
    applications.run(&mut sim);
    let Pair { client, opened, .. } = &applications.pairs[0];
    assert!(opened.unwrap() - start < ms(105));
    assert!(client.saw_end.unwrap() - start < ms(210));
}

#[test]
fn a_reset_follows_the_bytes_that_came_before_it() {
    let (mut sim, mut applications) = proxy(&[wan(10, 20), wan(10, 90)], 2);
    let resetting = Application {
        resets: true,
        ..sending(50_000)
    };
    let endless = sending(u64::MAX);
    applications.connect(&mut sim, resetting.clone(), endless.clone());
    applications.connect(&mut sim, endless, resetting);
    applications.run(&mut sim);
    for reader in [&applications.pairs[0].server, &applications.pairs[1].client] {
        let seen = (reader.received, reader.saw_end, reader.closed);
        assert_eq!(seen, (50_000, None, Some(PumpStatus::Broken)));
    }
}

#[test]
fn readers_that_stop_hold_bounded_memory_and_block_no_one() {
    let (mut sim, mut applications) = proxy(&[wan(1000, 10)], 3);
    let stopping = |after| Application {
        read_limit: Some(after),
        ..sending(0)
    };
    applications.connect(&mut sim, stopping(1 << 20), sending(6 << 20));
    applications.run_until(&mut sim, |_, _, time| time > ms(1000));
    assert_eq!(sim.report(Up).proxy.buffered_bytes, STREAM_CREDIT);
    for _ in 0..100 {
        applications.connect(&mut sim, stopping(0), sending(200_000));
    }
    applications.run_until(&mut sim, |_, _, time| time > ms(1000));
    assert!(sim.report(Up).proxy.buffered_bytes < SESSION_CREDIT / 4);

    applications.connect(&mut sim, sending(0), sending(2 << 20));
    let time = applications.run_until(&mut sim, |all, _, _| all.pairs[101].client.closed.is_some());
    assert!(time < ms(300), "{time:?}");
    (applications.pairs.iter_mut()).for_each(|pair| pair.client.read_limit = None);
    applications.mark_all_ready(&mut sim);
    applications.run(&mut sim);
    applications.pairs.iter().for_each(assert_whole);
}

#[test]
fn however_many_readers_stop_the_session_keeps_its_bound_and_room_for_one_that_reads() {
    let stop = |count, consumed, held| {
        (0..count).fold(held, |others, _| {
            others + Charge::of(limit(consumed, others))
        })
    };
    let (young, old, none) = (200_000, 1 << 20, Charge::default());
    let paused_downloads = stop(100, old, none);
    assert!(limit(0, paused_downloads) > 64 << 10);
    let never_read = stop(MAX_STREAMS, young, none);
    assert_eq!(limit(0, never_read), MIN_CREDIT);
    assert!(limit(old, never_read) > 2 << 20);
    for (first, then) in [(young, old), (old, young)] {
        assert!(stop(MAX_STREAMS, then, stop(MAX_STREAMS, first, none)).bytes < SESSION_CREDIT);
    }
}

#[test]
fn a_loss_delays_only_its_own_stream() {
    let (mut sim, mut applications) = proxy(&[wan(10, 200)], 4);

    applications.connect(&mut sim, listening(0), sending(1000));
    applications.run_until(&mut sim, |all, _, _| all.pairs[0].opened.is_some());
    let start = sim.now();
    applications.connect(&mut sim, listening(0), sending(1000));
    // The second stream's answer is lost, and the third's follows it.
    applications.run_until(&mut sim, |_, sim, time| {
        sim.network.wans[0].is_cut = time > ms(90);
        time > ms(50)
    });
    applications.connect(&mut sim, listening(0), sending(1000));
    applications.run_until(&mut sim, |all, sim, time| {
        sim.network.wans[0].is_cut = (ms(20)..ms(70)).contains(&time);
        all.are_closed()
    });
    let [second, third] = [1, 2].map(|index| applications.pairs[index].client.saw_end.unwrap());
    assert!(third - start < ms(300) && second > third + ms(100));
}

#[test]
fn past_the_limit_a_stream_is_refused_at_once() {
    let (mut sim, mut applications) = proxy(&[wan(10, 20)], 5);
    let mut connect = || applications.connect(&mut sim, sending(0), sending(0));
    assert!((0..MAX_STREAMS).all(|_| connect()));
    assert!(!connect());
    assert_eq!(sim.report(Up).proxy.streams_refused, 1);
}

#[test]
fn a_peer_that_ignores_its_credit_loses_the_stream() {
    let (mut sim, mut applications) = proxy(&[wan(10, 20)], 6);
    applications.connect(&mut sim, listening(0), listening(0));
    applications.run_until(&mut sim, |all, _, _| all.pairs[0].opened.is_some());
    let (offset, bytes) = (STREAM_CREDIT, "x".into());
    (sim.router.peer.session).send_control(Frame::Stream(0, Message::Chunk { offset, bytes }));
    applications.run(&mut sim);
    let server = &applications.pairs[0].server;
    assert_eq!(server.closed, Some(PumpStatus::Broken));
    assert_eq!(sim.report(Down).drops["unexpected_frame"], 1);
}

#[test]
fn a_whole_answer_arrives_even_if_its_server_has_left_before_the_client_stops_talking() {
    let (mut sim, mut applications) = proxy(&[wan(10, 20)], 7);
    let server = Application {
        has_left: true,
        ..sending(1 << 20)
    };
    applications.connect(&mut sim, sending(u64::MAX), server);
    applications.run(&mut sim);
    let client = &applications.pairs[0].client;
    assert!(client.received == 1 << 20 && client.saw_end.is_some());
    assert_eq!(client.closed, Some(PumpStatus::Broken));
}

#[test]
fn a_client_that_only_talks_to_a_server_that_has_left_is_held_up_and_then_reset() {
    let (mut sim, mut applications) = proxy(&[wan(10, 20)], 8);
    let client = Application {
        read_limit: Some(0),
        ..sending(u64::MAX)
    };
    let server = Application {
        has_left: true,
        ..sending(1000)
    };
    applications.connect(&mut sim, client, server);
    assert!(applications.run(&mut sim) < ms(6000));
    let client = &applications.pairs[0].client;
    assert!(client.sent <= 128 << 10 && client.saw_end.is_none());
    assert_eq!(client.closed, Some(PumpStatus::Broken));
}
