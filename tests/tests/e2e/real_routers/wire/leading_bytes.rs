//! A link without Ethernet, whose packets reach TC with other bytes before their IP header. A PCIe
//! modem's do before Linux 6.13. Here they are mirrored from a veth, and keep its Ethernet header.

use synrace_lab::{Family, Link, ms};

use super::assert_carries;
use crate::support::{NO_AFFINITY, UDP_VIA_WAN2, drops, wans};
use crate::traffic::icmp;
use crate::traffic::sites::{firewalled, start};

#[test]
fn the_link_works_like_any_other() {
    const MAC: &str = "02:00:00:00:00:02";
    let lab = firewalled([Link::veth(), Link::tun(ms(0))]).build();
    let wan = lab.wan(2);
    lab.router.add_veth("modem", &wan.isp, "downlink");
    (lab.router).ip(&format!("link set modem address {MAC} up\n"));
    lab.router.run_with_input(
        "tc -batch -",
        "qdisc add dev modem clsact
        filter add dev modem ingress u32 match u32 0 0 action mirred ingress redirect dev wan2\n",
    );
    wan.isp.ip("link set downlink up\n");
    for address in Family::BOTH.map(|family| wan.address(family)) {
        wan.isp.ip(&format!(
            "route add {address} dev downlink\nneighbour add {address} lladdr {MAC} dev downlink\n"
        ));
    }
    let links = wans(["", "handicap_ms = 20"]);
    let agent = start(&lab, "tc", &format!("{NO_AFFINITY}{links}{UDP_VIA_WAN2}"));

    assert_carries(&lab, &agent, 2, "tc");
    assert!(drops(&agent, "head_start") > 0, "an answer was replayed");
    for family in Family::BOTH {
        icmp::closed_ports_are_reported_both_ways(&lab, family);
    }
}
