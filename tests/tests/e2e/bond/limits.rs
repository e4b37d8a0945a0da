//! What a peer may not reach through the hub, and who may not reach a peer.

use std::net::{IpAddr, SocketAddr};

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Capture, Family, Host, Lab, Link, Site, wait_until};

use super::injector::Injector;
use super::sites::*;
use crate::traffic::sockets::{Call, join, listen, tcp, udp};

const PORT: u16 = 5000;

/// A network on another of the hub's interfaces: the hub is host 1, and the neighbour 2.
pub fn behind_the_hub(family: Family, number: u8) -> IpAddr {
    Subnet::neighbour(9).host(family, number)
}

pub fn add_neighbour_behind_the_hub(lab: &Lab) -> Host {
    let neighbour = Host::new("behind the hub");
    lab.hub().add_veth("eth1", &neighbour, "eth1");
    for (host, number) in [(lab.hub(), 1), (&neighbour, 2)] {
        let add = |family| {
            format!(
                "address add {} dev eth1\n",
                Subnet::neighbour(9).cidr(family, number)
            )
        };
        host.ip(&format!(
            "link set eth1 up\n{}",
            Family::BOTH.map(add).concat()
        ));
    }
    for family in Family::BOTH {
        let (net, hub) = (Subnet::neighbour(9).cidr(family, 0), addresses::hub(family));
        lab.server.ip(&format!("route add {net} via {hub}\n"));
        let gateway = behind_the_hub(family, 1);
        neighbour.ip(&format!("route add default via {gateway}\n"));
        neighbour.run(&format!("ping -c 1 -w 20 {gateway}"));
    }
    neighbour
}

/// Listens on [`PORT`], and returns a check that nobody has come.
fn ears(host: &Host) -> impl Fn() + use<'_> {
    let sockets = Family::BOTH.map(|family| {
        let any = (family.any(), PORT);
        (udp(host, any), listen(host, any))
    });
    move || {
        for (datagrams, _) in &sockets {
            datagrams.set_nonblocking(true).unwrap();
            let heard = datagrams.recv_from(&mut [0]);
            assert!(heard.is_err(), "{} heard {heard:?}", host.name());
        }
        let connections = host.run(&format!("ss -Htn state connected sport {PORT}"));
        assert_eq!(connections, "", "on {}", host.name());
    }
}

fn mapped_address(lab: &Lab, family: Family) -> IpAddr {
    let mut capture = Capture::start(lab.hub(), "synrace-hub");
    let call = Call::open(lab, family);
    let mut packets = capture.packets().iter();
    packets
        .find(|packet| packet.destination == call.dialled)
        .unwrap()
        .source
        .ip()
}

fn parse(addresses: &str) -> Vec<IpAddr> {
    addresses
        .split(' ')
        .map(|text| text.parse().unwrap())
        .collect()
}

fn assert_only_the_internet_is_reached(keys: &str) {
    let lab = two_veths().build();
    let other = Site::with_links([Link::veth()])
        .clients(2)
        .build_beside(&lab);
    let neighbour = add_neighbour_behind_the_hub(&lab);
    let hub = lab.start_hub_for(&[&lab.router, &other.router]);
    let _agents = [&lab, &other].map(|lab| lab.start_bonded_agent(keys, ONLY_BOND));
    // Link-local neighbours on the egress, addresses that come late, and networks that are local
    // by a route alone.
    (lab.server).ip("address add 169.254.7.1/24 dev hub\naddress add fe80::7:1/64 dev hub\n");
    lab.hub().ip(
        "address add 169.254.7.2/24 dev eth0\naddress add fe80::7:2/64 dev eth0\n\
        address add 192.0.2.1/32 dev eth0 scope link\naddress add 2001:db8:77::1/128 dev lo\n\
        route add local 192.0.2.128/25 dev lo\nroute add local 2001:db8:78::/64 dev lo\n",
    );
    hub.order("reload");
    let assert_deaf = [
        lab.hub(),
        &lab.server,
        &neighbour,
        &other.clients[0],
        &other.clients[1],
    ]
    .map(ears);

    let injector = Injector::new(&lab.router, "synrace0");
    let knock = |destination: IpAddr, port| {
        let source = addresses::client(Family::of(destination), 1);
        injector.knock(
            SocketAddr::new(source, fastrand::u16(1024..)),
            SocketAddr::new(destination, port),
        );
    };
    let assert_stopped = |destinations: Vec<IpAddr>, count: &dyn Fn() -> u64| {
        for destination in destinations {
            let before = count();
            knock(destination, PORT);
            wait_until(&format!("a drop for {destination}"), || count() > before);
        }
    };
    let mut forbidden = parse("127.0.0.1 ::1 0.0.0.0 :: ::ffff:127.0.0.1 169.254.7.1 169.254.7.2");
    forbidden.extend(parse(
        "fe80::7:1 fe80::7:2 224.0.0.1 ff02::1 192.0.2.1 2001:db8:77::1",
    ));
    for family in Family::BOTH {
        forbidden.extend([
            addresses::hub(family),
            behind_the_hub(family, 1),
            mapped_address(&other, family),
        ]);
    }
    let streams_to_refuse = if keys == PROXY {
        forbidden.len() as u64
    } else {
        0
    };
    assert_stopped(forbidden, &|| hub.peer(1).drops["forbidden_destination"]);
    wait_until("the hub to refuse each stream", || {
        hub.peer(1).streams_refused == streams_to_refuse
    });
    let mut not_onward = parse("192.0.2.129 2001:db8:78::1");
    not_onward.extend(Family::BOTH.map(|family| behind_the_hub(family, 2)));
    assert_stopped(not_onward, &|| hub.status().drops["not_onward"]);

    // The other peer's LAN is, to the hub, some place on the Internet.
    let mut egress = Capture::start(&lab.server, "hub");
    for family in Family::BOTH {
        let host = addresses::client(family, 2);
        knock(host, PORT);
        wait_until("it to leave by the egress", || {
            egress.count(|packet| packet.destination.ip() == host) >= 2
        });
        // Nor is a mapped address of use to the hub's neighbours, or to its own programs.
        let mapped_address = mapped_address(&other, family);
        (lab.server).ip(&format!(
            "route add {mapped_address} via {}\n",
            addresses::hub(family)
        ));
        for host in [&lab.server, lab.hub()] {
            let before = hub.status().drops["not_a_reply"];
            let _refused = udp(host, (family.any(), 0)).send_to(b"hi", (mapped_address, PORT));
            wait_until("a drop", || hub.status().drops["not_a_reply"] > before);
        }
    }
    assert_downloads(&lab);
    assert_deaf.iter().for_each(|check| check());
}

#[test]
fn a_tunnel_reaches_only_the_internet() {
    assert_only_the_internet_is_reached(TUNNEL);
}

#[test]
fn a_proxy_reaches_only_the_internet() {
    assert_only_the_internet_is_reached(PROXY);
}

#[test]
fn a_peer_takes_no_port_of_the_hubs_and_the_hub_cannot_call_into_a_lan() {
    // No firewall of the user's stands in the way.
    let lab = Site::with_links([Link::veth()]).with_hub().build();
    let (_hub, mut agent) = bond(&lab, TUNNEL);
    for family in Family::BOTH {
        let service = (addresses::server(family), PORT);
        let call = Call::to(
            udp(lab.client(), (family.any(), addresses::HUB_PORT)),
            udp(&lab.server, service),
        );
        let listener = listen(&lab.server, service);
        let (ssh, _) = join(
            tcp(lab.client(), (family.any(), 22)),
            service.into(),
            &listener,
        );
        for seen_as in [call.seen_as, ssh.server.peer_addr().unwrap()] {
            assert!(seen_as.port() >= 32_768, "{seen_as}");
        }
    }

    let (assert_deaf, injector) = (ears(lab.client()), Injector::new(lab.hub(), "synrace-hub"));
    for family in Family::BOTH {
        let (host, before) = (
            mapped_address(&lab, family),
            agent.bond().drops["not_a_reply"],
        );
        injector.knock((addresses::server(family), 9).into(), (host, PORT).into());
        wait_until("the router to drop both", || {
            agent.bond().drops["not_a_reply"] >= before + 2
        });
    }
    assert_deaf();

    let dropped = agent.bond().drops["not_a_reply"];
    agent.terminate();
    let agent = lab.start_bonded_agent(TUNNEL, ONLY_BOND);
    assert!(
        agent.bond().drops["not_a_reply"] >= dropped,
        "a restart keeps the count"
    );
}

#[test]
fn a_peer_past_its_flows_gets_no_more_in_either_mode_and_fills_no_conntrack() {
    crate::traffic::sites::side_by_side(&super::sites::MODES, |mode| {
        let lab = super::sites::two_veths().build();
        let file = lab.write_hub_config(&[&lab.router]);
        lab.hub()
            .write(file, &(lab.hub().read(file) + "max_flows = 50\n"));
        let hub = synrace_lab::Hub::start(lab.hub(), file);
        let _agent = lab.start_bonded_agent(mode, super::sites::ONLY_BOND);
        let connections = super::sites::bonded_connections(&lab);
        let flooder = crate::traffic::sockets::udp(lab.client(), (Family::V4.any(), 0));
        (1000..1200).for_each(|port| {
            _ = flooder
                .send_to(b"", (synrace_lab::addresses::server(Family::V4), port))
                .unwrap()
        });
        synrace_lab::wait_until("the surplus to be refused", || {
            hub.peer(1).drops["flow_limit"] == 152
        });
        let entries = lab.hub().run("conntrack -L -p udp --orig-dst 203.0.113.1");
        assert_eq!(entries.lines().count(), 48);
        assert!(
            lab.try_download(lab.client(), Family::V4, 10, "--connect-timeout 1")
                .is_err()
        );
        super::sites::exchange(&connections);
    });
}
