//! Flaps, reloads and kills under load, with every byte checked and memory watched.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use synrace_lab::addresses::Subnet;
use synrace_lab::{Agent, Family, Lab, Link, Repeating, Site, addresses, ms};

use crate::footprint::resident_bytes;
use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{FAILURES, Margin, Metric};

const LONG_EXCHANGE: usize = 500_000;
const SHORT_EXCHANGE: usize = 20_000;
const SHORT_CLIENTS: usize = 8;
const FAST_PATHS: [&str; 3] = ["xdp", "tc", "off"];

/// In the first half the agent is killed in every round. In the second one agent lives on, so that
/// a leak has time to show.
pub fn measure(report: &mut Report, length: Duration) {
    let links = [Link::tap(ms(10)), Link::tap(ms(14))];
    let lab = Site::with_links(links)
        .xdp_ready_lan()
        .usual_firewall()
        .build();
    let mut agent = lab.start_agent_with_config(&config(0));
    let mut long = long_connections(&lab);
    let mut short: Vec<_> = (0..SHORT_CLIENTS)
        .map(|number| Subnet::SERVER.host(Family::BOTH[number % 2], 2))
        .map(|server| lab.keep_connecting(server, SHORT_EXCHANGE))
        .collect();
    let calls = Family::BOTH.map(|family| lab.call(addresses::server(family)));

    let (started, mut rounds, mut kills) = (Instant::now(), 0, 0);
    let mut footprints = Vec::new();
    while started.elapsed() < length || footprints.len() < 2 {
        rounds += 1;
        let wan = lab.wan(1 + (rounds % 2) as u8);
        wan.cut();
        agent.await_state(wan.number, "down");
        wan.mend();
        lab.write_config(&config(rounds));
        agent.order("reload");
        agent.await_state(wan.number, "up");
        if started.elapsed() < length / 2 {
            agent.kill();
            kills += 1;
            sleep(ms(fastrand::u64(..1500)));
            agent = lab.start_agent_with_config(&config(rounds));
        } else {
            footprints.push(Footprint::of(&agent));
        }
    }

    for (call, family) in calls.iter().zip(Family::BOTH) {
        // The last round has left them on the link that it did not cut.
        call.await_echo_as(lab.wan(2 - (rounds % 2) as u8).address(family));
    }
    let exchanges = |threads: &mut [Repeating]| threads.iter_mut().map(Repeating::finish).sum();
    let (long, short): (u64, u64) = (exchanges(&mut long), exchanges(&mut short));
    let bytes = 2 * (long * LONG_EXCHANGE as u64 + short * SHORT_EXCHANGE as u64);
    let (first, last) = (&footprints[0], &footprints[footprints.len() - 1]);
    let (count, megabytes) = (Metric::shown("", 0), Metric::shown(" MB", 1));
    for (name, value, metric) in [
        ("outages, each with a reload", rounds as f64, count),
        ("kills", f64::from(kills), count),
        ("connections, none broken", short as f64, count),
        ("bytes checked", bytes as f64 / 1e6, megabytes),
        ("agent's memory", last.megabytes, megabytes),
        (
            "its growth",
            last.megabytes - first.megabytes,
            megabytes.lower(Margin::Absolute(2.0)),
        ),
        (
            "growth in BPF objects held",
            last.bpf_objects - first.bpf_objects,
            FAILURES,
        ),
    ] {
        report.add(format!("Soak: {name}"), &Sample::single(value), metric);
    }
}

/// Each reload changes the fast path and moves the table. No outage outlasts the grace time.
fn config(round: usize) -> String {
    let (fast_path, max_flows) = (FAST_PATHS[round % 3], 20_000 + round % 2 * 10_000);
    format!("fast_path = '{fast_path}'\nmax_flows = {max_flows}\n[health]\ngrace_seconds = 60")
}

/// One in each family on each link, for the whole run.
fn long_connections(lab: &Lab) -> Vec<Repeating> {
    let mut threads = Vec::new();
    for (wan, other) in [(1, "wan2"), (2, "wan1")] {
        assert!(lab.router.synrace(&format!("drain {other}")).succeeded());
        for connection in Family::BOTH.map(|family| lab.connect(family)) {
            assert_eq!(connection.wan, wan);
            threads.push(Repeating::start(move |_| {
                connection.exchange(LONG_EXCHANGE)
            }));
        }
        assert!(lab.router.synrace(&format!("undrain {other}")).succeeded());
    }
    threads
}

struct Footprint {
    megabytes: f64,
    /// Maps, programs and links, whose memory is the kernel's.
    bpf_objects: f64,
}

impl Footprint {
    fn of(agent: &Agent) -> Footprint {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", agent.process_id()));
        let targets = (descriptors.expect("list the agent's files").flatten())
            .filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
        Footprint {
            megabytes: resident_bytes(agent) as f64 / 1e6,
            bpf_objects: targets
                .filter(|t| t.to_string_lossy().contains("bpf"))
                .count() as f64,
        }
    }
}
