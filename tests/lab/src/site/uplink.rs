//! One path from the router to the server: a modem perhaps, the link itself, and an ISP.

use std::sync::Mutex;

use super::wiring::Port;
use super::{Link, firewall};
use crate::addresses::{DOWNSTREAM, Subnet, UPSTREAM};
use crate::emulator::{Cable, Device, Framing};
use crate::{Family, Host, Wan};

pub fn build(number: u8, link: &Link, router: &Host, server: &Host) -> (Wan, Option<Cable>) {
    let interface = format!("wan{number}");
    let isp = Host::new(&format!("isp{number}"));
    let modem = link.nat_modem.then(|| Host::new(&format!("modem{number}")));

    let mut site_edge = Port {
        host: router,
        interface: &interface,
    };
    let mut public_subnet = Subnet::access(number);
    if let Some(modem) = &modem {
        let mut patch_cable = link.clone();
        patch_cable.framing = None;
        connect(site_edge, modem, public_subnet, &patch_cable, number);
        firewall::install_modem(modem);
        site_edge = Port {
            host: modem,
            interface: "uplink",
        };
        public_subnet = Subnet::beyond_modem(number);
    }
    let mut cable = connect(site_edge, &isp, public_subnet, link, number);
    connect_server(number, &isp, server, public_subnet, link);
    let neighbour = (cable.as_mut().filter(|_| link.neighbour))
        .map(|cable| add_neighbour(number, cable, server));
    let wan = Wan {
        number,
        interface,
        isp,
        modem,
        neighbour,
        interceptor: Mutex::default(),
        public_subnet,
        control: None,
    };
    wan.set_proxy(link.proxy);
    (wan, cable)
}

fn add_neighbour(number: u8, cable: &mut Cable, server: &Host) -> Host {
    let name = format!("neighbour{number}");
    let neighbour = Host::new(&name);
    let ends = [(&neighbour, DOWNSTREAM), (server, UPSTREAM)].map(|(host, host_number)| {
        let device = Device::create(host, &name, Framing::BareIp);
        let port = Port {
            host,
            interface: &name,
        };
        port.bring_up(1500, Subnet::neighbour(number), host_number, &Family::BOTH);
        port.wait_until_usable();
        device
    });
    cable.ends.push(ends);
    neighbour
}

/// Wires `customer` to the interface `customer` of `provider`, which polices its sources.
fn connect(
    customer: Port,
    provider: &Host,
    subnet: Subnet,
    link: &Link,
    number: u8,
) -> Option<Cable> {
    let gateway = Port {
        host: provider,
        interface: "customer",
    };
    let cable = link.framing.map(|framing| Cable {
        ends: vec![
            [customer, gateway].map(|port| Device::create(port.host, port.interface, framing)),
        ],
        conditions: link.conditions,
    });
    if cable.is_none() {
        customer.add_veth_to(gateway);
    }
    if link.xdp_ready {
        gateway.serve_xdp_peer();
    }
    provider.set_forwarding(true);
    firewall::install_source_check(provider, &owned_sources(subnet, link));
    customer.bring_up(link.mtu, subnet, DOWNSTREAM, &link.families);
    gateway.bring_up(link.mtu, subnet, UPSTREAM, &link.families);

    let default_route = |&family: &Family| {
        let everywhere = format!("{}/0", family.any());
        let via = match link.framing {
            Some(Framing::BareIp) => String::new(),
            _ => format!("via {}", subnet.host(family, UPSTREAM)),
        };
        format!(
            "route add {everywhere} {via} dev {} metric {number}00\n",
            customer.interface
        )
    };
    customer
        .host
        .ip(&link.families.iter().map(default_route).collect::<String>());
    for prefix in &link.prefixes {
        provider.ip(&format!(
            "route add {prefix} via {}\n",
            subnet.host(family_of(prefix), DOWNSTREAM)
        ));
    }
    customer.wait_until_usable();
    gateway.wait_until_usable();
    cable
}

fn connect_server(number: u8, isp: &Host, server: &Host, public_subnet: Subnet, link: &Link) {
    let transit = Subnet::transit(number);
    let isp_port = Port {
        host: isp,
        interface: "transit",
    };
    let server_port = Port {
        host: server,
        interface: &format!("isp{number}"),
    };
    isp_port.add_veth_to(server_port);
    isp_port.bring_up(1500, transit, DOWNSTREAM, &Family::BOTH);
    server_port.bring_up(1500, transit, UPSTREAM, &Family::BOTH);

    let to_server = |family| {
        format!(
            "route add {} via {}\n",
            Subnet::SERVER.cidr(family, 0),
            transit.host(family, UPSTREAM)
        )
    };
    isp.ip(&Family::BOTH.map(to_server).concat());
    let prefixes = Family::BOTH.map(|family| public_subnet.cidr(family, 0));
    let to_site = |prefix: &String| {
        format!(
            "route add {prefix} via {}\n",
            transit.host(family_of(prefix), DOWNSTREAM)
        )
    };
    server.ip(&prefixes
        .iter()
        .chain(&link.prefixes)
        .map(to_site)
        .collect::<String>());
    isp_port.wait_until_usable();
    server_port.wait_until_usable();
}

fn owned_sources(subnet: Subnet, link: &Link) -> Vec<(Family, String)> {
    let addresses = link
        .families
        .iter()
        .map(|&family| subnet.host(family, DOWNSTREAM).to_string());
    addresses
        .chain(link.prefixes.clone())
        .map(|source| (family_of(&source), source))
        .collect()
}

fn family_of(prefix: &str) -> Family {
    if prefix.contains(':') {
        Family::V6
    } else {
        Family::V4
    }
}
