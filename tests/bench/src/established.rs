//! The cost of a packet of an established flow, in each direction.

use synrace_lab::Family;

use super::frames::shuffled;
use super::report::Bound::AtLeast;
use super::report::{self, Report, Target};
use super::rig::Contender::{self, Discard, Masquerade, Redirect, Tc, Xdp};
use super::sample::Sample;
use super::turn::{CONTENDERS, Field, Round, speed_against};
use super::wiring::Wire;

const TIMES: Target = Target::none("x", 2);
const XDP_TO_MASQUERADE: Target = TIMES.must(AtLeast(3.0));
const XDP_TO_REDIRECT: Target = TIMES.aim(AtLeast(0.9));
const TC_TO_MASQUERADE: Target = TIMES.must(AtLeast(1.8)).aim(AtLeast(2.5));

pub fn measure(report: &mut Report, family: Family, count: u32, rounds: usize) {
    let mut field = Field::new(&shuffled(family, 0..count, 1));
    // Not the order of opening, in which the entries may lie in memory.
    let flows = shuffled(family, 0..count, 2);
    for (direction, entry) in [("out", Wire::Lan), ("in", Wire::Wan1)] {
        field.load(&flows, entry, 1);
        let rounds: Vec<_> = (0..rounds).map(|_| field.round()).collect();
        let version = if family == Family::V4 { 4 } else { 6 };
        let case = format!("IPv{version}, {count} flows, {direction}");
        print_costs(&case, &rounds);
        for (name, contender, rival, target) in [
            ("XDP / masquerade", Xdp, Masquerade, XDP_TO_MASQUERADE),
            ("XDP / bare redirect", Xdp, Redirect, XDP_TO_REDIRECT),
            ("TC / masquerade", Tc, Masquerade, TC_TO_MASQUERADE),
        ] {
            let speed = speed_against(&rounds, contender, rival);
            report.add(format!("{case}: rate, {name}"), &speed, target);
        }
    }
}

fn print_costs(case: &str, rounds: &[Round]) {
    let mut table = report::table(&[
        "Contender",
        "Whole path, ns",
        "Net, ns",
        "Net, Mpps",
        "Renewals",
        "Net without them, ns",
    ]);
    for contender in CONTENDERS {
        table.add_row(costs(rounds, contender));
    }
    report::print(case, &table);
    let turns = rounds
        .iter()
        .flat_map(|round| CONTENDERS.map(|each| round.of(each).leased));
    report::warn_if_disturbed(turns.sum());
}

fn costs(rounds: &[Round], contender: Contender) -> Vec<String> {
    let whole = Sample::of(rounds, |round| round.of(contender).effort.whole_ns());
    let mut cells = vec![contender.name().to_owned(), whole.show(0, "")];
    if contender != Discard {
        let net = Sample::of(rounds, |round| round.net_ns(contender));
        cells.extend([net.show(1, ""), format!("{:.1}", 1e3 / net.median())]);
    }
    if contender.is_synrace() {
        let slow = Sample::of(rounds, |round| {
            let turn = round.of(contender);
            100.0 * turn.renewals as f64 / turn.effort.frames as f64
        });
        let leased = Sample::of(rounds, |round| round.net_ns_of(round.of(contender).leased));
        cells.extend([format!("{:.2}%", slow.median()), leased.show(1, "")]);
    }
    cells
}
