//! Whatever holds up the control thread holds up no packet.

use std::fs::OpenOptions;
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use synrace_lab::{
    BOND_ALL, BY_HUB, Lab, Link, assert_in_time, ms, retry_missed_deadline, wait_until, within,
};

use crate::bond::sites;
use crate::pinned::*;
use crate::support::{assert_no_syn_retransmitted, wans};

const HANDICAP: Duration = ms(200);

/// Server 1 is on `wan1` while that works, server 2 is raced, and all else is bonded if it can be.
fn config(lab: &Lab) -> String {
    let rule = |server, keys| {
        servers(server).map(|address| format!("[[rule]]\ndestination = '{address}'\n{keys}\n"))
    };
    let rules = [rule(1, "via = ['wan1']"), rule(2, "affinity = 'flow'")].concat();
    let links = wans(["", &format!("handicap_ms = {}", HANDICAP.as_millis())]);
    lab.bond_config("", &(links + &rules.concat() + BOND_ALL))
}

/// The datapath gives up the bond and the head starts if the heartbeat is most of a second late.
#[track_caller]
fn assert_bonded(lab: &Lab) {
    let links = connections(lab, 3).map(|connection| connection.wan);
    assert_in_time(
        links == [BY_HUB; 2],
        "the heartbeat that keeps new flows in the bond",
    );
}

#[test]
fn races_failover_and_the_bond_go_on_while_it_is_stuck_for_five_seconds() {
    retry_missed_deadline(|| {
        let lab = sites::site([Link::tap(ms(10)), Link::tap(ms(10))]).build();
        let (mut hub, config) = (lab.start_hub(), config(&lab));
        let mut agent = lab.start_agent_with_config(&config);
        agent.await_bond();
        let calls = calls_on(&lab, 1);
        // The race for server 2 then waits in vain for `wan1`, which the calls show to be alive.
        let [ipv4, ipv6] = servers(2);
        block(&lab, 1, &format!("ip daddr {ipv4} drop; ip6 daddr {ipv6}"));

        // A reload now reads from a pipe, and opening its other end waits until it does.
        let path = lab.write_config("");
        lab.router.run(&format!("rm {path}"));
        lab.router.run(&format!("mkfifo {path}"));
        agent.signal(Signal::SIGHUP);
        let mut pipe = (lab
            .router
            .enter(|| OpenOptions::new().write(true).open(path)))
        .unwrap();
        let stuck_at = Instant::now();

        while stuck_at.elapsed() < ms(3000) {
            assert_bonded(&lab);
            for listener in servers(2).map(|server| lab.listen_on(server)) {
                let began = Instant::now();
                let connection = within(HANDICAP * 3, "the end of a head start", || {
                    lab.connect_from(lab.client(), 0, &listener)
                });
                assert_eq!(connection.wan, 2);
                assert_in_time(
                    began.elapsed() >= HANDICAP,
                    "the heartbeat that lets answers be held",
                );
            }
        }
        assert_no_syn_retransmitted(lab.client());
        lab.wan(1).cut();
        within(ms(2000), "finding the dead link", || {
            await_calls_on(&lab, &calls, 2)
        });
        while stuck_at.elapsed() < ms(5000) {
            assert_bonded(&lab);
            thread::sleep(ms(100));
        }

        hub.terminate();
        wait_until("new flows to leave the lost hub", || {
            connections(&lab, 3).iter().all(|one| one.wan == 2)
        });

        let log = agent.log();
        assert!(
            !log.contains("reloaded") && !log.contains("wan1 is down"),
            "{log}"
        );
        pipe.write_all(config.as_bytes()).unwrap();
        drop(pipe);
        wait_until("the reload and the news of the link", || {
            let log = agent.log();
            log.contains("reloaded") && log.contains("wan1 is down")
        });
    });
}
