//! A split connection behaves as a whole one would.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use synrace_lab::{BY_HUB, Connection, Family, Link, addresses, ms, seeded_bytes, wait_until};

use super::injector::Injector;
use super::sites::*;
use super::traffic::assert_datagrams_pass;

/// As docs/bond-internals.md states them.
const MAX_STREAMS: u64 = 16_384;
const STREAM_CREDIT: u64 = 4 << 20;

#[test]
fn one_stream_uses_both_links_in_both_directions() {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, PROXY);
    for family in Family::BOTH {
        assert_uses_both_links(
            || agent.bond(),
            || assert_eq!(lab.download(family, 1_000_000).wan, BY_HUB),
        );
        let connection = lab.connect(family);
        assert_uses_both_links(|| hub.peer(1), || connection.exchange(500_000));
        connection.close();
    }
    assert_eq!(
        lab.iperf3(Family::V6, "--parallel 4 --bytes 1M").wan,
        BY_HUB
    );
    assert!(hub.peer(1).streams_opened >= 9);
}

#[test]
fn the_routers_forward_chain_decides_and_its_input_chain_does_not() {
    let lab = two_veths().clients(2).build();
    let (_hub, agent) = bond(&lab, PROXY);
    let [v4, v6] = Family::BOTH.map(|family| addresses::client(family, 2));
    lab.router.nft(&format!(
        "insert rule inet firewall input meta l4proto tcp drop
        insert rule inet firewall forward ip saddr {v4} reject with icmp type admin-prohibited
        insert rule inet firewall forward ip6 saddr {v6} reject with icmpv6 type admin-prohibited"
    ));
    for family in Family::BOTH {
        assert!(lab.try_download(&lab.clients[1], family, 1, "").is_err());
    }
    assert_eq!(agent.bond().streams_opened, 0);
    assert_downloads(&lab);
    assert_eq!(agent.bond().streams_opened, 2);
    for family in Family::BOTH {
        assert_datagrams_pass(&lab, family);
    }
}

fn assert_half_close<'a>(mut first: &'a TcpStream, mut second: &'a TcpStream) {
    for length in [20_000, 30_000] {
        let (sent, mut received) = (seeded_bytes(length), Vec::new());
        first.write_all(&sent).unwrap();
        first.shutdown(Shutdown::Write).unwrap();
        second.read_to_end(&mut received).unwrap();
        assert!(received == sent);
        (first, second) = (second, first);
    }
}

#[test]
fn a_greeting_a_half_close_a_reset_and_a_refusal_arrive_as_such() {
    let lab = two_veths().build();
    let (hub, agent) = bond(&lab, PROXY);
    let reversed = |Connection {
                        client,
                        server,
                        wan,
                    }| Connection {
        client: server,
        server: client,
        wan,
    };
    for family in Family::BOTH {
        // The server speaks first in each exchange of a reversed connection.
        for connect in [&(|| lab.connect(family)) as &dyn Fn() -> _, &|| {
            reversed(lab.connect(family))
        }] {
            let connection = connect();
            connection.exchange(100);
            assert_half_close(&connection.client, &connection.server);
            connect().reset();
        }
        let closed_port = SocketAddr::new(addresses::server(family), 9);
        let refusal = lab.client().dial(0, closed_port).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        let own = lab.try_download(&lab.router, family, 50_000, "");
        assert_eq!(own.unwrap().wan, BY_HUB);
    }
    wait_until("both ends to forget the streams", || {
        [agent.bond(), hub.peer(1)]
            .iter()
            .all(|end| end.streams == 0 && end.buffered_bytes == 0)
    });
    let bond = agent.bond();
    assert_eq!(bond.streams_reset, 4);
    // A repeated SYN may cross the refusal.
    assert!(bond.streams_refused >= 2);
}

#[test]
fn a_request_takes_the_two_round_trips_that_it_takes_without_a_proxy() {
    const RTT: Duration = ms(200);
    let lab = site([Link::tap(RTT)]).build();
    let _ends = bond(&lab, PROXY);
    for family in Family::BOTH {
        wait_until("a download in less than three round trips", || {
            let download = lab.download(family, 1000);
            // The router answers only once the server has.
            assert!(download.connect_time >= RTT && download.total_time >= 2 * RTT);
            download.total_time < RTT * 11 / 4
        });
    }
}

#[test]
fn a_reader_that_stops_blocks_no_other_stream_and_holds_bounded_memory() {
    let lab = two_veths().build();
    let (hub, agent) = bond(&lab, PROXY);
    let ([v4, v6], others) = (bonded_connections(&lab), bonded_connections(&lab));
    // Past the small credit that a new stream starts with.
    v4.exchange(1_000_000);
    let block = seeded_bytes(100_000);
    let buffered = || agent.bond().buffered_bytes + hub.peer(1).buffered_bytes;
    for (mut writer, mut reader) in [(&v4.server, &v4.client), (&v6.client, &v6.server)] {
        let mut written = 0;
        writer.set_write_timeout(Some(ms(200))).unwrap();
        wait_until("the writer to be held up", || {
            while let Ok(length) = writer.write(&block[written % block.len()..]) {
                written += length;
                assert!(written < 100_000_000, "nothing holds the writer up");
            }
            buffered() > 0
        });
        exchange(&others);
        assert_downloads(&lab);
        for end in [agent.bond(), hub.peer(1)] {
            assert!(end.buffered_bytes <= STREAM_CREDIT + 100_000, "{end:?}");
        }

        for start in (0..written).step_by(block.len()) {
            let mut received = vec![0; block.len().min(written - start)];
            reader.read_exact(&mut received).unwrap();
            assert!(block.starts_with(&received));
        }
        wait_until("the buffers to empty", || buffered() == 0);
    }
}

#[test]
fn past_the_limit_a_stream_is_refused_without_asking_the_hub() {
    let lab = site([Link::veth()]).build();
    let (hub, agent) = bond(&lab, PROXY);
    let open = bonded_connections(&lab);
    // Streams that stay unanswered cost the test no sockets.
    lab.server.nft(
        "table inet silent { chain c { type filter hook input priority 0;\n\
         tcp dport 5000-5015 drop; }; }",
    );
    let (client, server) = (
        addresses::client(Family::V4, 1),
        addresses::server(Family::V4),
    );
    let injector = Injector::new(&lab.router, "synrace0");
    for port in 5000..5016 {
        let wanted = (u64::from(port - 4999) * 1024 + 2).min(MAX_STREAMS);
        for source_port in 2000..3024 {
            injector.syn((client, source_port).into(), (server, port).into());
        }
        wait_until("the streams to open", || agent.bond().streams == wanted);
    }

    // Two of those SYNs were too many already.
    let listener = lab.listen(Family::V6);
    let refusal = lab.client().dial(0, listener.local_addr().unwrap());
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_eq!(
        [agent.bond(), hub.peer(1)].map(|end| end.streams_refused),
        [3, 0]
    );
    exchange(&open);

    let [first, _] = open;
    first.reset();
    wait_until("a place to be free", || {
        [agent.bond(), hub.peer(1)]
            .iter()
            .all(|end| end.streams < MAX_STREAMS)
    });
    assert_eq!(lab.connect_from(lab.client(), 0, &listener).wan, BY_HUB);
}
