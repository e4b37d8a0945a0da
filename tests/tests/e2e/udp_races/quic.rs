//! What real servers make of one connection ID from two addresses.

use std::thread;

use nix::sys::signal::Signal;
use synrace_lab::addresses::server;
use synrace_lab::{Agent, Family, Lab, Link, Site, ms, wait_until};

use super::quic_programs::{Client, Kind, Server};
use super::{drops, filter_at_isp, races, unwanted_datagrams, wins};
use crate::support::{FAST, favour, slow_and_fast};

const EVERY_FLOW_RACES: &str = "race_quic = true\naffinity = 'flow'";
const REQUEST: &str = "[:path: /file]";

#[track_caller]
fn fetch(lab: &Lab, family: Family) {
    Client::new(lab.client()).assert_fetches(server(family), "");
}

/// Returns the client's log.
#[track_caller]
fn fetch_with_long_hello(lab: &Lab, family: Family) -> String {
    let client = Client::with_long_hello(lab.client());
    let log = client.assert_fetches(server(family), "--disable-early-data");
    assert!(log.contains("frm tx 1 Initial CRYPTO"), "{log}");
    log
}

fn links_of_udp_flows(agent: &Agent) -> Vec<String> {
    let flows = agent.flows().into_iter();
    (flows
        .filter(|flow| flow.protocol == "udp")
        .map(|flow| flow.wan))
    .collect()
}

/// Has a link reach another server under the same address, as with anycast.
fn start_second_server(lab: &Lab, wan: u8) -> Server {
    lab.server.nft(&format!(
        "table inet anycast {{
            chain prerouting {{ type nat hook prerouting priority dstnat; iifname isp{wan} udp dport 443 dnat to :4433; }}
        }}"
    ));
    Server::start(&lab.server, Kind::Ngtcp2, 4433)
}

#[test]
fn the_quicker_link_keeps_the_flow() {
    for kind in [Kind::Ngtcp2, Kind::QuicGo] {
        let lab = slow_and_fast().usual_firewall().build();
        let _server = Server::start(&lab.server, kind, 443);
        let agent = lab.start_agent_with_config(EVERY_FLOW_RACES);
        let mut loser = lab.wan(1).capture();
        for family in Family::BOTH {
            fetch(&lab, family);
            fetch_with_long_hello(&lab, family);
        }
        wait_until("the loser's copies", || {
            loser.count(|packet| packet.destination.port() == 443) >= 6
        });
        assert_eq!((races(&agent, "quic"), wins(&agent, "quic")), (4, [0, 4]));
        assert_eq!(links_of_udp_flows(&agent), ["wan2"; 4], "{kind:?}");
        assert_eq!(unwanted_datagrams(&lab.router), 0);
        let status = agent.status();
        assert_eq!((status.races, &*status.link(1).state), (0, "up"));
    }
}

#[test]
fn a_client_hello_that_arrives_from_two_addresses_is_completed() {
    for kind in [Kind::Ngtcp2, Kind::QuicGo] {
        let lab = slow_and_fast().build();
        let _server = Server::start(&lab.server, kind, 443);
        let agent = lab.start_agent_with_config(EVERY_FLOW_RACES);
        for family in Family::BOTH {
            for lost_part in [0, 1] {
                let verdict = format!("numgen inc mod 1000000 {lost_part} drop");
                filter_at_isp(&lab.wan(2).isp, "customer", &verdict);
                fetch_with_long_hello(&lab, family);
            }
        }
        assert_eq!(wins(&agent, "quic"), [0, 4], "{kind:?}");
    }
}

#[test]
fn a_retry_wins_like_any_answer_and_its_token_holds() {
    let lab = slow_and_fast().usual_firewall().build();
    let _server = Server::start(&lab.server, Kind::Ngtcp2WithRetry, 443);
    let agent = lab.start_agent_with_config(EVERY_FLOW_RACES);
    for family in Family::BOTH {
        let log = fetch_with_long_hello(&lab, family);
        assert!(log.contains("type=Retry"), "{log}");
    }
    wait_until("the loser's Retry", || drops(&agent, "lost_race") >= 2);
    assert_eq!(wins(&agent, "quic"), [0, 2]);
    assert_eq!(unwanted_datagrams(&lab.router), 0);
}

#[test]
fn a_second_servers_answer_is_dropped() {
    let lab = slow_and_fast().build();
    let _winner = Server::start(&lab.server, Kind::Ngtcp2, 443);
    let mut loser = start_second_server(&lab, 1);
    let agent = lab.start_agent_with_config(EVERY_FLOW_RACES);
    for family in Family::BOTH {
        let mut capture = lab.wan(1).capture();
        // Two processes need not answer in the order in which they were asked.
        loser.signal(Signal::SIGSTOP);
        fetch(&lab, family);
        loser.signal(Signal::SIGCONT);
        wait_until("the loser's answer", || {
            capture
                .count(|packet| packet.source.ip() == server(family) && packet.source.port() == 443)
                > 0
        });
    }
    wait_until("the drops", || drops(&agent, "lost_race") >= 2);
    assert_eq!((wins(&agent, "quic"), loser.logged(REQUEST)), ([0, 2], 0));
    assert_eq!(unwanted_datagrams(&lab.router), 0);
}

#[test]
fn a_request_in_0_rtt_waits_for_the_winner_and_runs_once() {
    let lab = slow_and_fast().build();
    let mut ngtcp2 = Server::start(&lab.server, Kind::Ngtcp2, 443);
    let agent = lab.start_agent_with_config(EVERY_FLOW_RACES);
    for family in Family::BOTH {
        let client = Client::new(lab.client());
        client.assert_fetches(server(family), "");
        let before = drops(&agent, "undecided");
        // The first datagram is all Initial, and so is raced. 0-RTT shares the second.
        ngtcp2.signal(Signal::SIGSTOP);
        let log = thread::scope(|scope| {
            let fetch = scope.spawn(|| client.assert_fetches(server(family), ""));
            wait_until("0-RTT's drop", || drops(&agent, "undecided") > before);
            ngtcp2.signal(Signal::SIGCONT);
            fetch.join().unwrap()
        });
        assert!(log.contains("type=0RTT"), "{log}");
    }
    assert_eq!((wins(&agent, "quic"), ngtcp2.logged(REQUEST)), ([0, 4], 4));
}

#[test]
fn tcp_and_quic_follow_each_other() {
    let lab = slow_and_fast().build();
    let _server = Server::start(&lab.server, Kind::Ngtcp2, 443);
    let agent = lab.start_agent_with_config("race_quic = true\naffinity = 'pair'");
    fetch(&lab, Family::V4);
    assert_eq!(lab.download(Family::V6, 1000).wan, 2);
    favour(&lab, 1);
    assert_eq!(lab.download(Family::V4, 1000).wan, 2);
    fetch(&lab, Family::V6);
    assert_eq!(links_of_udp_flows(&agent), ["wan2"; 2]);
    assert_eq!((races(&agent, "quic"), agent.status().races), (1, 1));
}

/// A server answers only the address that it heard first. This is why `race_quic` is off by default.
#[test]
fn a_quick_link_that_loses_the_answers_breaks_a_handshake_that_works_unraced() {
    for kind in [Kind::Ngtcp2, Kind::QuicGo] {
        let site = Site::with_links([Link::tap(ms(60)), Link::tap(FAST)]);
        let lab = site.build();
        filter_at_isp(&lab.wan(2).isp, "transit", "drop");
        let _server = Server::start(&lab.server, kind, 443);
        // A new agent each time, which has not yet found out that the link is dead.
        for family in Family::BOTH {
            let mut agent = lab.start_agent_with_config(crate::support::UDP_BY_ROUTE);
            fetch(&lab, family);
            assert_eq!(races(&agent, "quic"), 0);
            agent.down();

            let mut agent = lab.start_agent_with_config(EVERY_FLOW_RACES);
            let mut good_link = lab.wan(1).capture();
            let impatient = "--initial-rtt=50ms --handshake-timeout=1s";
            let outcome = Client::new(lab.client()).fetch(server(family), impatient);
            assert!(outcome.is_err(), "{kind:?} {family:?}");
            assert!(good_link.count(|packet| packet.destination.port() == 443) >= 1);
            assert_eq!((races(&agent, "quic"), wins(&agent, "quic")), (1, [0, 0]));
            agent.down();
        }
    }
}
