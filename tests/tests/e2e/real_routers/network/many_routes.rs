//! A router that holds part of a BGP table. Events must cost no more there, and still be followed.

use nix::sys::signal::Signal;
use synrace_lab::{Agent, Lab, wait_until};

use super::next_hops::await_gateways;
use crate::link_changes::netlink_drops;
use crate::pinned::*;

/// The kernel needs more for each route.
const ROUTE_BYTES: u32 = 50;

/// Adds or deletes so many routes of each family, on the LAN.
fn change_routes(lab: &Lab, verb: &str, count: u32) {
    let route = |n: u32| {
        let (high, low) = (n >> 8, n & 0xff);
        format!(
            "route {verb} 10.{high}.{low}.0/24 dev lan\n\
             route {verb} 2001:db8:b:{n:x}::/64 dev lan\n"
        )
    };
    lab.router.ip(&(0..count).map(route).collect::<String>());
}

/// How much the agent read of each listing of routes that it asked for.
fn route_bytes_read(lab: &Lab, agent: &Agent, events: impl FnOnce()) -> Vec<u32> {
    let (id, log) = (agent.process_id(), "/run/reads");
    let calls = "-e trace=sendto,recvfrom -e raw=recvfrom";
    let mut tracer = (lab.router).spawn(&format!("strace -ff -o {log} {calls} -p {id}"));
    wait_until("strace to attach", || tracer.stderr().contains("attached"));
    events();
    tracer.signal(Signal::SIGINT);
    tracer.wait();
    let (mut dumps, mut is_in_dump) = (Vec::new(), false);
    let logs = lab.router.run("find /run -maxdepth 1 -name reads.*");
    for line in lab.router.run(&format!("cat {logs}")).lines() {
        if line.starts_with("sendto") {
            is_in_dump = line.contains("RTM_GETROUTE");
            dumps.extend(is_in_dump.then_some(0));
        } else if let (Some((_, hex)), Some(dump)) = (line.split_once("= 0x"), dumps.last_mut()) {
            *dump += u32::from(is_in_dump) * u32::from_str_radix(hex, 16).unwrap();
        }
    }
    dumps
}

#[test]
fn no_event_lists_all_routes_and_their_changes_never_reach_the_agent() {
    const ROUTES: u32 = 8000;
    let lab = veth_site().build();
    let mut agent = lab.start_agent_with_config(&with_rules(""));
    agent.signal(Signal::SIGSTOP);
    change_routes(&lab, "add", ROUTES);
    change_routes(&lab, "del", 1000);
    change_routes(&lab, "add", 1000);
    assert_eq!(netlink_drops(&lab), 0);
    agent.signal(Signal::SIGCONT);

    let dumps = route_bytes_read(&lab, &agent, || {
        lab.router.ip("address add 192.0.2.7/32 dev lan
                       rule add from 192.0.2.7 lookup 7
                       link set wan2 mtu 1400");
        lab.router.run("tc qdisc add dev wan2 root pfifo");
        lab.router.nft("add table inet other");
        lab.router
            .ip("route replace 0.0.0.0/0 via 198.19.1.9 metric 100
                       route replace ::/0 via 2001:db8:1::9 metric 100");
        await_gateways(&agent, &["198.19.1.9", "2001:db8:1::9"]);
        agent.order("reload");
        agent.order("explain 198.18.0.11 203.0.113.1:80");
    });
    let most = dumps.iter().max().expect("the routes were read");
    assert!(*most < ROUTES * ROUTE_BYTES / 4, "{dumps:?}");
}

#[test]
fn default_routes_are_followed_among_many_even_when_the_kernel_is_silent() {
    let lab = veth_site().build();
    change_routes(&lab, "add", 1000);
    lab.router.set_sysctl("net.ipv4.nexthop_compat_mode", 0);
    (lab.router).set_sysctl("net.ipv6.route.skip_notify_on_dev_down", 1);
    let mut agent = lab.start_agent_with_config(&with_rules(""));
    let step = |commands, gateways: &[&str]| {
        lab.router.ip(commands);
        await_gateways(&agent, gateways);
    };
    step("address flush dev wan1 to 0.0.0.0/0", &["2001:db8:1::1"]);
    step("link set wan1 down", &[]);
    step(
        "link set wan1 up\nroute add ::/0 via fe80::1 dev wan1 table 7",
        &["fe80::1"],
    );
    step(
        "route add ::/0 metric 100 nexthop via fe80::2 dev wan1 nexthop via fe80::3 dev wan1",
        &["fe80::2"],
    );
    step("route del ::/0 via fe80::2 dev wan1", &["fe80::3"]);
    step(
        "route append ::/0 via fe80::4 dev wan1 metric 100
         route replace ::/0 via fe80::5 dev wan1 metric 100",
        &["fe80::5"],
    );
    step("route replace unreachable ::/0 metric 100", &["fe80::1"]);
    step(
        "nexthop add id 6 via fe80::6 dev wan1\nroute add ::/0 nhid 6 metric 50",
        &["fe80::6"],
    );
    step("nexthop del id 6", &["fe80::1"]);

    agent.signal(Signal::SIGSTOP);
    let churn = "route add blackhole 0.0.0.0/0 table 8\nroute del blackhole 0.0.0.0/0 table 8\n";
    lab.router.ip(&churn.repeat(4000));
    lab.router
        .ip("route add ::/0 via fe80::7 dev wan1 metric 9");
    assert!(netlink_drops(&lab) > 8000, "two sockets have overflowed");
    agent.signal(Signal::SIGCONT);
    await_gateways(&agent, &["fe80::7"]);
}
