//! HTMT's comparison of schedulers, with five CUBIC flows. The paper gives no rates or delays.

use synrace_lab::emulator::Direction;
use synrace_testbed::{Bulk, Carrier, Line, Testbed};

use super::Job;
use super::readings::Sheet;
use super::study::{Case, Figure, ON_FIRST_LINK, Play, Plot, RESENT, Study, figure};

const FLOWS: Bulk = Bulk::downloads(5, 4, 12);

// Each set has 24 Mbit/s, near the 20 that the paper's best result comes to.
const SYMMETRIC: &[Line] = &[Line::new(12, 40), Line::new(12, 40)];
const NEAR_IS_WIDE: &[Line] = &[Line::new(16, 20), Line::new(8, 60)];
const FAR_IS_WIDE: &[Line] = &[Line::new(8, 20), Line::new(16, 60)];
const THREE: &[Line] = &[Line::new(12, 20), Line::new(8, 40), Line::new(4, 80)];

const GOODPUT: Figure = figure("goodput_mbit", "Goodput, Mbit/s", 1);
const RTT: Figure = figure("rtt_ms", "Flows' RTT, ms", 0);
const OVERTAKEN: Figure = figure("overtaken_percent", "Overtaken, %", 1);
const FAIRNESS: Figure = figure("fairness", "Jain's index", 2);

pub const DOWNLOADS: Study = Study {
    name: "htmt",
    title: "The tunnel's schedulers with five CUBIC downloads",
    contenders: &Carrier::TUNNELS,
    cases: &cases(download),
    figures: &[GOODPUT, RTT, OVERTAKEN, FAIRNESS, RESENT, ON_FIRST_LINK],
    plots: &[
        Plot::of(
            "goodput",
            "Goodput of five flows on links of 24 Mbit/s in all",
            GOODPUT,
        ),
        Plot::of("latency", "The RTT that the flows see", RTT),
        Plot::of(
            "reordering",
            "Data that arrives after something sent later",
            OVERTAKEN,
        ),
        Plot::of("fairness", "Fairness between the five flows", FAIRNESS),
    ],
    takes_traces: false,
};

pub const UPLOADS: Study = Study {
    name: "htmt-up",
    title: "The tunnel's schedulers with five CUBIC uploads",
    cases: &cases(upload),
    ..DOWNLOADS
};

const fn cases(play: Play) -> [Case; 4] {
    [
        case("Symmetric", SYMMETRIC, play),
        case("The near path is wider", NEAR_IS_WIDE, play),
        case("The far path is wider", FAR_IS_WIDE, play),
        case("Three paths", THREE, play),
    ]
}

const fn case(name: &'static str, lines: &'static [Line], play: Play) -> Case {
    Case {
        name,
        lines,
        load: 140,
        play,
    }
}

fn download(bed: &Testbed, _: &Job, sheet: &mut Sheet) {
    play(bed, Direction::Down, sheet);
}

fn upload(bed: &Testbed, _: &Job, sheet: &mut Sheet) {
    play(bed, Direction::Up, sheet);
}

fn play(bed: &Testbed, direction: Direction, sheet: &mut Sheet) {
    let log = FLOWS.going(direction).run(bed);
    sheet.note(&GOODPUT, log.goodput());
    sheet.note(&RTT, log.rtt_ms);
    sheet.note(&OVERTAKEN, log.overtaken_percent.unwrap_or(f64::NAN));
    sheet.note(&FAIRNESS, log.fairness());
    sheet.note(&RESENT, bed.resent_percent(direction));
}
