//! Subtunnels through loss, death, rebinding and restarts.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use super::network::{Wan, ms, wan};
use super::simulation::Direction::{Down, Up};
use super::simulation::{CLIENT, Received, SERVER, Simulation, udp};
use crate::{Families, Scheduler, SubtunnelState};

fn two_links(seed: u64) -> Simulation {
    Simulation::new(Scheduler::Htmt, &[wan(10, 20), wan(10, 60)], seed)
}

#[track_caller]
fn assert_each_came_once(flow: &Received) {
    let mut numbers = flow.numbers.clone();
    numbers.sort_unstable();
    let (count, sent) = (numbers.len(), flow.sent);
    assert!(numbers.into_iter().eq(0..sent), "{count} of {sent}");
}

/// Pins when QUIC calls its controller: any slip in the pairing would miscount.
#[test]
fn every_datagram_is_known_as_delivered_or_lost() {
    for seed in 0..4 {
        let mut sim = Simulation::new(Scheduler::Htmt, &[wan(10, 20)], seed);
        let before = sim.report(Up).subtunnels[0].lost_packets;
        let lossy = |sim: &mut Simulation, time| {
            sim.network.wans[0].loss = if time < ms(2900) { 0.02 } else { 0.0 };
        };
        let flow = &sim.offer(Up, &[1.0], ms(3000), lossy)[0];
        let report = sim.report(Up);
        let missing = u64::from(flow.sent) - flow.numbers.len() as u64;
        assert!(missing > 0);
        assert_eq!(report.subtunnels[0].lost_packets - before, missing);
        assert_eq!(report.drops.values().sum::<u64>(), 0);
    }
}

#[test]
fn a_silent_death_loses_nothing_and_the_link_is_used_again_when_it_returns() {
    for (seed, dir) in [Up, Down].repeat(3).into_iter().enumerate() {
        let mut sim = two_links(seed as u64);
        let cut = |sim: &mut Simulation, time| {
            sim.network.wans[0].is_cut = time > ms(700 + 130 * seed as u64);
        };
        for flow in sim.offer(dir, &[1.0, 0.5], ms(5000), cut) {
            assert_each_came_once(&flow);
            assert!(flow.longest_gap < ms(300), "{:?}", flow.longest_gap);
        }
        assert_ne!(sim.report(dir).subtunnels[0].state, SubtunnelState::Up);
        sim.network.wans[0].is_cut = false;
        assert!(sim.await_subtunnels(2) < ms(3000));
        assert_eq!(sim.report(dir).sessions, 1);
    }
}

#[test]
fn loss_and_reordering_make_no_copies_and_end_no_subtunnel() {
    let rough = |rtt| Wan {
        loss: 0.03,
        jitter: ms(30),
        ..wan(10, rtt)
    };
    for seed in 0..6 {
        let mut sim = Simulation::new(Scheduler::Htmt, &[rough(20), rough(60)], seed);
        let remotes = |sim: &Simulation| {
            let subtunnels = sim.report(Down).subtunnels;
            subtunnels.iter().map(|one| one.remote).collect::<Vec<_>>()
        };
        let before = remotes(&sim);
        let flow = &sim.offer(Down, &[0.3], ms(10_000), |_, _| {})[0];
        let distinct: BTreeSet<_> = flow.numbers.iter().collect();
        assert_eq!(distinct.len(), flow.numbers.len());
        assert!(distinct.len() as f64 > 0.9 * f64::from(flow.sent));
        assert_eq!(remotes(&sim), before);
    }
}

#[test]
fn a_subtunnel_follows_a_nat_rebinding() {
    for dir in [Up, Down] {
        let mut sim = two_links(3);
        let port = |sim: &Simulation| sim.report(Down).subtunnels[0].remote.unwrap().port();
        let before = port(&sim);
        let rebind = |sim: &mut Simulation, time| {
            sim.network.wans[0].port_shift = (time > ms(1000)).into();
        };
        assert_each_came_once(&sim.offer(dir, &[1.0], ms(3000), rebind)[0]);
        sim.await_subtunnels(2);
        assert_eq!(port(&sim), before + 1);
    }
}

#[test]
fn links_come_go_and_change_their_address_without_a_loss() {
    let mut sim = two_links(4);
    let (both, mut moved) = (sim.links.clone(), sim.links.clone());
    moved[0].addresses = vec![Ipv4Addr::new(198, 19, 9, 9).into()];
    let change = |sim: &mut Simulation, time: std::time::Duration| {
        sim.links = match time.as_secs() {
            0 => both.clone(),
            1 | 3 => moved.clone(),
            2 => moved[..1].into(),
            _ => moved[1..].into(),
        };
        sim.apply_links();
    };
    assert_each_came_once(&sim.offer(Down, &[1.0], ms(5000), change)[0]);
    let at_hub = sim.report(Down);
    let states: Vec<_> = at_hub.subtunnels.iter().map(|one| one.state).collect();
    assert_eq!(states, [SubtunnelState::Down, SubtunnelState::Up]);
    assert_eq!(at_hub.sessions, 1);
}

#[test]
fn replies_find_their_way_after_a_restart_of_either_end() {
    for restart in [Simulation::restart_hub, Simulation::restart_router] {
        let mut sim = two_links(5);
        let mapped = sim.mapped();
        restart(&mut sim);
        assert!(sim.await_subtunnels(2) < ms(2500));
        sim.pass(ms(500));
        sim.send(Down, udp((SERVER, 9), (mapped, 9), b"still there"));
        sim.pass(ms(100));
        let expected = udp((SERVER, 9), (CLIENT, 9), b"still there");
        assert_eq!(sim.take_delivered(Down), [expected]);
    }
}

#[test]
fn the_bond_is_withdrawn_while_all_links_are_dead() {
    let mut sim = two_links(6);
    let mut cut_for = |is_cut, time| {
        (sim.network.wans.iter_mut()).for_each(|wan| wan.is_cut = is_cut);
        sim.pass(ms(time));
        let is_offered = sim.router.families(sim.now()) != Families::default();
        (is_offered, sim.report(Up).sessions)
    };
    assert_eq!(cut_for(true, 1500), (true, 1));
    assert_eq!(cut_for(true, 20_000), (false, 1));
    assert_eq!(cut_for(false, 4000), (true, 1));
    assert_eq!(cut_for(true, 200_000), (false, 1));
    assert_eq!(cut_for(false, 12_000), (true, 2));
}

#[test]
fn a_standby_link_carries_traffic_only_while_the_other_is_dead() {
    let mut sim = two_links(7);
    sim.links[0].rank = 1;
    sim.apply_links();
    sim.pass(ms(500));
    let sent = |sim: &Simulation| sim.report(Down).subtunnels[0].sent_bytes;
    let before = sent(&sim);
    sim.offer(Down, &[15.0], ms(2000), |_, _| {});
    assert!(sent(&sim) - before < 500);
    let cut = |sim: &mut Simulation, time| sim.network.wans[1].is_cut = time > ms(500);
    assert_each_came_once(&sim.offer(Down, &[1.0], ms(2000), cut)[0]);
}

#[test]
fn large_packets_pass_a_path_whose_mtu_is_small_or_shrinks() {
    let mut sim = Simulation::new(Scheduler::Htmt, &[wan(10, 20)], 8);
    for (largest, mtu) in [(1472, 1431), (1300, 1259), (1200, 1159)] {
        sim.network.wans[0].largest_packet = largest;
        sim.offer(Up, &[1.0], ms(12_000), |_, _| {});
        assert_eq!(sim.report(Up).subtunnels[0].mtu, mtu);
        let packets =
            [10, 1252, 1472, 8972].map(|size| udp((CLIENT, 1), (SERVER, 2), &vec![7; size]));
        packets
            .iter()
            .for_each(|packet| sim.send(Up, packet.clone()));
        sim.pass(ms(500));
        let sizes: Vec<_> = sim.take_delivered(Up).iter().map(Vec::len).collect();
        assert_eq!(sizes, packets.map(|packet| packet.len()));
    }
}

#[test]
fn a_late_hello_does_not_undo_the_next_session() {
    for rtt in (100..300).step_by(10) {
        let mut sim = Simulation::new(Scheduler::Htmt, &[wan(10, 10), wan(10, rtt)], rtt);
        sim.restart_hub();
        sim.pass(ms(6000));
        let report = sim.report(Up);
        assert_eq!(report.sessions, 2, "{rtt}");
        assert!((report.subtunnels.iter()).all(|one| one.state == SubtunnelState::Up));
    }
}
