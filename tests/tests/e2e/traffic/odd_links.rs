//! Links that are not plain, or not distinct.

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Lab, Link, ms};

use super::inbound::{assert_router_and_forward_answer, open_ports};
use super::sites::*;
use super::sockets::*;
use super::{fragments, icmp};
use crate::support::{await_downloads_on, favour, offload};

#[test]
fn datagrams_cross_between_links_with_and_without_ethernet() {
    for links in [[Link::tap, Link::tun], [Link::tun, Link::tap]] {
        let lab = firewalled(links.map(|link| link(ms(0)))).build();
        let _agent = start(&lab, "xdp", ALL_VIA_WAN2);
        for family in Family::BOTH {
            let call = Call::open(&lab, family);
            assert_eq!(lab.wan_of(call.seen_as.ip()), 2);
            (0..10).for_each(|length| call.exchange(length));
            icmp::traceroute_shows_every_hop(&lab, family);
            icmp::closed_ports_are_reported_both_ways(&lab, family);
            fragments::pass_in_any_order(&lab, family);
        }
    }
}

#[test]
fn each_family_takes_the_link_that_has_it() {
    let links = Family::BOTH.map(|family| Link::tap(ms(0)).only(family));
    let lab = firewalled(links).build();
    let _agent = lab.start_agent("");
    for (wan, family) in (1..).zip(Family::BOTH) {
        for host in [lab.client(), &lab.router] {
            assert_eq!(
                links_taken(&lab, host, addresses::server(family), 0),
                [wan; 2]
            );
        }
    }
}

/// Puts both links behind modems of one make, which serve the same subnet from the same address.
/// The router is host 2 on the first, and `host` on the second.
fn twin_modems(host: u8) -> Lab {
    let lab = firewalled(two_links().map(Link::behind_nat_modem)).build();
    let modem = lab.wan(2).modem.as_ref().unwrap();
    let shared = Subnet::access(1);
    for family in Family::BOTH {
        let (ip, nodad) = (ip(family), pick(family, "", "nodad"));
        modem.run(&format!("{ip} address flush dev customer scope global"));
        modem.run(&format!(
            "ip address add {} dev customer {nodad}",
            shared.cidr(family, 1)
        ));
        let (keyword, own) = (family.nft(), shared.host(family, host));
        modem.nft(&format!(
            "insert rule inet source_check prerouting {keyword} saddr {own} accept"
        ));
        lab.router.run(&format!("{ip} route del default dev wan2"));
        lab.router
            .run(&format!("{ip} address flush dev wan2 scope global"));
        lab.router.run(&format!(
            "ip address add {} dev wan2 metric 300 {nodad}",
            shared.cidr(family, host)
        ));
        lab.router.run(&format!(
            "ip route add default via {} dev wan2 metric 200",
            shared.host(family, 1)
        ));
    }
    for (wan, host) in lab.wans.iter().zip([2, host]) {
        let [v4, v6] = Family::BOTH.map(|family| shared.host(family, host));
        wan.modem.as_ref().unwrap().nft(&format!(
            r#"table inet modem {{
                chain prerouting {{
                    type nat hook prerouting priority dstnat;
                    iifname "uplink" meta l4proto {{ tcp, udp }} th dport 25 dnat ip to {v4}
                    iifname "uplink" meta l4proto {{ tcp, udp }} th dport 25 dnat ip6 to {v6}
                }}
            }}
            add rule inet modem forward ct status dnat accept"#
        ));
    }
    open_ports(&lab);
    lab
}

fn twins_are_told_apart(host: u8) {
    on_each_fast_path(|fast_path| {
        let lab = twin_modems(host);
        let agent = start(
            &lab,
            fast_path,
            &format!("{NO_AFFINITY}[[rule]]\nport = 7002\nvia = [\"wan2\"]{UDP_BY_ROUTE}"),
        );
        for family in Family::BOTH {
            let server = addresses::server(family);
            assert_eq!(links_taken(&lab, lab.client(), server, 0), [2, 1]);
            assert_eq!(links_taken(&lab, lab.client(), server, 7002), [2, 2]);
            let connection = lab.connect(family);
            if fast_path != "off" {
                offload(&agent, &connection);
            }
            connection.exchange(300_000);
            for wan in &lab.wans {
                let nobody_yet = (wan.public_address(family), 25).into();
                icmp::assert_refused(udp(&lab.server, (server, 0)), nobody_yet);
            }
            for wan in &lab.wans {
                let on_lan = (addresses::client(family, 1), 2025).into();
                assert_reachable(
                    &lab,
                    (wan.public_address(family), 25).into(),
                    lab.client(),
                    on_lan,
                );
            }
        }
        favour(&lab, 1);
        await_downloads_on(&lab, 1);
    });
}

#[test]
fn two_links_may_have_the_same_gateway_address() {
    twins_are_told_apart(3);
}

#[test]
fn two_links_may_have_the_same_own_address() {
    twins_are_told_apart(2);
}

#[test]
fn offloads_may_be_on_or_off() {
    on_each_fast_path(|fast_path| {
        let lab = firewalled([Link::veth(), Link::xdp_ready_veth()]).build();
        open_ports(&lab);
        let agent = start(&lab, fast_path, ALL_VIA_WAN2);
        for state in ["on", "off"] {
            for interface in ["lan", "wan1", "wan2"] {
                let features = [
                    "gro",
                    "rx-udp-gro-forwarding",
                    "gso",
                    "tso",
                    "tx-udp-segmentation",
                    "sg",
                    "tx",
                    "rx",
                ];
                let settings = features
                    .map(|feature| format!("{feature} {state}"))
                    .join(" ");
                lab.router
                    .run(&format!("ethtool -K {interface} {settings}"));
            }
            for family in Family::BOTH {
                let connection = lab.connect(family);
                if fast_path != "off" {
                    offload(&agent, &connection);
                }
                connection.exchange(1_000_000);
                connection.close();
                assert_router_and_forward_answer(&lab, lab.wan(2).address(family));
                segmented_datagrams_arrive(&Call::open(&lab, family));
            }
        }
    });
}

/// As QUIC sends them: one large buffer, which is cut up as late as possible.
fn segmented_datagrams_arrive(call: &Call) {
    use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
    for _ in 0..3 {
        for (from, destination, to) in [
            (&call.client, call.dialled, &call.server),
            (&call.server, call.seen_as, &call.client),
        ] {
            setsockopt(from, UdpGsoSegment, &1200).unwrap();
            from.send_to(&synrace_lab::seeded_bytes(1200).repeat(8), destination)
                .unwrap();
            (0..8).for_each(|_| _ = receive(to, 1200));
        }
    }
}
