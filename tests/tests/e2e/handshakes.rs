//! Handshakes that are out of the ordinary.

use std::collections::HashSet;
use std::{fs, thread};

use synrace_lab::{
    Capture, Connection, Family, Link, Packet, Site, retry_missed_deadline, wait_until,
};

use crate::support::{
    NO_AFFINITY, assert_no_half_open, assert_no_syn_retransmitted, favour, offload, slow_and_fast,
};

const SOURCE_PORT: u16 = 20_000;

#[test]
fn a_retransmitted_syn_continues_its_race_and_is_not_timed() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        let agent = lab.start_agent("");
        for family in Family::BOTH {
            let mut captures = [lab.wan(1).capture(), lab.wan(2).capture()];
            // Only the first SYN from each address is lost.
            let ip = family.nft();
            let kind = if family == Family::V4 {
                "ipv4_addr"
            } else {
                "ipv6_addr"
            };
            lab.server.nft(&format!(
                "table {ip} deaf {{
                set heard {{ type {kind}; flags dynamic; }}
                chain input {{
                    type filter hook input priority filter;
                    tcp flags == syn {ip} saddr != @heard add @heard {{ {ip} saddr }} drop
                }}
            }}"
            ));

            let connection = lab.connect(family);
            assert_eq!(connection.wan, 2);
            connection.exchange(50_000);
            assert_no_half_open(&lab);
            for capture in &mut captures {
                let syns: Vec<_> = capture
                    .packets()
                    .iter()
                    .filter(|packet| packet.is_syn())
                    .collect();
                assert_eq!(syns.len(), 2);
                assert_eq!(syns[0].source, syns[1].source);
            }
        }
        let status = agent.status();
        assert_eq!((status.races, status.link(2).wins), (2, 2));
        assert_eq!(
            (status.link(1).srtt_seconds, status.link(2).srtt_seconds),
            (None, None)
        );
    });
}

#[test]
fn a_reused_five_tuple_is_raced_afresh() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        let agent = lab.start_agent_with_config(NO_AFFINITY);
        let endings = [
            Connection::close,
            Connection::close,
            Connection::reset,
            Connection::close,
        ];
        for family in Family::BOTH {
            let listener = lab.listen(family);
            for (winner, end) in [2, 2, 1, 2].into_iter().zip(endings) {
                favour(&lab, winner);
                let connection = lab.connect_from(lab.client(), SOURCE_PORT, &listener);
                assert_eq!(connection.wan, winner, "{family:?}");
                offload(&agent, &connection);
                end(connection);
                wait_until("the client's port to be free", || {
                    lab.client().run("ss --tcp --all --no-header").is_empty()
                });
                assert_no_half_open(&lab);
            }
        }
        assert_eq!(agent.status().races, 8);
        assert_no_syn_retransmitted(lab.client());
    });
}

#[test]
fn two_hosts_and_the_router_share_a_source_port() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().clients(2).build();
        let agent = lab.start_agent("");
        let [first, second] = [&lab.clients[0], &lab.clients[1]];
        for family in Family::BOTH {
            for (port, hosts) in
                (SOURCE_PORT..).zip([[first, second, &lab.router], [&lab.router, second, first]])
            {
                let listener = lab.listen(family);
                let connections = hosts.map(|host| lab.connect_from(host, port, &listener));
                let seen_as: HashSet<_> = connections
                    .iter()
                    .map(|each| each.server.peer_addr().unwrap())
                    .collect();
                assert_eq!(seen_as.len(), 3);
                // Different lengths have different bytes, so crossed flows cannot pass.
                for (length, connection) in (200_000..).zip(&connections) {
                    assert_eq!(connection.wan, 2, "{family:?} from {}", connection.source());
                    connection.exchange(length);
                }
                connections.into_iter().for_each(Connection::close);
            }
        }
        assert_eq!(agent.status().races, 12);
        assert_no_half_open(&lab);
    });
}

#[test]
fn syn_acks_on_two_cpus_at_once_elect_one_winner() {
    retry_missed_deadline(|| {
        const CONNECTIONS: usize = 200;
        let lab = Site::with_links([Link::veth(), Link::veth()]).build();
        // Each ISP takes its copy of the SYN on a CPU of its own, so the answers come in parallel.
        let cpus = thread::available_parallelism().unwrap().get();
        for (index, wan) in lab.wans.iter().enumerate() {
            let mask = format!("{:x}", 1 << (index % cpus));
            wan.isp
                .enter(|| fs::write("/sys/class/net/customer/queues/rx-0/rps_cpus", mask))
                .unwrap();
        }
        let agent = lab.start_agent("");
        let mut at_client = Capture::start(lab.client(), "eth0");

        for family in Family::BOTH.into_iter().cycle().take(CONNECTIONS) {
            let connection = lab.connect(family);
            connection.exchange(100);
            connection.close();
        }

        assert_no_half_open(&lab);
        assert_eq!(at_client.count(Packet::is_syn_ack), CONNECTIONS);
        let status = agent.status();
        assert_eq!(
            [status.races, status.link(1).wins + status.link(2).wins],
            [CONNECTIONS as u64; 2]
        );
    });
}

#[test]
fn a_syn_with_data_is_never_duplicated() {
    retry_missed_deadline(|| {
        let lab = slow_and_fast().build();
        // Fast Open without cookies, so that the server would act on a copy from either link.
        lab.client().set_sysctl("net.ipv4.tcp_fastopen", 0x5);
        lab.server.set_sysctl("net.ipv4.tcp_fastopen", 0x603);
        let _agent = lab.start_agent("");
        let mut captures = [lab.wan(1).capture(), lab.wan(2).capture()];

        for family in Family::BOTH {
            lab.try_download(lab.client(), family, 100_000, "--tcp-fastopen")
                .unwrap();
        }

        assert_no_half_open(&lab);
        let with_data = |capture: &mut Capture| {
            capture.count(|packet| packet.is_syn() && packet.payload_length > 0)
        };
        assert_eq!(captures.iter_mut().map(with_data).sum::<usize>(), 2);
        assert_eq!(lab.server.counter("TcpExt", "TCPFastOpenPassive"), 2);
        assert_eq!(lab.http.requests().len(), 2);
    });
}
