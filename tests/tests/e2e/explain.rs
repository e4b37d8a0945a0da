//! What `synrace explain` says, against the links that real traffic then takes.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use serde_json::Value;
use synrace_lab::{Family, Lab, Link, PATIENCE, Site, addresses, ms, wait_until};

use crate::pinned::{reload, servers};

const LINKS: &str = "
[[wan]]\ninterface = 'wan1'
[[wan]]\ninterface = 'wan2'
[[wan]]\ninterface = 'wan3'\nmetered = true\n";

fn links_with_wan1s(keys: &str) -> String {
    LINKS.replace("'wan1'", &format!("'wan1'\n{keys}"))
}

fn three_links() -> Lab {
    let links = [Link::tap(ms(100)), Link::tap(ms(4)), Link::tap(ms(2))];
    Site::with_links(links).usual_firewall().build()
}

#[track_caller]
fn explain(lab: &Lab, server: SocketAddr, flags: &str) -> Value {
    let client = addresses::client(Family::of(server.ip()), 1);
    let outcome = lab
        .router
        .synrace(&format!("explain --json {client} {server} {flags}"));
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"))
}

fn taking_part(explanation: &Value) -> Vec<u8> {
    let links = (1..).zip(explanation["links"].as_array().unwrap());
    (links
        .filter(|(_, link)| link["takes_part"] == true)
        .map(|(number, _)| number))
    .collect()
}

fn listen(lab: &Lab, server: IpAddr, port: u16) -> TcpListener {
    lab.server
        .enter(|| TcpListener::bind((server, port)))
        .unwrap()
}

/// Asks, and then connects. Returns what was said.
#[track_caller]
fn assert_takes(lab: &Lab, listener: &TcpListener, flags: &str, links: &[u8]) -> Value {
    let said = explain(lab, listener.local_addr().unwrap(), flags);
    assert_eq!(taking_part(&said), links, "{said:#}");
    let taken = lab.connect_from(lab.client(), 0, listener).wan;
    assert!(links.contains(&taken), "it took wan{taken}: {said:#}");
    said
}

#[track_caller]
fn assert_why_not(said: &Value, wan: usize, reason: &str) {
    let given = said["links"][wan - 1]["reason"].as_str();
    assert!(
        given.is_some_and(|given| given.starts_with(reason)),
        "{said:#}"
    );
}

#[test]
fn connections_take_the_links_that_it_names() {
    let lab = three_links();
    // Before the agent starts, as a change to the firewall may make the round robin begin again.
    lab.router.nft(
        "table inet marks { chain prerouting {
            type filter hook prerouting priority mangle
            tcp dport 7001 ip dscp set 46
            tcp dport 7001 ip6 dscp set 46
            tcp dport 7002 meta mark set 0x101
        }; }",
    );
    // The handicap outweighs what a busy machine adds to the measured costs.
    let links = links_with_wan1s("handicap_ms = 500");
    let _agent = lab.start_agent_with_config(&format!(
        "{links}
        [[rule]]\nport = '6000-6100'\nvia = ['wan1']
        [[rule]]\ndscp = 46\nvia = ['wan3']
        [[rule]]\nfwmark = '0x100/0xf00'\nlan = 'lan'\nvia = ['wan2', 'wan1']\nalgorithm = 'failover'
        [[rule]]\nport = 7003\nalgorithm = 'round-robin'
        [[rule]]\nport = 7004\naffinity = 'pair'"
    ));
    for server in servers(1) {
        let on = |port| listen(&lab, server, port);
        let plain = assert_takes(&lab, &on(7000), "", &[1, 2]);
        assert_eq!([&plain["outcome"], &plain["lan"]], ["raced", "lan"]);
        assert!(plain["rule"].is_null() && plain["remembered"].is_null());
        assert_why_not(&plain, 3, "standby");

        let by_port = assert_takes(&lab, &on(6050), "", &[1]);
        assert!(by_port["rule"] == 1 && by_port["outcome"] == "placed");
        assert_why_not(&by_port, 2, "not in the rule");
        assert_eq!(assert_takes(&lab, &on(7001), "--dscp 46", &[3])["rule"], 2);
        assert_eq!(
            assert_takes(&lab, &on(7002), "--fwmark 0x101", &[2])["algorithm"],
            "failover"
        );

        // Asking takes no turn.
        let in_turn = on(7003);
        let turns = [(); 2].map(|()| {
            assert_eq!(
                taking_part(&explain(&lab, (server, 7003).into(), "")),
                [1, 2]
            );
            lab.connect_from(lab.client(), 0, &in_turn).wan
        });
        assert_eq!(turns[0] + turns[1], 3);
    }
    for server in servers(2) {
        let udp = explain(&lab, (server, 9).into(), "--protocol udp");
        assert_eq!(taking_part(&udp), [2]);
        lab.call(server)
            .await_echo_as(lab.wan(2).address(Family::of(server)));

        let paired = assert_takes(&lab, &listen(&lab, server, 7004), "", &[2]);
        assert_eq!(
            [&paired["affinity"], &paired["remembered"]],
            ["pair", "wan2"]
        );
    }
}

#[test]
fn it_says_why_a_link_is_left_out() {
    let lab = three_links();
    let rule = "[[rule]]\nport = 7001\nvia = ['wan2']\nfallback = 'drop'";
    let config = |keys: &str| links_with_wan1s(keys) + rule;
    let agent = lab.start_agent_with_config(&config("handicap_ms = 30"));
    let server = addresses::server(Family::V4);
    let listener = listen(&lab, server, 7000);
    let text = lab
        .router
        .synrace(&format!("explain 198.18.0.11 {server}"))
        .stdout;
    for line in [
        "Rule        none",
        "wan1               30 ms  yes",
        "0 ms  no: standby",
    ] {
        assert!(text.contains(line), "{text}");
    }

    agent.order("drain wan2");
    assert_why_not(&assert_takes(&lab, &listener, "", &[1]), 2, "draining");
    agent.order("undrain wan2");
    lab.router.run("ip link set wan2 carrier off");
    agent.await_state(2, "down");
    assert_why_not(
        &assert_takes(&lab, &listener, "", &[1]),
        2,
        "down (no carrier)",
    );
    let confined = explain(&lab, (server, 7001).into(), "");
    assert_eq!(confined["outcome"], "dropped");
    assert_why_not(&confined, 1, "not in the rule");

    reload(&lab, &agent, &config("quota = '10 kB'"));
    lab.download(Family::V4, 10_000);
    wait_until("wan1 to stand by", || agent.status().link(1).standby);
    assert_why_not(&assert_takes(&lab, &listener, "", &[3]), 1, "its quota");
}

#[test]
fn it_asks_the_kernel_what_synrace_never_sees() {
    let lab = three_links();
    let _agent =
        lab.start_agent_with_config(&format!("{LINKS}[[rule]]\nport = 7001\nvia = 'bypass'"));
    for family in Family::BOTH {
        let [first, second, third] = [1, 2, 3].map(|number| servers(number)[family as usize]);
        let (ip, gateway) = (
            if first.is_ipv4() { "ip -4" } else { "ip -6" },
            lab.wan(3).gateway(family),
        );
        lab.router
            .run(&format!("{ip} route add {second} via {gateway}"));
        lab.router
            .run(&format!("{ip} route add default via {gateway} table 300"));
        lab.router.run(&format!(
            "{ip} rule add ipproto tcp dport 7002 table 300 priority 100"
        ));
        lab.router.run(&format!("{ip} route add prohibit {third}"));
        for (server, port, outcome, table) in [
            (first, 7001, "bypassed", 254),
            (second, 7000, "left-alone", 254),
            (first, 7002, "left-alone", 300),
        ] {
            let said = explain(&lab, (server, port).into(), "");
            assert!(
                said["outcome"] == outcome && said["route"]["table"] == table,
                "{said:#}"
            );
            assert_eq!(said["rule"] == 1, outcome == "bypassed");
            let taken = lab
                .connect_from(lab.client(), 0, &listen(&lab, server, port))
                .wan;
            assert_eq!(said["route"]["interface"], format!("wan{taken}"));
        }
        assert_eq!(
            explain(&lab, (third, 80).into(), "")["outcome"],
            "unroutable"
        );
        assert!(lab.client().dial(0, (third, 80).into()).is_err());

        let own = |source: IpAddr| {
            lab.router
                .synrace(&format!("explain {source} {first} --protocol icmp"))
                .stdout
        };
        assert!(own(family.any()).contains("on the router to"));
        assert!(own(lab.wan(2).address(family)).contains("that link's own address"));
    }
    for (arguments, complaint) in [
        ("198.18.0.11 2001:db8:ffff::1", "different families"),
        ("203.0.113.1 198.18.0.11", "give the client first"),
        (
            "198.18.0.11 203.0.113.1 --lan nowhere",
            "no interface named",
        ),
        ("198.18.0.11 203.0.113.1 --dscp 64", "64 is not in"),
    ] {
        let outcome = lab.router.synrace(&format!("explain {arguments}"));
        assert!(
            !outcome.succeeded() && outcome.stderr.contains(complaint),
            "{outcome:?}"
        );
    }
}

#[test]
fn dns_queries_leave_by_the_links_that_it_names() {
    let lab = three_links();
    let agent = lab.start_agent_with_config(LINKS);
    let resolver = SocketAddr::new(addresses::server(Family::V4), 53);
    let server = lab.server.enter(|| UdpSocket::bind(resolver)).unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let handicapped = links_with_wan1s("handicap_ms = 5");
    for (config, links) in [(handicapped.as_str(), &[2][..]), (LINKS, &[1, 2])] {
        reload(&lab, &agent, config);
        assert_eq!(
            taking_part(&explain(&lab, resolver, "--protocol udp")),
            links
        );
        let client = lab.client().enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        let query = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x07example\0\0\x01\0\x01";
        client.send_to(query, resolver).unwrap();
        let arrival = |_| lab.wan_of(server.recv_from(&mut [0; 512]).unwrap().1.ip());
        let mut taken: Vec<_> = links.iter().map(arrival).collect();
        taken.sort_unstable();
        assert_eq!(taken, links);
    }
}
