//! wireguard-go between the router and the hub's host, over the first link.

use std::path::Path;

use synrace_lab::{Family, Host, Lab, Process, addresses, wait_until};

use super::routes::route_through;

const INTERFACE: &str = "wg0";
const PORT: u16 = 51820;

/// Returns the processes of both ends.
pub fn start(lab: &Lab) -> Vec<Process> {
    let [(near, near_key), (far, far_key)] = [&lab.router, lab.hub()].map(start_end);
    for (host, key, address) in [
        (&lab.router, far_key, addresses::hub(Family::V4)),
        (lab.hub(), near_key, lab.wan(1).address(Family::V4)),
    ] {
        host.run(&format!(
            "wg set {INTERFACE} peer {key} endpoint {address}:{PORT} allowed-ips 0.0.0.0/0"
        ));
    }
    route_through(lab, INTERFACE);
    vec![near, far]
}

/// Also returns its public key.
fn start_end(host: &Host) -> (Process, String) {
    let process = host.spawn(&format!("wireguard-go --foreground {INTERFACE}"));
    let control = format!("/run/wireguard/{INTERFACE}.sock");
    wait_until("wireguard-go to start", || {
        host.enter(|| Path::new(&control).exists())
    });
    host.write("/run/wireguard.key", &host.run("wg genkey"));
    host.run(&format!(
        "wg set {INTERFACE} listen-port {PORT} private-key /run/wireguard.key"
    ));
    (
        process,
        host.run(&format!("wg show {INTERFACE} public-key")),
    )
}
