//! A standby link, which is the faster one and would win every race.

use std::io::{ErrorKind, Read};

use synrace_lab::{Family, Link, Site, addresses, wait_until};

use crate::pinned::*;
use crate::support::*;

#[test]
fn it_carries_traffic_only_during_an_outage_and_then_hands_it_back() {
    let lab = slow_and_fast().usual_firewall().build();
    lab.wan(1).change(|conditions| conditions.delay = FAST);
    let pinned =
        servers(2).map(|server| format!("[[rule]]\ndestination = '{server}'\nvia = ['wan2']\n"));
    let links = wans(["", "metered = true"]);
    let agent = lab.start_agent_with_config(&format!(
        "{links}{}[health]\ngrace_seconds = 1",
        pinned.concat()
    ));
    let status = agent.status();
    assert_eq!((status.link(2).tier, status.link(2).standby), (2, true));
    assert_eq!(agent.metric("synrace_link_standby{wan=\"wan1\"}"), 0.0);

    let mut standby = lab.wan(2).capture();
    let calls = calls_on(&lab, 1);
    connections_on(&lab, 1)
        .iter()
        .for_each(|tcp| tcp.exchange(100_000));
    assert!((standby.with_probes()).all(|packet| packet.destination.port() == 0));
    let by_rule = connections_on(&lab, 2);

    lab.wan(1).cut();
    await_calls_on(&lab, &calls, 2);
    let on_standby = connections(&lab, 1);
    on_standby.iter().for_each(|tcp| offload(&agent, tcp));
    assert!(!agent.status().link(2).standby);

    lab.wan(1).mend();
    await_calls_on(&lab, &calls, 1);
    for connection in &on_standby {
        assert_reset(connection);
        let at_server = (&connection.server)
            .read(&mut [0])
            .map_err(|error| error.kind());
        assert_eq!(at_server, Err(ErrorKind::ConnectionReset));
    }
    connections_on(&lab, 1);
    by_rule.iter().for_each(|tcp| tcp.exchange(1000));
}

#[test]
fn without_the_agent_it_still_stands_by_and_still_saves_the_site() {
    let lab = slow_and_fast().build();
    let mut agent = lab.start_agent_with_config(&wans(["", "tier = 2"]));
    assert!(agent.terminate().success());
    assert_eq!(next_links(&lab, Family::V4, 2), [1; 2]);
    let call = lab.call(addresses::server(Family::V4));
    call.await_echo_as(lab.wan(1).address(Family::V4));
    lab.wan(1).cut();
    wait_until("a connection on the standby link", || {
        lab.connect(Family::V4).wan == 2
    });
    (lab.call(addresses::server(Family::V4))).await_echo_as(lab.wan(2).address(Family::V4));
}

#[test]
fn check_tells_of_a_family_that_only_it_has() {
    let lab = Site::with_links([Link::veth().only(Family::V4), Link::veth()]).build();
    let file = lab.write_config(&wans(["", "metered = true"]));
    let report = lab.router.synrace(&format!("check --config {file}")).stdout;
    assert!(
        report.contains("no better link has IPv6, so wan2 carries"),
        "{report}"
    );
    assert!(!report.contains("no better link has IPv4"), "{report}");
}
