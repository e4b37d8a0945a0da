//! One SVG for each of a study's plots.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use synrace_testbed::Carrier;

use super::readings::Readings;
use super::study::{Case, Distribution, Plot, Study};
use crate::chart::{self, Area, Bar, FONT};

pub fn draw(study: &Study, plot: &Plot, readings: &Readings, path: &Path) -> Result<()> {
    let per_case = 1 + usize::from(plot.distribution.is_some());
    chart::page(path, plot.title, study.cases.len() * per_case, |panels| {
        for (case, panels) in study.cases.iter().zip(panels.chunks(per_case)) {
            let bar = |contender: Carrier| {
                Some(Bar {
                    name: contender.to_string(),
                    colour: colour(contender),
                    spread: readings.spread(case, contender, &plot.bars)?,
                })
            };
            let bars = readings.contenders().into_iter().filter_map(bar).collect();
            let area = panels[0].margin(10, 0, 0, 0).titled(case.name, FONT)?;
            chart::bars(&area, plot.bars.name, plot.bars.decimals, bars)?;
            if let Some(distribution) = &plot.distribution {
                draw_distribution(&panels[1], case, distribution, readings)?;
            }
        }
        Ok(())
    })
}

fn draw_distribution(
    area: &Area,
    case: &Case,
    distribution: &Distribution,
    readings: &Readings,
) -> Result<()> {
    let range = &distribution.range;
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .margin_right(28)
        .x_label_area_size(42)
        .y_label_area_size(55)
        .build_cartesian_2d(range.clone().log_scale(), 0.0..100.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .y_labels(6)
        .x_label_formatter(&|value| format!("{}", *value as f32))
        .y_label_formatter(&|percent| format!("{percent:.0}"))
        .x_desc(distribution.name)
        .y_desc("At or below, %")
        .label_style(FONT)
        .draw()?;
    for contender in readings.contenders() {
        let mut values = readings.values(case, contender, distribution.key);
        values.sort_by(f64::total_cmp);
        let point = |(rank, value): (usize, &f64)| {
            let percent = 100.0 * (rank as f64 + 0.5) / values.len() as f64;
            (value.clamp(range.start, range.end), percent)
        };
        let points = values.iter().enumerate().map(point);
        chart.draw_series(LineSeries::new(points, colour(contender).stroke_width(2)))?;
    }
    Ok(())
}

fn colour(contender: Carrier) -> RGBColor {
    match contender {
        Carrier::Wan1 | Carrier::RoundRobin => RGBColor(205, 205, 205),
        Carrier::Wan2 | Carrier::WireguardGo => RGBColor(130, 130, 130),
        Carrier::MptcpWan1 | Carrier::Lowrtt => RGBColor(230, 159, 0),
        Carrier::MptcpWan2 => RGBColor(140, 100, 20),
        Carrier::MptcpTunnel | Carrier::Otias => RGBColor(204, 121, 167),
        Carrier::PlainRace | Carrier::Afmt => RGBColor(0, 158, 115),
        Carrier::HtmtPlain => RGBColor(86, 180, 233),
        Carrier::Htmt | Carrier::Stripe => RGBColor(0, 90, 170),
        Carrier::Boost | Carrier::BoostUnmarked => RGBColor(213, 60, 0),
    }
}
