//! An ISP that answers every query with its portal's address.

use std::net::IpAddr;

use synrace_lab::{
    Family, Host, Lab, Link, Process, Site, addresses, assert_in_time, ms, retry_missed_deadline,
    wait_until,
};

use super::quick_and_slow;
use crate::support::{UDP_BY_ROUTE, await_udp_sockets};
use crate::traffic::sockets::{dns_message, udp};

const PORTAL: &str = "192.0.2.99";

/// It has nobody to ask in turn. `data` is for unbound's configuration.
fn start_resolver(host: &Host, addresses: [IpAddr; 2], data: &str) -> Process {
    let [ipv4, ipv6] = addresses;
    let config = format!(
        r#"server:
            username: ""
            chroot: ""
            directory: "/run"
            pidfile: ""
            use-syslog: no
            module-config: "iterator"
            interface: {ipv4}
            interface: {ipv6}
            access-control: 0.0.0.0/0 allow
            access-control: ::/0 allow
            {data}"#
    );
    host.write("/run/unbound.conf", &config);
    let unbound = host.spawn("unbound -d -c /run/unbound.conf");
    await_udp_sockets(host, 53, 2);
    unbound
}

/// `siteN.example` is 192.0.2.N.
fn start_honest_resolver(lab: &Lab) -> Process {
    let record = |number| format!("local-data: 'site{number}.example. A 192.0.2.{number}'\n");
    let data: String = (1..=20).map(record).collect();
    start_resolver(
        &lab.server,
        Family::BOTH.map(addresses::server),
        &format!("local-zone: . static\n{data}"),
    )
}

fn is_answered_truly(lab: &Lab, family: Family, number: u8) -> bool {
    let server = addresses::server(family);
    let answer = (lab.client()).run(&format!(
        "dig -r +tries=1 +timeout=15 +short @{server} site{number}.example"
    ));
    let is_true = answer.trim() == format!("192.0.2.{number}");
    assert!(is_true || answer.trim() == PORTAL, "{answer}");
    is_true
}

#[test]
fn a_link_that_intercepts_dns_wins_no_lookups_until_it_stops() {
    let lab = quick_and_slow();
    let (wan, _honest) = (lab.wan(1), start_honest_resolver(&lab));
    let data = format!("local-zone: . redirect\nlocal-data: '. A {PORTAL}'");
    let _portal = start_resolver(
        &wan.isp,
        Family::BOTH.map(|family| wan.gateway(family)),
        &data,
    );
    let cases = [
        (Family::V4, ""),
        (Family::V6, "algorithm = 'adaptive'"),
        (Family::V4, &format!("race_dns = false{UDP_BY_ROUTE}")),
    ];
    for (family, config) in cases {
        wan.isp.nft(
            "table inet portal {
                chain prerouting { type nat hook prerouting priority dstnat; udp dport 53 redirect; }
            }",
        );
        let mut agent = lab.start_agent_with_config(config);
        let failing = r#"synrace_link_protocol_failing{protocol="dns",wan="wan1"}"#;
        let mut lies = 0;
        wait_until("the verdict", || {
            lies += u8::from(!is_answered_truly(&lab, family, lies + 1));
            std::thread::sleep(ms(100));
            agent.metric(failing) == 1.0
        });
        // There is none if the portal's first answer was late.
        assert!(lies <= 3, "{lies} under {config}");
        for (number, family) in (10..14).zip(Family::BOTH.into_iter().cycle()) {
            assert!(is_answered_truly(&lab, family, number), "{config}");
        }
        assert!((lab.router.synrace("status").stdout).contains("it answers DNS queries itself"));
        assert_eq!(lab.download(family, 1000).wan, 1);

        wan.isp.run("nft delete table inet portal");
        // Unless queries are raced, only time ends the verdict.
        if !config.contains("race_dns") {
            wait_until("the verdict to end", || {
                assert!(is_answered_truly(&lab, family, 20));
                agent.metric(failing) == 0.0
            });
        }
        agent.down();
    }
}

#[test]
fn so_does_one_that_denies_every_name() {
    let lab = quick_and_slow();
    let (wan, _honest) = (lab.wan(1), start_honest_resolver(&lab));
    let gateways = Family::BOTH.map(|family| wan.gateway(family));
    let _portal = start_resolver(&wan.isp, gateways, "local-zone: . always_nxdomain");
    wan.isp.nft(
        "table inet portal {
            chain prerouting { type nat hook prerouting priority dstnat; meta l4proto { tcp, udp } th dport 53 redirect; }
        }",
    );
    let (agent, server) = (lab.start_agent(""), addresses::server(Family::V4));
    let is_found = |flags| {
        let dig = format!("dig -r +short {flags} @{server} site1.example");
        lab.client().run(&dig).trim() == "192.0.2.1"
    };
    let failing = r#"synrace_link_protocol_failing{protocol="dns",wan="wan1"}"#;
    wait_until("the verdict", || {
        is_found("") && agent.metric(failing) == 1.0
    });
    assert!(is_found("+tcp"));
}

#[test]
fn a_link_that_knows_that_a_name_does_not_exist_is_not_the_liar() {
    let lab = quick_and_slow();
    let (wan, _honest) = (lab.wan(1), start_honest_resolver(&lab));
    let gateways = Family::BOTH.map(|family| wan.gateway(family));
    let data = format!("local-zone: . redirect\nlocal-data: '. A {PORTAL}'");
    let _portal = start_resolver(&wan.isp, gateways, &data);
    wan.isp.nft(
        "table inet portal {
            chain prerouting { type nat hook prerouting priority dstnat; udp dport 53 redirect; }
        }",
    );
    let (agent, server) = (lab.start_agent(""), addresses::server(Family::V4));
    let ask = |name: &str| lab.client().run(&format!("dig -r +short @{server} {name}"));
    wait_until("the verdict", || ask("site1.example").trim() == "192.0.2.1");
    for number in 0..8 {
        assert_eq!(ask(&format!("typo{number}.example")), "");
    }
    assert_eq!(
        agent.metric(r#"synrace_link_protocol_failing{protocol="dns",wan="wan2"}"#),
        0.0
    );
}

#[test]
fn a_slow_link_keeps_its_rules_queries() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::tap(ms(1200)), Link::tap(ms(10))]).build();
        let _agent = lab.start_agent_with_config("[[rule]]\nvia = ['wan1']");
        let resolver = udp(&lab.server, (addresses::server(Family::V4), 53));
        let client = udp(lab.client(), (Family::V4.any(), 0));
        for id in 0..2 {
            client
                .send_to(&dns_message(id, false), resolver.local_addr().unwrap())
                .unwrap();
            std::thread::sleep(ms(900 * (1 - u64::from(id))));
        }
        for _ in 0..2 {
            let link = lab.wan_of(resolver.recv_from(&mut [0]).unwrap().1.ip());
            assert_in_time(link == 1, "the second query");
        }
    });
}
