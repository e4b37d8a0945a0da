//! Only pinned keys get in, and unauthenticated senders disturb no session.

use std::net::SocketAddr;

use super::network::{HUB, ms, received, wan};
use super::simulation::Direction::{Down, Up};
use super::simulation::{CLIENT, Simulation, key, policy, settings, udp};
use crate::hub::acceptor::MAX_PENDING;
use crate::transport::{Client, UdpSink};
use crate::{RouterSettings, Scheduler};

fn refusal(settings: RouterSettings) -> String {
    let mut sim = Simulation::unconnected(settings, &[wan(10, 20)], 1);
    sim.pass(ms(3000));
    assert_eq!(sim.report(Down).sessions, 0);
    let mut report = sim.report(Up);
    assert_eq!(report.sessions, 0);
    report.subtunnels.remove(0).reason.unwrap()
}

#[test]
fn each_end_refuses_a_key_that_is_not_pinned() {
    let right = settings(Scheduler::Htmt);
    let (key, hub_key) = (key(3), key(3).public());
    let mut unknown_router = right.clone();
    unknown_router.key = key;
    assert!(refusal(unknown_router).contains("[[hub.peer]]"));
    assert!(refusal(RouterSettings { hub_key, ..right }).contains("`hub_key`"));
}

#[test]
fn a_removed_peer_is_cut_off_and_stays_out() {
    let mut sim = Simulation::new(Scheduler::Htmt, &[wan(10, 20)], 2);
    (sim.hub).set_policy(sim.network.now, policy(&[]), &mut sim.network);
    sim.send(Up, udp((CLIENT, 1), ([192, 0, 2, 1], 2), b"?"));
    sim.pass(ms(3000));
    assert!(!sim.report(Up).up && sim.hub.delivered.is_empty());
}

#[test]
fn a_peer_reaches_neither_the_hub_nor_the_nat_pool() {
    let mut sim = Simulation::new(Scheduler::Htmt, &[wan(10, 20)], 3);
    for target in [
        [127, 0, 0, 1],
        [169, 254, 1, 1],
        [203, 0, 113, 10],
        sim.mapped(),
    ] {
        sim.send(Up, udp((CLIENT, 1), (target, 2), b"?"));
    }
    sim.pass(ms(100));
    assert!(sim.hub.delivered.is_empty());
    assert_eq!(sim.report(Down).drops["forbidden_destination"], 4);
}

#[derive(Default)]
struct Capture(Vec<Vec<u8>>);

impl UdpSink for Capture {
    fn send(&mut self, _: usize, _: &noq_proto::Transmit, packet: &[u8]) {
        self.0.push(packet.into());
    }
}

fn inject(sim: &mut Simulation, from: SocketAddr, packet: Vec<u8>) {
    let (now, network) = (sim.network.now, &mut sim.network);
    if let Some((key, errand)) = sim.gate.receive(now, received(from, &packet), network) {
        sim.hub.take(now, key, errand, network);
    }
}

/// Answers the hub's Retry and then falls silent, which makes the hub keep the most state.
fn begin_handshake(sim: &mut Simulation, outsider: &Client, from: SocketAddr) {
    let (now, seed) = (sim.now(), from.port().into());
    let mut connection = outsider.connect(now, HUB, (0, 1500), seed).unwrap();
    for now in [now, now + ms(50)] {
        let mut out = Capture::default();
        connection.transmit(now, &mut out);
        out.0
            .into_iter()
            .for_each(|packet| inject(sim, from, packet));
        for (_, packet) in sim.network.strays.drain(..).filter(|(to, _)| *to == from) {
            connection.on_packet(now, received(HUB, &packet));
        }
    }
}

#[test]
fn garbage_replays_and_handshakes_disturb_no_session_and_lock_no_router_out() {
    let mut sim = Simulation::new(Scheduler::Htmt, &[wan(10, 20), wan(10, 40)], 4);
    let outsider = Client::new(&key(9), key(1).public()).unwrap();
    let (mut random, mut next, mut most_pending) = (fastrand::Rng::with_seed(4), ms(0), 0);
    let mut flood = |sim: &mut Simulation, time| {
        if time < next {
            return;
        }
        next = time + ms(2);
        let from = ([192, 0, 2, random.u8(..)], random.u16(1..)).into();
        begin_handshake(sim, &outsider, from);
        let garbage = (0..random.usize(..1500)).map(|_| random.u8(..)).collect();
        inject(sim, from, garbage);
        let replay = random.choice(&sim.captured).unwrap().clone();
        inject(sim, replay.from, replay.packet.clone());
        inject(sim, from, replay.packet);
        most_pending = most_pending.max(sim.gate.acceptor.pending.len() as u64);
    };
    let flow = &sim.offer(Down, &[1.0], ms(500), &mut flood)[0];
    assert!(flow.numbers.iter().copied().eq(0..flow.sent));
    assert!(sim.hub.delivered.is_empty());
    assert_eq!(sim.report(Down).sessions, 1);

    sim.restart_router();
    let start = sim.now();
    while !sim.report(Up).up {
        assert!(sim.now() < start + ms(200));
        let time = sim.now() - start + ms(10_000);
        flood(&mut sim, time);
        sim.pass(ms(2));
    }
    assert_eq!(most_pending, MAX_PENDING as u64);
    sim.pass(ms(11_000));
    assert_eq!(sim.gate.acceptor.pending.len() as u64, 0);
}
