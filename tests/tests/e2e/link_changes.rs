//! Links that appear, vanish and change under a running agent.

use std::net::IpAddr;

use nix::sys::signal::Signal;
use synrace_lab::addresses::{DOWNSTREAM, Subnet, UPSTREAM};
use synrace_lab::{Agent, Call, Family, Lab, wait_until};

use crate::pinned::*;
use crate::support::{UDP_BY_ROUTE, fast_path_packets, offload};

/// Host `number` of the first link's subnets.
fn on_wan1(number: u8) -> [IpAddr; 2] {
    Family::BOTH.map(|family| Subnet::access(1).host(family, number))
}

fn for_both(line: impl Fn(Family) -> String) -> String {
    Family::BOTH.map(|family| line(family) + "\n").concat()
}

fn address(verb: &str, number: u8, interface: &str) -> String {
    for_both(|family| {
        let cidr = Subnet::access(1).cidr(family, number);
        format!("address {verb} {cidr} dev {interface}")
    })
}

fn route_through(gateway: u8) -> String {
    for_both(|family| {
        let (any, via) = (family.any(), Subnet::access(1).host(family, gateway));
        format!("route replace {any}/0 via {via} dev wan1 metric 100")
    })
}

pub fn create_wan1(lab: &Lab) {
    let isp = &lab.wan(1).isp;
    lab.router.add_veth("wan1", isp, "customer");
    isp.run("ethtool -K customer tx off gro on");
    isp.ip(&format!(
        "link set customer up\n{}",
        address("add", UPSTREAM, "customer")
    ));
    let setup = address("add", DOWNSTREAM, "wan1") + &route_through(UPSTREAM);
    lab.router.ip(&format!("link set wan1 up\n{setup}"));
}

pub fn renumber_wan1(lab: &Lab, from: u8, to: u8) {
    lab.wan(1).isp.nft(&for_both(|family| {
        let (ip, new) = (family.nft(), Subnet::access(1).host(family, to));
        format!("insert rule inet source_check prerouting {ip} saddr {new} accept")
    }));
    lab.router
        .set_sysctl("net.ipv4.conf.wan1.promote_secondaries", 1);
    lab.router.ip(&address("add", to, "wan1"));
    // Even without DAD that takes a moment, in which the link would have no IPv6 address.
    wait_until("the new address to be ready", || {
        (lab.router
            .run("ip address show wan1 scope global tentative"))
        .is_empty()
    });
    lab.router.ip(&address("del", from, "wan1"));
}

#[track_caller]
fn await_calls_as(calls: &[Call; 2], number: u8) {
    for (call, address) in calls.iter().zip(on_wan1(number)) {
        call.await_echo_as(address);
    }
}

#[track_caller]
fn await_wan1(lab: &Lab, agent: &Agent) {
    agent.await_state(1, "up");
    wait_until("wan1 to carry connections", || {
        connections(lab, 1).map(|tcp| tcp.wan) == [1, 1]
    });
}

fn follow_changes(fast_path: &str) {
    let lab = veth_site().usual_firewall().build();
    lab.router.run("ip link del wan1");
    let agent = lab.start_agent_with_config(&with_rules(&format!(
        "fast_path = '{fast_path}'
        [[wan]]\ninterface = 'wan1'\noptional = true\n[[wan]]\ninterface = 'wan2'"
    )));
    let reason = agent.status().link(1).reason.clone();
    assert_eq!(reason.as_deref(), Some("no such interface"));
    let bystanders = connections_on(&lab, 2);
    create_wan1(&lab);
    await_wan1(&lab, &agent);

    let (calls, old) = (calls_on(&lab, 1), connections_on(&lab, 1));
    let other_calls = calls_on(&lab, 2);
    lab.router.run("ip link del wan1");
    await_calls_on(&lab, &calls, 2);
    create_wan1(&lab);
    await_wan1(&lab, &agent);
    assert_eq!(agent.status().link(1).fast_path, fast_path);
    let calls = calls_on(&lab, 1);
    for connection in &old {
        connection.exchange(50_000);
        if fast_path != "off" {
            offload(&agent, connection);
        }
    }
    assert_eq!(fast_path_packets(&agent) > 0, fast_path != "off");

    // Another gateway, and then the same one with another MAC, which it announces.
    let isp = &lab.wan(1).isp;
    isp.set_sysctl("net.ipv4.conf.customer.promote_secondaries", 1);
    isp.ip(&address("add", 9, "customer"));
    lab.router.ip(&route_through(9));
    let gateways = on_wan1(9).map(|ip| ip.to_string());
    wait_until("the new gateway", || {
        agent.status().link(1).gateways == gateways
    });
    isp.ip(&address("del", UPSTREAM, "customer"));
    old.iter().for_each(|tcp| tcp.exchange(50_000));
    isp.set_sysctl("net.ipv4.conf.customer.arp_notify", 1);
    isp.set_sysctl("net.ipv6.conf.customer.ndisc_notify", 1);
    isp.run("ip link set customer address 02:00:00:00:00:99");
    old.iter().for_each(|tcp| tcp.exchange(50_000));

    lab.router.run("ip link set wan1 mtu 1400");
    isp.run("ip link set customer mtu 1400");
    wait_until("the new MTU", || agent.status().link(1).mtu == 1400);
    for connection in old.iter().chain(&connections_on(&lab, 1)) {
        connection.exchange(50_000);
    }

    drop(calls);
    agent.await_state(1, "up");
    let calls = calls_on(&lab, 1);
    renumber_wan1(&lab, DOWNSTREAM, 7);
    await_calls_as(&calls, 7);
    old.iter().for_each(assert_reset);

    bystanders.iter().for_each(|tcp| tcp.exchange(50_000));
    assert_routes(&lab, &other_calls, &[2]);
}

#[test]
fn with_xdp() {
    follow_changes("xdp");
}

#[test]
fn with_tc() {
    follow_changes("tc");
}

#[test]
fn with_no_fast_path() {
    follow_changes("off");
}

pub fn netlink_drops(lab: &Lab) -> u64 {
    let sockets = lab.router.read("/proc/thread-self/net/netlink");
    let drops = |row: &str| row.split_whitespace().nth(8)?.parse::<u64>().ok();
    sockets.lines().filter_map(drops).sum()
}

#[test]
fn a_late_link_is_discovered_and_a_lost_netlink_message_costs_nothing() {
    let lab = veth_site().build();
    lab.router.run("ip link del wan1");
    let mut agent = lab.start_agent_with_config(UDP_BY_ROUTE);
    assert_eq!(agent.status().links.len(), 1);
    create_wan1(&lab);
    agent.await_state(1, "up");
    let calls = calls_on(&lab, 1);

    // These neighbours do not concern the agent, so only the overflow can make it look.
    agent.signal(Signal::SIGSTOP);
    wait_until("the agent's socket to overflow", || {
        let churn = "neigh add 192.0.2.1 lladdr 02:00:00:00:00:01 dev lan\n\
                     neigh del 192.0.2.1 dev lan\n";
        lab.router.ip(&churn.repeat(500));
        netlink_drops(&lab) > 0
    });
    renumber_wan1(&lab, DOWNSTREAM, 7);
    // A call that found the link without an address would move to the other for good.
    wait_until("the new address to be usable", || {
        lab.router.run("ip address show wan1 tentative").is_empty()
    });
    agent.signal(Signal::SIGCONT);
    await_calls_as(&calls, 7);
}
