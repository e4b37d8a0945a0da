//! Bulk transfers through the bond and its rivals, side by side on emulated links.

use std::thread;

use comfy_table::Table;
use synrace_lab::emulator::Direction;
use synrace_testbed::{Bulk, BulkLog, Carrier, Line, MachineLoad, Testbed};

use crate::report;

/// The links of most rows.
pub const USUAL: [Line; 2] = [Line::new(30, 20), Line::new(20, 60)];

pub fn rate_sum(lines: &[Line]) -> f64 {
    lines.iter().map(|line| line.down as f64).sum()
}

pub fn direction_name(direction: Direction) -> &'static str {
    match direction {
        Direction::Down => "down",
        Direction::Up => "up",
    }
}

/// Runs `work` on all testbeds at once. Build them first: that forks, which stalls the emulators.
pub fn side_by_side<T: Send>(
    beds: &[Testbed],
    work: impl Fn(usize, &Testbed) -> T + Sync,
) -> Vec<(T, MachineLoad)> {
    let work = &work;
    thread::scope(|scope| {
        let start = |(index, bed)| scope.spawn(move || Testbed::measure(bed, || work(index, bed)));
        let running: Vec<_> = beds.iter().enumerate().map(start).collect();
        let join = |one: thread::ScopedJoinHandle<_>| one.join().expect("the run ends");
        running.into_iter().map(join).collect()
    })
}

/// Runs all `entries` side by side in new labs, once a round, and prints how each fared.
pub fn bulk_rounds<const N: usize>(
    title: &str,
    lines: &[Line],
    entries: [(Carrier, Bulk); N],
    rounds: usize,
) -> Vec<Vec<BulkLog>> {
    let mut table = report::table(&[
        "Contender",
        "Flows",
        "Mbit/s",
        "RTT, ms",
        "Overtaken, %",
        "Sent again, %",
        "Jain's index",
        "Longest gap, ms",
        "On each link, %",
        "Machine",
    ]);
    let round = |seed| {
        let beds = entries.map(|(carrier, _)| Testbed::shaped(carrier, lines, seed));
        let outcomes = side_by_side(&beds, |index, bed| entries[index].1.run(bed));
        for ((bed, (_, bulk)), (log, load)) in beds.iter().zip(entries).zip(&outcomes) {
            describe(&mut table, bed, bulk, log, *load);
        }
        outcomes.into_iter().map(|(log, _)| log).collect()
    };
    let logs = (1..=rounds as u64).map(round).collect();
    report::print(title, &table);
    logs
}

fn describe(table: &mut Table, bed: &Testbed, bulk: Bulk, log: &BulkLog, load: MachineLoad) {
    let cut = (bulk.cut).map_or(String::new(), |link| format!(", wan{link} cut"));
    table.add_row([
        bed.carrier.to_string(),
        format!("{} {}{cut}", bulk.flows, direction_name(bulk.direction)),
        format!("{:.1}", log.goodput()),
        format!("{:.0}", log.rtt_ms),
        (log.overtaken_percent).map_or(String::new(), |percent| format!("{percent:.1}")),
        format!("{:.1}", bed.resent_percent(bulk.direction)),
        format!("{:.2}", log.fairness()),
        log.longest_gap().as_millis().to_string(),
        link_shares(bed),
        load.to_string(),
    ]);
}

pub fn link_shares(bed: &Testbed) -> String {
    let shares = bed.link_percents().into_iter();
    let shares: Vec<_> = shares.map(|share| format!("{share:.0}")).collect();
    shares.join(" / ")
}
