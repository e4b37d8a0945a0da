//! Links that lie on another link, or on a LAN. `tests/tests/vm/` has the kinds that need modules.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;

use synrace_lab::addresses::{DOWNSTREAM, Subnet, UPSTREAM};
use synrace_lab::{Family, Host, Lab, Link, Site, wait_until};

use super::assert_carries;
use crate::support::{NO_AFFINITY, wans};
use crate::traffic::inbound::{assert_router_and_forward_answer, open_ports};
use crate::traffic::sites::{firewalled, pick, side_by_side, start};

/// Replaces a link's two ends. `near` and `far` end an `ip link add`, on the router and on `far_host`.
fn rewire(lab: &Lab, number: u8, near: &str, far_host: &Host, far: &str) {
    let wan = lab.wan(number);
    let (name, subnet) = (&wan.interface, Subnet::access(number));
    let isp = (wan.isp).enter(|| File::open("/proc/thread-self/ns/net").unwrap());
    let isp = format!("/proc/{}/fd/{}", std::process::id(), isp.as_raw_fd());
    (lab.router).ip(&format!("link del {name}\nlink add {name} up {near}\n"));
    far_host.ip(&format!("link add far netns {isp} {far}\n"));
    wan.isp.ip("link set far name customer up\n");
    for family in Family::BOTH {
        let add = |host, name| {
            let (address, no_dad) = (subnet.cidr(family, host), pick(family, "", "nodad"));
            format!("address add {address} dev {name} {no_dad}\n")
        };
        wan.isp.ip(&add(UPSTREAM, "customer"));
        let (own_end, gateway) = (add(DOWNSTREAM, name), wan.gateway(family));
        (lab.router).ip(&format!(
            "{own_end}route add default via {gateway} dev {name} metric {number}00\n"
        ));
    }
}

#[test]
fn macvlans_on_a_link_and_on_the_lan_are_links_of_their_own() {
    side_by_side(&["xdp", "tc"], |fast_path| {
        let lab = firewalled(vec![Link::xdp_ready_veth(); 4]).build();
        for (number, parent, far_host, far_parent) in [
            (2, "wan1", &lab.wan(1).isp, "customer"),
            (3, "wan1", &lab.wan(1).isp, "customer"),
            (4, "lan", lab.client(), "eth0"),
        ] {
            let [near, far] = [parent, far_parent].map(|on| format!("link {on} type macvlan"));
            rewire(&lab, number, &near, far_host, &far);
        }
        open_ports(&lab);
        let agent = start(&lab, fast_path, NO_AFFINITY);
        for skips_netfilter in [false, true] {
            lab.write_config(&format!("{NO_AFFINITY}skip_netfilter = {skips_netfilter}"));
            agent.order("reload");
            for (winner, path) in [(2, "tc"), (3, "tc"), (4, "tc"), (1, fast_path)] {
                assert_carries(&lab, &agent, winner, path);
            }
        }
        lab.server.nft("delete table inet referee");
        for family in Family::BOTH {
            assert_router_and_forward_answer(&lab, lab.wan(2).address(family));
        }
    });
}

#[test]
fn a_lan_that_is_a_macvlan_on_another_keeps_its_own_fast_path() {
    let lab = Site::with_links([Link::veth()]).build();
    let mut moves = String::from("link add upper up link lan type macvlan\n");
    for family in Family::BOTH {
        let address = Subnet::LAN.cidr(family, UPSTREAM);
        let no_dad = pick(family, "", "nodad");
        moves +=
            &format!("address del {address} dev lan\naddress add {address} dev upper {no_dad}\n");
    }
    lab.router.set_sysctl("net.ipv4.conf.lan.arp_ignore", 1);
    lab.router.ip(&moves);
    let agent = lab.start_agent("--lan upper");
    assert_carries(&lab, &agent, 1, "tc");
}

/// Its outer packets are steered like any of the router's, and it is the link that those prefer.
#[test]
fn a_tunnel_does_not_carry_its_own_packets_and_is_told_to_get_a_route() {
    for outer in Family::BOTH {
        let lab = Site::with_links([Link::veth(), Link::veth()]).build();
        let remote = Subnet::SERVER.host(outer, 2);
        let vxlan = |to| format!("mtu 1400 type vxlan id 2 dstport 4789 remote {to}");
        let far = format!("{} local {remote}", vxlan(lab.wan(1).address(outer)));
        rewire(&lab, 2, &vxlan(remote), &lab.server, &far);
        let agent = lab.start_agent_with_config(&wans(["tier = 2", ""]));
        for family in Family::BOTH {
            let connection = lab.connect(family);
            assert_eq!(connection.wan, 2);
            connection.exchange(100);
        }
        let wrapped = (agent.flows().into_iter()).filter(|flow| flow.destination.port() == 4789);
        let links: BTreeSet<_> = wrapped.map(|flow| flow.wan).collect();
        assert_eq!(links, ["wan1".to_owned()].into());

        let cure = format!("ip route add {remote} via");
        let is_advised = || lab.router.synrace("check --lan lan").stdout.contains(&cure);
        wait_until("the warning", || agent.log().contains(&cure));
        assert!(is_advised());
        (lab.router).run(&format!("{cure} {}", lab.wan(1).gateway(outer)));
        assert!(!is_advised());
        lab.wan(2).isp.run("ip link del customer");
        rewire(&lab, 2, &vxlan(remote), &lab.server, &far);
        // Its reply comes once the agent has seen the new tunnel.
        agent.order("reload");
        assert_carries(&lab, &agent, 2, "tc");
    }
}
