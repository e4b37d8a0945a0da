//! Unbound, asked by dig and by the C library.

use std::fs;
use std::time::Instant;

use synrace_lab::{Family, Host, Lab, Link, Process, Site, addresses, ms, wait_until};

use super::{await_udp_sockets, drops, filter_at_isp, races, unwanted_datagrams, wins};
use crate::support::{FAST, SLOW, favour, slow_and_fast};

const ADDRESS: &str = "192.0.2.80";
const ADDRESS_6: &str = "2001:db8:80::80";

/// Serves the customers of these links, and refuses the others. It has nobody to ask in turn.
fn start_unbound(lab: &Lab, customers: &[u8]) -> Process {
    let mut config = format!(
        r#"server:
            username: ""
            chroot: ""
            directory: "/run"
            pidfile: ""
            use-syslog: no
            log-queries: yes
            module-config: "iterator"
            max-udp-size: 4096
            local-zone: "." static
            local-data: "www.example. A {ADDRESS}"
            local-data: "www.example. AAAA {ADDRESS_6}"
        "#
    );
    for record in 0..8 {
        config += &format!("local-data: 'big.example. TXT {record:0200}'\n");
    }
    for family in Family::BOTH {
        config += &format!("interface: {}\n", addresses::server(family));
        for &wan in customers {
            let customer = lab.wan(wan).public_address(family);
            let length = if customer.is_ipv4() { 32 } else { 128 };
            config += &format!("access-control: {customer}/{length} allow\n");
        }
    }
    let server = &lab.server;
    (server.enter(|| fs::write("/run/unbound.conf", config))).unwrap();
    let unbound = server.spawn("unbound -d -c /run/unbound.conf");
    await_udp_sockets(server, 53, 2);
    unbound
}

/// Asks once, so that no retry can hide a lost answer.
fn dig(host: &Host, family: Family, question: &str) -> String {
    let server = addresses::server(family);
    let line = format!("dig -r +tries=1 +timeout=15 +ignore @{server} {question}");
    host.try_run(&line).stdout
}

#[track_caller]
fn assert_resolves(host: &Host, family: Family) {
    assert_eq!(dig(host, family, "+short www.example").trim(), ADDRESS);
}

fn queries_seen(unbound: &Process) -> usize {
    unbound.stderr().matches(" www.example. ").count()
}

#[test]
fn the_first_answer_wins_and_the_other_vanishes() {
    for site in [slow_and_fast(), slow_and_fast().usual_firewall()] {
        let lab = site.build();
        let _unbound = start_unbound(&lab, &[1, 2]);
        let agent = lab.start_agent("");
        let mut asked = 0;
        for winner in [2, 1] {
            favour(&lab, winner);
            for family in Family::BOTH {
                for host in [lab.client(), &lab.router] {
                    assert_resolves(host, family);
                    asked += 1;
                }
            }
            wait_until("the losers", || drops(&agent, "lost_race") == asked);
        }
        assert_eq!((races(&agent, "dns"), wins(&agent, "dns")), (8, [4, 4]));
        assert_eq!(unwanted_datagrams(&lab.router), 0);
        assert_eq!(unwanted_datagrams(lab.client()), 0);
        let status = agent.status();
        assert_eq!((status.races, status.link(2).wins), (0, 0));
    }
}

#[test]
fn a_resolver_for_one_isps_customers_is_heard_even_when_it_is_slow() {
    for refusal in [None, Some("reject with icmpx admin-prohibited")] {
        for [own, other] in [[1, 2], [2, 1]] {
            let lab = slow_and_fast().usual_firewall().build();
            favour(&lab, other);
            // Longer than a SYN's refusal would wait.
            lab.wan(own).change(|conditions| conditions.delay = ms(170));
            if let Some(verdict) = refusal {
                filter_at_isp(&lab.wan(other).isp, "customer", verdict);
            }
            let _unbound = start_unbound(&lab, &[own]);
            let agent = lab.start_agent("");
            for family in Family::BOTH {
                assert_resolves(lab.client(), family);
            }
            assert_eq!(wins(&agent, "dns")[usize::from(own) - 1], 2);
            assert_eq!(drops(&agent, "refusal_held"), 2);
        }
    }
}

#[test]
fn a_refusal_on_every_link_arrives_without_the_wait_or_the_agent() {
    let lab = slow_and_fast().usual_firewall().build();
    let unbound = start_unbound(&lab, &[]);
    lab.start_agent_with_config("refusal_wait_ms = 2000").kill();
    for family in Family::BOTH {
        let report = dig(lab.client(), family, "www.example");
        assert!(report.contains("status: REFUSED"), "{report}");
    }
    drop(unbound);
    for family in Family::BOTH {
        let report = dig(lab.client(), family, "www.example");
        assert!(report.contains("connection refused"), "{report}");
    }
}

#[test]
fn a_refusal_arrives_after_the_wait_when_the_other_link_is_silent() {
    for refusing_link in [Link::veth(), Link::tun(FAST)] {
        let site = Site::with_links([Link::tap(SLOW), refusing_link]);
        let lab = site.usual_firewall().build();
        filter_at_isp(&lab.wan(1).isp, "customer", "drop");
        let _unbound = start_unbound(&lab, &[1]);
        let _agent = lab.start_agent_with_config("refusal_wait_ms = 40");
        for family in Family::BOTH {
            let started = Instant::now();
            let report = dig(lab.client(), family, "www.example");
            assert!(report.contains("status: REFUSED"), "{report}");
            assert!(started.elapsed() >= 8 * ms(40));
        }
    }
}

#[test]
fn the_c_library_gets_both_of_its_answers() {
    let lab = slow_and_fast().usual_firewall().build();
    let unbound = start_unbound(&lab, &[1, 2]);
    let agent = lab.start_agent("");
    let client = lab.client();
    // The mount is the client's alone. Without an nsswitch.conf, the library asks DNS first.
    client.run("mount -t tmpfs tmpfs /etc");
    for family in Family::BOTH {
        let server = addresses::server(family);
        let settings = format!("nameserver {server}\noptions attempts:1 timeout:15\n");
        (client.enter(|| fs::write("/etc/resolv.conf", settings))).unwrap();
        let found = client.run("getent ahosts www.example.");
        assert!(found.contains(ADDRESS) && found.contains(ADDRESS_6));
    }
    wait_until("the losers", || drops(&agent, "lost_race") == 4);
    assert_eq!((wins(&agent, "dns"), queries_seen(&unbound)), ([0, 4], 8));
}

#[test]
fn one_port_keeps_racing_and_needs_no_agent() {
    let lab = slow_and_fast().usual_firewall().build();
    let _unbound = start_unbound(&lab, &[1, 2]);
    let mut agent = lab.start_agent("--fast-path tc");
    let ask = |family| {
        let source = addresses::client(family, 1);
        let question = format!("-b {source}#5353 +short www.example");
        assert_eq!(dig(lab.client(), family, &question).trim(), ADDRESS);
    };
    for family in Family::BOTH.repeat(4) {
        ask(family);
    }
    assert_eq!(wins(&agent, "dns"), [0, 8]);
    agent.kill();
    for [dead, alive] in [[1, 2], [2, 1]] {
        lab.wan(alive).mend();
        lab.wan(dead).cut();
        Family::BOTH.into_iter().for_each(ask);
    }
}

#[test]
fn an_answer_in_fragments_arrives_once() {
    let lab = slow_and_fast().usual_firewall().build();
    let _unbound = start_unbound(&lab, &[1, 2]);
    let agent = lab.start_agent("");
    for family in Family::BOTH {
        let records = dig(lab.client(), family, "+short +bufsize=4096 big.example TXT");
        assert_eq!(records.lines().count(), 8, "{records}");
    }
    wait_until("both fragments of both losers", || {
        drops(&agent, "lost_race") == 4
    });
    assert_eq!(wins(&agent, "dns"), [0, 2]);
}

#[test]
fn updates_notifies_and_signed_queries_are_not_raced() {
    let lab = slow_and_fast().build();
    let _unbound = start_unbound(&lab, &[1, 2]);
    let agent = lab.start_agent("");
    let mut links = [1, 2].map(|wan| lab.wan(wan).capture());
    for family in Family::BOTH {
        for kind in [
            "+opcode=update",
            "+opcode=notify",
            "-y hmac-sha256:lab:bGFi",
        ] {
            let report = dig(lab.client(), family, &format!("{kind} www.example"));
            assert!(report.contains("status: "), "{kind}: {report}");
        }
    }
    assert_eq!(races(&agent, "dns"), 0);
    let sent = (links.each_mut()).map(|link| link.count(|sent| sent.destination.port() == 53));
    assert_eq!(sent[0] + sent[1], 6);
}

#[test]
fn the_configuration_can_keep_queries_on_one_link() {
    let lab = slow_and_fast().build();
    let unbound = start_unbound(&lab, &[1, 2]);
    let agent = lab.start_agent_with_config("");
    for (earlier, config) in [
        "race_dns = false",
        "algorithm = 'failover'",
        "affinity = 'client'",
        "[[rule]]\nport = 53\nvia = ['wan1']",
        "[[wan]]\ninterface = 'wan1'\n[[wan]]\ninterface = 'wan2'\ntier = 2",
        "[[wan]]\ninterface = 'wan1'\n[[wan]]\ninterface = 'wan2'\nhandicap_ms = 1",
    ]
    .into_iter()
    .enumerate()
    {
        lab.write_config(config);
        agent.order("reload");
        assert_resolves(lab.client(), Family::V4);
        let seen = (races(&agent, "dns"), queries_seen(&unbound));
        assert_eq!(seen, (0, earlier + 1), "{config}");
    }
}
