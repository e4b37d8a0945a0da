//! An ISP that accepts every connection itself.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};

use socket2::SockRef;
use synrace_lab::addresses::Subnet;
use synrace_lab::{
    Agent, Family, Lab, Link, Proxy, Site, assert_in_time, ms, retry_missed_deadline, seeded_bytes,
    wait_until,
};

use super::quick_and_slow;

const PAGE: usize = 20_000;

/// Whether the server's own page arrives. A browser would wait for longer still.
fn fetch(lab: &Lab, family: Family, server: u8) -> bool {
    let server = SocketAddr::new(Subnet::SERVER.host(family, server), 80);
    let mut stream = lab.client().dial(0, server).unwrap();
    stream.set_read_timeout(Some(ms(1500))).unwrap();
    stream
        .write_all(format!("GET /{PAGE} HTTP/1.1\r\n\r\n").as_bytes())
        .unwrap();
    let mut response = Vec::new();
    let is_whole = stream.read_to_end(&mut response).is_ok();
    drop(stream);
    std::thread::sleep(ms(60));
    is_whole && response.ends_with(&seeded_bytes(PAGE))
}

/// One after another, to so many servers in turn.
fn assert_costs_three_at_most(lab: &Lab, agent: &Agent, family: Family, servers: u8, case: &str) {
    let fetched: Vec<_> = (0..9)
        .map(|number| fetch(lab, family, 1 + number % servers))
        .collect();
    let is_soon = fetched[3..].iter().all(|is_whole| *is_whole);
    assert_in_time(is_soon, format!("the verdict on {case}, with {fetched:?}"));
    assert!(fetched.contains(&false), "{case} was never tried");
    let status = agent.status();
    assert!(
        status.link(1).demoted.is_some() && status.link(2).demoted.is_none(),
        "{case}"
    );
}

fn is_demoted_and_restored(proxy: Proxy) {
    for (family, servers) in [(Family::V4, 1), (Family::V6, 4)] {
        retry_missed_deadline(|| {
            let lab = quick_and_slow();
            lab.wan(1).set_proxy(Some(proxy));
            let agent = lab.start_agent("");
            assert_costs_three_at_most(&lab, &agent, family, servers, &format!("{family:?}"));
            assert!(
                (lab.router.synrace("status").stdout).contains("demoted: it completes handshakes")
            );
            assert_eq!(agent.metric(r#"synrace_link_demoted{wan="wan1"}"#), 1.0);

            lab.wan(1).set_proxy(None);
            wait_until("the link to be restored", || {
                lab.download(family, PAGE).wan == 1
            });
            assert_eq!(agent.status().link(1).demoted, None);
        });
    }
}

#[test]
fn a_link_that_relays_nothing_costs_three_connections_and_comes_back() {
    is_demoted_and_restored(Proxy::Silent);
}

#[test]
fn so_does_one_that_redirects() {
    is_demoted_and_restored(Proxy::CaptivePortal);
}

#[test]
fn so_does_one_that_serves_a_whole_page() {
    is_demoted_and_restored(Proxy::WholePage);
}

#[test]
fn so_does_one_whose_clients_keep_their_connections_open() {
    let lab = quick_and_slow();
    lab.wan(1).set_proxy(Some(Proxy::WholePage));
    let agent = lab.start_agent("");
    let _held = [1, 2, 3].map(|server| {
        let server = SocketAddr::new(Subnet::SERVER.host(Family::V6, server), 80);
        let mut stream = lab.client().dial(0, server).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; PAGE]).unwrap();
        stream
    });
    wait_until("the demotion", || agent.status().link(1).demoted.is_some());
}

#[test]
fn a_family_that_only_a_portal_has_is_refused() {
    let lab = Site::with_links([Link::tap(ms(4)), Link::tap(ms(40)).only(Family::V4)]).build();
    lab.wan(1).set_proxy(Some(Proxy::CaptivePortal));
    let _agent = lab.start_agent("");
    wait_until("the demotion", || fetch(&lab, Family::V4, 1));
    let server = SocketAddr::new(Subnet::SERVER.host(Family::V6, 1), 80);
    wait_until("the refusal", || lab.client().dial(0, server).is_err());
}

#[test]
fn a_client_that_closes_before_its_answer_casts_no_doubt() {
    let lab = quick_and_slow();
    let agent = lab.start_agent("");
    for server in 1..=4 {
        let listener = lab.listen_on(Subnet::SERVER.host(Family::V4, server));
        let mut connection = lab.connect_from(lab.client(), 0, &listener);
        connection.client.write_all(b"anybody?").unwrap();
        connection.client.shutdown(Shutdown::Write).unwrap();
        connection.server.read_to_end(&mut Vec::new()).unwrap();
        // So that the answer and the FIN share a segment.
        SockRef::from(&connection.server)
            .set_tcp_cork(true)
            .unwrap();
        connection.server.write_all(&[0; 500]).unwrap();
        connection.server.shutdown(Shutdown::Write).unwrap();
        connection.client.read_to_end(&mut Vec::new()).unwrap();
        std::thread::sleep(ms(60));
    }
    assert_eq!(agent.status().link(1).demoted, None);
}

#[test]
fn demotion_works_under_every_algorithm_and_affinity() {
    retry_missed_deadline(|| {
        let lab = quick_and_slow();
        lab.wan(1).set_proxy(Some(Proxy::CaptivePortal));
        let configs = [
            "affinity = 'client'",
            "affinity = 'pair'\nalgorithm = 'adaptive'",
            "affinity = 'flow'\ncancel = 'immediate'",
            "algorithm = 'failover'",
            "algorithm = 'round-robin'",
            "algorithm = 'weighted'",
            "[[rule]]\nvia = ['wan1']",
        ];
        for (config, family) in configs.into_iter().zip(Family::BOTH.into_iter().cycle()) {
            let mut agent = lab.start_agent_with_config(config);
            let mut failures = 0;
            wait_until(&format!("the demotion under {config}"), || {
                failures += u32::from(!fetch(&lab, family, 1));
                agent.status().link(1).demoted.is_some()
            });
            assert_in_time(failures <= 3, format!("the verdict under {config}"));
            assert!((0..3).all(|_| fetch(&lab, family, 2)), "{config}");
            agent.down();
        }
    });
}

#[test]
fn a_demoted_link_stays_so_through_a_restart_and_is_still_better_than_none() {
    let lab = quick_and_slow();
    lab.wan(1).set_proxy(Some(Proxy::CaptivePortal));
    let mut agent = lab.start_agent("");
    wait_until("the demotion", || {
        fetch(&lab, Family::V4, 1) && agent.status().link(1).demoted.is_some()
    });
    agent.terminate();
    let _agent = lab.start_agent("");
    assert!(Family::BOTH.iter().all(|family| fetch(&lab, *family, 3)));

    // Somebody has to reach the portal to pay.
    lab.wan(2).cut();
    let mut stream = lab
        .client()
        .dial(0, SocketAddr::new(Subnet::SERVER.host(Family::V4, 1), 80))
        .unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(
        std::io::read_to_string(stream)
            .unwrap()
            .contains("portal.invalid")
    );
}

#[test]
fn neither_a_silent_server_nor_a_proxy_that_relays_demotes_a_link() {
    let lab = quick_and_slow();
    let agent = lab.start_agent("");
    let listener = lab.listen(Family::V4);
    for _ in 0..6 {
        let mut connection = lab.connect_from(lab.client(), 0, &listener);
        connection.client.write_all(b"anybody?").unwrap();
        connection.server.read_exact(&mut [0; 8]).unwrap();
        connection.close();
        std::thread::sleep(ms(60));
    }
    assert_eq!(agent.status().link(1).demoted, None);

    let bits_per_second = 100_000_000;
    lab.wan(1)
        .set_proxy(Some(Proxy::SlowRelay { bits_per_second }));
    for length in [3000, 50_000, 9000, 200_000, 700, 20_000, 20_000, 20_000] {
        lab.download(Family::V6, length);
    }
    assert_eq!(agent.status().link(1).demoted, None);
}
