//! What all plots are made of: a page of panels, and bar charts.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::figures::Spread;

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub const FONT: (&str, u32) = ("sans-serif", 15);
const PANEL: (u32, u32) = (480, 290);

pub struct Bar {
    pub name: String,
    pub colour: RGBColor,
    pub spread: Spread,
}

/// Writes an SVG with so many panels, two in a row, which `fill` draws.
pub fn page(
    path: &Path,
    title: &str,
    panels: usize,
    fill: impl FnOnce(&[Area]) -> Result<()>,
) -> Result<()> {
    let rows = panels.div_ceil(2);
    let page = SVGBackend::new(path, (2 * PANEL.0, rows as u32 * PANEL.1 + 30)).into_drawing_area();
    page.fill(&WHITE)?;
    fill(&page.titled(title, (FONT.0, 20))?.split_evenly((rows, 2)))?;
    Ok(page.present()?)
}

/// Also the legend of the page's other charts, whose lines have the same colours.
pub fn bars(area: &Area, axis: &str, decimals: usize, bars: Vec<Bar>) -> Result<()> {
    let Some(longest) = bars.iter().map(|bar| bar.spread.most).reduce(f64::max) else {
        return Ok(());
    };
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .margin_left(120)
        .x_label_area_size(42)
        .build_cartesian_2d(0.0..longest.max(0.01) * 1.18, -0.5..bars.len() as f64 - 0.5)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .x_labels(6)
        .x_desc(format!("{axis} (mean; least to most)"))
        .label_style(FONT)
        .draw()?;
    let text = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
    let plot = chart.plotting_area();
    for (
        row,
        Bar {
            name,
            colour,
            spread,
        },
    ) in bars.into_iter().rev().enumerate()
    {
        let y = row as f64;
        plot.draw(&Rectangle::new(
            [(0.0, y - 0.35), (spread.mean, y + 0.35)],
            colour.filled(),
        ))?;
        plot.draw(&PathElement::new(
            [(spread.least, y), (spread.most, y)],
            BLACK.stroke_width(2),
        ))?;
        let value = format!("{:.decimals$}", spread.mean);
        let labels = [
            (name, 0.0, -6, HPos::Right),
            (value, spread.most, 6, HPos::Left),
        ];
        let origin = area.get_base_pixel();
        for (label, x, gap, side) in labels {
            let (left, top) = chart.backend_coord(&(x, y));
            area.draw_text(&label, &text(side), (left - origin.0 + gap, top - origin.1))?;
        }
    }
    Ok(())
}
