//! The bond against wireguard-go where only the CPU sets a limit, and the memory that it takes.

use std::time::Duration;

use synrace_lab::emulator::Direction;
use synrace_lab::{Agent, ms};
use synrace_testbed::{Bulk, Carrier, Testbed};

use super::bulk::direction_name;
use crate::footprint::{cpu_time, peak_resident_bytes};
use crate::report::{self, Report};
use crate::sample::Sample;
use crate::verdict::{MEMORY_UNDER_LOAD, SPEEDUP};

const ONE_FLOW: Bulk = Bulk {
    warm_up: ms(500),
    watches_order: false,
    ..Bulk::downloads(1, 0, 2)
};
const LOADS: [Bulk; 3] = [
    ONE_FLOW,
    ONE_FLOW.going(Direction::Up),
    Bulk {
        flows: 5,
        ..ONE_FLOW
    },
];

struct Round {
    tunnel: f64,
    wireguard: f64,
    /// Of the router's agent and of the hub.
    cores: [f64; 2],
}

pub fn measure(report: &mut Report, tunnel: Carrier, rounds: usize) {
    let [bed, rival] = [tunnel, Carrier::WireguardGo].map(Testbed::unshaped);
    let mode = if tunnel.is_proxy() { "Proxy" } else { "Tunnel" };
    let mut table = report::table(&[
        "Flows",
        "Bond, Mbit/s",
        "wireguard-go, Mbit/s",
        "Router's agent, cores",
        "Hub, cores",
    ]);
    for bulk in LOADS {
        let rounds: Vec<_> = (0..rounds).map(|_| round(&bed, &rival, bulk)).collect();
        let flows = format!("{} {}", bulk.flows, direction_name(bulk.direction));
        let show =
            |figure: fn(&Round) -> f64, decimals| Sample::of(&rounds, figure).show(decimals, "");
        table.add_row([
            flows.clone(),
            show(|round| round.tunnel, 0),
            show(|round| round.wireguard, 0),
            show(|round| round.cores[0], 2),
            show(|round| round.cores[1], 2),
        ]);
        let ratio = Sample::of(&rounds, |round| round.tunnel / round.wireguard);
        report.add(
            format!("{mode}, unshaped, {flows}: against wireguard-go"),
            &ratio,
            SPEEDUP,
        );
    }
    report::print(format!("{mode} mode on unshaped links"), &table);
    add_memory(report, &format!("{mode}, unshaped"), &bed);
}

fn round(bed: &Testbed, rival: &Testbed, bulk: Bulk) -> Round {
    let before = ends(bed).map(cpu_time);
    let tunnel = bed.measure(|| bulk.run(bed)).0.goodput();
    let share = |end: usize| -> f64 {
        let spent: Duration = cpu_time(ends(bed)[end]) - before[end];
        spent.div_duration_f64(bulk.warm_up + bulk.length)
    };
    Round {
        tunnel,
        cores: [0, 1].map(share),
        wireguard: rival.measure(|| bulk.run(rival)).0.goodput(),
    }
}

fn ends(bed: &Testbed) -> [&Agent; 2] {
    [bed.agent.as_ref(), bed.hub.as_deref()].map(|end| end.expect("a bond has two ends"))
}

pub fn add_memory(report: &mut Report, case: &str, bed: &Testbed) {
    for (name, end) in ["router", "hub"].into_iter().zip(ends(bed)) {
        let peak = Sample::single(peak_resident_bytes(end.process_id()) as f64 / 1e6);
        report.add(
            format!("{case}: most resident, {name}"),
            &peak,
            MEMORY_UNDER_LOAD,
        );
    }
}
