//! UDP and ping go out translated, on one link. Broken packets do not go out untranslated.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, UdpSocket};

use socket2::{Domain, Protocol, Socket, Type};
use synrace_lab::{Family, Host, PATIENCE, addresses, seeded_bytes, wait_until};

use crate::support::{NO_AFFINITY, slow_and_fast};

fn udp_socket(host: &Host, address: impl Into<SocketAddr> + Send) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind(address.into())).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Returns the source that the receiver saw.
#[track_caller]
fn deliver(from: &UdpSocket, destination: SocketAddr, to: &UdpSocket, length: usize) -> SocketAddr {
    let (sent, mut received) = (seeded_bytes(length), [0; 2000]);
    from.send_to(&sent, destination).unwrap();
    let (length, source) = to.recv_from(&mut received).expect("the datagram arrives");
    assert!(
        received[..length] == sent,
        "another datagram arrived, or a damaged one"
    );
    source
}

#[test]
fn udp_is_translated_and_stays_on_one_link() {
    for site in [slow_and_fast(), slow_and_fast().usual_firewall()] {
        let lab = site.clients(2).build();
        let agent = lab.start_agent("");
        for family in Family::BOTH {
            let service = SocketAddr::new(addresses::server(family), 5000);
            let server = udp_socket(&lab.server, service);
            for (number, host) in (1..).zip(&lab.clients) {
                let source = SocketAddr::new(addresses::client(family, number), 6000);
                let client = udp_socket(host, source);
                let seen_as = deliver(&client, service, &server, 1);
                for length in [0, 33, 1200] {
                    assert_eq!(deliver(&server, seen_as, &client, length), service);
                    assert_eq!(deliver(&client, service, &server, length), seen_as);
                }
                let flow = agent.flow_from(source).expect("the flow is listed");
                assert_eq!((flow.protocol.as_str(), flow.translated), ("udp", seen_as));
                assert_eq!(flow.wan, lab.wan(lab.wan_of(seen_as.ip())).interface);
            }
        }
        assert_eq!(agent.status().races, 0);
    }
}

#[test]
fn ping_is_translated_and_stays_on_one_link() {
    for site in [slow_and_fast(), slow_and_fast().usual_firewall()] {
        let lab = site.build();
        let _agent = lab.start_agent("");
        for family in Family::BOTH {
            for host in [lab.client(), &lab.router] {
                let server = addresses::server(family);
                let mut captures = [lab.wan(1).capture(), lab.wan(2).capture()];
                // One flow. With `-c 3`, ping would give its last reply only two RTTs.
                for _ in 0..3 {
                    host.run(&format!("ping -n -c 1 -e 7 {server}"));
                }
                let mut requests = captures
                    .each_mut()
                    .map(|capture| capture.count(|packet| packet.destination.ip() == server));
                requests.sort();
                assert_eq!(requests, [0, 3]);
            }
        }
    }
}

#[test]
fn a_truncated_segment_is_dropped_under_a_counted_reason() {
    let lab = slow_and_fast().build();
    let agent = lab.start_agent("");
    for (sent, family) in (1..).zip(Family::BOTH) {
        let server = SocketAddr::new(addresses::server(family), 0);
        let raw = lab
            .client()
            .enter(|| Socket::new(Domain::for_address(server), Type::RAW, Some(Protocol::TCP)));
        // Two ports, and none of the rest of a TCP header.
        raw.unwrap()
            .send_to(&[0x4e, 0x20, 0, 80], &server.into())
            .unwrap();
        wait_until("the drop to be counted", || {
            agent.status().drops.get("truncated") == Some(&sent)
        });
    }
    assert_eq!(
        agent.metric(r#"synrace_drops_total{reason="truncated"}"#),
        2.0
    );
}

#[test]
fn masquerade_takes_over_the_flows_that_are_open_at_down() {
    let lab = slow_and_fast().usual_firewall().build();
    let mut agent = lab.start_agent_with_config(NO_AFFINITY);
    let ping = |family| format!("ping -n -c 1 -e 7 {}", addresses::server(family));
    let flows = Family::BOTH.map(|family| {
        let service = SocketAddr::new(addresses::server(family), 5000);
        let server = udp_socket(&lab.server, service);
        let client = udp_socket(lab.client(), (addresses::client(family, 1), 6000));
        deliver(&client, service, &server, 10);
        lab.client().run(&ping(family));
        (family, client, server, lab.connect(family))
    });
    agent.down();
    for (family, client, server, mut connection) in flows {
        let seen_as = deliver(&client, server.local_addr().unwrap(), &server, 10);
        assert_eq!(lab.wan_of(seen_as.ip()), 1);
        lab.client().run(&ping(family));
        // It was on the other link, so the server answers its next segment with an RST.
        connection.client.write_all(b"still there?").unwrap();
        let outcome = connection
            .client
            .read(&mut [0])
            .map_err(|error| error.kind());
        assert_eq!(outcome, Err(ErrorKind::ConnectionReset));
    }
}

#[test]
fn a_call_from_before_the_start_is_taken_over_and_can_move() {
    let lab = slow_and_fast().usual_firewall().build();
    let calls = Family::BOTH.map(|family| {
        let service = SocketAddr::new(addresses::server(family), 5000);
        let server = udp_socket(&lab.server, service);
        let client = udp_socket(lab.client(), (addresses::client(family, 1), 6000));
        let seen_as = deliver(&client, service, &server, 10);
        (client, service, server, seen_as)
    });
    let agent = lab.start_agent("");
    for (client, service, server, seen_as) in &calls {
        assert_eq!(deliver(client, *service, server, 10), *seen_as);
    }
    lab.router.run("ip link set wan1 carrier off");
    wait_until("wan1 to be down", || !agent.status().link(1).up);
    for (client, service, server, _) in &calls {
        assert_eq!(lab.wan_of(deliver(client, *service, server, 10).ip()), 2);
    }
}
