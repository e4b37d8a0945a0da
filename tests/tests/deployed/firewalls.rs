//! Beside the firewall's own service, firewalld, and the rules that Docker and Tailscale add.

use synrace_lab::{Family, addresses, wait_until};

use crate::site::{Deployment, assert_healthy, exchange, slow_and_fast};

/// A container behind a bridge, with the kinds of rule that Docker adds.
const LIKE_DOCKER: &str = "
    ip link add docker0 up type bridge
    ip address add 172.17.0.1/16 dev docker0
    ip netns add box
    ip link add box up master docker0 type veth peer name eth0 netns box
    ip -n box link set eth0 up
    ip -n box address add 172.17.0.2/16 dev eth0
    ip -n box route add default via 172.17.0.1
    modprobe br_netfilter
    iptables -P FORWARD DROP
    iptables -N DOCKER-USER
    iptables -A FORWARD -j DOCKER-USER
    iptables -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    iptables -A FORWARD -i docker0 -j ACCEPT
    iptables -t nat -N DOCKER
    iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
    iptables -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
    iptables -A DOCKER-USER -i lan -j ACCEPT
    iptables -A DOCKER-USER -o lan -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";

/// The mark of the daemon's own packets, which it keeps out of its tunnel.
const DAEMON_MARK: u32 = 0x80000;

const LIKE_TAILSCALE: &str = "
    ip tuntap add tailscale0 mode tun
    ip link set tailscale0 up
    ip route add 100.64.0.0/10 dev tailscale0 table 52
    for family in -4 -6; do
        ip $family rule add priority 5210 fwmark 0x80000/0xff0000 lookup main
        ip $family rule add priority 5230 fwmark 0x80000/0xff0000 lookup default
        ip $family rule add priority 5250 fwmark 0x80000/0xff0000 unreachable
        ip $family rule add priority 5270 lookup 52
    done
    for tool in iptables ip6tables; do
        $tool -N ts-forward
        $tool -I FORWARD -j ts-forward
        $tool -A ts-forward -i tailscale0 -j MARK --set-mark 0x40000/0xff0000
        $tool -A ts-forward -m mark --mark 0x40000/0xff0000 -j ACCEPT
        $tool -A ts-forward -o tailscale0 -j ACCEPT
        $tool -t nat -A POSTROUTING -m mark --mark 0x40000/0xff0000 -j MASQUERADE
    done";

/// Makes firewalld a router's firewall. Its own settings stay as Debian ships them.
const FIREWALLD: &str = "
    firewall-offline-cmd --zone external --add-interface wan1 --add-interface wan2
    firewall-offline-cmd --zone external --add-rich-rule 'rule family=ipv6 masquerade'
    firewall-offline-cmd --zone internal --add-interface lan
    firewall-offline-cmd --new-policy outbound
    firewall-offline-cmd --policy outbound --add-ingress-zone internal
    firewall-offline-cmd --policy outbound --add-egress-zone external
    firewall-offline-cmd --policy outbound --set-target ACCEPT
    systemctl disable --now nftables
    systemctl enable --now firewalld";

#[test]
fn connections_outlive_a_restart_of_nftables() {
    let site = Deployment::racing();
    let connections = site.connections_on(2);
    for verb in ["reload", "restart"] {
        site.router.run(&format!("systemctl {verb} nftables"));
        site.await_downloads_on(2);
        exchange(&connections);
    }
    assert_healthy(&site.router, "synrace");
}

#[test]
fn it_races_beside_firewalld() {
    let site = Deployment::without_synrace(slow_and_fast());
    site.router.run(FIREWALLD);
    site.await_downloads_on(1);
    site.install("current", "");
    site.await_downloads_on(2);
    let connections = site.connections_on(2);
    for command in ["firewall-cmd --reload", "systemctl restart firewalld"] {
        site.router.run(command);
        site.await_downloads_on(2);
        exchange(&connections);
    }
    assert_healthy(&site.router, "synrace");
    site.forgive_strays();
}

#[test]
fn containers_race_and_a_vpn_daemon_fails_over() {
    let site = Deployment::racing();
    let (router, lab) = (&site.router, &site.lab);
    router.run(LIKE_DOCKER);
    router.run(LIKE_TAILSCALE);
    router.run("synrace check");
    site.await_downloads_on(2);
    let server = addresses::server(Family::V4);
    let fetch = format!("ip netns exec box curl -sS -m 20 -D - -o /dev/null http://{server}/50000");
    wait_until("the container's download to take wan2", || {
        let source = lab.wan(2).address(Family::V4).to_string();
        router
            .try_run(&fetch)
            .is_ok_and(|head| head.contains(&source))
    });
    assert!(router.run("ip route get 100.64.0.9").contains("tailscale0"));

    lab.wan(1).cut();
    for server in Family::BOTH.map(addresses::server) {
        wait_until(&format!("the daemon to reach {server}"), || {
            site.await_downloads_on(2);
            (router.try_run(&format!("ping -c 1 -W 3 -m {DAEMON_MARK} {server}"))).is_ok()
        });
    }
    assert_healthy(router, "synrace");
}
