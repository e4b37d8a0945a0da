//! Replicated video with priority, on steady links that die or are full.

use std::thread::sleep;

use synrace_lab::ms;
use synrace_testbed::{Bulk, Carrier, Testbed, VideoLog, stream_video};

use super::bulk::{USUAL, side_by_side};
use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{DELAY, FAILURES, Margin, Metric};

const TAIL_RATIO: Metric = Metric::shown("x", 2).lower(Margin::Share(0.25));
const DOWNLOADS: Bulk = Bulk::downloads(5, 0, 8);

/// The ratio of the two videos' 95th-percentile delays.
pub fn tail_ratio(marked: &VideoLog, unmarked: &VideoLog) -> f64 {
    marked.delay_ms(0.95) / unmarked.delay_ms(0.95)
}

pub fn outage(report: &mut Report, rounds: usize) {
    let links = Vec::from_iter((0..rounds).flat_map(|_| [1, 2]));
    let beds = Vec::from_iter(
        links
            .iter()
            .map(|_| Testbed::shaped(Carrier::Boost, &USUAL, 1)),
    );
    let outcomes = side_by_side(&beds, |index, bed| {
        let cut = || {
            sleep(ms(fastrand::u64(1000..2000)));
            bed.lab.wan(links[index]).cut();
        };
        stream_video(bed, ms(5000), ms(2000), cut).0
    });
    let (lost, sent) = (outcomes.iter()).fold((0, 0), |(lost, sent), (video, _)| {
        (lost + video.lost(), sent + video.sent)
    });
    for (what, count, metric) in [
        ("sent", sent, Metric::shown("", 0)),
        ("lost", lost, FAILURES),
    ] {
        let name = format!("Proxy, a link dies: video datagrams {what}");
        report.add(name, &Sample::single(count as f64), metric);
    }
}

pub fn beside_downloads(report: &mut Report, rounds: usize) {
    let round = |seed| {
        let beds = [Carrier::Boost, Carrier::BoostUnmarked]
            .map(|carrier| Testbed::shaped(carrier, &USUAL, seed));
        let outcomes = side_by_side(&beds, |_, bed| {
            stream_video(bed, DOWNLOADS.length, ms(2000), || DOWNLOADS.run(bed)).0
        });
        for (_, load) in outcomes.iter().filter(|(_, load)| !load.is_faithful()) {
            println!("\nVideo beside five downloads: {load}");
        }
        Vec::from_iter(outcomes.into_iter().map(|(video, _)| video))
    };
    let rounds = Vec::from_iter((1..=rounds as u64).map(round));
    for (index, kind) in ["with priority", "unprioritised"].into_iter().enumerate() {
        let delay = Sample::of(&rounds, |videos| videos[index].delay_ms(0.95));
        report.add(
            format!("Proxy, five downloads: video's delay {kind}"),
            &delay,
            DELAY,
        );
    }
    let ratio = Sample::of(&rounds, |videos| tail_ratio(&videos[0], &videos[1]));
    report.add(
        "Proxy, five downloads: video's delay, against unprioritised",
        &ratio,
        TAIL_RATIO,
    );
}
