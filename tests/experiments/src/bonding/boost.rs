//! BOOST's comparison with TCP and MPTCP, for the passengers and the camera of a train.

use synrace_lab::emulator::Direction;
use synrace_testbed::{Carrier, Testbed, mean, mixed_load, quantile};

use super::study::{
    Case, Distribution, Figure, Job, ON_FIRST_LINK, Plot, RESENT, Recorder, Study, figure,
};

const THROUGHPUT: Figure = figure("mean_flow_mbit", "Flow throughput, Mbit/s", 3);
const MEDIAN_THROUGHPUT: Figure = figure("median_flow_mbit", "Its median", 3);
const FIRST_ANSWER: Figure = figure("median_first_answer_ms", "First answer, ms", 0);
const UNFINISHED: Figure = figure("unfinished_percent", "Unfinished, %", 1);
const OFFERED: Figure = figure("offered_mbit", "Asked for, Mbit/s", 1);
const DELIVERED: Figure = figure("delivered_percent", "Delivered, %", 0);
const REORDER: Figure = figure("mean_reorder_kb", "Reorder queue, kB", 1);
const VIDEO_MEDIAN: Figure = figure("median_video_ms", "Video median, ms", 0);
const VIDEO_TAIL: Figure = figure("p95_video_ms", "Video 95%, ms", 0);
const VIDEO_LOST: Figure = figure("video_lost_percent", "Video lost, %", 1);

const THROUGHPUTS: Distribution = Distribution {
    key: "flow_mbit",
    name: "A flow's throughput, Mbit/s",
    range: 0.001..10.0,
};
const REORDERS: Distribution = Distribution {
    key: "reorder_kb",
    name: "Reorder queue, kB (1 or less at the left)",
    range: 1.0..10_000.0,
};
const VIDEO_DELAYS: Distribution = Distribution {
    key: "video_ms",
    name: "A datagram's delay, ms",
    range: 10.0..10_000.0,
};

pub const STUDY: Study = Study {
    name: "boost",
    title: "Passengers and a video on two LTE links",
    contenders: &[
        Carrier::Wan1,
        Carrier::Wan2,
        Carrier::MptcpWan1,
        Carrier::MptcpWan2,
        Carrier::MptcpTunnel,
        Carrier::PlainRace,
        Carrier::Htmt,
        Carrier::Boost,
    ],
    cases: &[
        case::<1>("1x load"),
        case::<3>("3x load"),
        case::<5>("5x load"),
    ],
    figures: &[
        THROUGHPUT,
        MEDIAN_THROUGHPUT,
        FIRST_ANSWER,
        OFFERED,
        DELIVERED,
        UNFINISHED,
        REORDER,
        RESENT,
        VIDEO_MEDIAN,
        VIDEO_TAIL,
        VIDEO_LOST,
        ON_FIRST_LINK,
    ],
    plots: &[
        Plot::of(
            "throughput",
            "Each flow's throughput while it is active",
            THROUGHPUT,
        )
        .with(THROUGHPUTS),
        Plot::of(
            "reordering",
            "Data that the site holds behind gaps",
            REORDER,
        )
        .with(REORDERS),
        Plot::of(
            "retransmissions",
            "Data that is sent again, by any layer",
            RESENT,
        ),
        Plot::of("video", "The one-way delay of the video", VIDEO_TAIL).with(VIDEO_DELAYS),
    ],
    takes_traces: true,
};

const fn case<const MULTIPLE: usize>(name: &'static str) -> Case {
    Case {
        name,
        lines: &mixed_load::LINES,
        load: 24 + 6 * MULTIPLE as u32,
        script: |bed, job, recorder| script(bed, job, MULTIPLE, recorder),
    }
}

fn script(bed: &Testbed, job: &Job, multiple: usize, recorder: &mut Recorder) {
    let outcome = mixed_load::run(bed, &job.traces, job.seed, multiple);
    let (throughputs, video) = (outcome.throughputs(), &outcome.video);
    let answers = (outcome.flows.iter()).map(|flow| flow.first_answer.as_secs_f64() * 1e3);
    for (figure, value) in [
        (THROUGHPUT, outcome.mean_throughput()),
        (MEDIAN_THROUGHPUT, quantile(&throughputs, 0.5)),
        (FIRST_ANSWER, quantile(&answers.collect::<Vec<_>>(), 0.5)),
        (OFFERED, outcome.offered),
        (DELIVERED, outcome.delivered_percent()),
        (UNFINISHED, outcome.unfinished_percent()),
        (REORDER, mean(outcome.reorder_kb.iter().copied())),
        (RESENT, bed.resent_percent(Direction::Down)),
        (VIDEO_MEDIAN, video.delay_ms(0.5)),
        (VIDEO_TAIL, video.delay_ms(0.95)),
        (VIDEO_LOST, 100.0 * video.lost() as f64 / video.sent as f64),
    ] {
        recorder.record(&figure, value);
    }
    recorder.record_all(&THROUGHPUTS, &throughputs);
    recorder.record_all(&REORDERS, &outcome.reorder_kb);
    recorder.record_all(&VIDEO_DELAYS, &video.delays_ms);
}
