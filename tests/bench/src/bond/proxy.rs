//! The proxy's throughput for one download, and for many short flows on overloaded links.

use synrace_lab::ms;
use synrace_testbed::mixed_load::{self, Outcome};
use synrace_testbed::{Bulk, Carrier, Testbed};

use super::bulk::{USUAL, bulk_rounds, link_shares, rate_sum, side_by_side};
use super::video;
use crate::report::{self, Report};
use crate::sample::Sample;
use crate::verdict::{LINK_SHARE, Margin, Metric, WORST_DELAY};

/// These two depend on each round's random traces, which differ more than the machine's noise.
const FLOWS_TO_MPTCP: Metric = Metric::shown("x", 2).higher(Margin::Share(0.5));
const VIDEO_DELAY_RATIO: Metric = Metric::shown("x", 2).lower(Margin::Share(0.5));

const FULL_LOAD: usize = 5;
const CARRIERS: [Carrier; 4] = [
    Carrier::Boost,
    Carrier::BoostUnmarked,
    Carrier::MptcpWan1,
    Carrier::MptcpWan2,
];

pub fn download(report: &mut Report, rounds: usize) {
    let entries = [Carrier::BoostUnmarked, Carrier::MptcpWan1]
        .map(|carrier| (carrier, Bulk::downloads(1, 4, 8)));
    let rounds = bulk_rounds("One download by the proxy", &USUAL, entries, rounds);
    let of_sum = Sample::of(&rounds, |logs| 100.0 * logs[0].goodput() / rate_sum(&USUAL));
    report.add(
        "Proxy, one download: of the links' sum",
        &of_sum,
        LINK_SHARE,
    );
    let of_mptcp = Sample::of(&rounds, |logs| {
        100.0 * logs[0].goodput() / logs[1].goodput()
    });
    report.add("Proxy, one download: of MPTCP", &of_mptcp, LINK_SHARE);
}

pub fn outage(report: &mut Report, rounds: usize) {
    let download = Bulk {
        cut: Some(1),
        ..Bulk::downloads(1, 3, 6)
    };
    let rounds = bulk_rounds(
        "Proxy, wan1 dies",
        &USUAL,
        [(Carrier::BoostUnmarked, download)],
        rounds,
    );
    // The first second holds the stall, and the rush of what had arrived behind the gap.
    let share = Sample::of(&rounds, |logs| {
        100.0 * logs[0].goodput_after(ms(1000)) / rate_sum(&USUAL[1..])
    });
    report.add("Proxy, wan1 dies: of wan2's rate", &share, LINK_SHARE);
    let stall = Sample::of(&rounds, |logs| logs[0].longest_gap().as_secs_f64() * 1e3);
    report.add("Proxy, wan1 dies: stall", &stall, WORST_DELAY);
}

/// The links are slow, so three rounds at a time fit side by side.
pub fn under_load(report: &mut Report, rounds: usize) {
    let mut table = report::table(&[
        "Contender",
        "Seed",
        "Flow throughput, Mbit/s",
        "Delivered, %",
        "Video median, ms",
        "Video 95%, ms",
        "Video lost",
        "On each link, %",
        "Machine",
    ]);
    let mut outcomes = Vec::new();
    for seeds in Vec::from_iter(1..=rounds as u64).chunks(3) {
        let runs = Vec::from_iter(
            seeds
                .iter()
                .flat_map(|&seed| CARRIERS.map(|carrier| (carrier, seed))),
        );
        let beds = Vec::from_iter(
            runs.iter()
                .map(|&(carrier, seed)| Testbed::shaped(carrier, &mixed_load::LINES, seed)),
        );
        let measured = side_by_side(&beds, |index, bed| {
            mixed_load::run(bed, &[], runs[index].1, FULL_LOAD)
        });
        for ((bed, (carrier, seed)), (outcome, load)) in beds.iter().zip(runs).zip(measured) {
            table.add_row([
                carrier.to_string(),
                seed.to_string(),
                format!("{:.3}", outcome.mean_throughput()),
                format!("{:.0}", outcome.delivered_percent()),
                format!("{:.0}", outcome.video.delay_ms(0.5)),
                format!("{:.0}", outcome.video.delay_ms(0.95)),
                outcome.video.lost().to_string(),
                link_shares(bed),
                load.to_string(),
            ]);
            outcomes.push(outcome);
        }
    }
    report::print("Short flows and a video at 5x load", &table);
    let (rounds, _) = outcomes.as_chunks::<{ CARRIERS.len() }>();
    let lead = Sample::of(rounds, |[proxy, _, mptcp @ ..]| {
        proxy.mean_throughput()
            / mptcp
                .iter()
                .map(Outcome::mean_throughput)
                .fold(0.0, f64::max)
    });
    report.add(
        "Proxy, 5x load: flow throughput, against MPTCP",
        &lead,
        FLOWS_TO_MPTCP,
    );
    let delay = Sample::of(rounds, |[marked, unmarked, ..]| {
        video::tail_ratio(&marked.video, &unmarked.video)
    });
    report.add(
        "Proxy, 5x load: video's delay, against unprioritised",
        &delay,
        VIDEO_DELAY_RATIO,
    );
}
