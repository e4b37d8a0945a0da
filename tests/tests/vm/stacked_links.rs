//! An ipvlan and a GRE tunnel as links. `e2e/real_routers/wire/` has the kinds that need no module.

use synrace_lab::{Family, Link, Site};

use crate::support::{address, assert_carries, strip, with_namespace_of};

/// The ipvlan has its parent's MAC. TC shows the tunnel's packets with their outer headers.
#[test]
fn an_ipvlan_its_parent_and_a_tunnel_are_three_links() {
    let lab = Site::with_links(vec![Link::veth(); 3]).build();
    let (ipvlan, tunnel) = (lab.wan(2), lab.wan(3));
    (lab.router).ip("link del wan2\nlink add link wan1 name wan2 type ipvlan mode l2\n");
    with_namespace_of(&ipvlan.isp, |isp| {
        lab.wan(1).isp.ip(&format!(
            "link add link customer name upper type macvlan\n\
             link set upper netns {isp} name customer\n"
        ));
    });
    address(&lab, ipvlan, &Family::BOTH, true);
    strip(&lab, tunnel);
    for (host, name, near, far) in [(&lab.router, "wan3", 2, 1), (&tunnel.isp, "customer", 1, 2)] {
        host.ip(&format!(
            "address add 192.0.2.{near}/24 dev wire3\n\
             link add {name} type gre local 192.0.2.{near} remote 192.0.2.{far} ttl 64\n"
        ));
    }
    address(&lab, tunnel, &Family::BOTH, false);

    let agent = lab.start_agent("");

    for winner in [2, 3, 1] {
        assert_carries(&lab, &agent, winner, "tc");
    }
}
