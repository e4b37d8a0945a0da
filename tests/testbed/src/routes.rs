//! Routes and NAT for the carriers that are not synrace.

use synrace_lab::addresses::Subnet;
use synrace_lab::{Family, Host, Lab};

pub fn prefer(lab: &Lab, link: u8) {
    let gateway = lab.wan(link).gateway(Family::V4);
    (lab.router).ip(&format!("route add default via {gateway} metric 1\n"));
}

pub fn masquerade(host: &Host, interface: &str) {
    host.nft(&format!(
        "table ip nat {{ chain out {{ type nat hook postrouting priority srcnat; oifname {interface} masquerade; }}; }}"
    ));
}

/// Sends the LAN's traffic through a rival's tunnel, which both ends call `interface`, and on from
/// the hub's host as the hub would.
pub fn route_through(lab: &Lab, interface: &str) {
    for (host, beyond) in [(&lab.router, Subnet::SERVER), (lab.hub(), Subnet::LAN)] {
        let beyond = beyond.cidr(Family::V4, 0);
        host.ip(&format!(
            "link set {interface} up\nroute add {beyond} dev {interface}\n"
        ));
    }
    // Or late packets would leave by a link, untranslated, once the tunnel has gone.
    let server = Subnet::SERVER.cidr(Family::V4, 0);
    lab.router
        .ip(&format!("route add blackhole {server} metric 1\n"));
    lab.hub().set_forwarding(true);
    masquerade(lab.hub(), "eth0");
}
