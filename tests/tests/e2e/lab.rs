//! The lab itself, with no synrace: the other tests are only as good as their instruments.

use std::net::{IpAddr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use synrace_lab::addresses::Subnet;
use synrace_lab::emulator::{Direction, Trace};
use synrace_lab::{
    Family, Host, Lab, Link, Packet, Proxy, Site, addresses, assert_in_time, ms,
    retry_missed_deadline, wait_until,
};

/// Load can only add delay, so the least of many samples is the emulator's own.
fn least_ping(lab: &Lab, family: Family, bytes: u32) -> Duration {
    least_ping_between(lab.client(), addresses::server(family), bytes)
}

fn least_ping_between(host: &Host, target: IpAddr, bytes: u32) -> Duration {
    let report = host.run(&format!("ping -n -q -c 20 -i 0.05 -s {bytes} {target}"));
    let least = report
        .split(" = ")
        .nth(1)
        .and_then(|times| times.split('/').next()?.parse::<f64>().ok());
    Duration::from_secs_f64(least.expect("ping prints its times") / 1000.0)
}

/// No frame may come early, whatever the machine does. Only lateness can be a stall's doing.
#[track_caller]
fn assert_rtt(rtt: Duration, expected: Range<Duration>) {
    assert!(rtt >= expected.start, "{rtt:?} is below {expected:?}");
    let deadline = format!("a round trip in {expected:?}, with {rtt:?}");
    assert_in_time(rtt < expected.end, deadline);
}

#[test]
fn emulated_delay_is_what_was_asked_for() {
    retry_missed_deadline(|| {
        for link in [Link::tap(ms(40)), Link::tun(ms(40))] {
            let lab = Site::with_links([link]).usual_firewall().build();
            let rtt = least_ping(&lab, Family::V4, 56);
            assert_rtt(rtt, ms(40)..ms(45));

            lab.wan(1)
                .change_one_way(Direction::Down, |conditions| conditions.delay = ms(60));
            let rtt = least_ping(&lab, Family::V6, 56);
            assert_rtt(rtt, ms(80)..ms(85));
        }
    });
}

#[test]
fn emulated_rate_is_what_was_asked_for() {
    retry_missed_deadline(|| {
        // A microsecond a byte.
        let link =
            Link::tap(ms(0)).conditions(|conditions| conditions.bits_per_second = Some(8_000_000));
        let lab = Site::with_links([link]).usual_firewall().build();

        // This ping is a train of ten full frames each way, which the kernel times.
        let ideal = Duration::from_micros(2 * 10 * 1514);
        let rtt = least_ping(&lab, Family::V4, 10 * 1480 - 8);
        assert_rtt(rtt, ideal..ideal + ms(5));

        let taken = lab.download(Family::V4, 200 * 1448).total_time;
        assert!(taken >= Duration::from_micros(200 * 1514), "{taken:?}");
    });
}

#[test]
fn a_trace_delivers_at_its_times_and_no_faster() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::tun(ms(0))])
            .usual_firewall()
            .build();
        let every_other_millisecond = Trace::new(vec![2]).unwrap();
        (lab.wan(1)).follow_trace(Direction::Down, every_other_millisecond, ms(0));

        // Ten full packets: up to 2 ms for the first chance, and nine more chances.
        let rtt = least_ping(&lab, Family::V4, 10 * 1480 - 8);
        assert_rtt(rtt, ms(18)..ms(25));
        let taken = lab.download(Family::V4, 100 * 1448).total_time;
        assert!(taken >= ms(198), "{taken:?}");
    });
}

#[test]
fn a_destination_can_have_conditions_of_its_own() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::tap(ms(10))])
            .usual_firewall()
            .build();
        let far = Subnet::SERVER.host(Family::V4, 2);
        (lab.wan(1)).change_path_to(far, |conditions| conditions.delay = ms(20));
        let rtt = least_ping_between(lab.client(), far, 56);
        assert_rtt(rtt, ms(40)..ms(45));
        let rtt = least_ping(&lab, Family::V4, 56);
        assert_rtt(rtt, ms(10)..ms(15));
    });
}

#[test]
fn a_neighbour_fills_the_queue_that_the_site_waits_in() {
    // 10 ms for 1,000 bytes.
    let link = Link::tap(ms(0)).conditions(|conditions| conditions.bits_per_second = Some(800_000));
    let lab = Site::with_links([link.with_neighbour()])
        .usual_firewall()
        .build();
    let (wan, family) = (lab.wan(1), Family::V4);
    let bind = |host: &Host| host.enter(|| UdpSocket::bind((family.any(), 9))).unwrap();
    let (sender, _sink) = (bind(wan.neighbour.as_ref().unwrap()), bind(&lab.server));

    let started = Instant::now();
    for _ in 0..50 {
        (sender.send_to(&[0; 1000], (wan.server_for_neighbour(family), 9))).unwrap();
    }
    lab.download(family, 1);
    assert!(started.elapsed() >= ms(500));
}

#[test]
fn a_proxy_relays_slowly_or_says_nothing_or_redirects() {
    // 10 µs a byte.
    let relay = Proxy::SlowRelay {
        bits_per_second: 800_000,
    };
    let lab = Site::with_links([Link::tap(ms(2)).proxied(relay)])
        .usual_firewall()
        .build();
    for family in Family::BOTH {
        let download = lab.download(family, 21_000);
        assert_eq!(download.wan, 1);
        assert!(download.total_time >= ms(200), "{download:?}");
    }

    let fetch = |seconds: u32| {
        let server = addresses::server(Family::V4);
        lab.client().try_run(&format!(
            "curl --disable -si --noproxy * -m {seconds} http://{server}/1"
        ))
    };
    lab.wan(1).set_proxy(Some(Proxy::Silent));
    (lab.client()
        .dial(0, (addresses::server(Family::V6), 81).into()))
    .expect("even a closed port accepts");
    let timed_out = fetch(1);
    assert_eq!(
        (timed_out.status.code(), &*timed_out.stdout),
        (Some(28), "")
    );
    lab.wan(1).set_proxy(Some(Proxy::CaptivePortal));
    assert!(fetch(20).stdout.starts_with("HTTP/1.1 302"));
    assert_eq!(lab.http.requests().len(), 2);

    lab.wan(1).set_proxy(None);
    let direct = lab.download(Family::V4, 1);
    assert_eq!(direct.seen_as.ip(), lab.wan(1).public_address(Family::V4));
}

#[test]
fn neighbours_resolve_without_the_delay_but_not_across_a_cut() {
    let lab = Site::with_links([Link::tap(Duration::from_secs(600))]).build();
    let state_after_a_packet = |family: Family| {
        let gateway = lab.wan(1).gateway(family);
        let socket = lab
            .router
            .enter(|| UdpSocket::bind((family.any(), 0)))
            .unwrap();
        socket.send_to(b"", (gateway, 9)).unwrap();
        lab.router.run(&format!("ip neighbour show {gateway}"))
    };
    for family in Family::BOTH {
        wait_until("the gateway to resolve", || {
            state_after_a_packet(family).contains("REACHABLE")
        });
    }

    lab.wan(1).cut();
    lab.router.flush_neighbours("dev wan1");
    for family in Family::BOTH {
        lab.router
            .try_run(&format!("ping -c 1 -W 0.3 {}", lab.wan(1).gateway(family)));
        assert!(!state_after_a_packet(family).contains("lladdr"));
    }
}

#[test]
fn every_kind_of_link_and_lan_carries_traffic() {
    let sites = [
        Site::with_links([Link::veth()]).clients(2),
        Site::with_links([Link::xdp_ready_veth()]).xdp_ready_lan(),
        Site::with_links([Link::tap(ms(2)).mtu(1400)])
            .clients(2)
            .bridged_lan(),
        Site::with_links([Link::tun(ms(2)).behind_nat_modem()]),
    ];
    for site in sites {
        let lab = site.usual_firewall().build();
        for family in Family::BOTH {
            let mut capture = lab.wan(1).capture();
            for client in &lab.clients {
                assert_eq!(
                    lab.try_download(client, family, 100_000, "").unwrap().wan,
                    1
                );
            }
            assert_eq!(capture.count(Packet::is_syn), lab.clients.len());
        }
        assert!(
            lab.iperf3(Family::V6, "--bytes 1M --reverse")
                .bytes_received
                > 0
        );
    }
}

#[test]
fn a_link_with_one_family_leaves_the_other_to_the_next_link() {
    let lab = Site::with_links([Link::veth().only(Family::V6), Link::veth()])
        .usual_firewall()
        .build();
    assert_eq!(Family::BOTH.map(|family| lab.connect(family).wan), [2, 1]);
}

#[test]
fn an_unanswered_syn_ack_counts_as_half_open() {
    let lab = Site::with_links([Link::tap(ms(2))])
        .usual_firewall()
        .build();
    lab.wan(1)
        .change_one_way(Direction::Down, |conditions| conditions.loss = 1.0);
    assert_eq!(lab.half_open_at_server(), 0);
    for family in Family::BOTH {
        assert!(
            lab.try_download(lab.client(), family, 1, "--max-time 0.2")
                .is_err()
        );
    }
    wait_until("two half-open connections", || {
        lab.half_open_at_server() == 2
    });
}

fn ping_untranslated(lab: &Lab, family: Family, wait_seconds: f32) -> bool {
    lab.client()
        .try_run(&format!(
            "ping -c 1 -W {wait_seconds} {}",
            addresses::server(family)
        ))
        .succeeded()
}

#[test]
fn an_isp_drops_and_counts_foreign_sources_but_passes_owned_prefixes() {
    let lab = Site::with_links([Link::veth().owning("2001:db8:a::/64")]).build();
    assert!(ping_untranslated(&lab, Family::V6, 20.0));
    assert!(!ping_untranslated(&lab, Family::V4, 0.2));
    let (packets, sources) = lab.wan(1).take_foreign_packets();
    assert_eq!(packets, 1);
    assert!(sources.contains("198.18.0.11"), "{sources}");
}

#[test]
#[should_panic(expected = "left wan1 with a foreign source")]
fn a_foreign_source_fails_the_test_unasked() {
    let lab = Site::with_links([Link::veth()]).build();
    ping_untranslated(&lab, Family::V6, 0.2);
}

#[test]
#[should_panic(expected = "another thread or a drop failed")]
fn a_missed_deadline_does_not_hide_a_foreign_source() {
    retry_missed_deadline(|| {
        let lab = Site::with_links([Link::veth()]).build();
        ping_untranslated(&lab, Family::V6, 0.2);
        assert_in_time(false, "one that always passes too soon");
    });
}

#[test]
fn two_sites_reach_one_hub_by_every_link() {
    let first = Site::with_links([Link::veth()]).with_hub().build();
    let second = Site::with_links([Link::veth().behind_nat_modem()]).build_beside(&first);
    assert_eq!(second.wan(2).interface, "wan2");
    for family in Family::BOTH {
        for lab in [&first, &second] {
            (lab.router).run(&format!("ping -c 1 {}", addresses::hub(family)));
        }
        let download = first.try_download(first.hub(), family, 1000, "");
        assert_eq!(download.unwrap().wan, synrace_lab::BY_HUB);
    }
}

#[test]
fn sigchld_cannot_interrupt_a_test_but_reaches_its_programs() {
    let blocks_sigchld = |status: &str| {
        let mask = status.lines().find_map(|row| row.strip_prefix("SigBlk:\t"));
        u64::from_str_radix(mask.unwrap(), 16).unwrap() & (1 << (libc::SIGCHLD - 1)) != 0
    };
    let host = Host::new("host");
    let own = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    assert!(blocks_sigchld(&own));
    let cat = "cat /proc/self/status";
    assert!(!blocks_sigchld(&host.run(cat)));
    assert!(!blocks_sigchld(&host.spawn(cat).wait().stdout));
}
