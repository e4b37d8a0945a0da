//! Links die, go, come and change under a connection, which lasts.

use std::thread;

use synrace_lab::addresses::{DOWNSTREAM, Subnet};
use synrace_lab::agent::SubtunnelStatus;
use synrace_lab::{Agent, Call, Connection, Family, Lab, Link, Wan, addresses, wait_until};

use super::sites::*;
use crate::link_changes::{create_wan1, renumber_wan1};
use crate::pinned::reload;
use crate::support::wans;

/// Calls `disturb` while bytes are on their way, and checks that all of them arrive.
fn during_a_transfer(agent: &Agent, connection: &Connection, disturb: impl FnOnce()) {
    let sent = || {
        agent
            .bond()
            .subtunnels
            .iter()
            .map(|one| one.sent_bytes)
            .sum::<u64>()
    };
    let before = sent();
    thread::scope(|scope| {
        scope.spawn(|| connection.exchange(400_000));
        wait_until("the transfer to begin", || sent() > before + 30_000);
        disturb();
    });
}

fn survive_the_death_of_each_link(keys: &str) {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, keys);
    let connections = bonded_connections(&lab);
    let calls = Family::BOTH.map(|family| lab.call(addresses::server(family)));
    // The second death leaves only the link that has come back.
    for (number, connection) in (1..).zip(&connections) {
        during_a_transfer(&agent, connection, || lab.wan(number).cut());
        await_subtunnel(&agent, number, "given up", |one| !one.works());
        exchange(&connections);
        for (call, family) in calls.iter().zip(Family::BOTH) {
            call.await_echo_as(addresses::hub(family));
        }
        lab.wan(number).mend();
        agent.await_bond();
    }
    assert_eq!([agent.bond().sessions, hub.peer(1).sessions], [1, 1]);
}

#[test]
fn a_silent_death_and_a_return_under_a_tunnel() {
    survive_the_death_of_each_link(TUNNEL);
}

#[test]
fn a_silent_death_and_a_return_under_a_proxy() {
    survive_the_death_of_each_link(PROXY);
}

#[test]
fn a_proxy_keeps_every_byte_through_a_cut_of_all_links() {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, PROXY);
    let connections = bonded_connections(&lab);
    during_a_transfer(&agent, &connections[0], || {
        lab.wans.iter().for_each(Wan::cut);
        wait_until("the bond to be down", || !agent.bond().up);
        lab.wans.iter().for_each(Wan::mend);
    });
    exchange(&connections);
    for end in [agent.bond(), hub.peer(1)] {
        assert_eq!((end.sessions, end.streams_reset), (1, 0));
    }
}

#[test]
fn replicated_datagrams_are_neither_lost_nor_doubled_as_a_link_dies() {
    let lab = two_narrow_links().build();
    let _hub = lab.start_hub();
    // The first to die is the quicker link, and then the slower.
    for (number, mode) in (1..).zip([PROXY, TUNNEL]) {
        let agent = lab.start_bonded_agent(mode, &format!("{ONLY_BOND}replicate = true"));
        let calls = Family::BOTH.map(|family| lab.call(addresses::server(family)));
        let await_echoes = || {
            for (call, family) in calls.iter().zip(Family::BOTH) {
                call.await_echo_as(addresses::hub(family));
            }
        };
        await_echoes();
        lab.wan(number).cut();
        await_subtunnel(&agent, number, "given up", |one| !one.works());
        await_echoes();
        lab.wan(number).mend();
        agent.await_bond();
        calls.into_iter().for_each(Call::assert_nothing_lost);
        assert!(agent.bond().drops["duplicate"] > 0);
    }
}

#[test]
fn a_link_is_removed_and_added() {
    let lab = two_veths().build();
    let (_hub, agent) = bond(&lab, TUNNEL);
    let connections = bonded_connections(&lab);

    lab.router.run("ip link del wan1");
    exchange(&connections);
    create_wan1(&lab);
    await_subtunnel(&agent, 1, "back", SubtunnelStatus::works);

    lab.hold_back_strays_of(2);
    reload(
        &lab,
        &agent,
        &lab.bond_config(TUNNEL, &(wans([""]) + ONLY_BOND)),
    );
    wait_until("wan2 to go", || agent.bond().find_subtunnel(2).is_none());
    exchange(&connections);

    reload(
        &lab,
        &agent,
        &lab.bond_config(TUNNEL, &(wans(["", ""]) + ONLY_BOND)),
    );
    await_subtunnel(&agent, 2, "back", SubtunnelStatus::works);
    lab.router.run("ip link set wan1 down");
    exchange(&connections);
    assert_eq!(agent.bond().sessions, 1);
}

fn in_each_family_to_the_hub(link: Link, test: impl Fn(&Lab, Family, &str)) {
    for outer in Family::BOTH {
        // With one link, nothing else can carry the connection.
        let lab = site([link.clone()]).build();
        test(
            &lab,
            outer,
            &format!("hub = '{}'", addresses::hub_socket(outer)),
        );
    }
}

#[test]
fn a_modem_forgets_its_mapping_and_picks_another_port() {
    in_each_family_to_the_hub(narrow(10).behind_nat_modem(), |lab, _, keys| {
        let (hub, agent) = bond(lab, keys);
        let connections = bonded_connections(lab);
        let modem = lab.wan(1).modem.as_ref().unwrap();
        during_a_transfer(&agent, &connections[0], || {
            modem.nft(
                "insert rule inet modem postrouting oifname uplink meta l4proto udp \
                 masquerade to :20000-20099",
            );
            modem.run("conntrack --flush");
        });
        exchange(&connections);
        let port = hub.peer(1).subtunnel(1).remote.unwrap().port();
        assert!((20_000..20_100).contains(&port), "{port}");
    });
}

#[test]
fn a_link_gets_another_address() {
    in_each_family_to_the_hub(Link::veth(), |lab, outer, keys| {
        let (hub, _agent) = bond(lab, keys);
        let connections = bonded_connections(lab);
        renumber_wan1(lab, DOWNSTREAM, 7);
        let new = Subnet::access(1).host(outer, 7);
        wait_until("the new address", || remote(&hub.peer(1), 1) == Some(new));
        exchange(&connections);
    });
}
