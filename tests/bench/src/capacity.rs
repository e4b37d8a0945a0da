//! A table filled with a million flows of both families, and the agent's footprint meanwhile.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use synrace_lab::{Family, agent};

use crate::contender::Contender;
use crate::dialogues::{HANDSHAKE, INBOUND};
use crate::footprint;
use crate::frames::{Crowd, Flow};
use crate::generator::Play;
use crate::report::{self, Report};
use crate::rig::Rig;
use crate::router::Setup;
use crate::sample::Sample;
use crate::verdict::{FAILURES, MEMORY, Margin, Metric};

const FLOWS: u32 = 1_000_000;

/// Conntrack's limit is the machine's, and not ours to raise, so it is flushed after each batch.
const BATCH: u32 = 25_000;

/// Enough for conntrack's entries to outweigh whatever else the kernel allocates meanwhile.
const TRACKED_FLOWS: u32 = 200_000;

/// Long enough to take in a search of the empty table for expired flows.
const IDLE_PERIOD: Duration = Duration::from_secs(11);

const PER_FLOW: Metric = Metric::shown(" B", 0).lower(Margin::Share(0.1));
const IDLE: Metric = Metric::shown("%", 3);

pub fn measure(report: &mut Report) {
    add_conntrack_memory(report);
    let setup = Setup::BARE.holding(FLOWS);
    let mut rig = Rig::new(Contender::Xdp, setup);
    footprint::await_rest(rig.agent());
    let idle = percent(footprint::cpu_share(rig.agent(), IDLE_PERIOD));
    report.add("Agent idle, share of a core, no flows", &idle, IDLE);
    let resident = megabytes(footprint::resident_bytes(rig.agent()));
    report.add("Agent resident, no flows", &resident, MEMORY);

    for flows in batches() {
        rig.carry(&flows, HANDSHAKE, Play::Passes(1));
        rig.flush_conntrack();
    }
    report.add(
        "`synrace flows` resident at its peak",
        &megabytes(list_flows(&rig)),
        MEMORY,
    );
    let resident = megabytes(footprint::resident_bytes(rig.agent()));
    report.add("Agent resident, table full", &resident, MEMORY);
    let peak = megabytes(footprint::peak_resident_bytes(rig.agent().process_id()));
    report.add("Agent resident, peak since its start", &peak, MEMORY);

    rig.restart_agent();
    let idle = percent(footprint::cpu_share_over_sweep_cycle(rig.agent()));
    report.add("Agent idle, share of a core, table full", &idle, IDLE);
    let held = count_held(&mut rig) as f64;
    let name = "Flows held, half IPv4 and half IPv6";
    report.add(name, &Sample::single(held), Metric::shown("", 0));
    let lost = Sample::single(f64::from(FLOWS) - held);
    report.add("Flows lost from the table", &lost, FAILURES);
    add_map_memory(report, &rig, setup.max_flows);
}

fn batches() -> impl Iterator<Item = Vec<Flow>> {
    (0..FLOWS / 2).step_by(BATCH as usize).flat_map(|first| {
        Family::BOTH.map(|family| Crowd::OneLink.flows(family, first..first + BATCH, first.into()))
    })
}

/// No counter sees an LRU map evict, so each flow proves itself by translating a segment.
fn count_held(rig: &mut Rig) -> u64 {
    let before = rig.sinks.arrivals();
    for flows in batches() {
        rig.play(&flows, &[INBOUND], Play::Passes(1));
        rig.flush_conntrack();
    }
    (rig.sinks.arrivals() - before).translated
}

/// Returns the command's peak of memory, as it last stood while the command was still printing.
fn list_flows(rig: &Rig) -> u64 {
    let mut command = rig.router.command(agent::binary());
    let command = command.args(["flows", "--json"]).stdout(Stdio::piped());
    let mut child = command.spawn().expect("start `synrace flows`");
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    lines.nth(FLOWS as usize / 100 * 99);
    let peak = footprint::peak_resident_bytes(child.id());
    lines.for_each(drop);
    assert!(
        child.wait().is_ok_and(|status| status.success()),
        "`synrace flows` failed"
    );
    peak
}

fn add_map_memory(report: &mut Report, rig: &Rig, max_flows: u32) {
    let maps = footprint::maps(rig);
    let mut table = report::table(&["Map", "Locked bytes"]);
    for (name, bytes) in &maps {
        table.add_row([name, &bytes.to_string()]);
    }
    report::print(format!("BPF memory with max_flows = {max_flows}"), &table);
    let total: u64 = maps.iter().map(|(_, bytes)| bytes).sum();
    let per_flow = Sample::single(total as f64 / f64::from(max_flows));
    report.add("BPF memory for each flow, all maps", &per_flow, PER_FLOW);
}

/// A flow has the same entry under synrace as under masquerade, unless it skips netfilter.
fn add_conntrack_memory(report: &mut Report) {
    let mut rig = Rig::new(Contender::Masquerade, Setup::BARE);
    let before = footprint::kernel_object_bytes();
    for flows in batches().take((TRACKED_FLOWS / BATCH) as usize) {
        rig.carry(&flows, HANDSHAKE, Play::Passes(1));
    }
    let per_flow =
        (footprint::kernel_object_bytes() as f64 - before as f64) / f64::from(TRACKED_FLOWS);
    let name = "Conntrack's memory for each flow";
    report.add(name, &Sample::single(per_flow), Metric::shown(" B", 0));
}

fn megabytes(bytes: u64) -> Sample {
    Sample::single(bytes as f64 / 1e6)
}

fn percent(share: f64) -> Sample {
    Sample::single(100.0 * share)
}
