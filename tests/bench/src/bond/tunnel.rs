//! What flows get from the tunnel on shaped links, and how long they stall when one dies.

use synrace_lab::emulator::Direction;
use synrace_testbed::{Bulk, BulkLog, Carrier, Line};

use super::bulk::{USUAL, bulk_rounds, direction_name, rate_sum};
use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{FAILURES, LINK_SHARE, WORST_DELAY};

const DIRECTIONS: [Direction; 2] = [Direction::Down, Direction::Up];

/// Two links, and plain TCP on the wider.
pub struct Pairing(&'static str, [Line; 2], Carrier);

pub const NEAR_IS_WIDE: Pairing = Pairing("30 Mbit/s at 20 ms and 20 at 60", USUAL, Carrier::Wan1);
pub const FAR_IS_WIDE: Pairing = Pairing(
    "20 Mbit/s at 20 ms and 30 at 60",
    [Line::new(20, 20), Line::new(30, 60)],
    Carrier::Wan2,
);
pub const LOSSY: Pairing = Pairing(
    "60 Mbit/s at 10 ms and 12 at 80 with 1% loss",
    [
        Line::new(60, 10),
        Line {
            loss: 0.01,
            ..Line::new(12, 80)
        },
    ],
    Carrier::Wan1,
);

pub fn five_flows(report: &mut Report, tunnel: Carrier, rounds: usize) {
    let entries = DIRECTIONS.map(|direction| (tunnel, Bulk::downloads(5, 4, 8).going(direction)));
    let rounds = bulk_rounds("Five flows in the tunnel", &USUAL, entries, rounds);
    for (index, direction) in DIRECTIONS.map(direction_name).into_iter().enumerate() {
        let share = Sample::of(&rounds, |logs| {
            100.0 * logs[index].goodput() / rate_sum(&USUAL)
        });
        report.add(
            format!("Tunnel, five flows {direction}: of the links' sum"),
            &share,
            LINK_SHARE,
        );
    }
}

pub fn one_flow(
    report: &mut Report,
    tunnel: Carrier,
    Pairing(name, lines, best): Pairing,
    rounds: usize,
) {
    let title = format!("Tunnel, one flow on {name}");
    let entries = [tunnel, best].map(|carrier| (carrier, Bulk::downloads(1, 4, 8)));
    let rounds = bulk_rounds(&title, &lines, entries, rounds);
    let share = Sample::of(&rounds, |logs| {
        100.0 * logs[0].goodput() / logs[1].goodput()
    });
    report.add(format!("{title}: of the best link"), &share, LINK_SHARE);
}

pub fn outage(report: &mut Report, tunnel: Carrier, rounds: usize) {
    let mut broken = 0;
    for link in [1, 2] {
        let flows = Bulk {
            cut: Some(link),
            ..Bulk::downloads(5, 3, 3)
        };
        let entries = DIRECTIONS.map(|direction| (tunnel, flows.going(direction)));
        let title = format!("Tunnel, wan{link} dies");
        let logs: Vec<_> = bulk_rounds(&title, &USUAL, entries, rounds)
            .into_iter()
            .flatten()
            .collect();
        let longest = logs
            .iter()
            .map(BulkLog::longest_gap)
            .max()
            .unwrap_or_default();
        report.add(
            format!("{title}: longest stall"),
            &Sample::single(longest.as_secs_f64() * 1e3),
            WORST_DELAY,
        );
        broken += logs.iter().map(BulkLog::broken_flows).sum::<usize>();
    }
    report.add(
        "Tunnel, a link dies: broken flows",
        &Sample::single(broken as f64),
        FAILURES,
    );
}
