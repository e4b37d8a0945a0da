//! Where flows go that cannot be raced, and what stays together.

use std::net::{IpAddr, UdpSocket};

use synrace_lab::addresses::Subnet;
use synrace_lab::emulator::Direction;
use synrace_lab::{Family, Lab, Link, Site, addresses, ms, wait_for, wait_until};

use crate::support::*;

fn server(family: Family, number: u8) -> IpAddr {
    Subnet::SERVER.host(family, number)
}

fn socket(lab: &Lab, family: Family) -> UdpSocket {
    (lab.client().enter(|| UdpSocket::bind((family.any(), 0)))).unwrap()
}

fn service(lab: &Lab, address: IpAddr, port: u16) -> UdpSocket {
    (lab.server.enter(|| UdpSocket::bind((address, port)))).unwrap()
}

fn link_from(lab: &Lab, socket: &UdpSocket, service: &UdpSocket) -> u8 {
    service.set_read_timeout(Some(ms(400))).unwrap();
    let peer = wait_for("the datagram", || {
        socket
            .send_to(b"media", service.local_addr().unwrap())
            .unwrap();
        service.recv_from(&mut [0; 8]).ok().map(|(_, peer)| peer)
    });
    service.send_to(b"media", peer).unwrap();
    lab.wan_of(peer.ip())
}

/// Of a new socket's flow to one of the server's addresses.
fn link_to(lab: &Lab, family: Family, number: u8) -> u8 {
    link_from(
        lab,
        &socket(lab, family),
        &service(lab, server(family, number), 0),
    )
}

/// A pause of the machine is measured too, for a few rounds of pings. It needs `NO_AFFINITY`.
#[track_caller]
fn await_new_calls_on(lab: &Lab, family: Family, wan: u8) {
    wait_until(&format!("new calls to take wan{wan}"), || {
        [2, 3].map(|number| link_to(lab, family, number)) == [wan; 2]
    });
}

#[test]
fn a_site_without_tcp_puts_calls_on_the_better_link() {
    type Flaw = fn(&mut synrace_lab::emulator::Conditions);
    let flaws: [Flaw; 2] = [|link| link.delay = ms(75), |link| link.loss = 0.15];
    for (family, flaw) in Family::BOTH.into_iter().zip(flaws) {
        let lab = Site::with_links([Link::tap(ms(20)).conditions(flaw), Link::tap(ms(20))]).build();
        let agent = lab.start_agent_with_config(NO_AFFINITY);
        let _first = lab.call(server(family, 1));
        wait_until("the links to be measured", || {
            let status = agent.status();
            let link = status.link(1);
            link.jitter_seconds.is_some() && (family == Family::V4 || link.loss_ratio > Some(0.04))
        });
        await_new_calls_on(&lab, family, 2);
    }
}

#[test]
fn the_delay_to_the_destination_counts_first_and_equal_links_keep_their_order() {
    let lab = Site::with_links([Link::tap(ms(24)), Link::tap(ms(20))]).build();
    let _agent = lab.start_agent_with_config(NO_AFFINITY);
    for family in Family::BOTH {
        (lab.wan(1)).change_path_to(server(family, 2), |path| path.delay = ms(70));
        let listeners = [1, 2].map(|number| lab.listen_on(server(family, number)));
        wait_until("each destination to get its own link", || {
            (listeners.iter())
                .for_each(|listener| lab.connect_from(lab.client(), 0, listener).close());
            [1, 2].map(|number| link_to(&lab, family, number)) == [1, 2]
        });
    }
}

#[test]
fn a_pair_with_a_live_udp_flow_keeps_its_address() {
    for family in Family::BOTH {
        let lab = slow_and_fast().build();
        let _agent = lab.start_agent("");
        // QUIC comes first, on the link with the best metric.
        let host = addresses::server(family);
        assert_eq!(
            link_from(&lab, &socket(&lab, family), &service(&lab, host, 80)),
            1
        );
        assert_eq!(lab.download(family, 1000).wan, 1);
        // A request to another port may move, but takes no media with it.
        wait_until("TCP to take the quick link", || {
            lab.connect(family).wan == 2
        });
        assert_eq!(link_to(&lab, family, 1), 1);
    }
}

#[test]
fn a_rule_wins_over_a_sockets_earlier_flow() {
    let lab = Site::with_links([Link::tap(FAST), Link::tap(FAST)]).build();
    let rule = "[[rule]]\nport = 10000\nvia = ['wan2']";
    let _agent = lab.start_agent_with_config(&[rule, UDP_BY_ROUTE].concat());
    for family in Family::BOTH {
        let socket = socket(&lab, family);
        let [stun, media] = [(1, 3478), (2, 10_000)]
            .map(|(number, port)| service(&lab, server(family, number), port));
        assert_eq!(
            [&stun, &media, &stun].map(|service| link_from(&lab, &socket, service)),
            [1, 2, 1]
        );
    }
}

#[test]
fn a_standing_queue_is_shown_and_new_calls_avoid_it() {
    for family in Family::BOTH {
        let lab = Site::with_links([Link::tap(FAST), Link::tap(ms(40))]).build();
        lab.wan(1).change_one_way(Direction::Up, |link| {
            (link.bits_per_second, link.queue_bytes) = (Some(4_000_000), 200_000)
        });
        let rule = "[[rule]]\nprotocol = 'tcp'\nvia = ['wan1']";
        let agent = lab.start_agent_with_config(&[NO_AFFINITY, rule].concat());
        let _call = lab.call(server(family, 1));
        let queue = || agent.status().link(1).queueing_delay_seconds;
        wait_until("an empty queue", || {
            queue().is_some_and(|seconds| seconds < 0.01)
        });
        await_new_calls_on(&lab, family, 1);

        let _upload = lab.connect(family).keep_uploading();
        wait_until("the queue to show", || queue() > Some(0.1));
        assert!(agent.metric(r#"synrace_queueing_delay_seconds{wan="wan1"}"#) > 0.05);
        await_new_calls_on(&lab, family, 2);
        wait_until("no queue to show on the other link", || {
            agent.status().link(2).queueing_delay_seconds < Some(0.05)
        });
    }
}
