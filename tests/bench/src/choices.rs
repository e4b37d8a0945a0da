//! What rules, pools, affinity and `adaptive` add to the cost of a connection, and `adaptive` to a transfer.

use synrace_lab::{Family, Link, Site, wait_until};

use crate::contender::Contender;
use crate::dialogues::HANDSHAKE;
use crate::footprint;
use crate::frames::{CLIENT_PORTS, Crowd, Flow};
use crate::generator::Play;
use crate::report::Report;
use crate::rig::Rig;
use crate::router::Setup;
use crate::sample::Sample;
use crate::verdict::{COST_RATIO, Metric, SPEEDUP};

const FLOWS: u32 = 20_000;
/// With `adaptive` both answers go to the agent, and all must fit its ring buffer.
const AT_ONCE: usize = 1000;
const ADAPTIVE: &str = "algorithm = 'adaptive'";
/// Of the links' own addresses, since the scripted servers answer only those.
const POOLS: &str = "[[wan]]\ninterface = 'wan1'\npool = '198.19.1.2'\n[[wan]]\ninterface = 'wan2'\npool = '198.19.2.2'";

/// They use every match key, on values around the flows' own, and only the last matches.
fn thousand_rules() -> String {
    let rule = |n: u32| {
        let (host, port) = (n % 250, 1000 + n * 37);
        let keys = match n % 5 {
            0 => format!("source = '198.18.{}.{host}'\nport = {port}", n % 4),
            1 => format!(
                "destination = '203.0.{}.{host}'\ndscp = {}",
                110 + n % 4,
                1 + n % 63
            ),
            2 => format!("protocol = 'tcp'\nport = '{port}-{}'", port + 30),
            3 => format!(
                "source = '198.18.0.0/{}'\nfwmark = {}",
                15 + n % 10,
                n * 0x0010_1011
            ),
            _ => format!("lan = 'lan'\ndestination = '2001:db8:{n:x}::/48'"),
        };
        format!("[[rule]]\n{keys}\nvia = ['wan2']\nfallback = 'drop'\n")
    };
    (1..1000).map(rule).collect::<String>() + "[[rule]]\nport = 443\nvia = ['wan1', 'wan2']\n"
}

pub fn measure(report: &mut Report, rounds: usize) {
    measure_connections(report, rounds);
    measure_transfers(report, rounds);
}

fn measure_connections(report: &mut Report, rounds: usize) {
    let configs = ["", &thousand_rules(), "affinity = 'flow'", ADAPTIVE, POOLS];
    let mut rigs = configs.map(|config| {
        Rig::new(
            Contender::Xdp,
            Setup {
                config,
                ..Setup::BARE
            },
        )
    });
    let mut generator = Rig::new(Contender::Discard, Setup::BARE);
    let mut round = |number: u32| {
        let first = number * CLIENT_PORTS;
        let flows = Crowd::OneHost.flows(Family::V4, first..first + FLOWS, number.into());
        let mut costs = [0.0; 5];
        for flows in flows.chunks(AT_ONCE) {
            let frame_ns = generator
                .play(flows, HANDSHAKE, Play::Passes(1))
                .forwarding_ns();
            (costs.iter_mut().zip(&mut rigs))
                .for_each(|(cost, rig)| *cost += open(rig, flows, frame_ns));
        }
        rigs.iter().for_each(Rig::flush_conntrack);
        costs
    };
    // Fills the tables that recycle their entries, and the allocators' caches.
    round(0);
    let rounds: Vec<_> = (1..=rounds as u32).map(round).collect();
    for (name, rig) in [
        ("1,000 rules / none", 1),
        ("no affinity / soft", 2),
        ("adaptive / race", 3),
        ("pools / none", 4),
    ] {
        let ratio = Sample::of(&rounds, |costs| costs[rig] / costs[0]);
        report.add(format!("Cost of a connection, {name}"), &ratio, COST_RATIO);
    }
}

/// The net nanoseconds of the handshakes, in which the clients wait for their SYN-ACKs.
fn open(rig: &mut Rig, flows: &[Flow], frame_ns: f64) -> f64 {
    let (before, agent_before) = (rig.sinks.arrivals(), rig.agent_time());
    let (race, ack) = HANDSHAKE.split_at(HANDSHAKE.len() - 1);
    let race = rig.play(flows, race, Play::Passes(1));
    let count = flows.len() as u64;
    wait_until("the SYN-ACKs and the losers' RSTs", || {
        let arrived = rig.sinks.arrivals() - before;
        arrived.translated == 3 * count && arrived.resets >= count
    });
    let timing = race + rig.play(flows, ack, Play::Passes(1));
    assert_eq!((rig.sinks.arrivals() - before).translated, 4 * count);
    let agent = rig.agent_time() - agent_before;
    timing.frames as f64 * (timing.forwarding_ns() - frame_ns) + agent.as_nanos() as f64
}

fn measure_transfers(report: &mut Report, rounds: usize) {
    let labs = ["", ADAPTIVE].map(|config| {
        let lab = Site::with_links([Link::veth(), Link::veth()]).build();
        (lab.start_agent_with_config(config), lab)
    });
    // Each contender's rate, and its agent's seconds for each gigabyte.
    let round = |_| {
        labs.each_ref().map(|(agent, lab)| {
            let before = footprint::cpu_time(agent);
            let transfer = lab.iperf3(Family::V4, "--time 2 --reverse");
            let used = (footprint::cpu_time(agent) - before).as_secs_f64();
            (
                transfer.bits_per_second,
                used * 1e9 / transfer.bytes_received as f64,
            )
        })
    };
    let rounds: Vec<_> = (0..rounds).map(round).collect();
    let rate = Sample::of(&rounds, |[race, adaptive]| adaptive.0 / race.0);
    report.add(
        "Rate of one unshaped download, adaptive / race",
        &rate,
        SPEEDUP,
    );
    let agent = Sample::of(&rounds, |[_, adaptive]| adaptive.1 * 1e3);
    report.add(
        "The agent's CPU time for each GB, adaptive",
        &agent,
        Metric::shown(" ms", 0),
    );
}
