//! Other programs' `ip rule`s that look up main ahead of ours.

use std::thread::sleep;

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Lab, Link, Site, ms, wait_until};

use crate::snapshot::Snapshot;
use crate::traffic::sites::ip;
use crate::traffic::sockets::{join, tcp};

/// A mesh VPN sends its own packets past its table by their mark.
const MESH: [&str; 3] = [
    "priority 5210 fwmark 0x80000/0xff0000 table main",
    "priority 5250 fwmark 0x80000/0xff0000 unreachable",
    "priority 5270 table 52",
];

fn lab() -> Lab {
    let site = Site::with_links([Link::tap(ms(0)), Link::tap(ms(0))]);
    let lab = site.usual_firewall().build();
    lab.router.add_veth("vpn", &lab.router, "vpn-peer");
    lab.router.ip("link set vpn up\nlink set vpn-peer up");
    for family in Family::BOTH {
        let route = "route add default dev vpn table 52";
        lab.router.run(&format!("{} {route}", ip(family)));
    }
    lab
}

fn change(lab: &Lab, verb: &str, rules: &[&str]) {
    let batch: String = rules.iter().map(|r| format!("rule {verb} {r}\n")).collect();
    for family in Family::BOTH {
        (lab.router).run_with_input(&format!("{} -batch -", ip(family)), &batch);
    }
}

fn rules(lab: &Lab) -> String {
    lab.router.run("ip -4 rule") + &lab.router.run("ip -6 rule")
}

/// Waits until the route to host `number` of `subnet`, for a packet with these `keys`, says `expected`.
#[track_caller]
fn await_route(lab: &Lab, (subnet, number): (Subnet, u8), keys: &str, expected: &str) {
    for family in Family::BOTH {
        let question = format!("ip route get {} {keys}", subnet.host(family, number));
        wait_until(&format!("`{question}` to say `{expected}`"), || {
            lab.router.try_run(&question).stdout.contains(expected)
        });
    }
}

const SERVER: (Subnet, u8) = (Subnet::SERVER, 1);
const STEERED: &str = "table 9747";
const IN_TUNNEL: &str = "table 52";

#[test]
fn a_vpn_daemons_marked_packets_fail_over_and_all_others_stay_in_its_tunnel() {
    let lab = lab();
    let bypass = "[[rule]]\nprotocol = 'tcp'\nport = 25\nvia = 'bypass'";
    lab.write_config(bypass);
    let before = Snapshot::of(&lab.router);
    let mut agent = lab.start_agent_with_config(bypass);
    let without_the_daemon = rules(&lab).lines().count();
    change(&lab, "add", &MESH);
    await_route(&lab, SERVER, "mark 0x80000", STEERED);
    await_route(&lab, SERVER, "", IN_TUNNEL);
    await_route(&lab, (Subnet::LAN, 11), "mark 0x80000", "dev lan");
    for family in Family::BOTH {
        let get = format!("ip route get {} mark 0x80000", addresses::server(family));
        for (keys, wan) in [("ipproto tcp dport 25", 1), ("oif wan2", 2)] {
            let route = lab.router.run(&format!("{get} {keys}"));
            let gateway = format!("via {} ", lab.wan(wan).gateway(family));
            assert!(route.contains(&gateway), "{keys}: {route}");
        }
    }

    lab.wan(1).cut();
    for family in Family::BOTH {
        let (socket, listener) = (tcp(&lab.router, (family.any(), 0)), lab.listen(family));
        socket.set_mark(0x80000).unwrap();
        let (connection, source) = join(socket, listener.local_addr().unwrap(), &listener);
        connection.exchange(10_000);
        assert_eq!(lab.wan_of(source), 2);
        connection.close();
    }

    // Without its priority, the deletion would take any earlier rule that is like it.
    change(
        &lab,
        "del",
        &["fwmark 0x80000/0xff0000 table main", MESH[1], MESH[2]],
    );
    wait_until("the mirror to go with the daemon's rule", || {
        rules(&lab).lines().count() == without_the_daemon
    });
    change(&lab, "add", &MESH);
    await_route(&lab, SERVER, "mark 0x80000", STEERED);
    agent.down();
    change(&lab, "del", &MESH);
    before.assert_unchanged(&lab.router, "down");
}

#[test]
fn each_kind_of_rule_keeps_its_meaning() {
    let lab = lab();
    // As wg-quick adds them, at 32765 and 32764, and then two ways around its tunnel.
    let tunnel = [
        "not fwmark 51820 table 52",
        "table main suppress_prefixlength 0",
    ];
    change(&lab, "add", &tunnel);
    change(
        &lab,
        "add",
        &[
            "uidrange 100-199 table main",
            "ipproto udp dport 500 table main",
        ],
    );
    let mut agent = lab.start_agent("");
    for (keys, expected) in [
        ("uid 150", STEERED),
        ("ipproto udp dport 500", STEERED),
        ("mark 51820", STEERED),
        ("uid 200", IN_TUNNEL),
        ("ipproto udp dport 501", IN_TUNNEL),
    ] {
        await_route(&lab, SERVER, keys, expected);
    }
    // A later rule comes before a mirror of its own priority.
    change(&lab, "add", &["priority 100 not uidrange 0-999 table main"]);
    await_route(&lab, SERVER, "uid 1000", STEERED);
    change(&lab, "add", &["priority 99 uidrange 1000-1000 table 52"]);
    await_route(&lab, SERVER, "uid 1000", IN_TUNNEL);
    await_route(&lab, SERVER, "uid 1001", STEERED);
    await_route(&lab, SERVER, "uid 999", IN_TUNNEL);

    // A mirror that the agent did not know again would be replaced, and get another tag.
    let settled = rules(&lab);
    agent.order("reload");
    sleep(ms(100));
    assert_eq!(rules(&lab), settled);

    let check = || lab.router.synrace("check").stdout;
    assert!(!check().contains("`ip rule`"));
    change(&lab, "add", &["priority 99 uidrange 500-500 table main"]);
    assert!(check().contains("`ip rule` at priority 99"));

    // `wg-quick down` deletes rules for as long as it sees this text.
    agent.kill();
    change(&lab, "del", &tunnel);
    assert!(!rules(&lab).contains("from all lookup main suppress_prefixlength 0"));
    await_route(&lab, (Subnet::LAN, 11), "", "dev lan");
}

#[test]
fn a_lookup_in_a_main_without_defaults_still_leads_on_to_the_users_tables() {
    let lab = lab();
    for (family, wan) in Family::BOTH.into_iter().flat_map(|f| [(f, 1), (f, 2)]) {
        let route = format!("default via {} dev wan{wan}", lab.wan(wan).gateway(family));
        (lab.router).ip(&format!(
            "route del {route}\nroute add {route} table 10{wan}"
        ));
    }
    change(
        &lab,
        "add",
        &["priority 50 table main", "priority 60 fwmark 2 table 102"],
    );
    let _agent = lab.start_agent("--wan wan1 --wan wan2");
    await_route(&lab, SERVER, "mark 2", "table 102");
    await_route(&lab, SERVER, "", STEERED);
}

#[test]
fn check_warns_of_routes_that_override_the_default() {
    let lab = Site::with_links([Link::veth(), Link::veth()]).build();
    let is_named = || (lab.router.synrace("check").stdout).contains("overrides the default route");
    assert!(!is_named());
    lab.router.run("ip tuntap add vpn mode tun");
    lab.router.run("ip link set vpn up");
    lab.router.run("ip route add 128.0.0.0/1 dev vpn");
    assert!(is_named());
}
