//! A study's results as Markdown, with a table for each case.

use std::collections::BTreeSet;

use super::readings::{Readings, machine_load};
use super::study::{Case, Study};
use crate::report::{machine, table, warning};

pub fn markdown(study: &Study, readings: &Readings) -> String {
    let seeds: BTreeSet<_> = readings.0.iter().map(|reading| reading.seed).collect();
    let seeds: Vec<_> = seeds.iter().map(u64::to_string).collect();
    let mut text = format!(
        "# {}\n\nWritten by `cargo xtask experiment {}` on {}. Each figure is the mean of the repeats, with the \
         least and the most in brackets.\n\nSeeds: {}. At worst: {}.",
        study.title,
        study.name,
        machine(),
        seeds.join(", "),
        machine_load(&readings.0),
    );
    if let Some(reading) = readings.0.first().filter(|one| !one.traces.is_empty()) {
        text += &format!(" Traces: {}.", reading.traces);
    }
    text += "\n";
    for case in study.cases {
        text += &format!(
            "\n## {}\n\n{}\n",
            case.name,
            comparison(study, case, readings)
        );
    }
    text + &warning(
        readings
            .runs()
            .filter(|run| !machine_load(run).is_faithful())
            .count(),
    )
}

fn comparison(study: &Study, case: &Case, readings: &Readings) -> comfy_table::Table {
    let names = study.figures.iter().map(|figure| figure.name);
    let mut table = table(["Contender"].into_iter().chain(names));
    for contender in readings.contenders() {
        let cells = study.figures.iter().map(|figure| {
            let spread = readings.spread(case, contender, figure);
            spread.map_or(String::new(), |spread| spread.show(figure.decimals))
        });
        table.add_row([contender.to_string()].into_iter().chain(cells));
    }
    table
}
