//! Pools, and fixed public addresses.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Connection, Family, Lab, Link, Site};

use super::in_every_way;
use crate::pinned::servers;
use crate::support::{NO_AFFINITY, offload};
use crate::traffic::sites::start;
use crate::traffic::sockets::*;

/// Each ISP routes a block to its link.
fn public(wan: u8, family: Family, number: u8) -> IpAddr {
    Subnet::neighbour(wan).host(family, number)
}

fn site() -> Lab {
    let link = |wan| {
        let [ipv4, ipv6] = Family::BOTH.map(|family| Subnet::neighbour(wan).cidr(family, 0));
        Link::xdp_ready_veth().owning(&ipv4).owning(&ipv6)
    };
    let lab = Site::with_links([link(1), link(2)])
        .xdp_ready_lan()
        .usual_firewall()
        .build();
    lab.add_crowd();
    lab
}

/// Port 7001 takes `wan1` and port 7002 `wan2`. All else is raced.
fn pools(numbers: &[u8], rules: &str) -> String {
    let link = |wan| {
        let pool = numbers
            .iter()
            .flat_map(|number| Family::BOTH.map(|family| public(wan, family, *number).to_string()));
        format!(
            "[[wan]]\ninterface = 'wan{wan}'\npool = {:?}\n",
            pool.collect::<Vec<_>>()
        )
    };
    let by_port = |wan| format!("[[rule]]\nport = 700{wan}\nvia = 'wan{wan}'\n");
    [
        NO_AFFINITY,
        &link(1),
        &link(2),
        rules,
        &by_port(1),
        &by_port(2),
    ]
    .concat()
}

fn host(family: Family, number: u8) -> IpAddr {
    Subnet::CROWD.host(family, number)
}

fn connect(lab: &Lab, source: IpAddr, server: u8, port: u16) -> (Connection, IpAddr) {
    let listener = listen(
        &lab.server,
        (Subnet::SERVER.host(Family::of(source), server), port),
    );
    join(
        tcp(lab.client(), (source, 0)),
        listener.local_addr().unwrap(),
        &listener,
    )
}

#[test]
fn a_host_keeps_one_address_of_each_pool_even_after_a_restart() {
    in_every_way(|way| {
        let (lab, config) = (site(), pools(&[8, 9, 10, 11], ""));
        let mut agent = start(&lab, way, &config);
        let address_of = |family, number, server, wan: u8| {
            let service = (Subnet::SERVER.host(family, server), 7000 + u16::from(wan));
            let [by_tcp, by_udp] = seen_as(&lab, lab.client(), host(family, number), service);
            assert_eq!(by_tcp, by_udp);
            by_tcp
        };
        let all = |server| {
            Family::BOTH.map(|family| {
                [1, 2].map(|wan| [1, 2, 3, 4].map(|number| address_of(family, number, server, wan)))
            })
        };
        let first = all(1);
        for (family, of_links) in Family::BOTH.into_iter().zip(first) {
            for (wan, used) in (1..).zip(of_links) {
                assert_eq!(
                    BTreeSet::from(used),
                    [8, 9, 10, 11]
                        .map(|number| public(wan, family, number))
                        .into()
                );
            }
            let (raced, seen) = connect(&lab, host(family, 1), 1, 0);
            assert!(of_links.iter().any(|used| used[0] == seen));
            if way != "off" {
                offload(&agent, &raced);
            }
            raced.exchange(300_000);
            assert_eq!(
                agent.flow_from(raced.source()).unwrap().translated.ip(),
                seen
            );
        }
        synrace_lab::wait_until("the losers' resets", || lab.half_open_at_server() == 0);
        agent.kill();
        let _agent = start(&lab, way, &config);
        assert_eq!(all(2), first);
    });
}

#[test]
fn two_addresses_can_have_the_same_port_toward_one_server() {
    in_every_way(|way| {
        let lab = site();
        let _agent = start(&lab, way, &pools(&[8, 9], ""));
        for family in Family::BOTH {
            let (service, listener) = (
                (addresses::server(family), 7001),
                listen(&lab.server, (addresses::server(family), 7001)),
            );
            let open = |number| {
                join(
                    tcp(lab.client(), (host(family, number), 6000)),
                    service.into(),
                    &listener,
                )
                .0
            };
            let connections = [1, 2, 3].map(open);
            connections.iter().for_each(|one| one.exchange(300_000));
            let [first, second, third] = connections.map(|one| one.server.peer_addr().unwrap());
            assert!(first.ip() != second.ip() && [first.port(), second.port()] == [6000; 2]);
            assert!(third.ip() == first.ip() && third.port() != 6000);
        }
    });
}

#[test]
fn a_pool_holds_more_flows_to_one_server_than_an_address_has_ports() {
    let lab = site();
    let agent = start(&lab, "tc", &pools(&[8, 9], ""));
    let server = udp(&lab.server, (addresses::server(Family::V4), 7001));
    lab.client().enter(|| {
        for (number, port) in (10_000..44_000).flat_map(|port| [(1, port), (2, port)]) {
            let client = std::net::UdpSocket::bind((host(Family::V4, number), port)).unwrap();
            client
                .set_read_timeout(Some(synrace_lab::PATIENCE))
                .unwrap();
            Call::to(client, server.try_clone().unwrap());
        }
    });
    assert_eq!(agent.status().flows, 68_000);
}

#[test]
fn a_rule_gives_a_host_a_fixed_address_on_each_link() {
    in_every_way(|way| {
        let lab = site();
        let sources = Family::BOTH.map(|family| host(family, 25).to_string());
        let fixed = [1, 2]
            .map(|wan| Family::BOTH.map(|family| public(wan, family, 9).to_string()))
            .concat();
        let agent = start(
            &lab,
            way,
            &pools(
                &[8, 9],
                &format!("[[rule]]\nsource = {sources:?}\npublic_address = {fixed:?}\n"),
            ),
        );
        for (wan, other) in [(1, 2), (2, 1)] {
            agent.order(&format!("undrain wan{wan}"));
            agent.order(&format!("drain wan{other}"));
            for server in servers(wan) {
                let family = Family::of(server);
                for (number, address) in [(25, 9), (26, 8), (27, 8)] {
                    let seen = seen_as(
                        &lab,
                        lab.client(),
                        host(family, number),
                        SocketAddr::new(server, 0),
                    );
                    assert_eq!(seen, [public(wan, family, address); 2]);
                }
            }
        }
    });
}

#[test]
fn removing_an_address_ends_only_its_flows() {
    in_every_way(|way| {
        let lab = site();
        let agent = start(&lab, way, &pools(&[8, 9], ""));
        let opened = Family::BOTH.map(|family| {
            let mut both =
                [1, 2].map(|number| (connect(&lab, host(family, number), number, 7001), number));
            both.sort_by_key(|((_, seen), _)| *seen);
            both.iter()
                .filter(|_| way != "off")
                .for_each(|((connection, _), _)| offload(&agent, connection));
            both
        });
        lab.write_config(&pools(&[8], ""));
        agent.order("reload");
        for [((kept, address), _), ((mut ended, _), number)] in opened {
            kept.exchange(100_000);
            let _ = std::io::Write::write(&mut ended.client, b"still there?");
            let outcome = ended.client.read(&mut [0]).map_err(|error| error.kind());
            assert!(
                matches!(outcome, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)),
                "{outcome:?}"
            );
            let family = Family::of(address);
            let service = (Subnet::SERVER.host(family, 3), 7001);
            assert_eq!(
                seen_as(&lab, lab.client(), host(family, number), service),
                [address; 2]
            );
        }
    });
}

#[test]
fn a_stray_packet_for_a_pool_does_not_go_round() {
    let lab = site();
    lab.router.run("nft flush ruleset");
    let agent = lab.start_agent_with_config(&pools(&[8, 9], ""));
    for family in Family::BOTH {
        let stranger = udp(&lab.server, (addresses::server(family), 0));
        stranger
            .send_to(b"?", (public(1, family, 8), 5000))
            .unwrap();
    }
    synrace_lab::wait_until("both to be dropped", || {
        agent.metric(r#"synrace_drops_total{reason="no_flow"}"#) == 2.0
    });
    assert!(agent.flows().is_empty());
}
