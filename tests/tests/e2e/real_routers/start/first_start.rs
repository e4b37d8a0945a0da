//! A first start asks the kernel for features, names what it lacks, and resets no NIC if it fails.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockType, bind, recv, socket,
};
use synrace_lab::{Family, Host, Lab, Outcome, Process, agent, wait_until};

use crate::pinned::veth_site;
use crate::snapshot::Snapshot;

fn run_under(lab: &Lab, wrapper: &str) -> Process {
    let binary = agent::binary().display().to_string();
    let flags = "--state-dir /run/state run --lan lan --fast-path xdp";
    lab.router.spawn(&format!("env {wrapper} {binary} {flags}"))
}

#[track_caller]
fn assert_fails(lab: &Lab, wrapper: &str, cure: &str) -> Outcome {
    let before = Snapshot::of(&lab.router);
    let outcome = run_under(lab, wrapper).wait();
    assert!(
        !outcome.succeeded() && outcome.stderr.contains(cure),
        "{outcome:?}"
    );
    before.assert_unchanged(&lab.router, cure);
    outcome
}

/// XDP on a veth changes its peer's offloads, which the peer's kernel announces.
fn listen_to_links(host: &Host) -> OwnedFd {
    let (family, kind) = (AddressFamily::Netlink, SockType::Raw);
    let notices = host.enter(|| socket(family, kind, SockFlag::SOCK_CLOEXEC, None).unwrap());
    let group = NetlinkAddr::new(0, libc::RTMGRP_LINK as u32);
    bind(notices.as_raw_fd(), &group).unwrap();
    notices
}

#[test]
fn a_start_that_fails_has_not_attached_xdp() {
    let lab = veth_site().build();
    // A carrier is announced up to a second late.
    wait_until("the wire", || {
        (lab.client().run("ip link show eth0")).contains("state UP")
    });
    let notices = listen_to_links(lab.client());
    let has_seen_xdp = || recv(notices.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT).is_ok();

    lab.router.set_sysctl("net.ipv6.conf.lo.disable_ipv6", 1);
    assert_fails(&lab, "", "`lo` is up with IPv6");
    assert!(!has_seen_xdp());
    lab.router.set_sysctl("net.ipv6.conf.lo.disable_ipv6", 0);

    lab.router.set_sysctl("net.ipv4.conf.wan1.rp_filter", 1);
    lab.router.run("mount --bind -o ro /proc/sys /proc/sys");
    assert_fails(&lab, "", "make /proc/sys writable");
    assert!(!has_seen_xdp());
    lab.router.run("umount --lazy /proc/sys");

    let agent = lab.start_agent("--fast-path xdp");
    assert_eq!(agent.status().lans[0].fast_path, "xdp");
    assert!(has_seen_xdp());
}

#[test]
fn too_few_descriptors_are_not_blamed_on_the_kernel() {
    let lab = veth_site().build();
    for limit in [8, 30, 60] {
        let outcome = assert_fails(&lab, &format!("prlimit --nofile={limit}"), "LimitNOFILE");
        assert!(!outcome.stderr.contains("kernel"), "{outcome:?}");
    }
}

#[test]
fn neither_an_old_version_number_nor_a_low_soft_limit_matters() {
    let lab = veth_site().build();
    let mut agent = run_under(&lab, "prlimit --nofile=20:1024 setarch --uname-2.6");
    wait_until("the agent to attach", || {
        assert!(agent.is_running(), "{}", agent.stderr());
        lab.router.synrace("status").succeeded()
    });
    lab.download(Family::V4, 1000);
    let status = lab.router.synrace("status --json").stdout;
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status["races"], 1);
}
