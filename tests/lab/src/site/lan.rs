//! The clients and their wires to the router.

use super::wiring::Port;
use crate::addresses::{Subnet, UPSTREAM, client_host_number};
use crate::{Family, Host, wait_until};

#[derive(Clone, Copy, Debug)]
pub struct Lan {
    pub clients: u8,
    pub bridged: bool,
    pub xdp_ready: bool,
}

impl Lan {
    /// Returns the clients, and the switch if there is one.
    pub fn build(self, router: &Host) -> (Vec<Host>, Option<Host>) {
        let clients: Vec<_> = (1..=self.clients)
            .map(|number| Host::new(&format!("client{number}")))
            .collect();
        let client_ports: Vec<_> = clients
            .iter()
            .map(|host| Port {
                host,
                interface: "eth0",
            })
            .collect();
        let lan = Port {
            host: router,
            interface: "lan",
        };
        let switch = (!self.bridged && clients.len() > 1).then(|| Host::new("switch"));

        let facing_router = if self.bridged {
            add_bridge(lan, &client_ports);
            client_ports.clone()
        } else if let Some(host) = &switch {
            add_bridge(
                Port {
                    host,
                    interface: "bridge0",
                },
                &[&[lan], &client_ports[..]].concat(),
            );
            vec![Port {
                host,
                interface: "port0",
            }]
        } else {
            lan.add_veth_to(client_ports[0]);
            client_ports.clone()
        };
        if self.xdp_ready {
            facing_router.into_iter().for_each(Port::serve_xdp_peer);
        }

        lan.bring_up(1500, Subnet::LAN, UPSTREAM, &Family::BOTH);
        for (number, port) in (1..).zip(&client_ports) {
            port.bring_up(1500, Subnet::LAN, client_host_number(number), &Family::BOTH);
            let default = |family| {
                format!(
                    "route add default via {}\n",
                    Subnet::LAN.host(family, UPSTREAM)
                )
            };
            port.host.ip(&Family::BOTH.map(default).concat());
            port.wait_until_usable();
        }
        lan.wait_until_usable();
        wait_until("the bridge to forward", || {
            !switch
                .as_ref()
                .unwrap_or(router)
                .run("bridge link show")
                .contains("state disabled")
        });
        (clients, switch)
    }
}

fn add_bridge(bridge: Port, members: &[Port]) {
    let Port { host, interface } = bridge;
    host.ip(&format!(
        "link add {interface} up type bridge mcast_snooping 0\n"
    ));
    for (index, member) in members.iter().enumerate() {
        host.add_veth(&format!("port{index}"), member.host, member.interface);
        host.ip(&format!("link set port{index} master {interface} up\n"));
    }
}
