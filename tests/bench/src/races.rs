//! The cost of a two-link race, and the rate of races at which every loser is still reset.

use std::thread::sleep;
use std::time::{Duration, Instant};

use synrace_lab::{Family, ms};

use crate::footprint;
use crate::frames::{CLIENT_PORTS, Flow, Segment, each, shuffled};
use crate::generator::{Play, Timing};
use crate::report::{self, Report};
use crate::rig::{Contender, RACES_AT_ONCE, Rig};
use crate::sample::Sample;
use crate::topology::Port;
use crate::verdict::{COST_RATIO, FAILURES, Metric};

const TRICKLED_FLOWS: usize = 500;
/// After this long a server repeats its SYN-ACK, so a later RST is too late.
const RESET_DEADLINE: Duration = Duration::from_secs(1);
/// The agent cleans up 2 s after a flow ends, which must not be charged to the next round's races.
const CLEANUP_TIME: Duration = ms(2_500);
const WINNERS: &[Port] = &[Port::Wan1, Port::Wan2];

/// Nanoseconds for each connection.
struct Cost {
    whole: f64,
    net: f64,
    agent: f64,
}

struct Costs {
    masquerade: Cost,
    race: Cost,
}

struct Round {
    loaded: Costs,
    idle: Costs,
    flood: Flood,
}

struct Flood {
    races_per_second: f64,
    reset_by_agent: f64,
    not_reset: u64,
    /// Connections that the router lost track of, and reset.
    broken: u64,
}

pub fn measure(report: &mut Report, rounds: usize) {
    let mut rigs = [Contender::Discard, Contender::Masquerade, Contender::Xdp].map(Rig::new);
    // A batch is new to the router, or was closed long ago: the servers' addresses are limited.
    let mut batches = (0..250).cycle().map(|batch| {
        let first = batch * CLIENT_PORTS;
        shuffled(Family::V4, first..first + CLIENT_PORTS, batch.into())
    });
    let mut round = || {
        let [loading, trickling, flooding] =
            [CLIENT_PORTS as usize, TRICKLED_FLOWS, CLIENT_PORTS as usize]
                .map(|count| batches.next().expect("the cycle has no end")[..count].to_vec());
        let loaded = costs(&mut rigs, &loading, Play::Passes(1));
        let idle = costs(&mut rigs, &trickling, Play::Trickle);
        let [.., synrace] = &mut rigs;
        let flood = flood(synrace, &flooding);
        close(synrace, &[loading, trickling, flooding].concat());
        Round {
            loaded,
            idle,
            flood,
        }
    };
    // Fills the tables that recycle their entries, and the allocators' caches.
    round();
    let rounds: Vec<_> = (0..rounds).map(|_| round()).collect();

    print_costs(&rounds);
    let ratio = |costs: &Costs| costs.race.net / costs.masquerade.net;
    report.add(
        "Cost, two-link race / masqueraded handshake, under load",
        &Sample::of(&rounds, |round| ratio(&round.loaded)),
        COST_RATIO,
    );
    report.add(
        "Cost, two-link race / masqueraded handshake, idle router",
        &Sample::of(&rounds, |round| ratio(&round.idle)),
        COST_RATIO,
    );
    report.add(
        "Races per second, generator included",
        &Sample::of(&rounds, |round| round.flood.races_per_second),
        Metric::shown("", 0),
    );
    report.add(
        "Losers that the agent reset, the rest being the datapath's",
        &Sample::of(&rounds, |round| 100.0 * round.flood.reset_by_agent),
        Metric::shown("%", 0),
    );
    let mut add_failures = |name: &str, count: fn(&Flood) -> u64| {
        let total: u64 = rounds.iter().map(|round| count(&round.flood)).sum();
        report.add(name, &Sample::single(total as f64), FAILURES);
    };
    add_failures("Losers left un-reset at that rate", |flood| flood.not_reset);
    add_failures("Connections broken at that rate", |flood| flood.broken);
}

/// The costs of masquerade and of synrace, which take turns at opening `flows`.
fn costs(rigs: &mut [Rig; 3], flows: &[Flow], play: Play) -> Costs {
    let mut timings = [Timing::default(); 3];
    let agent_before = footprint::cpu_time(rigs[2].agent());
    for flows in flows.chunks(RACES_AT_ONCE) {
        for (rig, timing) in rigs.iter_mut().zip(&mut timings) {
            *timing = *timing + rig.open(flows, WINNERS, play);
        }
    }
    let [_, masquerade, synrace] = rigs;
    footprint::await_rest(synrace.agent());
    let agent = footprint::cpu_time(synrace.agent()) - agent_before;
    masquerade.flush_conntrack();
    synrace.flush_conntrack();

    let [generator, masquerade, synrace] = timings;
    let cost = |timing: Timing, agent: Duration| {
        let frames = timing.frames as f64 / flows.len() as f64;
        let agent = agent.as_nanos() as f64 / flows.len() as f64;
        Cost {
            whole: frames * timing.whole_ns() + agent,
            net: frames * (timing.forwarding_ns() - generator.forwarding_ns()) + agent,
            agent,
        }
    };
    Costs {
        masquerade: cost(masquerade, Duration::ZERO),
        race: cost(synrace, agent),
    }
}

/// Opens `flows` without a pause. The clock runs until the last RST has arrived.
fn flood(rig: &mut Rig, flows: &[Flow]) -> Flood {
    let play = Play::Passes(1);
    let script = rig.handshakes(flows, WINNERS, play.burst());
    rig.generators[0].load(&script);
    rig.sinks.forget_resets();
    let (before, by_datapath_before) = (rig.sinks.arrivals(), resets_by_datapath(rig));
    let started = Instant::now();
    rig.generators[0].play(play);
    let deadline = Instant::now() + RESET_DEADLINE;
    while rig.sinks.not_reset(flows) > 0 && Instant::now() < deadline {
        sleep(ms(1));
    }
    let elapsed = started.elapsed();
    let count = flows.len() as f64;
    Flood {
        races_per_second: count / elapsed.as_secs_f64(),
        reset_by_agent: 1.0 - (resets_by_datapath(rig) - by_datapath_before) as f64 / count,
        not_reset: rig.sinks.not_reset(flows) as u64,
        broken: (rig.sinks.arrivals() - before).client_resets,
    }
}

/// The public counters add up the agent's RSTs and the datapath's, so this reads the map.
fn resets_by_datapath(rig: &Rig) -> u64 {
    let dump = rig
        .router
        .run("bpftool --json map dump pinned /sys/fs/bpf/synrace/tallies");
    let dump: serde_json::Value = serde_json::from_str(&dump).expect("bpftool prints JSON");
    let by_core = dump[0]["formatted"]["values"].as_array();
    by_core
        .expect("the tallies have an entry for each core")
        .iter()
        .flat_map(|core| {
            core["value"]["resets_sent"]
                .as_array()
                .expect("a count for each link")
        })
        .filter_map(serde_json::Value::as_u64)
        .sum()
}

fn close(rig: &mut Rig, flows: &[Flow]) {
    rig.play(&each(flows, Segment::Reset));
    sleep(CLEANUP_TIME);
    footprint::await_rest(rig.agent());
    rig.flush_conntrack();
}

fn print_costs(rounds: &[Round]) {
    let mut table = report::table(&[
        "Contender",
        "Whole path, ns",
        "Net, ns",
        "Of which the agent, ns",
    ]);
    let mut add_row = |name: &str, cost: fn(&Round) -> &Cost| {
        let show =
            |part: fn(&Cost) -> f64| Sample::of(rounds, |round| part(cost(round))).show(0, "");
        table.add_row([
            name.to_owned(),
            show(|cost| cost.whole),
            show(|cost| cost.net),
            show(|cost| cost.agent),
        ]);
    };
    add_row("masquerade, under load", |round| &round.loaded.masquerade);
    add_row("race, under load", |round| &round.loaded.race);
    add_row("masquerade, idle router", |round| &round.idle.masquerade);
    add_row("race, idle router", |round| &round.idle.race);
    report::print("Opening a connection: IPv4", &table);
}
