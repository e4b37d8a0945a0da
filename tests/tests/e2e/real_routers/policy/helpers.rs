//! Protocols that need a conntrack helper, through a firewall that lets in only what is related.

use synrace_lab::{BOND_ALL, BY_HUB, Family, Lab, Link, Site, addresses, ms, wait_until};

use super::services::{Ftp, Phone, call_by_pptp, fetch_by_tftp};
use crate::snapshot::Snapshot;
use crate::traffic::sites::{ALL_VIA_WAN2, firewalled, side_by_side, start};
use crate::traffic::sockets::udp;

fn site() -> Site {
    firewalled([Link::tap(ms(0)), Link::tap(ms(0))])
}

/// The LAN may open only these four services, so even passive FTP depends on its helper.
fn assign_helpers(lab: &Lab) {
    let (mut objects, mut assignments, mut openings) =
        (String::new(), String::new(), String::new());
    for (name, protocol, port, family) in [
        ("ftp", "tcp", 21, "inet"),
        ("tftp", "udp", 69, "inet"),
        ("sip", "udp", 5060, "inet"),
        ("pptp", "tcp", 1723, "ip"),
    ] {
        objects += &format!(
            "ct helper {name}-helper {{ type \"{name}\" protocol {protocol}; l3proto {family}; }}\n"
        );
        assignments += &format!("{protocol} dport {port} ct helper set \"{name}-helper\"\n");
        openings += &format!("iifname lan {protocol} dport {port} accept\n");
    }
    lab.router.nft(&format!(
        "table inet helped {{
            {objects}
            chain assign {{\n{assignments}}}
            chain prerouting {{ type filter hook prerouting priority filter; jump assign; }}
            chain output {{ type filter hook output priority filter; jump assign; }}
            chain forward {{
                type filter hook forward priority filter; policy drop;
                ct state established,related accept
                {openings}
            }}
        }}"
    ));
}

#[track_caller]
fn assert_all_work_on(lab: &Lab, wan: u8) {
    for family in Family::BOTH {
        let ftp = Ftp::on(lab, family);
        assert_eq!(ftp.fetch(lab, lab.client(), true), wan);
        assert_eq!(ftp.fetch(lab, lab.client(), false), wan);
        assert_eq!(ftp.fetch(lab, &lab.router, true), wan);
        assert_eq!(fetch_by_tftp(lab, family), wan);
    }
    assert_eq!(call_by_pptp(lab), wan);
}

#[test]
fn they_work_on_the_link_that_their_rule_names_with_either_fast_path() {
    side_by_side(&["xdp", "tc"], |fast_path| {
        let lab = site().build();
        assign_helpers(&lab);
        // Each key must narrow its rule, or else that rule would take the connections.
        let keys = [
            "source = '192.0.2.1'",
            "destination = '2001:db8:9::/48'",
            "port = '22-68'",
            "protocol = 'icmp'",
            "dscp = 46",
            "fwmark = '4/4'",
            "lan = 'guests'",
        ];
        let others = keys.map(|key| format!("[[rule]]\n{key}\nvia = ['wan1']\n"));
        let config = others.concat().repeat(100) + ALL_VIA_WAN2;
        lab.write_config(&config);
        let before = Snapshot::of(&lab.router);
        let mut agent = start(&lab, fast_path, &config);
        assert_all_work_on(&lab, 2);
        let is_expected = |line: &str| {
            ["never applies", "guests", "more such"]
                .iter()
                .any(|words| line.contains(words))
        };
        let log = agent.log();
        assert!(
            log.lines()
                .filter(|line| line.contains("WARN"))
                .all(is_expected),
            "{log}"
        );
        let saved = lab.router.run("nft list table inet synrace_helpers");
        lab.router.run_with_input("nft --check --file -", &saved);
        agent.down();
        before.assert_unchanged(&lab.router, "down");
    });
}

#[test]
fn they_leave_a_dead_link_unless_their_rule_forbids_it() {
    let lab = site().build();
    let targets = Family::BOTH.map(|family| addresses::server(family).to_string());
    let _agent = lab.start_agent_with_config(&format!(
        "[health]\ntargets = {targets:?}\n\
         [[rule]]\nlan = 'lan'\nprotocol = 'udp'\nport = 69\ndscp = 10\nvia = ['wan1']\nfallback = 'drop'"
    ));
    assign_helpers(&lab);
    wait_until("the agent to notice the helpers", || {
        lab.router
            .run("nft list tables")
            .contains("synrace_helpers")
    });
    let phones = Family::BOTH.map(|family| Phone::on(&lab, family));
    let await_phones_on = |wan| {
        for phone in &phones {
            wait_until("the phone to register", || {
                phone.register(&lab) == Some(wan)
            });
        }
    };
    await_phones_on(1);

    lab.wan(1).cut();
    await_phones_on(2);
    assert_all_work_on(&lab, 2);

    let confined = "udp dport 69 @th,64,8 0x21";
    let leaked = lab.server.count_packets("prerouting", confined);
    let forwarded = lab.router.count_packets("postrouting", confined);
    for family in Family::BOTH {
        let socket = udp(lab.client(), (family.any(), 0));
        let options = socket2::SockRef::from(&socket);
        match family {
            Family::V4 => options.set_tos_v4(10 << 2).unwrap(),
            Family::V6 => options.set_tclass_v6(10 << 2).unwrap(),
        }
        socket
            .send_to(b"!", (addresses::server(family), 69))
            .unwrap();
        // The links keep order, so this comes after anything that leaks.
        assert_eq!(Ftp::on(&lab, family).fetch(&lab, lab.client(), true), 2);
    }
    assert_eq!((forwarded.packets(), leaked.packets()), (2, 0));
}

#[test]
fn bonded_connections_stay_in_the_bond_and_the_cure_that_is_logged_works() {
    let lab = site().with_hub().build();
    assign_helpers(&lab);
    let _hub = lab.start_hub();
    let agent = lab.start_bonded_agent("", BOND_ALL);
    wait_until("the warning", || agent.log().contains("conntrack helper"));
    let ftp = Ftp::on(&lab, Family::V4);
    assert_eq!(ftp.fetch(&lab, lab.client(), false), BY_HUB);

    let cure = "[[rule]]\nprotocol = \"tcp\"\nport = 21\nvia = [\"wan1\", \"wan2\"]\nfallback = \"drop\"\n";
    let path = lab.write_config(&lab.bond_config("", BOND_ALL));
    let report = lab.router.synrace(&format!("check --config {path}")).stdout;
    let advice: String = report.lines().map(|l| l.trim().to_owned() + "\n").collect();
    assert!(advice.contains(cure), "{advice}");
    lab.write_config(&lab.bond_config("", &format!("{cure}{BOND_ALL}")));
    agent.order("reload");
    assert_eq!(ftp.fetch(&lab, lab.client(), true), 1);
}
