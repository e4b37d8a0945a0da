//! Replicated video with priority, on steady links that die or are full.

use std::thread::sleep;

use synrace_lab::ms;
use synrace_testbed::{Bulk, Carrier, Testbed, VideoLog, stream_video};

use super::{USUAL, side_by_side};
use crate::report::Bound::AtMost;
use crate::report::{Report, Target};
use crate::sample::Sample;

pub const TAIL_RATIO: Target = Target::none("x", 2).must(AtMost(0.5));
const LOST: Target = Target::none("", 0).must(AtMost(0.0));
const DELAY: Target = Target::none(" ms", 0);

const DOWNLOADS: Bulk = Bulk::downloads(5, 0, 8);

/// Of their 95th percentiles.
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
    let name = format!("Proxy, a link dies: video datagrams lost of {sent}");
    report.add(name, &Sample::single(lost as f64), LOST);
}

pub fn beside_downloads(report: &mut Report, rounds: usize) {
    let round = |seed| {
        let beds = [Carrier::Boost, Carrier::BoostUnmarked]
            .map(|carrier| Testbed::shaped(carrier, &USUAL, seed));
        let outcomes = side_by_side(&beds, |_, bed| {
            stream_video(bed, DOWNLOADS.length, ms(2000), || DOWNLOADS.run(bed)).0
        });
        for (_, strain) in outcomes.iter().filter(|(_, strain)| !strain.is_faithful()) {
            println!("\nVideo beside five downloads: {strain}");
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
