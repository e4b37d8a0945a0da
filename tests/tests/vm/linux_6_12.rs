//! The fast paths on a real driver, which since Linux 6.3 says what it can do with XDP.

use std::process::Command;

use synrace_lab::addresses::{Subnet, UPSTREAM, client};
use synrace_lab::{Family, Host, Link, Site};

use crate::support::{address, assert_carries, with_namespace_of};

/// Gives `host` one of the guest's virtio NICs.
fn plug(nic: &str, host: &Host, name: &str) {
    with_namespace_of(host, |namespace| {
        let mut ip = Command::new("ip");
        ip.args(["link", "set", nic, "netns", namespace, "name", name, "up"]);
        assert!(ip.status().unwrap().success());
    });
}

#[test]
fn virtio_net_gets_xdp_only_on_request() {
    let lab = Site::with_links([Link::veth(), Link::veth()]).build();
    lab.router.ip("link del wan2\nlink del lan\n");
    plug("eth1", &lab.wan(2).isp, "customer");
    plug("eth0", &lab.router, "wan2");
    address(&lab, lab.wan(2), &Family::BOTH, true);
    plug("eth2", &lab.router, "lan");
    plug("eth3", lab.client(), "eth0");
    for (family, prefix) in [(Family::V4, "24"), (Family::V6, "64 nodad")] {
        let (router, client) = (Subnet::LAN.host(family, UPSTREAM), client(family, 1));
        lab.router
            .ip(&format!("address add {router}/{prefix} dev lan\n"));
        lab.client().ip(&format!(
            "address add {client}/{prefix} dev eth0\nroute add default via {router}\n"
        ));
    }

    let mut agent = lab.start_agent("");
    let status = agent.status();
    let reason = status.link(2).fast_path_reason.as_ref().unwrap();
    assert!(reason.contains("virtio's offloads"), "{reason}");
    assert_eq!(status.lans[0].fast_path, "tc");
    assert_carries(&lab, &agent, 2, "tc");
    agent.terminate();

    let agent = lab.start_agent("--fast-path xdp");
    assert_eq!(agent.status().lans[0].fast_path, "xdp");
    assert!(agent.log().contains("turns off its receive offloads"));
    assert_carries(&lab, &agent, 2, "xdp");
}
