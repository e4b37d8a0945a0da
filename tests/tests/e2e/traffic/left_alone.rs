//! What the user's routes and rules decide is not steered.

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Family, Lab, Link, Site, ms};

use super::inbound::{assert_router_and_forward_answer, open_ports};
use super::sites::*;
use super::sockets::*;

/// Sends server address `by_route` over a link by a route, and port `by_rule` by a rule.
fn divert(lab: &Lab, wan: u8, by_route: u8, by_rule: u16) {
    for family in Family::BOTH {
        let hop = format!("via {} dev wan{wan}", lab.wan(wan).gateway(family));
        lab.router.run_with_input(
            &format!("{} -batch -", ip(family)),
            &format!(
                "route add {} {hop}\nroute add default {hop} table {by_rule}\nrule add dport {by_rule} table {by_rule}\n",
                Subnet::SERVER.host(family, by_route)
            ),
        );
    }
}

#[test]
fn routes_and_rules_from_before_and_after_the_start_come_first() {
    let [first, second] = two_links();
    let lab = firewalled([first, second, Link::tap(ms(20)), Link::tun(ms(20))]).build();
    divert(&lab, 3, 3, 7003);
    let agent = lab.start_agent("");
    divert(&lab, 4, 4, 7004);
    for family in Family::BOTH {
        for host in [lab.client(), &lab.router] {
            for wan in [3, 4] {
                assert_eq!(
                    links_taken(&lab, host, Subnet::SERVER.host(family, wan), 0),
                    [wan; 2]
                );
            }
        }
        for wan in [3, 4] {
            let (server, port) = (addresses::server(family), 7000 + u16::from(wan));
            assert_eq!(links_taken(&lab, lab.client(), server, port), [wan; 2]);
            // As with a modem's page.
            let gateway = lab.wan(wan).gateway(family);
            let page = listen(&lab.wan(wan).isp, (gateway, 80));
            let (connection, _) = join(
                tcp(lab.client(), (family.any(), 0)),
                (gateway, 80).into(),
                &page,
            );
            connection.exchange(30_000);
        }
    }
    assert_eq!(agent.status().races, 0);
    assert_eq!(
        Family::BOTH.map(|family| lab.download(family, 1000).wan),
        [2, 2]
    );
}

/// As for a VPN that is a link too, and whose far side knows the LAN.
#[test]
fn a_route_out_of_a_link_without_ethernet_is_not_translated() {
    let vpn = Link::tun(ms(40))
        .owning("198.18.0.0/24")
        .owning("2001:db8:a::/64");
    let [first, second] = two_links();
    let lab = Site::with_links([first, second, vpn]).build();
    let _agent = lab.start_agent_with_config(&[NO_AFFINITY, UDP_BY_ROUTE].concat());
    divert(&lab, 3, 3, 7003);
    for family in Family::BOTH {
        let client = addresses::client(family, 1);
        for service in [
            (Subnet::SERVER.host(family, 3), 0),
            (addresses::server(family), 7003),
        ] {
            assert_eq!(seen_as(&lab, lab.client(), client, service), [client; 2]);
        }
        assert_eq!(
            links_taken(&lab, lab.client(), addresses::server(family), 0),
            [2, 1]
        );
    }
}

#[test]
fn a_management_port_with_the_best_default_route_answers_and_carries_nothing_else() {
    let [first, second] = two_links();
    let lab = firewalled([Link::tap(ms(0)), first, second]).build();
    open_ports(&lab);
    let _agent = lab.start_agent(&format!(
        "--wan wan2 --wan wan3 --config {}",
        lab.write_config(&[NO_AFFINITY, UDP_BY_ROUTE].concat())
    ));
    for family in Family::BOTH {
        let (management, server) = (lab.wan(1).address(family), addresses::server(family));
        let ssh = (management, 2022).into();
        assert_reachable(&lab, ssh, &lab.router, ssh);
        assert_eq!(
            seen_as(&lab, &lab.router, management, (server, 0)),
            [management; 2]
        );
        for host in [lab.client(), &lab.router] {
            assert_eq!(links_taken(&lab, host, server, 0), [3, 2]);
        }
        assert_router_and_forward_answer(&lab, lab.wan(3).address(family));
    }
}
