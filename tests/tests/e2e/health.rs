//! How links are judged, and who is asked.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use synrace_lab::emulator::Direction;
use synrace_lab::{Agent, Capture, Family, Lab, ms, wait_until};

use crate::pinned::*;
use crate::support::UDP_BY_ROUTE;

#[test]
fn a_flapping_link_has_to_prove_itself_for_longer() {
    let lab = emulated_site().build();
    let agent = lab.start_agent_with_config(&with_rules(""));
    for fall in 1..=3 {
        agent.await_state(1, "up");
        let calls = calls_on(&lab, 1);
        lab.wan(1).cut();
        await_calls_on(&lab, &calls, 2);
        if fall < 3 {
            lab.wan(1).mend();
        }
    }
    assert_eq!(agent.status().link(1).reason.as_deref(), Some("flapping"));
    let mended_at = Instant::now();
    lab.wan(1).mend();
    // It is the faster link, and would win these races.
    assert_eq!(connections(&lab, 3).map(|tcp| tcp.wan), [2, 2]);
    agent.await_state(1, "up");
    assert!(mended_at.elapsed() >= Duration::from_secs(6));
    connections_on(&lab, 1);
}

#[track_caller]
fn await_degraded(agent: &Agent, reason: &str) {
    wait_until(reason, || {
        let status = agent.status();
        let link = status.link(1);
        [&link.ipv4, &link.ipv6]
            .iter()
            .all(|family| family.state == "degraded" && family.reason.as_deref() == Some(reason))
    });
}

#[test]
fn a_link_past_a_limit_loses_its_calls_and_keeps_its_connections() {
    let lab = emulated_site().build();
    let config = |limit| with_rules(&format!("[health]\ngrace_seconds = 1\n{limit}"));
    let agent = lab.start_agent_with_config(&config("max_delay_ms = 50"));
    let (calls, kept) = (calls_on(&lab, 1), connections_on(&lab, 1));
    lab.wan(1).change(|conditions| conditions.delay = ms(32));
    await_degraded(&agent, "delay is over the limit");
    await_calls_on(&lab, &calls, 2);
    assert_eq!(connections(&lab, 1).map(|tcp| tcp.wan), [2, 2]);
    lab.wan(1).change(|conditions| conditions.delay = ms(5));
    agent.await_state(1, "up");
    assert_routes(&lab, &calls, &[1, 2]);
    kept.iter().for_each(|tcp| tcp.exchange(1000));

    reload(&lab, &agent, &config("max_loss_percent = 2"));
    let calls = calls_on(&lab, 1);
    (lab.wan(1)).change_one_way(Direction::Up, |conditions| conditions.loss = 0.25);
    await_degraded(&agent, "loss is over the limit");
    await_calls_on(&lab, &calls, 2);
}

/// Where the router sent packets to, beyond its gateways.
fn contacted(lab: &Lab, captures: &mut [Capture; 2], only_probes: bool) -> BTreeSet<IpAddr> {
    let mut hosts = BTreeSet::new();
    for (capture, wan) in captures.iter_mut().zip(&lab.wans) {
        for packet in capture.with_probes() {
            let (from, to) = (packet.source.ip(), packet.destination.ip());
            let family = Family::of(from);
            let is_local = match to {
                IpAddr::V6(v6) if v6.is_unicast_link_local() => true,
                _ => to.is_multicast() || to == wan.gateway(family),
            };
            if from == wan.address(family) && !is_local && (packet.is_probe || !only_probes) {
                hosts.insert(to);
            }
        }
    }
    hosts
}

#[test]
fn only_hosts_that_were_named_or_in_use_are_contacted() {
    let lab = emulated_site().build();
    let capture = || [1, 2].map(|wan| lab.wan(wan).capture());
    let mut captures = capture();
    let confine =
        |ip| format!("[[rule]]\ndestination = '{ip}'\nvia = ['wan2']\nfallback = 'drop'\n");
    let agent = lab.start_agent_with_config(&with_rules(&servers(4).map(confine).concat()));
    assert_eq!(contacted(&lab, &mut captures, false), BTreeSet::new());
    await_calls_on(&lab, &servers(4).map(|server| lab.call(server)), 2);
    let calls = calls_on(&lab, 1);
    lab.wan(1).cut();
    await_calls_on(&lab, &calls, 2);
    lab.wan(1).mend();
    agent.await_state(1, "up");
    let in_use = [servers(1), servers(4)].into_iter().flatten().collect();
    assert_eq!(contacted(&lab, &mut captures, false), in_use);
    assert_eq!(contacted(&lab, &mut captures, true), servers(1).into());
    assert!(agent.status().link(1).probes_sent > 0);

    let [v4, v6] = servers(3);
    let named = format!("[health]\nprobe_destinations = false\ntargets = ['{v4}', '{v6}']");
    reload(&lab, &agent, &with_rules(&named));
    // What was sent before the reload has passed once this returns.
    await_calls_on(&lab, &calls, 2);
    let mut captures = capture();
    lab.wan(2).cut();
    await_calls_on(&lab, &calls, 1);
    assert_eq!(contacted(&lab, &mut captures, true), servers(3).into());
}

#[test]
fn dead_destinations_condemn_no_link() {
    let lab = emulated_site().build();
    let agent = lab.start_agent_with_config(UDP_BY_ROUTE);
    // Nothing is running on the links afterwards, so that only probes can speak for them.
    drop(calls_on(&lab, 1));
    let (dead_everywhere, dead_on_wan1) = (servers(3), servers(4));
    let doomed = dead_everywhere.map(|server| lab.call(server));
    await_calls_on(&lab, &doomed, 1);
    for (wans, addresses) in [(&[1, 2][..], dead_everywhere), (&[1], dead_on_wan1)] {
        for (&wan, address) in wans.iter().flat_map(|wan| addresses.map(|ip| (wan, ip))) {
            let selector = format!("{} daddr {address}", Family::of(address).nft());
            block(&lab, wan, &selector);
        }
    }
    let _unanswered = dead_on_wan1.map(|server| lab.call(server));
    let started = Instant::now();
    // Longer than the slowest verdict takes.
    while started.elapsed() < Duration::from_secs(3) {
        assert_eq!(connections(&lab, 4).map(|tcp| tcp.wan), [2, 2]);
    }
    assert!(agent.status().link(1).probes_sent > 0);
    assert!(
        !agent.log().contains("nothing answers"),
        "a link was condemned"
    );
}
