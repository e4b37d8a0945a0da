//! Addresses that a link owns go out on it as they are, and on any other link translated.

use std::net::{IpAddr, SocketAddr};

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Lab, Link, ms, wait_until};

use super::inbound::{assert_router_and_forward_answer, open_ports};
use super::sites::*;
use super::sockets::*;
use crate::support::{favour, offload};

const LAN_PREFIX: &str = "2001:db8:a::/64";

/// A block that the ISP of link `wan` routes to the site.
fn block(wan: u8) -> Subnet {
    Subnet::access(50 + wan)
}

fn owning_block(link: Link, wan: u8) -> Link {
    let [v4, v6] = Family::BOTH.map(|family| block(wan).cidr(family, 0));
    link.owning(&v4).owning(&v6)
}

/// Gives the first client an address of the link's block.
fn public_host(lab: &Lab, wan: u8, family: Family) -> IpAddr {
    let add = |host, interface| {
        let flags = pick(family, "", "nodad");
        format!(
            "ip address add {} dev {interface} {flags}",
            block(wan).cidr(family, host)
        )
    };
    lab.router.run(&add(1, "lan"));
    lab.client().run(&add(9, "eth0"));
    block(wan).host(family, 9)
}

#[test]
fn a_routed_block_is_translated_only_on_the_other_link() {
    on_each_fast_path(|fast_path| {
        let [first, second] = two_links();
        let lab = firewalled([owning_block(first, 1), owning_block(second, 2)]).build();
        open_ports(&lab);
        let prefixes = |wan| Family::BOTH.map(|family| block(wan).cidr(family, 0));
        let wan = |n| {
            format!(
                "[[wan]]\ninterface = \"wan{n}\"\nprefixes = {:?}\n",
                prefixes(n)
            )
        };
        let config = [NO_AFFINITY, &wan(1), &wan(2), UDP_VIA_WAN2].concat();
        let agent = start(&lab, fast_path, &config);
        for family in Family::BOTH {
            let [of_wan1, of_wan2] = [1, 2].map(|wan| public_host(&lab, wan, family));
            let server = (addresses::server(family), 0);
            let translated = lab.wan(2).address(family);
            assert_eq!(
                seen_as(&lab, lab.client(), of_wan1, server),
                [translated; 2]
            );
            assert_eq!(seen_as(&lab, lab.client(), of_wan2, server), [of_wan2; 2]);
            for public in [of_wan1, of_wan2].map(|host| SocketAddr::new(host, 2080)) {
                assert_reachable(&lab, public, lab.client(), public);
            }
            let listener = lab.listen(family);
            let client = tcp(lab.client(), (of_wan2, 0));
            let (connection, _) = join(client, listener.local_addr().unwrap(), &listener);
            if fast_path != "off" {
                offload(&agent, &connection);
            }
            connection.exchange(300_000);
        }
    });
}

#[test]
fn public_hosts_and_second_addresses_answer_without_configuration() {
    let lab = firewalled([1, 2].map(|wan| owning_block(Link::tap(ms(0)), wan))).build();
    open_ports(&lab);
    let second_address = |wan, family| block(wan).host(family, 200);
    for (wan, family) in [1, 2]
        .into_iter()
        .flat_map(|wan| Family::BOTH.map(|family| (wan, family)))
    {
        lab.router.run(&format!(
            "ip address add {} dev wan{wan}",
            second_address(wan, family)
        ));
    }
    let _agent = lab.start_agent("");
    for family in Family::BOTH {
        for wan in [1, 2] {
            let second = second_address(wan, family);
            assert_router_and_forward_answer(&lab, second);
            let server = (addresses::server(family), 0);
            assert_eq!(seen_as(&lab, &lab.router, second, server), [second; 2]);
            let public = SocketAddr::new(public_host(&lab, wan, family), 2080);
            assert_reachable(&lab, public, lab.client(), public);
        }
    }
}

#[test]
fn a_default_route_from_a_prefix_makes_it_the_links_own() {
    let [first, second] = two_links();
    let lab = firewalled([first, second.owning(LAN_PREFIX)]).build();
    let (client, server) = (
        addresses::client(Family::V6, 1),
        addresses::server(Family::V6),
    );
    let gateway = lab.wan(2).gateway(Family::V6);
    lab.router.ip(&format!(
        "route del default via {gateway}\nroute add default from {LAN_PREFIX} via {gateway}\n"
    ));
    let _agent = lab.start_agent_with_config(&[NO_AFFINITY, UDP_VIA_WAN2].concat());
    assert_eq!(
        seen_as(&lab, lab.client(), client, (server, 0)),
        [client; 2]
    );
    favour(&lab, 1);
    let translated = lab.wan(1).address(Family::V6);
    assert_eq!(
        seen_as(&lab, lab.client(), client, (server, 0)),
        [translated, client]
    );
}

#[test]
fn ipv6_from_a_delegated_prefix_alone_works_with_and_without_naming_it() {
    let [first, second] = two_links();
    let lab =
        synrace_lab::Site::with_links([first.owning(LAN_PREFIX), second.only(Family::V4)]).build();
    let wan = lab.wan(1);
    lab.router.ip(&format!(
        "route del default via {}\naddress del {}/64 dev wan1\naddress add fe80::2/64 dev wan1 nodad\nroute add default via fe80::1 dev wan1\n",
        wan.gateway(Family::V6),
        wan.address(Family::V6)
    ));
    wan.isp.ip(&format!("address add fe80::1/64 dev customer nodad\nroute replace {LAN_PREFIX} via fe80::2 dev customer\n"));
    let (client, server) = (
        addresses::client(Family::V6, 1),
        addresses::server(Family::V6),
    );
    let named = format!(
        "[[wan]]\ninterface = \"wan1\"\nprefixes = [{LAN_PREFIX:?}]\n[[wan]]\ninterface = \"wan2\""
    );
    let agent = lab.start_agent_with_config("");
    for config in [&named, "", ""] {
        assert_eq!(
            seen_as(&lab, lab.client(), client, (server, 0)),
            [client; 2]
        );
        let own = seen_as(&lab, &lab.router, Family::V6.any(), (server, 0));
        assert_eq!(own, [Subnet::LAN.host(Family::V6, 1); 2]);
        let public = SocketAddr::new(client, 2080);
        assert_reachable(&lab, public, lab.client(), public);
        assert_eq!(lab.download(Family::V4, 1000).wan, 2);

        lab.write_config(config);
        assert!(lab.router.synrace("reload").succeeded());
        wait_until("the link to follow", || {
            agent.status().link(1).addresses.len() == 1 + usize::from(!config.is_empty())
        });
    }
}
