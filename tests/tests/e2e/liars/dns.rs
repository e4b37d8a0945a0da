//! An ISP that answers every query with its portal's address.

use std::net::IpAddr;

use synrace_lab::{Family, Host, Lab, Process, addresses, wait_until};

use super::quick_and_slow;
use crate::support::await_udp_sockets;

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
        (Family::V4, "race_dns = false"),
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
            std::thread::sleep(synrace_lab::ms(100));
            agent.metric(failing) == 1.0
        });
        assert!((1..=3).contains(&lies), "{lies} under {config}");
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
