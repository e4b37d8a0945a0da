//! A link that drops one protocol, a family that is lost, and a link that is only slow.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread::sleep;

use synrace_lab::addresses::Subnet;
use synrace_lab::{
    Agent, Family, Link, Site, addresses, ms, retry_missed_deadline, wait_until, within,
};

use super::{filter_at_isp, quick_and_slow};
use crate::traffic::sockets::{tcp, udp};

fn failing(agent: &Agent, link: u8, family: Family) -> Vec<String> {
    let status = agent.status();
    let link = status.link(link);
    [&link.ipv4, &link.ipv6][family as usize]
        .failing
        .keys()
        .cloned()
        .collect()
}

#[test]
fn calls_leave_a_link_that_drops_only_udp() {
    for family in Family::BOTH {
        retry_missed_deadline(|| {
            let lab = quick_and_slow();
            let agent = lab.start_agent("");
            let call = lab.call(addresses::server(family));
            call.await_echo_as(lab.wan(1).address(family));
            filter_at_isp(&lab, 1, "meta l4proto udp drop");
            within(ms(3000), "the call's move", || {
                call.await_echo_as(lab.wan(2).address(family))
            });
            assert_eq!(failing(&agent, 1, family), ["udp"]);
            assert!(
                lab.router
                    .synrace("status")
                    .stdout
                    .contains("UDP gets no answers")
            );
            // The pair has moved with the call, so a late agent lets `wan2` win.
            wait_until("TCP to take the link all the same", || {
                lab.download(family, 1000).wan == 1
            });
            assert_eq!(agent.status().link(1).state, "up");

            filter_at_isp(&lab, 1, "");
            wait_until("UDP to be trusted again", || {
                failing(&agent, 1, family).is_empty()
            });
        });
    }
}

#[test]
fn connections_leave_a_link_that_drops_only_tcp() {
    for (family, config) in [
        (Family::V4, "algorithm = 'failover'"),
        (Family::V6, "affinity = 'client'"),
    ] {
        retry_missed_deadline(|| {
            let lab = quick_and_slow();
            let agent = lab.start_agent_with_config(config);
            let call = lab.call(addresses::server(family));
            assert_eq!(lab.download(family, 1000).wan, 1);
            filter_at_isp(&lab, 1, "meta l4proto tcp drop");
            let link = within(ms(3300), "the next connection", || {
                lab.download(family, 1000).wan
            });
            assert_eq!(link, 2);
            // One late answer on the other link ends a check, and only more traffic starts the next.
            wait_until("the verdict", || {
                lab.download(family, 1000);
                failing(&agent, 1, family) == ["tcp"]
            });
            assert!(
                lab.router
                    .synrace("status")
                    .stdout
                    .contains("TCP gets no answers")
            );
            assert_eq!(
                within(ms(900), "a first SYN", || lab.download(family, 1000).wan),
                2
            );
            assert_eq!(call.route(), [lab.wan(1).address(family)]);

            filter_at_isp(&lab, 1, "");
            wait_until("TCP to be trusted again", || {
                failing(&agent, 1, family).is_empty()
            });
        });
    }
}

#[test]
fn one_silent_destination_condemns_no_protocol() {
    let lab = quick_and_slow();
    let agent = lab.start_agent("");
    let [ipv4, ipv6] = Family::BOTH.map(|family| Subnet::SERVER.host(family, 2));
    let _calls = [ipv4, ipv6].map(|silent| lab.call(silent));
    for link in [1, 2] {
        filter_at_isp(
            &lab,
            link,
            &format!(
                "ip daddr {ipv4} meta l4proto != icmp drop\nip6 daddr {ipv6} meta l4proto != icmpv6 drop"
            ),
        );
    }
    let _dials = [ipv4.to_string(), format!("[{ipv6}]")]
        .map(|host| lab.client().spawn(&format!("curl -g -m 5 http://{host}/1")));
    for _ in 0..8 {
        sleep(ms(500));
        for (link, family) in [1, 2]
            .into_iter()
            .flat_map(|link| Family::BOTH.map(|family| (link, family)))
        {
            assert_eq!(failing(&agent, link, family), [""; 0]);
        }
    }
}

#[test]
fn a_stream_to_a_closed_port_condemns_no_protocol() {
    let lab = quick_and_slow();
    lab.server.set_sysctl("net.ipv4.icmp_ratelimit", 1000);
    let (agent, client) = (
        lab.start_agent(""),
        udp(lab.client(), (Family::V4.any(), 0)),
    );
    for _ in 0..20 {
        for _ in 0..10 {
            client
                .send_to(b"?", (addresses::server(Family::V4), 9))
                .unwrap();
            sleep(ms(20));
        }
        assert_eq!(failing(&agent, 1, Family::V4), [""; 0]);
    }
}

#[test]
fn a_family_that_has_never_led_anywhere_is_refused() {
    let lab = Site::with_links([Link::tap(ms(10)), Link::tap(ms(20)).only(Family::V4)]).build();
    filter_at_isp(&lab, 1, "meta nfproto ipv6 drop");
    let (_agent, mut servers) = (lab.start_agent(""), (1..=4).cycle());
    let mut dial = || {
        let server = SocketAddr::new(Subnet::SERVER.host(Family::V6, servers.next().unwrap()), 80);
        let client = tcp(lab.client(), (Family::V6.any(), 0));
        client
            .connect_timeout(&server.into(), ms(1200))
            .map_err(|error| error.kind())
    };
    wait_until("the refusal", || {
        dial() == Err(ErrorKind::ConnectionRefused)
    });
    filter_at_isp(&lab, 1, "");
    wait_until("the family to work", || dial().is_ok());
}

#[test]
fn a_family_whose_only_link_has_died_is_refused_until_it_is_back() {
    for (lost, other) in [(Family::V6, Family::V4), (Family::V4, Family::V6)] {
        let lab = Site::with_links([Link::tap(ms(10)), Link::tap(ms(20)).only(other)])
            .usual_firewall()
            .build();
        let _agent = lab.start_agent("");
        assert_eq!(
            Family::BOTH.map(|family| lab.download(family, 1000).wan),
            [1; 2]
        );
        lab.wan(1).cut();
        let server = SocketAddr::new(addresses::server(lost), 80);
        for _ in 0..2 {
            assert_eq!(
                lab.client().dial(0, server).unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
        }
        assert_eq!(lab.download(other, 1000).wan, 2);
        lab.wan(1).mend();
        wait_until("the family to work again", || {
            lab.client().dial(0, server).is_ok()
        });
    }
}

#[test]
fn a_slow_link_keeps_its_rules_traffic() {
    let lab = Site::with_links([Link::tap(ms(1200)), Link::tap(ms(10))]).build();
    let agent = lab.start_agent_with_config("[[rule]]\nvia = ['wan1']");
    std::thread::scope(|scope| {
        for family in Family::BOTH {
            let lab = &lab;
            scope.spawn(move || {
                let call = lab.call(addresses::server(family));
                assert_eq!([(); 3].map(|()| lab.download(family, 1000).wan), [1; 3]);
                assert_eq!(call.route(), [lab.wan(1).address(family)]);
            });
        }
    });
    assert_eq!(agent.status().link(1).state, "up");
}
