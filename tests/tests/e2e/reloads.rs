//! A reload, a restart and an upgrade lose no flow and no packet.

use std::net::{IpAddr, UdpSocket};
use std::thread::sleep;

use nix::sys::signal::Signal;
use serde_json::Value;
use synrace_lab::addresses::client;
use synrace_lab::{Agent, Call, Connection, Family, Link, Repeating, Site, ms, wait_until};

use crate::pinned::*;
use crate::snapshot::Snapshot;
use crate::support::{fast_path_packets, offload, retransmissions};

const LAYOUT: &str = "pinned /sys/fs/bpf/synrace/layout";

/// One segment at a time, so that only a loss can cause a retransmission.
fn keep_talking(connection: Connection) -> Repeating {
    Repeating::start(move |_| {
        connection.exchange(1000);
        sleep(ms(5));
    })
}

fn lose_nothing(fast_path: &str) {
    let config = |max_flows: u32, links: u8| {
        let wan = |number| format!("[[wan]]\ninterface = 'wan{number}'\n");
        let wans: String = (1..=links).map(wan).collect();
        with_rules(&format!(
            "fast_path = '{fast_path}'\nmax_flows = {max_flows}\n{wans}"
        ))
    };
    let links = [(); 3].map(|()| Link::xdp_ready_veth());
    let lab = Site::with_links(links)
        .xdp_ready_lan()
        .usual_firewall()
        .build();
    lab.retransmit_only_what_is_lost();
    let mut agent = lab.start_agent_with_config(&config(5000, 2));
    let [busy, idle] = [(); 2].map(|()| [1, 2].map(|wan| connections_on(&lab, wan)));
    if fast_path != "off" {
        (busy.iter().flatten().chain(&idle[1])).for_each(|tcp| offload(&agent, tcp));
    }
    let before = retransmissions(&lab);
    let calls = [1, 2].map(|wan| calls_on(&lab, wan));
    let mut traffic: Vec<_> = busy.into_iter().flatten().map(keep_talking).collect();
    // A change may also catch a connection in its handshake.
    traffic.extend(servers(1).map(|server| lab.keep_connecting(server, 1000)));

    agent.order("reload");
    lab.write_config(&config(5000, 3));
    agent.signal(Signal::SIGHUP);
    agent.await_state(3, "up");
    reload(&lab, &agent, &config(20_000, 2));
    let status = agent.status();
    assert_eq!((status.max_flows, status.links.len()), (20_000, 2));
    assert!(agent.log().contains("into a table for 20000"));

    assert!(agent.terminate().success());
    let upgrade = "/run/synrace-next";
    lab.router.copy_synrace_to(upgrade);
    let flags = format!("--lan lan --config {}", lab.write_config(&config(4000, 2)));
    agent = Agent::start_binary(upgrade.as_ref(), &lab.router, &flags);
    assert_eq!(agent.status().max_flows, 4000);

    for (wan, two) in (1..).zip(calls) {
        await_calls_on(&lab, &two, wan);
        assert_routes(&lab, &two, &[wan]);
        two.into_iter().for_each(Call::assert_nothing_lost);
    }
    assert!(traffic.iter_mut().all(|stream| stream.finish() > 0));
    idle.iter().flatten().for_each(|tcp| tcp.exchange(1000));
    assert_eq!(retransmissions(&lab), before);

    // Only the flows of a link that is taken away notice it.
    let calls = calls_on(&lab, 2);
    let one_link =
        format!("fast_path = '{fast_path}'\nmax_flows = 4000\n[[wan]]\ninterface = 'wan1'");
    lab.hold_back_strays_of(2);
    reload(&lab, &agent, &one_link);
    await_calls_on(&lab, &calls, 1);
    idle[1].iter().for_each(assert_reset);
    idle[0].iter().for_each(|tcp| tcp.exchange(1000));
}

#[test]
fn with_xdp() {
    lose_nothing("xdp");
}

#[test]
fn with_tc() {
    lose_nothing("tc");
}

#[test]
fn with_no_fast_path() {
    lose_nothing("off");
}

#[test]
fn the_cache_follows_max_flows() {
    let lab = veth_site().build();
    let config = |max_flows: u32| format!("max_flows = {max_flows}");
    let slots = || {
        let map = (lab.router).run("bpftool --json map show pinned /sys/fs/bpf/synrace/flow_cache");
        serde_json::from_str::<Value>(&map).unwrap()["max_entries"]
            .as_u64()
            .unwrap()
    };
    let agent = lab.start_agent_with_config(&config(1000));
    let (at_start, open) = (slots(), connections(&lab, 1));
    for (max_flows, expected) in [
        (100_000, at_start * 16..=u64::MAX),
        (1000, at_start..=at_start),
    ] {
        reload(&lab, &agent, &config(max_flows));
        assert!(expected.contains(&slots()), "{} for {max_flows}", slots());
        let before = fast_path_packets(&agent);
        open.iter().for_each(|tcp| tcp.exchange(100_000));
        assert!(fast_path_packets(&agent) > before);
    }
}

/// The source that the router picks tells which table led to `destination`. Nothing is sent.
fn source_for(destination: IpAddr) -> IpAddr {
    let socket = UdpSocket::bind((Family::of(destination).any(), 0)).unwrap();
    socket.connect((destination, 9)).unwrap();
    socket.local_addr().unwrap().ip()
}

#[test]
fn no_route_changes_while_the_policy_rules_are_replaced() {
    // The first rules are exceptions to the next, and the last one changes at every reload.
    let config = |port: u16| {
        let mut text = String::new();
        for (destinations, via) in [
            (["203.0.113.1/32", "2001:db8:ffff::1/128"], "['wan2']"),
            (["203.0.113.0/30", "2001:db8:ffff::/126"], "'bypass'"),
        ] {
            for destination in destinations {
                text += &format!("[[rule]]\ndestination = '{destination}'\nvia = {via}\n");
            }
        }
        text + &format!("[[rule]]\nprotocol = 'tcp'\nport = {port}\nvia = 'bypass'")
    };
    let lab = veth_site().build();
    lab.write_config("");
    let before = Snapshot::of(&lab.router);
    let mut agent = lab.start_agent_with_config(&config(1000));
    let on_lan = Family::BOTH.map(|family| client(family, 1));
    let destinations = [on_lan, servers(1), servers(2), servers(4)].concat();
    let sources = move || Vec::from_iter(destinations.iter().copied().map(source_for));
    let usual = lab.router.enter(&sources);
    let [_, _, steered, _, bypassed, _, by_default, _] = usual[..] else {
        panic!("{usual:?}");
    };
    assert_eq!(bypassed, lab.wan(1).address(Family::V4));
    assert!(steered == by_default && steered != bypassed);

    let router = lab.router.clone();
    let mut lookups = Repeating::start(move |_| {
        router.enter(|| (0..100).for_each(|_| assert_eq!(sources(), usual)));
    });
    (1001..1030).for_each(|port| reload(&lab, &agent, &config(port)));
    assert!(lookups.finish() > 0);

    agent.down();
    before.assert_unchanged(&lab.router, "down");
}

#[test]
fn a_bad_file_or_an_unknown_layout_leaves_everything_running() {
    let lab = veth_site().build();
    let mut agent = lab.start_agent_with_config(&with_rules(""));
    let (calls, old) = (calls_on(&lab, 2), connections_on(&lab, 2));
    for (bad, complaint) in [
        ("\nmax_flow = 5", "line 2"),
        ("[[wan]]\ninterface = 'wan9'", "wan9"),
        ("[[rule]]\nvia = ['wan9']", "wan9"),
        ("metrics = '192.0.2.1:9747'", "cannot serve metrics"),
    ] {
        lab.write_config(bad);
        let outcome = lab.router.synrace("reload");
        assert!(
            !outcome.succeeded() && outcome.stderr.contains(complaint),
            "{outcome:?}"
        );
        connections_on(&lab, 2);
    }
    let complaints = |agent: &Agent| agent.log().matches("configuration stays").count();
    let before = complaints(&agent);
    agent.signal(Signal::SIGHUP);
    wait_until("the log to tell", || complaints(&agent) > before);
    assert!(agent.metric("synrace_max_flows") > 0.0);

    agent.kill();
    (lab.router).run(&format!(
        "bpftool map update {LAYOUT} key 0 0 0 0 value 99 0 0 99"
    ));
    let outcome = lab.router.synrace("run --lan lan");
    assert!(
        !outcome.succeeded() && outcome.stderr.contains("have layout"),
        "{outcome:?}"
    );
    connections_on(&lab, 2);
    old.iter().for_each(|tcp| tcp.exchange(50_000));
    calls.into_iter().for_each(Call::assert_nothing_lost);
}
