//! The flow log at a real collector.

use std::net::SocketAddr;

use nix::sys::signal::Signal;
use serde_json::Value;
use synrace_lab::{Family, addresses, wait_until};

use super::log::lost;
use super::{count, json, office};
use crate::support::{assert_about, await_udp_sockets};
use crate::traffic::sockets::udp;

#[test]
fn nfdump_finds_the_host_behind_a_public_address_and_port() {
    let lab = office();
    let agent =
        lab.start_agent_with_config("[log]\nipfix = '198.18.0.11:4739'\ninterval_seconds = 1");
    let (collector, records) = (lab.client(), || {
        count(&json(&lab.router, "status")["log"]["records"])
    });
    wait_until("a dead collector to lose records", || {
        lab.connect(Family::V4).close();
        lost(&agent, "ipfix") > 0
    });

    collector.run("mkdir /run/flows");
    let mut nfcapd = collector.spawn("nfcapd -p 4739 -w /run/flows");
    await_udp_sockets(collector, 4739, 1);
    let connections = Family::BOTH.map(|family| lab.connect(family));
    let ends = connections
        .each_ref()
        .map(|one| (one.source(), one.server.peer_addr().unwrap()));
    connections.iter().for_each(|one| one.exchange(400_000));
    let before = records();
    wait_until("records of the open connections", || {
        records() >= before + 4
    });
    for connection in connections {
        connection.exchange(600_000);
        connection.close();
    }
    // Records keep their order, so once it has read a later one it has read these.
    let (before, read) = (records(), || collector.counter("Udp", "InDatagrams"));
    let sent = read();
    wait_until("nfcapd to read on", || {
        lab.connect(Family::V4).close();
        records() > before + 2 && read() > sent + 3
    });
    nfcapd.signal(Signal::SIGTERM);
    nfcapd.wait();

    for (source, public) in ends {
        // Debian's nfdump does not keep translated IPv6 addresses.
        let filter = match public.is_ipv4() {
            true => format!("src xip {} and src xport {}", public.ip(), public.port()),
            false => format!("ipv6 and src xport {}", public.port()),
        };
        collector.write("/run/filter", &filter);
        let found = collector.run("nfdump -R /run/flows -o json -f /run/filter");
        let rows: Vec<Value> = serde_json::from_str(&found).expect(&found);
        let address = if source.is_ipv4() {
            "src4_addr"
        } else {
            "src6_addr"
        };
        let is_its = |row: &Value| {
            row[address] == source.ip().to_string() && row["src_port"] == source.port()
        };
        assert!(rows.len() >= 2 && rows.iter().all(is_its), "{found}");
        for field in ["in_bytes", "out_bytes"] {
            let bytes: u64 = rows.iter().map(|row| count(&row[field])).sum();
            assert_about(&lab, bytes, 1_000_000);
        }
    }
}

#[test]
fn an_ipv6_record_has_the_four_addresses_in_the_templates_order() {
    let lab = office();
    let collector = udp(lab.client(), (addresses::client(Family::V6, 1), 4739));
    let _agent = lab.start_agent_with_config("[log]\nipfix = '[2001:db8:a::b]:4739'");
    let connection = lab.connect(Family::V6);
    let [public, server] = [
        connection.server.peer_addr(),
        connection.server.local_addr(),
    ]
    .map(Result::unwrap);
    let octets = [connection.source(), server, public, server].map(|end| match end {
        SocketAddr::V6(end) => end.ip().octets(),
        SocketAddr::V4(_) => panic!("{end} is not IPv6"),
    });
    connection.close();
    let elements = [27, 16, 28, 16, 281, 16, 282, 16].map(u16::to_be_bytes);
    for wanted in [elements.as_flattened(), octets.as_flattened()] {
        let mut message = [0; 1500];
        let length = collector.recv(&mut message).unwrap();
        assert!(
            message[..length]
                .windows(wanted.len())
                .any(|part| part == wanted)
        );
    }
}
