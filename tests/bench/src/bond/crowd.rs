//! A hub with 100 peers, of which one floods it.
//!
//! The hub is the real program. Its peers are the bond's own router ends, without an agent or a datapath each,
//! which two cores could not run.

use std::net::{IpAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use socket2::{Domain, SockRef, Socket, Type};
use synrace_bond::{Class, Device, Listeners, Mode, PrivateKey, Router, RouterSettings, Scheduler};
use synrace_lab::{Family, Hub, Lab, Link, Site, addresses, ms, wait_until};
use synrace_testbed::quantile;

use super::echo;
use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{FAILURES, Metric};

const PEERS: u8 = 100;
const FLOOD: Duration = Duration::from_secs(8);

/// Returns a socket of its LAN too.
fn start_peer(lab: &Lab, number: u8, key: PrivateKey) -> (Router, UdpSocket) {
    let (name, host) = (format!("lan{number}"), IpAddr::from([10, 0, 0, number]));
    let settings = RouterSettings {
        hub: vec![addresses::hub_socket(Family::V4).to_string()],
        hub_key: lab.hub().public_key().parse().expect("it is a key"),
        key,
        mode: Mode::Tunnel,
        scheduler: Scheduler::Htmt,
        backups: Vec::new(),
        forwards: Vec::new(),
    };
    let started = lab.router.enter(|| {
        let listeners = Listeners {
            on_change: Box::new(drop),
            on_forward: Box::new(|_, _, _| {}),
        };
        let router = Router::start(
            settings,
            vec![(Class::default(), Device::open_persistent(&name)?)],
            Vec::new(),
            listeners,
        )?;
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        std::io::Result::Ok((router, socket))
    });
    let (router, socket) = started.expect("start a peer");
    lab.router.ip(&format!(
        "link set {name} up\naddress add {host} dev {name}\n"
    ));
    SockRef::from(&socket)
        .bind_device(Some(name.as_bytes()))
        .expect("bind to its device");
    let addresses = vec![lab.wan(1).address(Family::V4)];
    router.set_links(vec![synrace_bond::Link {
        interface: "wan1".into(),
        ifindex: 0,
        addresses,
        mtu: 1500,
        rank: 0,
    }]);
    (router, socket.into())
}

pub fn measure(report: &mut Report) {
    let lab = Site::with_links([Link::veth()]).with_hub().build();
    let keys = Vec::from_iter((0..PEERS).map(|_| PrivateKey::generate().expect("make a key")));
    let file = lab.write_hub_config(&[]);
    let peer = |key: &PrivateKey| format!("[[hub.peer]]\npublic_key = '{}'\n", key.public());
    lab.hub().write(
        file,
        &(lab.hub().read(file) + &keys.iter().map(peer).collect::<String>()),
    );
    let hub = Hub::start(lab.hub(), file);
    let (_routers, sockets): (Vec<Router>, Vec<UdpSocket>) = (1..)
        .zip(keys)
        .map(|(number, key)| start_peer(&lab, number, key))
        .unzip();
    let up = || {
        hub.status()
            .peers
            .iter()
            .filter(|peer| peer.bond.up)
            .count()
    };
    wait_until("every peer", || up() == usize::from(PEERS));

    // Each datagram is a new flow.
    let flood = || {
        let (start, server) = (Instant::now(), |number: u32| {
            addresses::Subnet::SERVER.host(Family::V4, 1 + (number >> 16) as u8 % 4)
        });
        let numbers = (0u32..).take_while(|_| start.elapsed() < FLOOD);
        numbers
            .filter(|number: &u32| {
                sockets[0]
                    .send_to(&[0; 1200], (server(*number), *number as u16 | 1))
                    .is_ok()
            })
            .count()
    };
    let idle = echo::round_trips(&lab, &sockets[1..], || sleep(ms(2000))).0;
    let (busy, sent) = echo::round_trips(&lab, &sockets[1..], flood);
    let entries = lab
        .hub()
        .sysctl("net.netfilter.nf_conntrack_count")
        .parse()
        .expect("a number");
    for (name, figure, metric) in [
        (
            "the flood's datagrams a second",
            sent as f64 / FLOOD.as_secs_f64(),
            Metric::shown("", 0),
        ),
        (
            "the others' median round trip, idle",
            quantile(&idle, 0.5),
            Metric::shown(" ms", 1),
        ),
        (
            "the same in the flood",
            quantile(&busy, 0.5),
            Metric::shown(" ms", 1),
        ),
        (
            "its 99th percentile",
            quantile(&busy, 0.99),
            Metric::shown(" ms", 1),
        ),
        ("conntrack's entries", entries, Metric::shown("", 0)),
        (
            "those that are down",
            (usize::from(PEERS) - up()) as f64,
            FAILURES,
        ),
    ] {
        report.add(
            format!("100 peers: {name}"),
            &Sample::single(figure),
            metric,
        );
    }
}
