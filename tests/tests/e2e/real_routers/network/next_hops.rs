//! Every form in which the kernel can give a default route's next hop.

use synrace_lab::{Agent, Family, Lab, Link, Site, ms, wait_until};

use crate::pinned::*;
use crate::support::{NO_AFFINITY, fast_path_packets, offload, wans};

/// The `ip` commands that change `wan1`'s routes, and its gateways after them.
const FORMS: [(&str, &[&str]); 8] = [
    (
        "route replace 0.0.0.0/0 via inet6 fe80::1 dev wan1 metric 100
         route replace ::/0 via fe80::1 dev wan1 metric 100",
        &["fe80::1", "fe80::1"],
    ),
    (
        "route replace 0.0.0.0/0 via 192.0.2.1 dev wan1 onlink metric 100
         route replace ::/0 via 2001:db8:77::1 dev wan1 onlink metric 100",
        &["192.0.2.1", "2001:db8:77::1"],
    ),
    (
        "route replace 0.0.0.0/0 metric 100 nexthop via 198.19.2.1 nexthop via inet6 fe80::2 dev wan1
         route replace ::/0 metric 100 nexthop via 2001:db8:2::1 nexthop via fe80::2 dev wan1",
        &["fe80::2", "fe80::2"],
    ),
    (
        "nexthop add id 4 via 198.19.1.1 dev wan1
         nexthop add id 6 via fe80::1 dev wan1
         route replace 0.0.0.0/0 nhid 4 metric 100
         route del ::/0 metric 100
         route add ::/0 nhid 6 metric 100",
        &["198.19.1.1", "fe80::1"],
    ),
    (
        "nexthop replace id 4 via fe80::2 dev wan1
         nexthop replace id 6 via 2001:db8:1::1 dev wan1",
        &["fe80::2", "2001:db8:1::1"],
    ),
    (
        "nexthop add id 1 via fe80::1 dev wan1
         nexthop add id 2 via 2001:db8:2::1 dev wan2
         nexthop add id 10 group 2/1
         route replace 0.0.0.0/0 nhid 10 metric 100
         route replace ::/0 nhid 10 metric 100",
        &["fe80::1", "fe80::1"],
    ),
    ("nexthop replace id 10 group 2/4", &["fe80::2", "fe80::2"]),
    (
        "route replace 0.0.0.0/0 dev wan1 metric 100
         route replace ::/0 dev wan1 metric 100",
        &[],
    ),
];

#[track_caller]
pub fn await_gateways(agent: &Agent, gateways: &[&str]) {
    wait_until(&format!("the gateways {gateways:?}"), || {
        agent.status().link(1).gateways == gateways
    });
}

fn let_isp_answer_for_all(lab: &Lab) {
    let isp = &lab.wan(1).isp;
    isp.ip("address add fe80::1/64 dev customer
            address add fe80::2/64 dev customer
            address add 192.0.2.1/32 dev customer
            address add 2001:db8:77::1/128 dev customer");
    isp.set_sysctl("net.ipv4.conf.customer.proxy_arp", 1);
    isp.set_sysctl("net.ipv6.conf.all.proxy_ndp", 1);
    for ip in ["ipv4", "ipv6"] {
        isp.set_sysctl(&format!("net.{ip}.neigh.customer.proxy_delay"), 0);
    }
    for [_, server] in [1, 2, 3, 4].map(servers) {
        isp.ip(&format!("neigh add proxy {server} dev customer"));
    }
}

/// `wan1` carries connections, loses a race and resets that copy, and gets answers to its probes.
fn assert_wan1_works(lab: &Lab, agent: &Agent, is_fast: bool) {
    let mut at_isp = lab.wan(1).capture();
    for family in Family::BOTH {
        wait_until("a probe's answer", || {
            let router = lab.wan(1).address(family);
            (at_isp.with_probes()).any(|p| p.is_probe && p.destination.ip() == router)
        });
    }
    agent.await_state(1, "up");
    for connection in connections_on(lab, 1) {
        let before = fast_path_packets(agent);
        if is_fast {
            offload(agent, &connection);
        }
        (0..40).for_each(|_| connection.exchange(100));
        // More than one direction's packets.
        assert_eq!(fast_path_packets(agent) - before > 60, is_fast);
        connection.close();
    }
    for server in servers(3) {
        wait_until("wan1 to reset a race that it has lost", || {
            drop(lab.connect_from(lab.client(), 0, &lab.listen_on(server)));
            (at_isp.packets().iter()).any(|p| p.is_reset() && p.destination.ip() == server)
        });
    }
}

fn follow_every_form(fast_path: &str, skip_netfilter: bool) {
    let lab = veth_site().usual_firewall().build();
    let_isp_answer_for_all(&lab);
    // Then a route shows only its object's number, and has no notice when that is replaced.
    let shows_hops = u8::from(skip_netfilter);
    (lab.router).set_sysctl("net.ipv4.nexthop_compat_mode", shows_hops);
    let [ipv4, ipv6] = servers(4);
    let agent = lab.start_agent_with_config(&with_rules(&format!(
        "{NO_AFFINITY}fast_path = '{fast_path}'\nskip_netfilter = {skip_netfilter}
        health = {{ targets = ['{ipv4}', '{ipv6}'], max_delay_ms = 1900 }}\n{}",
        wans(["handicap_ms = 500", ""])
    )));
    for (commands, gateways) in FORMS {
        lab.router.ip(commands);
        await_gateways(&agent, gateways);
        assert_wan1_works(&lab, &agent, fast_path != "off");
    }
}

#[test]
fn with_xdp() {
    follow_every_form("xdp", false);
}

#[test]
fn with_tc_and_skip_netfilter() {
    follow_every_form("tc", true);
}

#[test]
fn with_no_fast_path() {
    follow_every_form("off", false);
}

#[test]
fn a_dead_hop_is_a_link_that_works_once_it_has_carrier() {
    let lab = veth_site().build();
    for ip in ["ipv4", "ipv6"] {
        let key = format!("net.{ip}.conf.wan1.ignore_routes_with_linkdown");
        lab.router.set_sysctl(&key, 1);
    }
    lab.router.ip(
        "route replace 0.0.0.0/0 metric 100 nexthop via 198.19.1.1 nexthop via 198.19.2.1
         route replace ::/0 metric 100 nexthop via 2001:db8:1::1 nexthop via 2001:db8:2::1",
    );
    lab.wan(1).isp.ip("link set customer down");
    wait_until("the hop to die", || {
        lab.router.run("ip route").contains("dead linkdown")
    });
    let agent = lab.start_agent_with_config(&with_rules(""));
    assert_eq!(agent.status().link(1).reason.as_deref(), Some("no carrier"));
    assert_eq!(connections(&lab, 1).map(|tcp| tcp.wan), [2, 2]);
    lab.wan(1).isp.ip("link set customer up");
    wait_until("wan1 to carry connections", || {
        connections(&lab, 1).map(|tcp| tcp.wan) == [1, 1]
    });
}

#[test]
fn a_route_that_encapsulates_is_named_and_not_followed() {
    let lab = veth_site().build();
    lab.router.set_sysctl("net.ipv4.nexthop_compat_mode", 0);
    lab.router.ip(
        "route replace 0.0.0.0/0 encap ip id 7 dst 192.0.2.1 via 198.19.1.1 metric 100
         nexthop add id 6 encap ip6 id 7 dst 2001:db8:77::1 via fe80::1 dev wan1
         route replace ::/0 nhid 6 metric 100",
    );
    let checked = lab.router.synrace("check --lan lan").stdout;
    let agent = lab.start_agent_with_config(&with_rules(""));
    for kind in ["ip", "ip6"] {
        let cause = format!("its default route has `encap {kind}`");
        assert!(checked.contains(&cause), "{checked}");
        wait_until("the log to say why", || agent.log().contains(&cause));
    }
    assert_eq!(connections(&lab, 1).map(|tcp| tcp.wan), [2, 2]);
}

#[test]
fn without_a_gateway_a_neighbour_is_not_taken_for_the_way_out() {
    let lab = veth_site().build();
    let_isp_answer_for_all(&lab);
    let isp = &lab.wan(1).isp;
    // Frames for this MAC go nowhere.
    for neighbour in servers(3) {
        let mac = "lladdr 02:00:00:00:00:77";
        (lab.router).ip(&format!("neigh add {neighbour} {mac} dev wan1"));
    }
    lab.router.ip(FORMS[7].0);
    let _agent =
        lab.start_agent_with_config("health.probe_destinations = false\nalgorithm = 'failover'");
    let (mut at_isp, before) = (lab.wan(1).capture(), isp.counter("Ip", "ForwDatagrams"));
    let _to_neighbours = servers(3).map(|neighbour| lab.call(neighbour));
    for server in servers(3) {
        wait_until("a datagram for the neighbour", || {
            (at_isp.packets().iter()).any(|packet| packet.destination.ip() == server)
        });
    }
    assert_eq!(isp.counter("Ip", "ForwDatagrams"), before);
    for call in calls_on(&lab, 1) {
        call.assert_nothing_lost();
    }
}

#[test]
fn a_packet_that_waits_for_its_gateway_is_not_lost() {
    for routed_link in [Link::veth(), Link::tun(ms(0))] {
        let lab = Site::with_links([routed_link, Link::veth()]).build();
        let mut agent = lab.start_agent_with_config(&with_rules(""));
        agent.kill();
        for wan in [2, 1] {
            lab.router.flush_neighbours(&format!("dev wan{wan}"));
            for call in calls_on(&lab, wan) {
                call.assert_nothing_lost();
            }
        }
    }
}
