//! What a silent outage does to each kind of flow.

use std::io::Write;
use std::time::{Duration, Instant};

use synrace_lab::{Call, Family, Lab, wait_until};

use crate::pinned::*;
use crate::support::offload;

fn outlast_outages(fast_path: &str) {
    let config = |grace: u32| {
        with_rules(&format!(
            "fast_path = '{fast_path}'\n[health]\ngrace_seconds = {grace}"
        ))
    };
    let lab = emulated_site().usual_firewall().build();
    let agent = lab.start_agent_with_config(&config(600));
    let [busy, idle, bystanders] = [1, 1, 2].map(|wan| connections_on(&lab, wan));
    if fast_path != "off" {
        (busy.iter().chain(&idle).chain(&bystanders)).for_each(|tcp| offload(&agent, tcp));
    }
    let [short_busy, short_idle] = [1, 1].map(|wan| connections_on(&lab, wan));
    let [calls, other_calls] = [1, 2].map(|wan| calls_on(&lab, wan));
    let pings = servers(1).map(|server| lab.ping(server));
    pings.iter().for_each(|ping| ping.await_replies());

    lab.wan(1).cut();
    await_calls_on(&lab, &calls, 2);
    pings.iter().for_each(|ping| ping.await_replies());
    agent.await_state(1, "down");
    assert_eq!(agent.metric(r#"synrace_link_up{wan="wan1"}"#), 0.0);

    // It returns within the grace time.
    lab.wan(1).mend();
    agent.await_state(1, "up");
    drop(calls_on(&lab, 1));
    let mut returned = lab.wan(1).capture();
    await_calls_on(&lab, &calls, 2);
    pings.iter().for_each(|ping| ping.await_replies());
    let pinged =
        returned.count(|packet| packet.is_ping && servers(1).contains(&packet.destination.ip()));
    assert_eq!(pinged, 0, "a ping moved back");
    assert_routes(&lab, &calls, &[1, 2]);
    let doomed = [&busy, &idle, &short_busy, &short_idle];
    doomed.into_iter().flatten().for_each(|tcp| tcp.exchange(1));

    // This time it does not.
    reload(&lab, &agent, &config(1));
    let cut_at = Instant::now();
    lab.wan(1).cut();
    for connection in busy.iter().chain(&short_busy) {
        (&connection.client).write_all(&[0; 3000]).unwrap();
    }
    assert_reset(&busy[0]);
    assert!(cut_at.elapsed() >= Duration::from_secs(1));
    doomed.into_iter().flatten().skip(1).for_each(assert_reset);
    assert_eq!(connections(&lab, 1).map(|tcp| tcp.wan), [2, 2]);

    bystanders.iter().for_each(|tcp| tcp.exchange(20_000));
    assert_routes(&lab, &other_calls, &[2]);
    other_calls.into_iter().for_each(Call::assert_nothing_lost);
}

#[test]
fn with_xdp() {
    outlast_outages("xdp");
}

#[test]
fn with_tc() {
    outlast_outages("tc");
}

#[test]
fn with_no_fast_path() {
    outlast_outages("off");
}

#[test]
fn one_family_dies_alone() {
    let lab = emulated_site().build();
    let agent = lab.start_agent_with_config(&with_rules("[health]\ngrace_seconds = 0"));
    for (dead, alive, protocol) in [(0, 1, "ipv4"), (1, 0, "ipv6")] {
        let (calls, tcp) = (calls_on(&lab, 1), connections_on(&lab, 1));
        block(&lab, 1, &format!("meta nfproto {protocol}"));
        calls[dead].await_echo_as(lab.wan(2).address(Family::BOTH[dead]));
        assert_reset(&tcp[dead]);

        let status = agent.status();
        let link = status.link(1);
        let states = [&link.ipv4.state, &link.ipv6.state];
        assert_eq!([states[dead], states[alive]], ["down", "up"]);
        assert!(link.up);
        tcp[alive].exchange(1000);
        let address = lab.wan(1).address(Family::BOTH[alive]);
        assert_eq!(calls[alive].route(), [address]);
        unblock(&lab, 1);
        agent.await_state(1, "up");
    }
}

fn set_carriers(lab: &Lab, state: &str) {
    for wan in &lab.wans {
        (lab.router).run(&format!("ip link set {} carrier {state}", wan.interface));
    }
}

#[test]
fn all_links_are_down_at_the_start_and_again_later() {
    let lab = emulated_site().usual_firewall().build();
    lab.wans.iter().for_each(|wan| wan.cut());
    set_carriers(&lab, "off");
    let agent = lab.start_agent_with_config(&with_rules(""));
    assert!(agent.status().links.iter().all(|link| !link.up));
    let calls = [servers(1), servers(2)].map(|both| both.map(|server| lab.call(server)));

    set_carriers(&lab, "on");
    lab.wan(2).mend();
    calls.iter().for_each(|two| await_calls_on(&lab, two, 2));
    assert_eq!(connections(&lab, 1).map(|tcp| tcp.wan), [2, 2]);

    // Two hosts have answered on it, so that it is condemned without a witness.
    lab.wan(2).cut();
    wait_until("no link to be up", || {
        agent.status().links.iter().all(|link| !link.up)
    });
    lab.wan(1).mend();
    calls.iter().for_each(|two| await_calls_on(&lab, two, 1));
    assert_eq!(connections(&lab, 2).map(|tcp| tcp.wan), [1, 1]);
}
