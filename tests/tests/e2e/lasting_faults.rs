//! A fault that lasts neither floods the log nor lets traffic out where it must not go.

use std::thread::sleep;

use synrace_lab::{Family, addresses, ms, wait_until};

use crate::bond::sites::{ONLY_BOND, two_veths};
use crate::pinned::reload;

#[test]
fn a_bond_that_cannot_start_is_logged_once_and_leaks_nothing() {
    let lab = two_veths().build();
    let agent = lab.start_agent_with_config("");
    lab.router
        .run("ip link add synrace0 type veth peer name other");
    reload(&lab, &agent, &lab.bond_config("", ONLY_BOND));
    // Each change makes the agent try again, and it fails in two ways by turns.
    let faults = ["cannot open the TUN device", "the bond is not running"];
    for mtu in 1400..1430 {
        lab.router.run(&format!("ip link set other mtu {mtu}"));
        sleep(ms(100));
    }
    let log = agent.log();
    assert_eq!(
        faults.map(|fault| log.matches(fault).count()),
        [1, 1],
        "{log}"
    );

    for family in Family::BOTH {
        let (server, before) = (addresses::server(family), agent.status().drops["no_link"]);
        assert!(
            !lab.client()
                .try_run(&format!("ping -c 1 -W 0.2 {server}"))
                .succeeded()
        );
        wait_until("a counted drop", || {
            agent.status().drops["no_link"] > before
        });
    }
}
