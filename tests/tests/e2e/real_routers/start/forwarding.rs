//! Turning IPv6 forwarding on or off must not cost a machine the default route that it was advertised.

use std::net::SocketAddrV6;

use nix::net::if_::if_nametoindex;
use socket2::Type;
use synrace_lab::{Family, Host, Hub, Link, Site, wait_until};

use crate::bond::sites::two_veths;
use crate::traffic::sockets::socket;

fn has_advertised_route(host: &Host) -> bool {
    host.run("ip -6 route show default").contains("proto ra")
}

/// Replaces the default route on the host's `interface` with one that `gateway` advertises on `wire`.
fn advertise((host, interface): (&Host, &str), (gateway, wire): (&Host, &str)) {
    host.run(&format!("ip -6 route del default dev {interface}"));
    let any = (Family::V6.any(), 0);
    let speaker = socket(gateway, any, Type::RAW, libc::IPPROTO_ICMPV6);
    speaker.set_multicast_hops_v6(255).unwrap();
    let wire = gateway.enter(|| if_nametoindex(wire)).unwrap();
    let all_nodes = SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, wire);
    let for_half_an_hour = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    // It counts only once the gateway has its link-local address.
    wait_until("the advertised route", || {
        let _ = speaker.send_to(&for_half_an_hour, &all_nodes.into());
        has_advertised_route(host)
    });
}

#[test]
fn following_the_advice_of_check_keeps_the_route() {
    let lab = Site::with_links([Link::veth()]).build();
    let router = &lab.router;
    let check = || router.synrace("check --lan lan --wan wan1").stdout;
    router.set_sysctl("net.ipv6.conf.all.forwarding", 0);
    router.set_sysctl("net.ipv6.conf.wan1.accept_ra", 1);
    advertise((router, "wan1"), (&lab.wan(1).isp, "customer"));
    let report = check();
    let words = report.split([' ', '\n', '`']);
    for setting in words.filter(|word| word.starts_with("net.ipv6.")) {
        let (key, value) = setting.split_once('=').unwrap();
        router.set_sysctl(key, value);
    }
    assert_eq!(router.sysctl("net.ipv6.conf.all.forwarding"), "1");
    assert!(has_advertised_route(router), "{report}");
    assert!(!check().contains("accept_ra"));

    router.set_sysctl("net.ipv6.conf.wan1.accept_ra", 1);
    router.run("ip -6 route del default");
    assert!(check().contains("net.ipv6.conf.wan1.accept_ra=2"));
}

#[test]
fn a_hub_with_an_interface_in_a_routers_role_keeps_the_route_through_down() {
    let lab = two_veths().build();
    let machine = lab.hub();
    machine.ip("link add guests type veth peer name guest\n");
    machine.set_sysctl("net.ipv6.conf.guests.forwarding", 1);
    machine.set_sysctl("net.ipv6.conf.eth0.accept_ra", 1);
    let mut hub = Hub::start(machine, lab.write_hub_config(&[&lab.router]));
    // The kernel looks for routes to delete only if one has come since it last did.
    advertise((machine, "eth0"), (&lab.server, "hub"));
    hub.down();
    assert!(has_advertised_route(machine));
    assert_eq!(machine.sysctl("net.ipv6.conf.guests.forwarding"), "1");
    assert_eq!(machine.sysctl("net.ipv6.conf.eth0.accept_ra"), "1");
}
