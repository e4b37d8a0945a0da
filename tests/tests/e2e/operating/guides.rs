//! The guides, run from their own text.

use std::net::{IpAddr, SocketAddr};

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{Agent, Family, Host, Lab, Link, Process, Site, wait_for, wait_until};

use super::json;
use crate::pinned::servers;
use crate::support::{await_udp_sockets, next_links, slow_and_fast};
use crate::traffic::sites::side_by_side;
use crate::traffic::sockets::*;

const SMALL_ROUTER: &str = include_str!("../../../../docs/small-router.md");
const RULES: &str = include_str!("../../../../docs/rules.md");
const MWAN3: &str = include_str!("../../../../docs/mwan3.md");

/// The first block in that language after a heading, with the lab's addresses.
fn block(guide: &str, heading: &str, language: &str) -> String {
    let section = guide.split_once(&format!("# {heading}\n")).unwrap().1;
    let text = section
        .split_once(&format!("```{language}\n"))
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    (text
        .replace("192.168.1.", "198.18.0.")
        .replace("fd00:1:", "2001:db8:a:"))
    .replace("192.0.2.53", "203.0.113.1")
}

fn start_dnsmasq(host: &Host, config: &str) -> Process {
    host.write("/run/dnsmasq.conf", config);
    let process = host.spawn("dnsmasq --no-daemon --conf-file=/run/dnsmasq.conf --leasefile-ro");
    await_udp_sockets(host, 53, 1);
    process
}

/// `video.example` is the second server, and `other.example` the third.
fn start_name_servers(lab: &Lab, more: &str) -> [Process; 2] {
    let names = [("video", 2), ("other", 3)]
        .map(|(name, server)| servers(server).map(|ip| format!("address=/{name}.example/{ip}\n")));
    let upstream = start_dnsmasq(
        &lab.server,
        &format!("no-resolv\n{}", names.concat().concat()),
    );
    [
        upstream,
        start_dnsmasq(
            &lab.router,
            &(block(SMALL_ROUTER, "DHCP and DNS", "dnsmasq") + more),
        ),
    ]
}

fn look_up(lab: &Lab, name: &str, family: Family) -> IpAddr {
    let kind = if family == Family::V4 { "A" } else { "AAAA" };
    let answer = lab
        .client()
        .run(&format!("dig +short @198.18.0.1 {name} {kind}"));
    answer
        .trim()
        .parse()
        .unwrap_or_else(|_| panic!("{name}: {answer}"))
}

fn start_small_router(lab: &Lab, rules: &str) -> Agent {
    lab.router.nft(&block(SMALL_ROUTER, "The firewall", "nft"));
    let file = lab.write_config(&(block(SMALL_ROUTER, "synrace", "toml") + rules));
    let check = lab.router.synrace(&format!("check --config {file}"));
    assert!(
        check.succeeded() && !check.stdout.contains("inet router"),
        "{}",
        check.stdout
    );
    Agent::start(&lab.router, &format!("--config {file}"))
}

#[test]
fn the_small_router_serves_its_lan_and_forwards_a_port_from_everywhere() {
    let lab = slow_and_fast().clients(2).build();
    let (agent, _dns, guest) = (
        start_small_router(&lab, ""),
        start_name_servers(&lab, "no-ping"),
        &lab.clients[1],
    );
    let lease = guest.try_run("busybox udhcpc -i eth0 -n -q -f -t 10 -s /bin/true");
    assert!((lease.stdout + &lease.stderr).contains("lease of 198.18.0.1"));
    for family in Family::BOTH {
        assert_eq!(
            look_up(&lab, "www.other.example", family),
            Subnet::SERVER.host(family, 3)
        );
        crate::support::await_downloads_on(&lab, 2);
        let listener = listen(lab.client(), (addresses::client(family, 1), 443));
        for public in lab
            .wans
            .iter()
            .map(|wan| SocketAddr::new(wan.address(family), 8443))
        {
            let (outside, router) = (addresses::server(family), Subnet::LAN.host(family, 1));
            for (caller, source, seen) in [
                (&lab.server, outside, outside),
                (guest, family.any(), router),
                (lab.client(), family.any(), router),
            ] {
                let (connection, peer) = join(tcp(caller, (source, 0)), public, &listener);
                connection.exchange(100_000);
                assert_eq!(peer, seen);
            }
        }
    }
    assert!(agent.status().fast_path_exemptions.is_empty());
}

#[test]
fn a_console_opens_a_port_by_upnp() {
    let lab = slow_and_fast().build();
    let _agent = start_small_router(&lab, &block(SMALL_ROUTER, "UPnP", "toml"));
    lab.router.nft(&block(SMALL_ROUTER, "UPnP", "nft"));
    // miniupnpd refuses to work with the lab's reserved addresses. It only reports this one.
    lab.router.write(
        "/run/upnp.conf",
        &(block(SMALL_ROUTER, "UPnP", "miniupnpd") + "ext_ip=198.17.0.1\nhttp_port=5000\n"),
    );
    let daemon = lab
        .router
        .spawn("miniupnpd -d -f /run/upnp.conf -P /run/upnp.pid");
    await_udp_sockets(&lab.router, 1900, 1);
    let console = addresses::client(Family::V4, 1);
    for protocol in ["TCP", "UDP"] {
        let answer = lab.client().try_run(&format!(
            "upnpc -u http://198.18.0.1:5000/rootDesc.xml -a {console} 3074 3074 {protocol}"
        ));
        assert!(
            answer.stdout.contains("is redirected to"),
            "{}{}",
            answer.stdout,
            daemon.stderr()
        );
    }
    assert_reachable(
        &lab,
        (lab.wan(1).address(Family::V4), 3074).into(),
        lab.client(),
        (console, 3074).into(),
    );
    let outbound = Call::to(
        udp(lab.client(), (console, 3074)),
        udp(&lab.server, (servers(2)[0], 0)),
    );
    assert_eq!(
        outbound.seen_as,
        (lab.wan(1).address(Family::V4), 3074).into()
    );
}

#[test]
fn the_first_connection_to_a_domain_takes_its_link() {
    side_by_side(&["", "--skip-netfilter"], |flags| {
        let (lab, recipe) = (slow_and_fast().build(), |language| {
            block(RULES, "Route by domain", language)
        });
        lab.router.nft(&recipe("nft"));
        let file = lab.write_config(&format!(
            "{}[[rule]]\nvia = 'wan2'\nfast_path = {}",
            recipe("toml"),
            flags.is_empty()
        ));
        let _agent = lab.start_agent(&format!("--config {file} {flags}"));
        let _dns = start_name_servers(&lab, &recipe("dnsmasq"));
        for (name, wan) in [("cdn.video.example", 1), ("other.example", 2)] {
            for family in Family::BOTH {
                assert_eq!(
                    links_taken(&lab, lab.client(), look_up(&lab, name, family), 0),
                    [wan; 2],
                    "{name}"
                );
            }
        }
    });
}

#[test]
fn the_settings_from_mwan3_balance_stick_and_confine() {
    let lab = Site::with_links([Link::veth(), Link::veth()])
        .usual_firewall()
        .build();
    let agent = Agent::start(
        &lab.router,
        &format!(
            "--config {}",
            lab.write_config(&block(MWAN3, "An example", "toml"))
        ),
    );
    assert!(!agent.log().contains("WARN"), "{}", agent.log());
    let link_to = |server, port| {
        lab.connect_from(lab.client(), 0, &listen(&lab.server, (server, port)))
            .wan
    };
    for family in Family::BOTH {
        // Five standard deviations either way.
        let on_first = next_links(&lab, family, 1000)
            .into_iter()
            .filter(|wan| *wan == 1)
            .count();
        assert!((522..678).contains(&on_first), "{on_first}");
        let sticky = [1, 2, 3, 4].map(|server| link_to(Subnet::SERVER.host(family, server), 443));
        assert_eq!(sticky, [sticky[0]; 4]);
        assert_eq!(
            [25, 465].map(|port| link_to(addresses::server(family), port)),
            [1; 2]
        );
    }
    lab.router.run("ip link set wan1 down");
    wait_until("mail to be held back", || {
        json(&lab.router, "explain 198.18.0.11 203.0.113.1:25")["outcome"] == "dropped"
    });
    assert_eq!(
        wait_for("the other link", || next_links(&lab, Family::V4, 5)
            .into_iter()
            .min()),
        2
    );
}
