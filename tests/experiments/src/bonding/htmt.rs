//! HTMT's comparison of schedulers, with five CUBIC flows. The paper gives no rates or delays.

use synrace_lab::emulator::Direction;
use synrace_testbed::{Bulk, Carrier, Line, Testbed};

use super::study::{
    Case, Figure, Job, ON_FIRST_LINK, Plot, RESENT, Recorder, Script, Study, figure,
};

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

const fn cases(script: Script) -> [Case; 4] {
    [
        case("Symmetric", SYMMETRIC, script),
        case("The near path is wider", NEAR_IS_WIDE, script),
        case("The far path is wider", FAR_IS_WIDE, script),
        case("Three paths", THREE, script),
    ]
}

const fn case(name: &'static str, lines: &'static [Line], script: Script) -> Case {
    Case {
        name,
        lines,
        load: 140,
        script,
    }
}

fn download(bed: &Testbed, _: &Job, recorder: &mut Recorder) {
    script(bed, Direction::Down, recorder);
}

fn upload(bed: &Testbed, _: &Job, recorder: &mut Recorder) {
    script(bed, Direction::Up, recorder);
}

fn script(bed: &Testbed, direction: Direction, recorder: &mut Recorder) {
    let log = FLOWS.going(direction).run(bed);
    recorder.record(&GOODPUT, log.goodput());
    recorder.record(&RTT, log.rtt_ms);
    recorder.record(&OVERTAKEN, log.overtaken_percent.unwrap_or(f64::NAN));
    recorder.record(&FAIRNESS, log.fairness());
    recorder.record(&RESENT, bed.resent_percent(direction));
}
