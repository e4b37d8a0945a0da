//! What a LAN sends through the tunnel, behind the usual firewall.

use std::io::ErrorKind;

use socket2::SockRef;
use synrace_lab::{BY_HUB, Family, Lab, Link, Site, addresses, wait_until};

use super::sites::*;
use crate::pinned::reload;
use crate::traffic::sockets::{Call, deliver, join, listen, pass_without_ports, tcp, udp};

#[test]
fn bulk_transfers_use_both_links_in_both_directions() {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, TUNNEL);
    assert_downloads(&lab);
    for family in Family::BOTH {
        let iperf3 = |direction| {
            let transfer = lab.iperf3(family, &format!("--parallel 4 --time 1 {direction}"));
            assert_eq!(transfer.wan, BY_HUB);
        };
        assert_uses_both_links(|| hub.peer(1), || iperf3(""));
        assert_uses_both_links(|| agent.bond(), || iperf3("--reverse"));
    }
}

#[test]
fn every_scheduler_carries_traffic_at_both_ends() {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, TUNNEL);
    for scheduler in ["htmt-plain", "lowrtt", "otias", "afmt", "round-robin"] {
        let keys = format!("scheduler = '{scheduler}'");
        reload(&lab, &agent, &lab.bond_config(&keys, ONLY_BOND));
        agent.await_bond();
        bonded_connections(&lab);
        assert_eq!(hub.peer(1).scheduler.as_deref(), Some(scheduler));
    }
}

/// Of sizes that travel whole, in pieces, and as IP fragments.
pub fn assert_datagrams_pass(lab: &Lab, family: Family) {
    let call = Call::open(lab, family);
    assert_eq!(call.seen_as.ip(), addresses::hub(family));
    for length in [0, 1000, 1452, 4000, 20_000] {
        call.exchange(length);
    }
    let server = addresses::server(family);
    for options in ["", "-s 1452 -M do", "-s 4000"] {
        (lab.client()).run(&format!("ping -n -c 1 -W 20 {options} {server}"));
    }
    pass_without_ports(lab, addresses::hub(family));

    // The server's port now turns the client away.
    call.server.connect((call.seen_as.ip(), 9)).unwrap();
    call.client.connect(call.dialled).unwrap();
    call.client.send(b"anyone?").unwrap();
    let error = call.client.recv(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn datagrams_of_any_size_and_protocol_pass_whichever_family_leads_to_the_hub() {
    let lab = two_veths().build();
    let _hub = lab.start_hub();
    for outer in Family::BOTH {
        let keys = format!("hub = '{}'", addresses::hub_socket(outer));
        let _agent = lab.start_bonded_agent(&keys, ONLY_BOND);
        for family in Family::BOTH {
            assert_datagrams_pass(&lab, family);
            let own = lab.try_download(&lab.router, family, 50_000, "");
            assert_eq!(own.unwrap().wan, BY_HUB);
        }
    }
}

#[test]
fn segments_fit_a_small_link_and_a_small_path_that_says_nothing() {
    let lab = site([Link::veth().mtu(1400), Link::veth()]).build();
    lab.wan(2).isp.nft(
        "table inet narrows { chain c { type filter hook forward priority 0;\n\
         meta length > 1300 drop; }; }",
    );
    // The rule must see single packets.
    for (host, interface) in [(&lab.router, "wan2"), (lab.hub(), "eth0")] {
        host.run(&format!("ethtool -K {interface} tx-udp-segmentation off"));
    }
    let (hub, agent) = bond(&lab, TUNNEL);
    wait_until("both ends to find each path's size", || {
        [agent.bond(), hub.peer(1)].iter().all(|bond| {
            let [small_link, small_path] = [1, 2].map(|number| bond.subtunnel(number).mtu);
            (1200..1272).contains(&small_path) && small_link == small_path + 100
        })
    });
    let room = agent.bond().subtunnel(2).mtu;

    for (family, ip_header) in [(Family::V4, 20), (Family::V6, 40)] {
        // While a subtunnel is young, the bond still hopes for a larger size.
        wait_until("segments that fit both paths", || {
            let connection = lab.connect(family);
            connection.exchange(30_000);
            [&connection.client, &connection.server].iter().all(|end| {
                let tcp_header_with_timestamps = 32;
                let segment = SockRef::from(end).tcp_mss().unwrap();
                segment + tcp_header_with_timestamps + ip_header == room
            })
        });
    }
    for family in Family::BOTH {
        let call = Call::open(&lab, family);
        call.exchange(1350);
        deliver(&call.server, call.seen_as, &call.client, 1452);
    }
    assert_downloads(&lab);
}

#[test]
fn two_routers_with_the_same_addresses_and_ports_are_kept_apart() {
    let first = two_veths().build();
    let second = Site::with_links([Link::veth()]).build_beside(&first);
    let labs = [&first, &second];
    let _hub = first.start_hub_for(&labs.map(|lab| &lab.router));
    let _agents = labs.map(|lab| lab.start_bonded_agent(TUNNEL, ONLY_BOND));
    for family in Family::BOTH {
        let source = (addresses::client(family, 1), 6000);
        let service = (addresses::server(family), 5000);
        let listener = listen(&first.server, service);
        let connections =
            labs.map(|lab| join(tcp(lab.client(), source), service.into(), &listener));
        let server = udp(&first.server, service);
        let calls =
            labs.map(|lab| Call::to(udp(lab.client(), source), server.try_clone().unwrap()));
        assert_ne!(calls[0].seen_as, calls[1].seen_as);
        // Each length has its own bytes.
        for (index, length) in [(0, 1000), (1, 1001), (0, 1002)] {
            let (connection, seen_as) = &connections[index];
            assert_eq!(*seen_as, addresses::hub(family));
            connection.exchange(length * 50);
            calls[index].exchange(length);
        }
    }
}

#[test]
fn stripe_spreads_one_connection_over_both_links() {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, "scheduler = 'stripe'");
    assert_eq!(
        [agent.bond().scheduler, hub.peer(1).scheduler],
        [Some("stripe".into()), Some("stripe".into())]
    );
    for connection in super::sites::bonded_connections(&lab) {
        assert_uses_both_links(|| agent.bond(), || connection.exchange(1_000_000));
        assert_uses_both_links(|| hub.peer(1), || connection.exchange(1_000_000));
    }
}

#[test]
fn a_call_that_began_before_the_bond_was_up_joins_it() {
    let lab = super::sites::two_veths().build();
    let _agent = lab.start_agent_with_config(&lab.bond_config("", synrace_lab::BOND_ALL));
    let calls =
        Family::BOTH.map(|family| (family, lab.call(synrace_lab::addresses::server(family))));
    wait_until("the calls to be heard over a link", || {
        calls.iter().all(|(_, call)| !call.route().is_empty())
    });
    let _hub = lab.start_hub();
    calls
        .iter()
        .for_each(|(family, call)| call.await_echo_as(synrace_lab::addresses::hub(*family)));
}

#[test]
fn a_proxy_serves_a_lan_with_a_small_mtu_that_its_hosts_do_not_know() {
    let lab = super::sites::two_veths().build();
    lab.router.run("ip link set lan mtu 1280");
    // The host itself sends segments that fit, and asks for larger ones.
    for family in Family::BOTH {
        let router = synrace_lab::addresses::Subnet::LAN.host(family, 1);
        lab.client().run(&format!(
            "ip route replace default via {router} mtu lock 1280 advmss 1440"
        ));
    }
    let _ends = bond(&lab, super::sites::PROXY);
    super::sites::bonded_connections(&lab)
        .iter()
        .for_each(|connection| connection.exchange(1_000_000));
}
