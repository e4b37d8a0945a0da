//! The hub's host. It hangs off the server, which forwards between it and the ISPs.

use super::wiring::Port;
use crate::addresses::{DOWNSTREAM, Subnet, UPSTREAM};
use crate::{Family, Host, Wan};

pub fn build(server: &Host) -> Host {
    let hub = Host::new("hub");
    let ports = [(&hub, "eth0"), (server, "hub")].map(|(host, interface)| Port { host, interface });
    ports[0].add_veth_to(ports[1]);
    for (port, number) in ports.into_iter().zip([DOWNSTREAM, UPSTREAM]) {
        port.bring_up(1500, Subnet::HUB, number, &Family::BOTH);
    }
    for family in Family::BOTH {
        let gateway = Subnet::HUB.host(family, UPSTREAM);
        hub.ip(&format!("route add default via {gateway}\n"));
    }
    server.set_forwarding(true);
    ports.into_iter().for_each(Port::wait_until_usable);
    hub
}

pub fn route_from(wan: &Wan) {
    let route = |family| {
        let server = Subnet::transit(wan.number).host(family, UPSTREAM);
        format!("route add {} via {server}\n", Subnet::HUB.cidr(family, 0))
    };
    wan.isp.ip(&Family::BOTH.map(route).concat());
}
