//! One SVG per scenario: a bar chart for each measure, and completion times round by round.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use synrace_testbed::mean;

use super::chart::{self, Area, Bar, FONT};
use super::contender::Contender;
use super::figures::{Figures, group};
use super::report::measures;
use super::results::Results;
use super::scenario::Scenario;

pub fn draw(scenario: &Scenario, results: &Results, path: &Path) -> Result<()> {
    let measures = measures(scenario);
    let [whole, _] = Figures::whole_and_later(scenario, results);
    chart::page(path, scenario.title, measures.len() + 1, |panels| {
        for (measure, panel) in measures.iter().zip(panels) {
            let bar = |contender: Contender| {
                Some(Bar {
                    name: contender.to_string(),
                    colour: colour(contender),
                    spread: (measure.figure)(whole, contender)?,
                })
            };
            let bars = results.contenders().into_iter().filter_map(bar).collect();
            chart::bars(panel, measure.name, measure.decimals, bars)?;
        }
        draw_rounds(&panels[measures.len()], results)
    })
}

fn draw_rounds(area: &Area, results: &Results) -> Result<()> {
    let line = |contender| -> Vec<_> {
        group(results.of(contender), |one| one.round)
            .map(|round| {
                (
                    round[0].round,
                    mean(round.iter().map(|one| one.charged_seconds())),
                )
            })
            .collect()
    };
    let lines: Vec<_> = results
        .contenders()
        .into_iter()
        .map(|one| (one, line(one)))
        .collect();
    let points = lines.iter().flat_map(|(_, points)| points);
    let (rounds, longest) = points.fold((2, 0.0), |(x, y), point| (point.0.max(x), point.1.max(y)));
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(42)
        .y_label_area_size(55)
        .build_cartesian_2d(1..rounds, 0.0..longest * 1.05)?;
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .y_labels(6)
        .x_desc("Round")
        .y_desc("Mean completion time, s")
        .label_style(FONT)
        .draw()?;
    for (contender, points) in lines {
        // Wide and underneath, so that a fixed link shows behind whoever follows it.
        let width = if Contender::FIXED.contains(&contender) {
            5
        } else {
            2
        };
        chart.draw_series(LineSeries::new(
            points,
            colour(contender).stroke_width(width),
        ))?;
    }
    Ok(())
}

fn colour(contender: Contender) -> RGBColor {
    match contender {
        Contender::Wan1 => RGBColor(205, 205, 205),
        Contender::Wan2 => RGBColor(150, 150, 150),
        Contender::Wan3 => RGBColor(100, 100, 100),
        Contender::Random | Contender::RoundRobin | Contender::EpsilonGreedy => {
            RGBColor(230, 159, 0)
        }
        Contender::Ucb => RGBColor(204, 121, 167),
        Contender::Thompson => RGBColor(0, 158, 115),
        Contender::PlainRace => RGBColor(86, 180, 233),
        Contender::Race => RGBColor(0, 90, 170),
        Contender::Adaptive => RGBColor(213, 60, 0),
        Contender::Weighted => RGBColor(0, 158, 115),
    }
}
