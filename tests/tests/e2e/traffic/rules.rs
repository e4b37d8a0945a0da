//! `[[rule]]` gives a host, such as a mail server, a fixed source address.

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Link, ms, wait_until};

use super::inbound::{assert_router_and_forward_answer, open_ports};
use super::sites::*;
use super::sockets::*;

fn for_client(number: u8, rest: &str) -> String {
    let rule = |family| {
        format!(
            "[[rule]]\nsource = \"{}\"\n{rest}\n",
            addresses::client(family, number)
        )
    };
    Family::BOTH.map(rule).concat()
}

#[test]
fn a_host_keeps_to_its_link_and_falls_back_only_if_it_may() {
    let lab = firewalled(two_links()).clients(2).build();
    let rules =
        for_client(1, "via = [\"wan1\"]") + &for_client(2, "via = [\"wan1\"]\nfallback = \"drop\"");
    let agent = lab.start_agent_with_config(&rules);
    let servers = Family::BOTH.map(addresses::server);
    for server in servers {
        for host in &lab.clients {
            assert_eq!(links_taken(&lab, host, server, 0), [1, 1]);
        }
    }
    assert_eq!(agent.status().races, 0);

    lab.router.run("ip link set wan1 down");
    wait_until("the link to be down", || !agent.status().link(1).up);
    let mut other_link = lab.wan(2).capture();
    for server in servers {
        assert_eq!(links_taken(&lab, lab.client(), server, 0), [2, 2]);
        let any = (Family::of(server).any(), 0);
        let refused = || agent.status().drops.get("no_link").copied().unwrap_or(0);
        let before = refused();
        udp(&lab.clients[1], any)
            .send_to(b"hello", (server, 25))
            .unwrap();
        let mail = std::net::SocketAddr::new(server, 25).into();
        assert!(
            tcp(&lab.clients[1], any)
                .connect_timeout(&mail, ms(50))
                .is_err()
        );
        wait_until("both to be dropped", || refused() >= before + 2);
    }
    assert_eq!(
        other_link
            .with_probes()
            .filter(|packet| packet.destination.port() == 25)
            .count(),
        0
    );
}

#[test]
fn the_first_match_wins_between_links_and_bypass() {
    let fixed = |family| Subnet::access(51).host(family, 25);
    let [v4, v6] = Family::BOTH.map(|family| fixed(family).to_string());
    let [first, second] = two_links();
    let links = [first.owning(&v4).owning(&v6), second, Link::tap(ms(20))];
    let lab = firewalled(links).clients(2).build();
    open_ports(&lab);
    for family in Family::BOTH {
        let (ip, client) = (family.nft(), addresses::client(family, 1));
        lab.router.nft(&format!(
            "insert rule inet firewall postrouting oifname wan1 {ip} saddr {client} snat {ip} to {}",
            fixed(family)
        ));
    }
    let rules = [
        "[[rule]]\nprotocol = \"tcp\"\nport = 7001\nvia = [\"wan3\"]\n",
        "[[rule]]\nprotocol = \"tcp\"\nport = 7002\nvia = \"bypass\"\n",
        &for_client(1, "via = \"bypass\""),
        "[[rule]]\nport = 7002\nvia = [\"wan3\"]\n",
        UDP_BY_ROUTE,
    ];
    let _agent = lab.start_agent_with_config(&(NO_AFFINITY.to_owned() + &rules.concat()));
    for family in Family::BOTH {
        let (server, fixed) = (addresses::server(family), fixed(family));
        let of_first = |port| seen_as(&lab, lab.client(), family.any(), (server, port));
        assert_eq!(of_first(7000), [fixed; 2]);
        assert_eq!(of_first(7001), [lab.wan(3).address(family), fixed]);
        assert_eq!(of_first(7002), [fixed; 2]);
        for (port, links) in [(7000, [2, 1]), (7001, [3, 1]), (7002, [1, 3])] {
            assert_eq!(
                links_taken(&lab, &lab.clients[1], server, port),
                links,
                "port {port}"
            );
        }
        // The host that bypasses is also behind a port forward, on every link.
        for wan in &lab.wans {
            assert_router_and_forward_answer(&lab, wan.address(family));
        }
    }
}

#[test]
fn rules_match_port_ranges_dscp_marks_and_interfaces_among_a_thousand() {
    let lab = firewalled([Link::veth(), Link::veth(), Link::veth()]).build();
    lab.router.nft(
        "table inet marks {
            chain prerouting {
                type filter hook prerouting priority mangle;
                th dport 7010 meta mark set 0x1234
                th dport 7011 meta mark set 0x1334
                th dport 7020 ip dscp set ef
                th dport 7020 ip6 dscp set ef
            }
        }",
    );
    let idle = (0..1000).map(|n| format!("[[rule]]\nport = {}\nvia = ['wan3']\n", 20_000 + n));
    let rules = [
        "fwmark = '0x1300/0xff00'\nport = '7000-65535'\nlan = 'lan'\nvia = 'bypass'",
        "port = '7001-7003'\nvia = ['wan3']",
        "fwmark = '0x200/0xf00'\nvia = ['wan3']",
        "dscp = 46\nvia = ['wan3']",
        "lan = 'guests'\nvia = ['wan1']",
        "lan = 'lo'\nvia = ['wan3']",
        "lan = 'lan'\nvia = ['wan2']",
    ];
    let rules = rules.map(|keys| format!("[[rule]]\n{keys}\n")).concat();
    let agent = lab.start_agent_with_config(&(idle.collect::<String>() + &rules));
    let installed = lab.router.run("ip rule");
    for server in Family::BOTH.map(addresses::server) {
        for (port, wan) in [
            (7000, 2),
            (7001, 3),
            (7003, 3),
            (7004, 2),
            (7010, 3),
            (7011, 1),
            (7020, 3),
            (20_999, 3),
        ] {
            assert_eq!(
                links_taken(&lab, lab.client(), server, port),
                [wan; 2],
                "port {port}"
            );
        }
        assert_eq!(links_taken(&lab, &lab.router, server, 7000), [3; 2]);
    }
    agent.order("reload");
    assert_eq!(lab.router.run("ip rule"), installed);
}
