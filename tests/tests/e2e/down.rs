//! `synrace down` leaves the router as synrace found it.

use synrace_lab::{
    Family, Link, Packet, Process, STRAYS_TABLE, Site, agent, retry_missed_deadline, wait_until,
};

use crate::snapshot::Snapshot;
use crate::support::{FAST, SLOW, assert_no_half_open, slow_and_fast};

#[test]
fn down_stops_the_agent_and_restores_everything() {
    retry_missed_deadline(|| {
        for fast_path in ["xdp", "tc"] {
            let links = [Link::tap(SLOW), Link::tap(FAST), Link::tun(SLOW)];
            let lab = Site::with_links(links)
                .xdp_ready_lan()
                .usual_firewall()
                .build();
            let before = Snapshot::of(&lab.router);
            let mut agent = lab.start_agent(&format!("--fast-path {fast_path}"));
            assert_eq!(
                Family::BOTH.map(|family| lab.download(family, 200_000).wan),
                [2, 2]
            );
            assert_no_half_open(&lab);
            assert!(!before.changes(&lab.router).is_empty());

            agent.down();

            before.assert_unchanged(&lab.router, "down");
            let mut other_link = lab.wan(2).capture();
            assert_eq!(
                Family::BOTH.map(|family| lab.download(family, 1000).wan),
                [1, 1]
            );
            assert_eq!(other_link.count(Packet::is_syn), 0);
        }
    });
}

#[test]
fn down_remembers_the_first_settings_across_killed_agents() {
    let lab = slow_and_fast().usual_firewall().build();
    lab.router.set_sysctl("net.ipv4.conf.wan2.rp_filter", 1);
    let before = Snapshot::of(&lab.router);
    lab.start_agent("").kill();
    lab.start_agent("").kill();

    assert!(lab.router.synrace("down").succeeded());

    before.assert_unchanged(&lab.router, "down");
}

/// The bare kernel resets it by the best default route, with the other link's address.
#[test]
fn a_losers_answer_after_down_is_not_blamed_on_synrace() {
    let lab = Site::with_links([Link::veth(), Link::veth()]).build();
    let mut agent = lab.start_agent("");
    agent.await_state(2, "up");
    // The server repeats its answer, which the router gets only once synrace is gone.
    let isp = &lab.wan(2).isp;
    isp.nft(
        "table inet late { chain c { type filter hook forward priority 0;\n\
         tcp flags & (ack | rst) != 0 drop; }; }",
    );
    let listeners = Family::BOTH.map(|family| lab.listen(family));
    let _open = (listeners.each_ref()).map(|listener| lab.connect_from(lab.client(), 0, listener));
    wait_until("the losers", || lab.half_open_at_server() == 2);

    agent.down();
    isp.nft("delete table inet late");

    wait_until("resets in both families", || {
        let table = (lab.router).run(&format!("nft list table inet {STRAYS_TABLE}"));
        let is_held = |family| table.contains(&lab.wan(2).address(family).to_string());
        Family::BOTH.into_iter().all(is_held)
    });
}

#[test]
fn down_with_nothing_installed_changes_nothing() {
    let lab = slow_and_fast().build();
    let before = Snapshot::of(&lab.router);
    assert!(lab.router.synrace("down").succeeded());
    before.assert_unchanged(&lab.router, "down");
}

#[test]
fn both_folders_can_be_moved() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        let before = Snapshot::of(&lab.router);
        let folders = "--pin-dir /sys/fs/bpf/elsewhere --run-dir /run/elsewhere";
        let _agent = Process::start(
            lab.router
                .command(agent::binary())
                .arg("run")
                .args(folders.split(' ')),
        );
        wait_until("the agent to attach", || {
            lab.router.synrace(&format!("status {folders}")).succeeded()
        });

        assert_eq!(lab.download(Family::V4, 1000).wan, 2);
        assert_no_half_open(&lab);
        let files = lab.router.run("find /sys/fs/bpf /run");
        assert!(
            files.contains("/sys/fs/bpf/elsewhere/flows") && !files.contains("/synrace/"),
            "{files}"
        );

        lab.router.hold_strays_back();
        assert!(lab.router.synrace(&format!("down {folders}")).succeeded());
        before.assert_unchanged(&lab.router, "down");
    });
}
