//! Prints each row's details as it ends, and at the end every figure beside its record.

use std::fmt::Display;
use std::fs;

use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;

use crate::generator::Timing;
use crate::records::Records;
use crate::sample::Sample;
use crate::verdict::{Metric, Verdict};

/// With less than this share of its core, the generator competed with other processes.
const QUIET_SHARE: f64 = 0.9;

pub struct Report {
    summary: Table,
    recorded: Records,
    /// The row that is being measured.
    pub row: String,
    pub measured: Records,
    verdicts: Vec<Verdict>,
}

impl Report {
    pub fn begin(recorded: Records) -> Report {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let processors = read("/proc/cpuinfo");
        let model = processors
            .lines()
            .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        println!(
            "Linux {} on {}. The links are veth pairs, not hardware.",
            read("/proc/sys/kernel/osrelease").trim(),
            model.unwrap_or(std::env::consts::ARCH)
        );
        println!("Figures are medians, with the range of the rounds in brackets.");
        Report {
            summary: table(&["Figure", "Measured", "Recorded", "Verdict"]),
            recorded,
            row: String::new(),
            measured: Records::new(),
            verdicts: Vec::new(),
        }
    }

    pub fn add(&mut self, name: impl Display, sample: &Sample, metric: Metric) {
        let (name, Metric { unit, decimals, .. }) = (name.to_string(), metric);
        let row = self.recorded.get(&self.row);
        let recorded = row.and_then(|figures| figures.get(&name).copied());
        let verdict = metric.judge(sample, recorded);
        self.verdicts.push(verdict);
        self.summary.add_row([
            name.clone(),
            sample.show(decimals, unit),
            recorded.map_or(String::new(), |value| format!("{value:.decimals$}{unit}")),
            verdict.to_string(),
        ]);
        let scale = 10f64.powi(decimals as i32);
        let figures = self.measured.entry(self.row.clone()).or_default();
        figures.insert(name, (sample.median() * scale).round() / scale);
    }

    pub fn print_summary(&self) {
        print("Summary", &self.summary);
    }

    pub fn has(&self, verdict: Verdict) -> bool {
        self.verdicts.contains(&verdict)
    }
}

pub fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_preset(ASCII_MARKDOWN).set_header(header);
    table
}

pub fn print(title: impl Display, table: &Table) {
    println!("\n{title}\n\n{table}");
}

pub fn warn_if_disturbed(timing: Timing) {
    let share = timing.busy.div_duration_f64(timing.elapsed);
    if share < QUIET_SHARE {
        let percent = 100.0 * share;
        println!("\nThe machine was busy: the benchmark had only {percent:.0}% of its cores.");
    }
}
