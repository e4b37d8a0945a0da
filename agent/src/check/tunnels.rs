//! Links that are tunnels over other links. Our routes have the smallest link's MTU, so a tunnel's
//! outer packets, which are larger than its own, need another route.

use synrace_core::links::Link;
use synrace_core::names::ROUTING_TABLE;
use synrace_linux::netlink::Netlink;
use synrace_linux::route_lookup::Lookup;
use synrace_linux::tunnels::routed_remote;
use synrace_net::{Family, MAIN_TABLE};

use super::finding::{Finding, Severity};
use super::router::Router;

const HARM: &str = "its outer packets take synrace's routes, which are too small for them, and are \
                    fragmented or lost";

pub fn examine(router: Router) -> Vec<Finding> {
    router.links.iter().filter_map(examine_link).collect()
}

fn examine_link(link: &Link) -> Option<Finding> {
    let (name, interface) = (&link.name, link.interface.as_ref()?);
    if interface.kind.as_deref()? == "wireguard" {
        return Some(Severity::Note.says(format!(
            "{name} is a WireGuard tunnel, whose endpoint needs a route or a rule of its own over \
             another link; without one, {HARM}"
        )));
    }
    let mut netlink = Netlink::route().ok()?;
    let remote = routed_remote(&mut netlink, interface.index).ok()??;
    // A tunnel that carries only the other family, as 6in4 does, leaves this one's MTU alone.
    link.uplink(Family::of(remote)).metric?;
    let route = Lookup::to(remote).ask(&mut netlink).ok()?;
    let is_steered = [MAIN_TABLE, ROUTING_TABLE].contains(&route.table);
    // An IPv6 tunnel would go on using the route that it has cached.
    (is_steered && route.prefix.prefix_len() == 0).then(|| {
        Severity::Warning.says(format!(
            "{name} is a tunnel to {remote}, which has no route of its own, so {HARM}; add one over \
             another link with `ip route add {remote} via GATEWAY dev LINK`, and then make the tunnel anew"
        ))
    })
}
