//! What the flow log adds to the cost of a connection, and whether it keeps up.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use synrace_lab::{Family, ms, wait_until};

use crate::contender::Contender;
use crate::dialogues::{ABORT, HANDSHAKE};
use crate::frames::Crowd;
use crate::generator::Play;
use crate::report::Report;
use crate::rig::Rig;
use crate::router::Setup;
use crate::sample::Sample;
use crate::verdict::{COST_RATIO, FAILURES, Metric};

const CONFIG: &str = "[log]\nflows = '/run/flows.jsonl'\nipfix = '127.0.0.1:4739'";
/// These two make 25,000 flows a second.
const AT_ONCE: usize = 2000;
const PERIOD: Duration = ms(80);
const FLOWS: u32 = 40_000;

pub fn measure(report: &mut Report, rounds: usize) {
    let mut rigs = ["", CONFIG].map(|config| {
        Rig::new(
            Contender::Xdp,
            Setup {
                config,
                ..Setup::BARE
            },
        )
    });
    let _collector =
        (rigs[1].router).enter(|| UdpSocket::bind("127.0.0.1:4739").expect("the port is free"));
    let mut generator = Rig::new(Contender::Discard, Setup::BARE);
    let steps = [HANDSHAKE, ABORT].concat();
    // Each rig's net nanoseconds, and its flows a second.
    let mut round = |number: u32| {
        let flows = Crowd::OneLink.flows(
            Family::V4,
            number * FLOWS..(number + 1) * FLOWS,
            number.into(),
        );
        let frame_ns = generator
            .play(&flows[..AT_ONCE], &steps, Play::Passes(1))
            .forwarding_ns();
        rigs.each_mut().map(|rig| {
            let (start, agent_before, mut cost) = (Instant::now(), rig.agent_time(), 0.0);
            for (turn, some) in (0..).zip(flows.chunks(AT_ONCE)) {
                sleep((PERIOD * turn).saturating_sub(start.elapsed()));
                let timing = rig.carry(some, &steps, Play::Passes(1));
                cost += timing.frames as f64 * (timing.forwarding_ns() - frame_ns);
            }
            let rate = f64::from(FLOWS) / start.elapsed().as_secs_f64();
            // Time for the last records.
            sleep(ms(300));
            let agent = rig.agent_time() - agent_before;
            rig.flush_conntrack();
            (cost + agent.as_nanos() as f64, rate)
        })
    };
    round(0);
    let measured: Vec<_> = (1..=rounds as u32).map(round).collect();
    let ratio = Sample::of(&measured, |[plain, logged]| logged.0 / plain.0);
    report.add(
        "Cost of a connection, file and IPFIX / no log",
        &ratio,
        COST_RATIO,
    );
    let rate = Sample::of(&measured, |[_, logged]| logged.1);
    report.add(
        "Flows offered to the log in a second",
        &rate,
        Metric::shown("", 0),
    );

    let (rig, all) = (&rigs[1], f64::from(FLOWS) * (rounds + 1) as f64);
    let lost = |place| {
        rig.agent().metric(&format!(
            "synrace_log_records_lost_total{{place=\"{place}\"}}"
        ))
    };
    wait_until("every record", || {
        rig.agent().metric("synrace_log_records_total") + lost("datapath") >= all
    });
    let lines = rig.router.read("/run/flows.jsonl").lines().count() as f64;
    report.add(
        "Records lost",
        &Sample::single(all - lines + lost("ipfix")),
        FAILURES,
    );
}
