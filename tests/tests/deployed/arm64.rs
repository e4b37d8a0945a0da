//! The arm64 package, on an arm64 kernel.

use synrace_lab::agent::Status;
use synrace_lab::{Family, wait_until};

use crate::guest::Guest;
use crate::site::{VIRTIO, await_downloads_on, slow_and_fast};

const NETWORK: &str = "
    echo 1 >/proc/sys/net/ipv4/ip_forward
    echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
    ip link set lo up
    ip link set eth0 name lan up
    ip address add 198.18.0.1/24 dev lan
    ip address add 2001:db8:a::1/64 dev lan nodad
    for n in 1 2; do
        ip link set eth$n name wan$n up
        ip address add 198.19.$n.2/24 dev wan$n
        ip address add 2001:db8:$n::2/64 dev wan$n nodad
        ip route add default via 198.19.$n.1 metric ${n}00
        ip route add default via 2001:db8:$n::1 metric ${n}00
    done";

#[test]
fn it_installs_and_races() {
    let lab = slow_and_fast().build();
    let cards = ["lan", "wan1", "wan2"].map(|name| (name, VIRTIO));
    let router = Guest::arm64(&lab.router, &cards);
    router.run(NETWORK);
    // The system's packages are only unpacked, so dpkg does not know of them.
    router.run("dpkg --force-depends --install /mnt/current.deb");
    assert_eq!(router.run("uname -m"), "aarch64\n");
    router.run("synrace run --lan lan >/dev/console 2>&1 &");
    wait_until("the agent", || router.try_run("synrace status").is_ok());

    await_downloads_on(&lab, 2);
    for family in Family::BOTH {
        let connection = lab.connect(family);
        connection.exchange(200_000);
        connection.close();
    }
    let status: Status = serde_json::from_str(&router.run("synrace status --json")).unwrap();
    assert!(status.link(2).wins >= 2 && status.fast_path_packets.tc > 0);
    lab.wan(2).cut();
    await_downloads_on(&lab, 1);
    router.run("dpkg --purge synrace; test ! -e /sys/fs/bpf/synrace");
}
