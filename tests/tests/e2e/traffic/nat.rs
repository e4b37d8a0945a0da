//! What STUN, tunnels and ping need of a NAT.

use std::io::{ErrorKind, Read, Write};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use socket2::Type;
use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Lab, Link, Site, ms, wait_until};

use super::sites::*;
use super::sockets::*;
use super::{fragments, icmp};
use crate::pinned::reload;
use crate::support::{fast_path_packets, offload, pinned_flows, wans};

#[test]
fn a_socket_keeps_its_link_and_port_for_every_destination() {
    let lab = firewalled([Link::tap(ms(0)), Link::tap(ms(0))])
        .clients(2)
        .build();
    let agent = lab.start_agent_with_config(NO_AFFINITY);
    let steer_new_sockets = |family, wan| {
        let settings = [1, 2].map(|n| if n == wan { "" } else { "handicap_ms = 500" });
        reload(&lab, &agent, &[NO_AFFINITY, &wans(settings)].concat());
        wait_until("new sockets to take the favoured link", || {
            lab.wan_of(Call::open(&lab, family).seen_as.ip()) == wan
        });
    };
    for family in Family::BOTH {
        steer_new_sockets(family, 1);
        let sockets = [0, 1].map(|n| udp(&lab.clients[n], (family.any(), 6000)));
        let seen_by = |server| {
            sockets.each_ref().map(|socket| {
                let server = udp(&lab.server, (Subnet::SERVER.host(family, server), 0));
                Call::to(socket.try_clone().unwrap(), server).seen_as
            })
        };
        let [first, second] = seen_by(1);
        assert_eq!(first, (lab.wan(1).address(family), 6000).into());
        assert!(second.ip() == first.ip() && second.port() != 6000);
        assert_eq!(seen_by(1), [first, second]);

        steer_new_sockets(family, 2);
        assert_eq!(seen_by(2), [first, second]);

        let server = || udp(&lab.server, (addresses::server(family), 0));
        let call = Call::to(sockets[0].try_clone().unwrap(), server());
        server()
            .send_to(b"from a port that was never called", first)
            .unwrap();
        call.exchange(10);
    }
}

#[test]
fn until_the_links_are_measured_a_socket_follows_the_best_route() {
    for family in Family::BOTH {
        let lab = firewalled([Link::veth(), Link::veth()]).build();
        let agent = lab.start_agent("");
        let gateway = lab.wan(2).gateway(family);
        lab.router
            .run(&format!("ip route add default via {gateway} metric 50"));
        // Asking with traffic whether the agent has seen the route would measure the links.
        agent.order("reload");
        assert_eq!(lab.wan_of(Call::open(&lab, family).seen_as.ip()), 2);
    }
}

#[test]
fn datagrams_of_every_kind_cross_a_link_that_they_were_not_routed_to() {
    on_each_fast_path(|fast_path| {
        let lab = firewalled(vec![Link::tap(ms(0)); 2]).clients(2).build();
        let agent = start(&lab, fast_path, ALL_VIA_WAN2);
        for family in Family::BOTH {
            zero_checksums_stay_zero(&lab, family);
            pings_with_one_identifier_stay_apart(&lab, family);
            pass_without_ports(&lab, lab.wan(2).address(family));
            icmp::traceroute_shows_every_hop(&lab, family);
            icmp::closed_ports_are_reported_both_ways(&lab, family);
            fragments::pass_in_any_order(&lab, family);
        }
        let packets = agent.status().fast_path_packets;
        assert_eq!(packets.xdp > 0, fast_path == "xdp");
        assert_eq!(fast_path_packets(&agent) > 0, fast_path != "off");
    });
}

fn do_without_checksums(socket: &UdpSocket, family: Family) {
    const UDP_NO_CHECK6_TX: i32 = 101;
    const UDP_NO_CHECK6_RX: i32 = 102;
    let v6 = [UDP_NO_CHECK6_TX, UDP_NO_CHECK6_RX].map(|option| (libc::IPPROTO_UDP, option));
    for &(level, option) in pick(family, &[(libc::SOL_SOCKET, libc::SO_NO_CHECK)][..], &v6) {
        let on = 1i32;
        // SAFETY: the pointer and the length describe `on`, which outlives the call.
        let outcome = unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), 4)
        };
        assert_eq!(outcome, 0);
    }
}

/// A zero that was amended like a checksum would be wrong, and the receiver would drop it.
fn zero_checksums_stay_zero(lab: &Lab, family: Family) {
    // The second client's port is taken, so it is rewritten too.
    for host in &lab.clients {
        let client = udp(host, (family.any(), 6001));
        let server = udp(&lab.server, (addresses::server(family), 6001));
        do_without_checksums(&client, family);
        do_without_checksums(&server, family);
        let call = Call::to(client, server);
        (0..10).for_each(|length| call.exchange(length));
    }
}

fn pings_with_one_identifier_stay_apart(lab: &Lab, family: Family) {
    let protocol = pick(family, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6);
    for (number, host) in (1..).zip(&lab.clients) {
        host.set_sysctl("net.ipv4.ping_group_range", "0 0");
        let ping = UdpSocket::from(socket(host, (family.any(), 77), Type::DGRAM, protocol));
        for server in [1, 2].map(|n| Subnet::SERVER.host(family, n)) {
            let request = [pick(family, 8, 128), 0, 0, 0, 0, 77, 0, 1, number];
            ping.send_to(&request, (server, 0)).unwrap();
            let mut reply = [0; 9];
            assert_eq!(ping.recv_from(&mut reply).unwrap().1.ip(), server);
            assert_eq!(reply[4..], request[4..]);
        }
    }
}

/// With no masquerade rule to hide a mistake. The lab fails the test for any foreign source.
#[test]
fn an_expired_flow_leaks_no_lan_address() {
    on_each_fast_path(|fast_path| {
        let lab = Site::with_links(two_links()).xdp_ready_lan().build();
        let timeouts = "[timeouts]\ntcp_established = 3\nudp = 2";
        let agent = start(&lab, fast_path, &[timeouts, UDP_VIA_WAN2].concat());
        let flows = Family::BOTH.map(|family| {
            let connection = lab.connect(family);
            if fast_path != "off" {
                offload(&agent, &connection);
            }
            (connection, Call::open(&lab, family))
        });
        wait_until("the flows to expire", || {
            agent.flows().is_empty() && pinned_flows(&lab).is_empty()
        });
        for (mut connection, call) in flows {
            call.exchange(100);
            connection.client.write_all(b"still there?").unwrap();
            let error = connection.client.read(&mut [0]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    });
}
