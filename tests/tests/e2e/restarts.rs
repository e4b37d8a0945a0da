//! The datapath outlives the agent, and the next agent adopts it.

use std::thread::sleep;

use synrace_lab::{Agent, Family, Packet, ms, retry_missed_deadline};

use crate::support::{
    assert_no_half_open, assert_no_syn_retransmitted, await_downloads_on, fast_path_packets,
    favour, offload, slow_and_fast,
};

fn outlive(stop: fn(&mut Agent), fast_path: &str) {
    let flags = format!("--fast-path {fast_path}");
    let lab = slow_and_fast().xdp_ready_lan().usual_firewall().build();
    let mut agent = lab.start_agent(&flags);
    let old = Family::BOTH.map(|family| lab.connect(family));
    old.iter()
        .for_each(|connection| offload(&agent, connection));
    assert_no_half_open(&lab);

    stop(&mut agent);
    assert!(!lab.router.synrace("status").succeeded());
    old.iter()
        .for_each(|connection| connection.exchange(200_000));
    // The datapath has a second to notice, and from then on resets losers itself.
    sleep(ms(1000));
    favour(&lab, 1);
    let mut loser = lab.wan(2).capture();
    let unattended = Family::BOTH.map(|family| lab.connect(family));
    assert!(unattended.iter().all(|connection| connection.wan == 1));
    assert_no_half_open(&lab);
    assert_eq!(loser.count(Packet::is_reset), 2);

    favour(&lab, 2);
    let agent = lab.start_agent(&flags);
    let status = agent.status();
    assert_eq!(
        (status.races, status.link(1).wins, status.link(2).wins),
        (4, 2, 2)
    );
    for connection in old.into_iter().chain(unattended) {
        let flow = agent
            .flow_from(connection.source())
            .expect("the flow was adopted");
        assert_eq!(flow.wan, lab.wan(connection.wan).interface);
        offload(&agent, &connection);
        let before = fast_path_packets(&agent);
        connection.exchange(50_000);
        assert!(fast_path_packets(&agent) > before);
        connection.close();
    }
    await_downloads_on(&lab, 2);
    assert_no_syn_retransmitted(lab.client());
}

#[test]
fn kill_9_with_xdp() {
    retry_missed_deadline(|| outlive(Agent::kill, "xdp"));
}

#[test]
fn kill_9_with_tc() {
    retry_missed_deadline(|| outlive(Agent::kill, "tc"));
}

#[test]
fn sigterm_is_a_clean_exit_that_leaves_the_datapath() {
    retry_missed_deadline(|| outlive(|agent| assert!(agent.terminate().success()), "auto"));
}

#[test]
fn a_flow_survives_a_change_of_fast_path() {
    let lab = slow_and_fast().xdp_ready_lan().build();
    let mut agent = lab.start_agent("--fast-path xdp");
    let connection = lab.connect(Family::V6);
    offload(&agent, &connection);
    for fast_path in ["tc", "off", "xdp"] {
        agent.kill();
        agent = lab.start_agent(&format!("--fast-path {fast_path}"));
        let before = agent.status().fast_path_packets;
        connection.exchange(200_000);
        let after = agent.status().fast_path_packets;
        assert_eq!(after.xdp > before.xdp, fast_path == "xdp", "{fast_path}");
        assert_eq!(
            after.xdp + after.tc > before.xdp + before.tc,
            fast_path != "off",
            "{fast_path}"
        );
    }
}
