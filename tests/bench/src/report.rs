//! Prints each part's details as it ends, and at the end every figure against its target.

use std::fmt::Display;
use std::fs;

use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;

use super::generator::Effort;
use super::sample::Sample;

/// Below this share of its core, a generator had company that may have skewed the figures.
const QUIET_SHARE: f64 = 0.9;

#[derive(Clone, Copy)]
pub enum Bound {
    None,
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    fn admits(self, value: f64) -> bool {
        match self {
            Bound::None => true,
            Bound::AtLeast(least) => value >= least,
            Bound::AtMost(most) => value <= most,
        }
    }

    fn verdict(self, value: f64, unit: &str) -> String {
        let outcome = if self.admits(value) { "met" } else { "missed" };
        match self {
            Bound::None => String::new(),
            Bound::AtLeast(least) => format!(">= {least}{unit}: {outcome}"),
            Bound::AtMost(most) => format!("<= {most}{unit}: {outcome}"),
        }
    }
}

/// How a figure is shown and judged.
#[derive(Clone, Copy)]
pub struct Target {
    pub unit: &'static str,
    pub decimals: usize,
    pub must: Bound,
    pub aim: Bound,
}

impl Target {
    pub const fn none(unit: &'static str, decimals: usize) -> Target {
        Target {
            unit,
            decimals,
            must: Bound::None,
            aim: Bound::None,
        }
    }

    pub const fn must(self, must: Bound) -> Target {
        Target { must, ..self }
    }

    pub const fn aim(self, aim: Bound) -> Target {
        Target { aim, ..self }
    }
}

pub struct Report {
    summary: Table,
    all_reached: bool,
}

impl Report {
    pub fn begin() -> Report {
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
            summary: table(&["Figure", "Measured", "Must reach", "Aim"]),
            all_reached: true,
        }
    }

    pub fn add(&mut self, name: impl Display, sample: &Sample, target: Target) {
        let median = sample.median();
        self.all_reached &= target.must.admits(median);
        self.summary.add_row([
            name.to_string(),
            sample.show(target.decimals, target.unit),
            target.must.verdict(median, target.unit),
            target.aim.verdict(median, target.unit),
        ]);
    }

    /// Returns whether every target that must be reached was.
    pub fn finish(self) -> bool {
        print("Summary", &self.summary);
        self.all_reached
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

pub fn warn_if_disturbed(effort: Effort) {
    let share = effort.busy.div_duration_f64(effort.elapsed);
    if share < QUIET_SHARE {
        let percent = 100.0 * share;
        println!("\nThe machine was busy: the benchmark had only {percent:.0}% of its cores.");
    }
}
