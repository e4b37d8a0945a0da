//! Lists, negations, files and names in rules.

use std::net::{Ipv4Addr, Ipv6Addr};

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Lab, Link, Site, ms};

use super::{in_every_way, json, list, office};
use crate::pinned::servers;
use crate::support::NO_AFFINITY;
use crate::traffic::sites::{ALL_VIA_WAN2, start};
use crate::traffic::sockets::*;

/// What `keys` match takes `wan1`, and the rest `wan2`.
fn split_by(keys: &str) -> String {
    format!("{NO_AFFINITY}[[rule]]\nname = 'chosen'\n{keys}\nvia = 'wan1'\n{ALL_VIA_WAN2}")
}

/// For TCP and UDP in both families.
#[track_caller]
fn links_to(lab: &Lab, server: u8, port: u16) -> [[u8; 2]; 2] {
    servers(server).map(|address| links_taken(lab, lab.client(), address, port))
}

#[test]
fn every_key_takes_a_list_and_has_a_twin() {
    in_every_way(|way| {
        let lab = office();
        let mac = lab.client().run("ip -brief link show eth0");
        let mac = mac.split_whitespace().nth(2).unwrap().to_uppercase();
        let quoted = |all: [_; 2]| format!("{:?}", all.map(|ip: std::net::IpAddr| ip.to_string()));
        let agent = start(&lab, way, "");
        let mut port = 7000;
        for (key, matching, other) in [
            (
                "source",
                quoted(Family::BOTH.map(|family| addresses::client(family, 1))),
                quoted(servers(1)),
            ),
            ("destination", quoted(servers(1)), quoted(servers(2))),
            ("protocol", "['TCP', 17]".into(), "['gre', 50]".into()),
            (
                "port",
                "[80, '7000-7999']".into(),
                "[80, '8000-65535']".into(),
            ),
            (
                "source_port",
                "[1, '1024-65535']".into(),
                "[1, '2-1023']".into(),
            ),
            ("dscp", "[0, 46]".into(), "[8, 46]".into()),
            ("lan", "['lan', 'lo']".into(), "['lo']".into()),
            (
                "mac",
                format!("['02:00:00:00:00:01', '{mac}']"),
                "'02:00:00:00:00:01'".into(),
            ),
            (
                "fwmark",
                "[7, '0/0xf00']".into(),
                "[7, '0x100/0xf00']".into(),
            ),
        ] {
            if key == "mac" && way == "off" {
                continue;
            }
            for (not, value, wan) in [
                ("", &matching, 1),
                ("", &other, 2),
                ("not_", &matching, 2),
                ("not_", &other, 1),
            ] {
                let keys = format!("{not}{key} = {value}");
                lab.write_config(&split_by(&keys));
                agent.order("reload");
                port += 1;
                assert_eq!(links_to(&lab, 1, port), [[wan; 2]; 2], "{keys}");
            }
        }
    });
}

#[test]
fn a_protocol_without_ports_is_matched_by_name_or_number() {
    let lab = Site::with_links([Link::veth(), Link::veth()]).build();
    let _agent = lab.start_agent_with_config("[[rule]]\nprotocol = ['GRE', 50]\nvia = 'wan2'");
    for family in Family::BOTH {
        pass_without_ports(&lab, lab.wan(2).address(family));
    }
}

#[test]
fn a_countrys_prefixes_come_from_a_file_that_a_reload_reads_again() {
    let lab = office();
    let ipv4 = (0..70_000).map(|n| format!("{}/24\r\n", Ipv4Addr::from((16 << 24) + n * 512)));
    let ipv6 =
        (0..30_000).map(|n| format!("{}/48\r\n", Ipv6Addr::new(0x3fff, 1, n * 2, 0, 0, 0, 0, 0)));
    let country: String = ipv4.chain(ipv6).collect();
    let save = |[ipv4, ipv6]: [String; 2]| {
        let text = format!("\u{feff}# abroad\r\n\r\n{country} {ipv4} # ours\r\n{ipv6}");
        lab.router.write("/run/abroad.txt", &text);
    };
    save(servers(1).map(|ip| ip.to_string()));
    let agent = lab.start_agent_with_config(&split_by("destination_file = '/run/abroad.txt'"));
    assert_eq!(
        [1, 2].map(|server| links_to(&lab, server, 0)),
        [[[1; 2]; 2], [[2; 2]; 2]]
    );
    for (address, rule) in [("17.0.2.9", 1), ("17.0.3.9", 2)] {
        assert_eq!(
            json(&lab.router, &format!("explain 198.18.0.11 {address}"))["rule"],
            rule
        );
    }

    save(servers(2).map(|ip| ip.to_string()));
    agent.order("reload");
    save(["192.0.2.0/33".into(), String::new()]);
    let refusal = lab.router.synrace("reload").stderr;
    assert!(
        refusal.contains("abroad.txt") && refusal.contains("line 100003"),
        "{refusal}"
    );
    assert_eq!(
        [1, 2].map(|server| links_to(&lab, server, 0)),
        [[[2; 2]; 2], [[1; 2]; 2]]
    );
}

#[test]
fn a_rules_name_and_hits_stay_with_it_when_it_moves() {
    let (lab, name) = (office(), "mail \"1\" <b>\\");
    let rule = format!("[[rule]]\nname = '{name}'\nport = 7001\nvia = 'wan2'\n");
    let agent = lab.start_agent_with_config(&rule);
    let open = |server| {
        Call::to(
            udp(lab.client(), (Family::of(server).any(), 0)),
            udp(&lab.server, (server, 7001)),
        )
    };
    let _calls = servers(1).map(open);
    lab.write_config(&format!("[[rule]]\nname = 'first'\nport = 9\n{rule}"));
    agent.order("reload");
    let _more = open(servers(2)[0]);

    let flows = list(&lab.router, "flows");
    assert_eq!(flows.iter().filter(|flow| flow["rule"] == name).count(), 3);
    assert_eq!(
        json(&lab.router, "explain 198.18.0.11 203.0.113.1:7001")["rule_name"],
        name
    );
    let hits = serde_json::json!([{ "name": "first", "hits": 0 }, { "name": name, "hits": 3 }]);
    assert_eq!(json(&lab.router, "status")["rules"], hits);
    let metrics = agent.metrics();
    assert!(
        metrics.contains(r#"synrace_rule_hits_total{rule="mail \"1\" <b>\\"} 3"#),
        "{metrics}"
    );
    lab.router
        .run_with_input("promtool check metrics", &metrics);
}

#[test]
fn a_bypass_rule_covers_its_lists_and_ranges_to_their_ends() {
    let lab = Site::with_links([Link::tap(ms(0)), Link::tap(ms(0))])
        .usual_firewall()
        .build();
    let spared = Family::BOTH.map(|family| Subnet::SERVER.host(family, 2).to_string());
    let _agent = lab.start_agent_with_config(&format!(
        "{NO_AFFINITY}[[rule]]\nport = [90, '65000-65535']\nnot_destination = {spared:?}\nvia = 'bypass'\n{ALL_VIA_WAN2}"
    ));
    for (server, port, wan) in [
        (1, 90, 1),
        (1, 91, 2),
        (1, 64_999, 2),
        (1, 65_534, 1),
        (1, 65_535, 1),
        (2, 90, 2),
        (2, 65_535, 2),
    ] {
        assert_eq!(
            links_to(&lab, server, port),
            [[wan; 2]; 2],
            "{server}:{port}"
        );
    }
}
