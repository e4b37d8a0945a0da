//! The two ends of a bond are upgraded at different times, so each must work with the other's
//! releases.

use synrace_lab::{Family, Host, Lab, addresses, wait_until};

use super::for_each_release;
use crate::bond::forwards::{forwards, refusals};
use crate::bond::sites::{
    ONLY_BOND, assert_downloads, bonded_connections, two_narrow_links, two_veths,
};
use crate::pinned::reload;
use crate::traffic::sockets::Call;

/// These travel in the protocol, as the mode and the scheduler do.
const CLASSES: &str = "[[rule]]\nprotocol = 'udp'\nvia = 'bond'\nfallback = 'drop'
    priority = 'high'\nreplicate = true\n";

const SCHEDULERS: [&str; 7] = [
    "htmt",
    "htmt-plain",
    "lowrtt",
    "otias",
    "afmt",
    "round-robin",
    "boost",
];

fn assert_bonds(old_end: fn(&Lab) -> &Host, mode: &str) {
    for_each_release(|release| {
        let lab = two_veths().build();
        old_end(&lab).use_synrace(release);
        let rules = format!("{CLASSES}{ONLY_BOND}");
        let hub = lab.start_hub();
        let agent = lab.start_bonded_agent(&format!("mode = '{mode}'"), &rules);
        assert_downloads(&lab);
        let [closed, aborted] = bonded_connections(&lab);
        closed.close();
        aborted.reset();
        for family in Family::BOTH {
            let call = Call::open(&lab, family);
            assert_eq!(call.seen_as.ip(), addresses::hub(family));
            // Too long for one of the bond's packets.
            call.exchange(1450);
        }

        for bond in [agent.bond(), hub.peer(1)] {
            assert_eq!(bond.mode.as_deref(), Some(mode));
            assert_eq!(bond.streams_opened > 0, mode == "proxy");
            for reason in ["malformed_packet", "malformed_frame", "unexpected_frame"] {
                assert_eq!(bond.drops[reason], 0, "{reason}");
            }
        }
        // Each end knows the other's copies for what they are.
        wait_until("both ends to drop a copy", || {
            ([agent.bond(), hub.peer(1)].iter()).all(|bond| bond.drops["duplicate"] > 0)
        });

        for scheduler in SCHEDULERS {
            let keys = format!("mode = '{mode}'\nscheduler = '{scheduler}'");
            reload(&lab, &agent, &lab.bond_config(&keys, &rules));
            wait_until(&format!("the hub to use {scheduler}"), || {
                hub.peer(1).scheduler.as_deref() == Some(scheduler)
            });
        }
        agent.await_bond();
        agent.order("measure --config /run/config.toml --seconds 1");
    });
}

#[test]
fn an_old_router_tunnels_to_a_new_hub() {
    assert_bonds(|lab| &lab.router, "tunnel");
}

#[test]
fn an_old_router_proxies_to_a_new_hub() {
    assert_bonds(|lab| &lab.router, "proxy");
}

#[test]
fn a_new_router_tunnels_to_an_old_hub() {
    assert_bonds(Lab::hub, "tunnel");
}

#[test]
fn a_new_router_proxies_to_an_old_hub() {
    assert_bonds(Lab::hub, "proxy");
}

#[test]
fn an_old_hub_carries_a_router_that_asks_for_stripes_and_forwards_without_them() {
    for_each_release(|release| {
        let lab = two_narrow_links().build();
        lab.hub().use_synrace(release);
        let hub = lab.start_hub();
        let agent = lab.start_bonded_agent(
            &format!("scheduler = 'stripe'{}", forwards(&[8443])),
            ONLY_BOND,
        );
        bonded_connections(&lab)[0].exchange(1_000_000);
        for bond in [agent.bond(), hub.peer(1)] {
            assert_eq!(
                (bond.scheduler.as_deref(), bond.drops["unexpected_frame"]),
                (Some("htmt"), 0)
            );
        }
        assert_eq!(
            refusals(&lab.router),
            ["the hub is too old to forward ports; upgrade it"; 4]
        );
    });
}
