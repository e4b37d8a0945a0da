//! Measures the release binary, or `SYNRACE_BIN`, and compares its figures with the recorded ones.
//! `docs/performance.md` gives the method.

mod bond;
mod bulk;
mod capacity;
mod choices;
mod contender;
mod dialogues;
mod established;
mod failover;
mod flow_log;
mod flowtable;
mod footprint;
mod forwarding;
mod frames;
mod generator;
mod object;
mod records;
mod report;
mod resets;
mod rig;
mod router;
mod sample;
mod scaling;
mod sinks;
mod soak;
mod topology;
mod verdict;
mod workloads;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use synrace_lab::Family;
use synrace_testbed::Carrier;

use bond::{proxy, speed, streams, tunnel, video};
use contender::Contender;
use report::Report;
use verdict::Verdict;
use workloads::Workload;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// The parts to measure; by default all but the soak and the flowtable
    rows: Vec<Row>,
    /// How often each contender takes its turn
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The ways to run synrace in the rows of whole flows; all by default
    #[arg(long, value_delimiter = ',', conflicts_with = "record")]
    contenders: Vec<Contender>,
    /// How long the soak lasts
    #[arg(long, default_value_t = 120)]
    seconds: u16,
    /// What the tunnel's rows measure: a scheduler, or a rival in its place
    #[arg(long, default_value_t = Carrier::Htmt, value_name = "CONTENDER")]
    tunnel: Carrier,
    /// Store these rows' figures as the ones that later runs are compared with
    #[arg(long)]
    record: bool,
}

fn main() -> ExitCode {
    let outcome = run(&Arguments::parse()).inspect_err(|error| eprintln!("bench: {error:#}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(arguments: &Arguments) -> Result<()> {
    let path = Path::new(records::PATH);
    let mut report = Report::begin(records::load(path)?);
    measure(&mut report, arguments);
    report.print_summary();
    ensure!(!report.has(Verdict::Failed), "a correctness check failed");
    if arguments.record {
        records::update(path, report.measured)?;
        println!("\nRecorded in {}.", path.display());
    } else {
        ensure!(
            !report.has(Verdict::Worse),
            "a figure is clearly worse than the recorded one; if that is intended, add --record"
        );
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
enum Row {
    /// A mix of short flows, DNS queries and downloads
    Mix,
    /// A short HTTPS-like flow, from its SYN to its last ACK
    Short,
    /// A two-link race, with the loser's reset
    Race,
    /// The same when the links answer first in turn, so that soft affinity holds answers
    RaceHeld,
    /// A raced DNS query
    Dns,
    /// The agent's cost for each race, and a flood of races
    Resets,
    /// 1,000 established IPv4 flows
    Few,
    /// 100,000 established IPv4 flows
    Many,
    /// 1,000 established IPv6 flows
    Few6,
    /// 100,000 established IPv6 flows
    Many6,
    /// 1,000,000 established IPv4 flows, all in use
    Million,
    /// A download between real sockets, with GRO
    Bulk,
    /// One core against two
    Scaling,
    /// What 1,000 rules, affinity and `adaptive` cost
    Choice,
    /// The cost of the flow log, at 25,000 flows a second
    Log,
    /// 1,000,000 flows, and the agent's memory and idle time
    Capacity,
    /// The gap in a call at a silent outage, and the time until a returned link is in use
    Failover,
    /// Flaps, reloads and kills under load; only when named
    Soak,
    /// Against an nftables flowtable, which the kernel must have; only when named
    Flowtable,
    /// All rows of the bond
    Bond,
    /// One flow over all links, by TCP and by QUIC
    Stripe,
    /// Both modes and their rivals, while other programs want the CPU
    ShortOfCpu,
    /// A hub with 100 peers, of which one floods it
    Crowd,
    /// All rows of the tunnel
    Tunnel,
    /// Five flows against the links' sum
    TunnelSum,
    /// One flow against the best link, which is also the nearer
    TunnelNear,
    /// One flow against the best link, which is the farther
    TunnelFar,
    /// One flow against a fast link, beside a poor one
    TunnelLossy,
    /// The stall when a link dies
    TunnelOutage,
    /// Unshaped links against wireguard-go, and memory
    TunnelSpeed,
    /// All rows of the proxy
    Proxy,
    /// One download against the links' sum and MPTCP
    ProxySum,
    /// A download whose faster link dies
    ProxyOutage,
    /// Flow throughput and video delay at 5x load
    ProxyLoad,
    /// Replicated video when a link dies, and beside downloads
    ProxyVideo,
    /// Memory with 10,000 streams
    ProxyStreams,
    /// A ping beside 1,000 new connections a second to one server
    ProxyChurn,
    /// A video without a rule, beside 30 clients that fetch small files
    ProxySteady,
    /// Unshaped links against wireguard-go
    ProxySpeed,
}

impl Row {
    fn includes(self, row: Row) -> bool {
        match self {
            Row::Bond => row > Row::Bond,
            Row::Tunnel => (Row::Tunnel..Row::Proxy).contains(&row),
            Row::Proxy => row > Row::Proxy,
            _ => row == self,
        }
    }

    /// Its table in the records. Another contender in the tunnel has tables of its own.
    fn record_name(self, tunnel: Carrier) -> String {
        let value = self.to_possible_value().expect("no row is hidden");
        match Row::Tunnel.includes(self) && tunnel != Carrier::Htmt {
            true => format!("{}-{tunnel}", value.get_name()),
            false => value.get_name().to_owned(),
        }
    }
}

/// Measures the named rows, or the usual ones if there are none.
fn measure(report: &mut Report, arguments: &Arguments) {
    let (rows, carrier) = (&arguments.rows, arguments.tunnel);
    let rounds = usize::from(arguments.rounds);
    let soak_time = Duration::from_secs(arguments.seconds.into());
    // IPv6 and the bond get fewer rounds, to keep a whole run within a few minutes.
    let fewer = rounds.div_ceil(2);
    let entrants = match &arguments.contenders[..] {
        [] => Contender::value_variants(),
        chosen => chosen,
    };
    let carry = |report: &mut Report, workload| {
        workloads::measure(report, &workload, entrants, rounds);
    };
    let wanted = |&&row: &&Row| {
        rows.is_empty() && ![Row::Soak, Row::Flowtable].contains(&row)
            || rows.iter().any(|named| named.includes(row))
    };
    for row in Row::value_variants().iter().filter(wanted) {
        report.row = row.record_name(carrier);
        match row {
            Row::Mix => carry(report, Workload::mix()),
            Row::Short => carry(report, Workload::short_flows()),
            Row::Race => carry(report, Workload::races()),
            Row::RaceHeld => carry(report, Workload::held_races()),
            Row::Dns => carry(report, Workload::queries()),
            Row::Resets => resets::measure(report, rounds),
            Row::Few => established::measure(report, Family::V4, 1_000, rounds),
            Row::Many => established::measure(report, Family::V4, 100_000, rounds),
            Row::Few6 => established::measure(report, Family::V6, 1_000, fewer),
            Row::Many6 => established::measure(report, Family::V6, 100_000, fewer),
            Row::Million => established::measure(report, Family::V4, 1_000_000, fewer),
            Row::Bulk => bulk::measure(report, rounds),
            Row::Flowtable => flowtable::measure(report, entrants),
            Row::Scaling => scaling::measure(report, fewer),
            Row::Choice => choices::measure(report, rounds),
            Row::Log => flow_log::measure(report, rounds),
            Row::Capacity => capacity::measure(report),
            Row::Failover => failover::measure(report),
            Row::Soak => soak::measure(report, soak_time),
            Row::Bond | Row::Tunnel | Row::Proxy => {}
            Row::TunnelSum => tunnel::five_flows(report, carrier, fewer),
            Row::TunnelNear => tunnel::one_flow(report, carrier, tunnel::NEAR_IS_WIDE, fewer),
            Row::TunnelFar => tunnel::one_flow(report, carrier, tunnel::FAR_IS_WIDE, fewer),
            Row::TunnelLossy => tunnel::one_flow(report, carrier, tunnel::LOSSY, fewer),
            Row::TunnelOutage => tunnel::outage(report, carrier, fewer),
            Row::TunnelSpeed => speed::measure(report, carrier, fewer),
            Row::ProxySum => proxy::download(report, fewer),
            Row::ProxyOutage => proxy::outage(report, fewer),
            Row::ProxyLoad => proxy::under_load(report, fewer),
            Row::ProxyVideo => {
                video::outage(report, fewer);
                video::beside_downloads(report, fewer);
            }
            Row::ProxyStreams => streams::measure(report),
            Row::ProxyChurn => bond::busy::churn(report),
            Row::ProxySteady => bond::busy::steady_flow(report, fewer),
            Row::ProxySpeed => speed::measure(report, Carrier::BoostUnmarked, fewer),
            Row::Stripe => bond::stripe::measure(report, fewer),
            Row::ShortOfCpu => bond::busy::short_of_cpu(report, fewer),
            Row::Crowd => bond::crowd::measure(report),
        }
    }
}
