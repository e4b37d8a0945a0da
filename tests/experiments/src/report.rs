//! The results as Markdown tables, which also read well in a terminal.

use std::thread::available_parallelism;

use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;
use synrace_lab::emulator::Lateness;

use super::contender::Contender;
use super::figures::{Figures, Spread};
use super::results::{Results, Run};
use super::scenario::{Criterion, Scenario};
use super::verdict::{Judged, verdicts};

type Figure = fn(Figures, Contender) -> Option<Spread>;

/// A figure by which a scenario's contenders are compared.
pub struct Measure {
    pub name: &'static str,
    pub decimals: usize,
    pub figure: Figure,
}

pub fn measures(scenario: &Scenario) -> Vec<Measure> {
    let measure = |name, decimals, figure: Figure| Measure {
        name,
        decimals,
        figure,
    };
    let mut measures = vec![measure("Completion time, s", 3, |all, one| {
        all.seconds(one)
    })];
    match scenario.also_judged_by {
        Some(Criterion::Hits) => measures.extend([
            measure("Hits, %", 1, |all, one| all.hit_percent(one)),
            measure("Share of the best throughput, %", 1, |all, one| {
                all.percent_of_best(one)
            }),
        ]),
        Some(Criterion::SumOfLinks) => {
            measures.push(measure("Share of the links' sum, %", 1, |all, one| {
                all.percent_of_sum(one)
            }))
        }
        Some(Criterion::SmallFiles) => {
            measures.push(measure("Median of small files, s", 3, |all, one| {
                all.median_of_small_files(one)
            }))
        }
        _ => {}
    }
    measures
}

pub struct Report {
    sections: String,
    targets: Table,
    unfaithful_runs: usize,
}

impl Report {
    pub fn new() -> Report {
        Report {
            sections: String::new(),
            targets: table(["Scenario", "Target", "Whole run", "After learning"]),
            unfaithful_runs: 0,
        }
    }

    pub fn add(&mut self, scenario: &Scenario, results: &Results) {
        self.sections += &format!("## {}\n\n{}.\n\n", scenario.name, scenario.title);
        for (position, measure) in measures(scenario).iter().enumerate() {
            self.sections += &format!(
                "{}\n\n",
                comparison(scenario, results, measure, position == 0)
            );
        }
        self.sections += &circumstances(results);
        self.unfaithful_runs += results
            .runs
            .iter()
            .filter(|run| !run.machine_load().is_faithful())
            .count();
        for verdict in verdicts(scenario, results) {
            let whole_run = verdict.whole_run.map_or("not run".into(), judged);
            let after_learning = verdict.after_learning.map_or(String::new(), judged);
            self.targets.add_row([
                scenario.name.into(),
                verdict.target,
                whole_run,
                after_learning,
            ]);
        }
    }

    pub fn markdown(&self) -> String {
        let warning = warning(self.unfaithful_runs);
        format!(
            "# Results\n\nWritten by `cargo xtask experiment` on {}. Each figure is the mean of the repeats, with the \
             least and the most in brackets.\n\n{}## Targets\n\n{}\n{warning}",
            machine(),
            self.sections,
            self.targets
        )
    }
}

pub fn warning(unfaithful_runs: usize) -> String {
    match unfaithful_runs {
        0 => String::new(),
        runs => format!(
            "\n**Warning:** the machine was too busy for {runs} of the runs; stop other work or lower `--budget`.\n"
        ),
    }
}

pub fn table<T: Into<comfy_table::Cell>>(header: impl IntoIterator<Item = T>) -> Table {
    let mut table = Table::new();
    table.load_preset(ASCII_MARKDOWN).set_header(header);
    table
}

fn comparison(
    scenario: &Scenario,
    results: &Results,
    measure: &Measure,
    with_links: bool,
) -> Table {
    let [whole, later] = Figures::whole_and_later(scenario, results);
    let after = format!("After round {}", scenario.learning_rounds);
    let mut header = vec!["Contender", measure.name, &after];
    header.extend(with_links.then_some("Transfers per link, %"));
    let mut table = table(header);
    for contender in results.contenders() {
        let cell = |figures| {
            let spread = (measure.figure)(figures, contender);
            spread.map_or(String::new(), |spread| spread.show(measure.decimals))
        };
        let shares = (1..=scenario.links.len() as u8).filter_map(|link| {
            Some(format!(
                "{:.0}",
                whole.percent_on_link(contender, link)?.mean
            ))
        });
        let mut row = vec![contender.to_string(), cell(whole), cell(later)];
        row.extend(with_links.then(|| shares.collect::<Vec<_>>().join(" / ")));
        table.add_row(row);
    }
    table
}

fn judged(Judged { value, met }: Judged) -> String {
    let decimals = if value < 10.0 { 3 } else { 1 };
    format!("{value:.decimals$}: {}", if met { "met" } else { "MISSED" })
}

fn circumstances(results: &Results) -> String {
    let worst = |figure: fn(&Run) -> f64| results.runs.iter().map(figure).fold(0.0, f64::max);
    let seeds: Vec<_> = results.seeds().iter().map(u64::to_string).collect();
    let mut text = format!(
        "Seeds: {}. In the worst run the CPU was {:.0}% busy, and {:.1}% of frames were over {} ms late.",
        seeds.join(", "),
        worst(|run| run.cpu_percent),
        worst(|run| run.late_frames_percent),
        Lateness::TOLERANCE.as_millis()
    );
    if let Some(run) = results.runs.iter().find(|run| !run.traces.is_empty()) {
        text += &format!(" Traces: {}.", run.traces);
    }
    for contender in results.contenders() {
        let failed = results.of(contender).filter(|one| !one.complete).count();
        if failed > 0 {
            text += &format!(" With {contender}, {failed} transfers failed.");
        }
    }
    text + "\n\n"
}

pub fn machine() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let (processors, release) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!(
        "{} cores ({}) with Linux {}",
        available_parallelism().map_or(1, usize::from),
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        release.split('-').next().unwrap_or_default().trim()
    )
}
