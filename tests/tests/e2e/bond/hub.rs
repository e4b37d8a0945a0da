//! Running a hub: its commands, and what it does to its machine.

use std::net::{SocketAddr, SocketAddrV6};

use nix::net::if_::if_nametoindex;
use nix::sys::signal::Signal;
use socket2::Type;
use synrace_lab::{Family, Hub, Lab, Link, Site, wait_until};

use super::limits::{add_neighbour_behind_the_hub, behind_the_hub};
use super::sites::*;
use crate::snapshot::Snapshot;
use crate::traffic::sockets::{deliver, socket, udp};

#[test]
fn status_and_metrics_show_the_peers_and_a_routers_commands_say_no() {
    let lab = two_veths().build();
    let (hub, _agent) = bond(&lab, TUNNEL);
    assert_downloads(&lab);
    let (own_key, peer_key) = (lab.hub().public_key(), lab.router.public_key());
    let status = hub.status();
    assert!(status.public_key == own_key && status.families.ipv4 && status.families.ipv6);
    assert_eq!(
        remote(&hub.peer(1), 2),
        Some(lab.wan(2).address(Family::V4))
    );
    let text = lab.hub().synrace("status").stdout;
    for part in [&own_key, &format!("peer1 {peer_key}: "), "wan2"] {
        assert!(text.contains(part), "{text}");
    }
    let series = format!("synrace_hub_peer_info{{name=\"peer1\",peer=\"{peer_key}\"}}");
    assert_eq!(hub.metric(&series), 1.0);
    assert_eq!(
        hub.metric(&format!(
            "synrace_bond_sessions_total{{peer=\"{peer_key}\"}}"
        )),
        1.0
    );
    (lab.hub()).run_with_input("promtool check metrics", &hub.metrics());
    assert!(!hub.log().contains("WARN"));

    for command in [
        "flows",
        "check",
        "top",
        "drain eth0",
        "explain 198.18.0.11 203.0.113.1:80",
    ] {
        let outcome = lab.hub().synrace(command);
        assert!(
            !outcome.succeeded() && outcome.stderr.contains("this is a hub"),
            "{outcome:?}"
        );
    }
}

#[test]
fn peers_come_and_go_by_a_reload_that_disturbs_no_other() {
    let lab = two_veths().build();
    let other = Site::with_links([Link::veth()]).build_beside(&lab);
    let (mut hub, agent) = bond(&lab, TUNNEL);
    let connections = bonded_connections(&lab);

    let path = lab.write_hub_config(&[&lab.router, &other.router]);
    hub.signal(Signal::SIGHUP);
    let other_agent = other.start_bonded_agent(TUNNEL, ONLY_BOND);
    assert_downloads(&other);

    let good = lab.hub().read(path);
    for (old, new, complaint) in [("name", "nmae", "line 6"), ("7443", "7444", "restart it")] {
        lab.hub().write(path, &good.replace(old, new));
        let outcome = lab.hub().synrace("reload");
        assert!(
            !outcome.succeeded() && outcome.stderr.contains(complaint),
            "{outcome:?}"
        );
        assert_eq!(hub.status().peers.len(), 2);
    }

    lab.write_hub_config(&[&lab.router]);
    hub.order("reload");
    assert_eq!(hub.status().peers.len(), 1);
    wait_until("the removed peer to be cut off", || !other_agent.bond().up);
    exchange(&connections);
    assert_eq!(agent.bond().sessions, 1);
}

#[test]
fn what_is_removed_is_repaired_and_a_closed_firewall_is_pointed_out() {
    let lab = two_veths().build();
    let (hub, agent) = bond(&lab, TUNNEL);
    let machine = lab.hub();
    let facts = || {
        let listings = ["nft --stateless list ruleset", "ip -4 route", "ip -6 route"];
        let mut facts = listings.map(|listing| machine.run(listing)).concat();
        for key in [
            "net.ipv4.conf.eth0.forwarding",
            "net.ipv6.conf.all.forwarding",
        ] {
            facts += &machine.sysctl(key);
        }
        facts
    };
    let intact = facts();
    // A ruleset that is saved with the hub's table in it must load again.
    machine.run_with_input("nft --check -f -", &machine.run("nft list ruleset"));
    for damage in [
        "nft flush ruleset",
        "nft flush chain inet synrace_hub forward",
        "nft flush chain inet synrace_hub input ; add rule inet synrace_hub input accept",
        "ip route del 240.0.0.0/5",
        "ip link set synrace-hub down",
        "busybox sysctl -w net.ipv4.conf.eth0.forwarding=0 net.ipv6.conf.all.forwarding=0",
        "ip link del synrace-hub",
    ] {
        machine.run(damage);
        wait_until(&format!("the repair of `{damage}`"), || facts() == intact);
    }
    wait_until("a new session", || agent.bond().sessions > 1);
    agent.await_bond();
    assert_downloads(&lab);

    let gateway = "default via 2001:db8:eeee::1";
    for (verb, has_ipv6) in [("del", false), ("add", true)] {
        machine.run(&format!("ip -6 route {verb} {gateway}"));
        wait_until("the router to hear of it", || {
            agent.bond().families.ipv6 == has_ipv6
        });
    }

    // As Docker leaves it.
    machine.nft(
        "table ip filter {
            chain DOCKER-USER { return; }
            chain FORWARD {
                type filter hook forward priority filter; policy drop;
                jump DOCKER-USER
                oifname docker0 ct state established,related accept
                iifname docker0 accept
            }
        }",
    );
    wait_until("a warning", || hub.log().contains("`ip filter FORWARD`"));
    assert_eq!(hub.status().warnings.len(), 1);
    machine.nft(
        "insert rule ip filter DOCKER-USER iifname synrace-hub accept
        insert rule ip filter DOCKER-USER oifname synrace-hub ct state established,related accept",
    );
    wait_until("the warning to go", || hub.status().warnings.is_empty());
    assert_downloads(&lab);
}

/// Replaces the hub's IPv6 default route with one that the server advertises.
fn advertise_default_route(lab: &Lab) {
    lab.hub().run("ip -6 route del default");
    lab.hub().set_sysctl("net.ipv6.conf.eth0.accept_ra", 1);
    let speaker = socket(
        &lab.server,
        (Family::V6.any(), 0),
        Type::RAW,
        libc::IPPROTO_ICMPV6,
    );
    speaker.set_multicast_hops_v6(255).unwrap();
    let wire = lab.server.enter(|| if_nametoindex("hub")).unwrap();
    let all_nodes = SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, wire);
    let for_half_an_hour = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    speaker
        .send_to(&for_half_an_hour, &all_nodes.into())
        .unwrap();
    wait_until("the advertised route", || has_advertised_route(lab));
}

fn has_advertised_route(lab: &Lab) -> bool {
    lab.hub()
        .run("ip -6 route show default")
        .contains("proto ra")
}

#[test]
fn a_server_keeps_its_advertised_route_and_becomes_no_router_unless_another_program_asks() {
    let lab = two_veths().build();
    let neighbour = add_neighbour_behind_the_hub(&lab);
    advertise_default_route(&lab);
    let (mut hub, _agent) = bond(&lab, TUNNEL);
    assert!(has_advertised_route(&lab));
    assert_eq!(lab.hub().sysctl("net.ipv6.conf.eth0.forwarding"), "0");
    assert_downloads(&lab);

    let ends = Family::BOTH.map(|family| {
        let inside = SocketAddr::new(behind_the_hub(family, 2), 5000);
        (
            udp(&lab.server, (family.any(), 0)),
            inside,
            udp(&neighbour, inside),
        )
    });
    for (drops, (outside, inside, _)) in (1..).zip(&ends) {
        outside.send_to(b"let me in", inside).unwrap();
        wait_until("a drop", || hub.status().drops["not_a_router"] == drops);
    }

    lab.hub().set_forwarding(true);
    wait_until("the hub to yield", || {
        !hub.status().drops.contains_key("not_a_router")
    });
    hub.down();
    assert!(has_advertised_route(&lab));
    for (outside, inside, listener) in &ends {
        deliver(outside, *inside, listener, 100);
    }
}

#[test]
fn down_and_a_failed_start_leave_nothing() {
    let lab = two_veths().build();
    let (machine, path) = (lab.hub(), lab.write_hub_config(&[&lab.router]));
    machine.set_sysctl("net.ipv6.conf.eth0.accept_ra", 1);
    let (before, good) = (Snapshot::of(machine), machine.read(path));
    for (old, new, complaint) in [
        ("eth0", "eth9", "no interface \"eth9\""),
        ("[::]", "192.0.2.1", "cannot listen on 192.0.2.1"),
        (
            "[hub]",
            "metrics = '192.0.2.1:1'\n[hub]",
            "cannot serve metrics",
        ),
    ] {
        machine.write(path, &good.replace(old, new));
        let outcome = machine.synrace(&format!("hub --config {path}"));
        assert!(
            !outcome.succeeded() && outcome.stderr.contains(complaint),
            "{outcome:?}"
        );
        before.assert_unchanged(machine, complaint);
    }

    machine.write(path, &good);
    Hub::start(machine, path).kill();
    let (mut hub, _agent) = bond(&lab, TUNNEL);
    for folder in ["/run/synrace", "/run/second"] {
        let second = format!("hub --config {path} --run-dir {folder} --metrics 127.0.0.1:1");
        assert!(!machine.synrace(&second).succeeded());
    }
    assert_downloads(&lab);
    hub.down();
    before.assert_unchanged(machine, "down");
}
