//! `fast_path = "xdp"` where a driver would drop redirects, or leave them out of a quota.

use synrace_lab::{Agent, Family, Lab, Link, Site, wait_until};

use crate::support::offload;

const ROUND_TRIPS: u64 = 100;

fn xdp_site() -> Lab {
    let site = Site::with_links([Link::xdp_ready_veth()]);
    site.xdp_ready_lan().build()
}

/// In how many of its two directions a new connection goes by XDP.
fn directions_by_xdp(lab: &Lab, agent: &Agent, family: Family) -> u64 {
    let packets = || agent.metric("synrace_fast_path_packets_total{path=\"xdp\"}") as u64;
    let connection = lab.connect(family);
    offload(agent, &connection);
    let before = packets();
    (0..ROUND_TRIPS).for_each(|_| connection.exchange(100));
    (packets() - before + ROUND_TRIPS / 2) / ROUND_TRIPS
}

#[test]
fn nothing_is_redirected_to_a_nic_until_it_has_a_queue_for_each_cpu() {
    let (lab, nic) = (xdp_site(), "/sys/class/net/wan1");
    lab.router.write("/run/online", "0-1\n");
    for command in [
        "mount --bind /run/online /sys/devices/system/cpu/online".into(),
        format!("mount -t tmpfs tmpfs {nic}"),
        format!("mkdir -p {nic}/device {nic}/queues/rx-0 {nic}/queues/tx-0"),
        format!("ln -s ../drivers/i40e {nic}/device/driver"),
    ] {
        lab.router.run(&command);
    }
    let cure = "ethtool -L wan1 combined 2";
    let report = lab.router.synrace("check --lan lan --fast-path xdp").stdout;
    assert!(report.contains(cure), "{report}");

    let agent = lab.start_agent("--fast-path xdp");
    let reason = || agent.status().link(1).fast_path_reason.clone().unwrap();
    assert!(reason().contains("fewer queues") && agent.log().contains(cure));
    for family in Family::BOTH {
        assert_eq!(directions_by_xdp(&lab, &agent, family), 1);
    }

    lab.router.run(&format!("mkdir {nic}/queues/rx-1"));
    wait_until("the new queue", || reason() == "as configured");
    assert_eq!(directions_by_xdp(&lab, &agent, Family::V4), 2);
}

#[test]
fn a_link_with_a_quota_goes_by_tc() {
    let lab = xdp_site();
    let config = "fast_path = 'xdp'\n[[wan]]\ninterface = 'wan1'\nquota = '1 GB'";
    let agent = lab.start_agent_with_config(config);
    let status = agent.status();
    assert_eq!(status.lans[0].fast_path, "xdp");
    assert!((status.link(1).fast_path_reason.as_ref()).is_some_and(|why| why.contains("quota")));
    for family in Family::BOTH {
        assert_eq!(directions_by_xdp(&lab, &agent, family), 0);
    }
}
