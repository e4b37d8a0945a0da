//! What one peer may take of a hub.

use std::time::Duration;

use super::network::{ms, wan};
use super::simulation::Direction::{Down, Up};
use super::simulation::{CLIENT, SERVER, Simulation, key, policy, udp};
use crate::{Class, PeerPolicy, Scheduler};

fn limited(scheduler: Scheduler, limit: impl FnOnce(&mut PeerPolicy)) -> Simulation {
    let mut sim = Simulation::new(scheduler, &[wan(20, 20), wan(20, 40)], 1);
    let mut policy = policy(&[key(2).public()]);
    limit(&mut policy.peers[0]);
    sim.hub.set_policy(sim.now(), policy, &mut sim.network);
    sim
}

#[test]
fn the_rate_holds_in_each_direction_and_a_thin_flow_keeps_its_share() {
    let time = Duration::from_secs(8);
    for dir in [Up, Down] {
        let flows = limited(Scheduler::Htmt, |peer| {
            peer.bytes_per_second = Some(500_000)
        })
        .offer(dir, &[10.0, 0.2], time, |_, _| {});
        let sum = flows[0].megabits(time) + flows[1].megabits(time);
        assert!((3.2..4.5).contains(&sum), "{dir:?}: {sum}");
        assert!(
            flows[1].megabits(time) > 0.15,
            "{dir:?}: {}",
            flows[1].megabits(time)
        );
    }
}

#[test]
fn past_its_limit_a_peer_keeps_its_flows_and_gets_new_ones_as_those_end() {
    let mut sim = limited(Scheduler::Htmt, |peer| peer.max_flows = 100);
    let send = |sim: &mut Simulation, ports: std::ops::Range<u16>| {
        ports.for_each(|port| sim.send(Up, udp((CLIENT, port), (SERVER, 9), b"")));
        sim.pass(ms(500));
        sim.take_delivered(Up).len()
    };
    assert_eq!(
        [1..101, 101..301, 1..301].map(|ports| send(&mut sim, ports)),
        [100, 0, 100]
    );
    assert_eq!(sim.report(Down).drops["flow_limit"], 400);
    sim.pass(ms(31_000));
    assert_eq!(send(&mut sim, 101..301), 100);
}

#[test]
fn no_scheduler_and_no_priority_gets_a_router_past_the_rate() {
    use Scheduler::*;
    let time = Duration::from_secs(4);
    for scheduler in [Htmt, Lowrtt, Otias, Afmt, RoundRobin, Boost, Stripe] {
        let mut sim = limited(scheduler, |peer| peer.bytes_per_second = Some(500_000));
        sim.class = Class::ALL[1];
        sim.send(Up, udp((CLIENT, 5000), (SERVER, 0), b"play"));
        sim.pass(ms(100));
        let rate = sim.offer(Down, &[20.0], time, |_, _| {})[0].megabits(time);
        assert!((3.0..5.5).contains(&rate), "{scheduler:?}: {rate}");
    }
}

#[test]
fn each_ping_counts_as_a_flow() {
    let mut sim = limited(Scheduler::Htmt, |peer| peer.max_flows = 100);
    for identifier in (0..150).chain(0..10) {
        let mut packet = Vec::new();
        let ping = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [203, 0, 113, 1], 64);
        (ping
            .icmpv4_echo_request(identifier, 0)
            .write(&mut packet, b""))
        .unwrap();
        sim.send(Up, packet);
    }
    sim.pass(ms(500));
    assert_eq!(sim.take_delivered(Up).len(), 110);
}
