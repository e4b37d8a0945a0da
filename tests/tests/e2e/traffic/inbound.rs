//! Connections from outside are answered by the link that they came in on, and the router's own
//! work. An answer by the wrong link would have a foreign source, which fails any lab.

use std::net::{IpAddr, SocketAddr};

use synrace_lab::{Family, Lab, Link, addresses, ms, wait_until};

use super::sites::*;
use super::sockets::*;

/// Lets the outside reach ports 2000 to 2999, and forwards 25 to the first client's 2025.
pub fn open_ports(lab: &Lab) {
    let [v4, v6] = Family::BOTH.map(|family| addresses::client(family, 1));
    lab.router.nft(&format!(
        r#"add rule inet firewall input meta l4proto {{ tcp, udp }} th dport 2000-2999 accept
        add rule inet firewall forward meta l4proto {{ tcp, udp }} th dport 2000-2999 accept
        table inet firewall {{
            chain prerouting {{
                type nat hook prerouting priority dstnat;
                iifname "wan*" meta l4proto {{ tcp, udp }} th dport 25 dnat ip to {v4}:2025
                iifname "wan*" meta l4proto {{ tcp, udp }} th dport 25 dnat ip6 to [{v6}]:2025
            }}
        }}"#
    ));
}

#[track_caller]
pub fn assert_router_and_forward_answer(lab: &Lab, public: IpAddr) {
    let on_router = SocketAddr::new(public, 2022);
    assert_reachable(lab, on_router, &lab.router, on_router);
    let on_lan = (addresses::client(Family::of(public), 1), 2025).into();
    assert_reachable(lab, (public, 25).into(), lab.client(), on_lan);
}

#[test]
fn the_router_and_a_port_forward_answer_on_each_link() {
    on_each_fast_path(|fast_path| {
        let lab = firewalled([Link::tap(ms(0)), Link::tap(ms(0)), Link::tun(ms(0))]).build();
        open_ports(&lab);
        let _agent = start(&lab, fast_path, "");
        for wan in &lab.wans {
            for family in Family::BOTH {
                assert_router_and_forward_answer(&lab, wan.address(family));
            }
        }
    });
}

/// Such a server leaves its answer's source to the routing table.
#[test]
fn a_server_on_the_wildcard_address_answers_on_each_link() {
    let lab = firewalled(vec![Link::tap(ms(0)); 2]).build();
    open_ports(&lab);
    let _agent = lab.start_agent("");
    for family in Family::BOTH {
        for wan in [1, 2, 1] {
            let public = (lab.wan(wan).address(family), 2194).into();
            assert_reachable(&lab, public, &lab.router, (family.any(), 2194).into());
        }
    }
}

#[test]
fn the_routers_own_connections_race_unless_they_are_bound() {
    let lab = firewalled(two_links()).build();
    let agent = lab.start_agent_with_config(&[NO_AFFINITY, UDP_BY_ROUTE].concat());
    for family in Family::BOTH {
        let server = addresses::server(family);
        assert_eq!(links_taken(&lab, &lab.router, server, 0), [2, 1]);
        for wan in &lab.wans {
            let own = wan.address(family);
            assert_eq!(seen_as(&lab, &lab.router, own, (server, 0)), [own; 2]);
            let device = format!("--interface if!{}", wan.interface);
            let download = lab.try_download(&lab.router, family, 10_000, &device);
            assert_eq!(download.unwrap().wan, wan.number);
            let mut capture = wan.capture();
            lab.router
                .run(&format!("ping -c 1 -I {} {server}", wan.interface));
            assert!(capture.count(|p| p.source.ip() == server && p.tcp.is_none()) > 0);
        }
    }
    assert_eq!(agent.status().races, 2);
}

#[test]
fn dhcp_and_neighbour_discovery_keep_working() {
    let lab = firewalled(vec![Link::tap(ms(0)); 2]).build();
    lab.router
        .nft("insert rule inet firewall input udp dport { 68, 546 } accept");
    let _agent = lab.start_agent("");
    for wan in &lab.wans {
        renew_a_lease(&lab, wan.number);
        for family in Family::BOTH {
            wan.isp.flush_neighbours("dev customer");
            lab.router
                .flush_neighbours(&format!("to {}", wan.gateway(family)));
            lab.router
                .run(&format!("ping -c 1 {}", wan.gateway(family)));
        }
        // DHCPv6's way: to a multicast group, and back between link-local addresses.
        let index = |host: &synrace_lab::Host, name: &str| {
            host.read(&format!("/sys/class/net/{name}/ifindex"))
                .trim()
                .parse::<u32>()
                .unwrap()
        };
        wan.isp.nft(
            "insert rule inet source_check prerouting ip6 saddr fe80::/10 udp dport 547 accept",
        );
        let client = udp(&lab.router, (Family::V6.any(), 546));
        let server = udp(&wan.isp, (Family::V6.any(), 547));
        let group = "ff02::1:2".parse().unwrap();
        server
            .join_multicast_v6(&group, index(&wan.isp, "customer"))
            .unwrap();
        let servers =
            std::net::SocketAddrV6::new(group, 547, 0, index(&lab.router, &wan.interface));
        let asker = deliver(&client, servers.into(), &server, 50);
        assert_eq!(asker.port(), 546);
        deliver(&server, asker, &client, 60);
    }
}

fn renew_a_lease(lab: &Lab, number: u8) {
    let wan = lab.wan(number);
    let address = wan.address(Family::V4);
    wan.isp
        .nft("insert rule inet source_check prerouting ip saddr 0.0.0.0 udp dport 67 accept");
    // The router answers ARP for the address already, so only a static lease would offer it.
    let mac = lab
        .router
        .read(&format!("/sys/class/net/{}/address", wan.interface));
    let lease = format!("static_lease {} {address}", mac.trim());
    let config = format!("interface customer\n{lease}\nlease_file /run/leases\npidfile /run/pid\n");
    wan.isp
        .enter(|| std::fs::write("/run/udhcpd.conf", config))
        .unwrap();
    let _server = wan.isp.spawn("busybox udhcpd -f /run/udhcpd.conf");
    wait_until("the server to listen", || {
        wan.isp.run("ss -uln").contains(":67")
    });
    let mut client = lab.router.spawn(&format!(
        "busybox udhcpc -f -t 20 -T 1 -s /bin/true -i {}",
        wan.interface
    ));
    let leases = |client: &synrace_lab::Process| {
        (client.stdout() + &client.stderr())
            .matches(&format!("lease of {address} obtained"))
            .count()
    };
    wait_until("a lease", || leases(&client) == 1);
    client.signal(nix::sys::signal::Signal::SIGUSR1);
    wait_until("its renewal", || leases(&client) == 2);
}
