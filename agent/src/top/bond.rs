//! The bond's headline, its table of subtunnels, and its notes.

use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};
use synrace_bond::{BondReport, SubtunnelState};

use super::links::colour;
use crate::report::bond::{COLUMNS, TEXT_COLUMNS, cells, summary};
use crate::report::status::LinkStatus;

/// As a terminal narrows, the columns with these titles go in this order.
const DISPENSABLE: [&str; 6] = ["WEIGHT", "FREE", "WINDOW", "SENDING", "LOSS", "RECEIVING"];

pub fn headline(bond: &BondReport) -> Line<'static> {
    let alarm = if bond.up { Color::Green } else { Color::Red };
    Line::from_iter(["Bond  ".bold(), summary(bond).fg(alarm)])
}

pub fn table(bond: &BondReport, links: &[LinkStatus], width: u16) -> Table<'static> {
    let rows: Vec<_> = bond.subtunnels.iter().map(cells).collect();
    let mut columns: Vec<_> = COLUMNS.into_iter().enumerate().collect();
    let names = rows.iter().map(|row| Line::from(row[0].as_str()).width());
    columns[0].1.1 = names.max().unwrap_or(0).clamp(4, 15);
    for dispensable in DISPENSABLE {
        let needed: usize = columns.iter().map(|(_, (_, width))| width + 1).sum();
        if needed - 1 > width.into() {
            columns.retain(|(_, (title, _))| *title != dispensable);
        }
    }
    let align = |column: usize, line: Line<'static>| match column < TEXT_COLUMNS {
        true => line,
        false => line.right_aligned(),
    };
    let rows = rows.iter().zip(&bond.subtunnels).map(|(row, subtunnel)| {
        let link = (links.iter()).position(|link| link.port.interface == subtunnel.link);
        Row::new(columns.iter().map(|&(column, _)| {
            let cell = Line::from(row[column].clone());
            let cell = match column {
                0 => cell.fg(link.map_or(Color::Reset, colour)).bold(),
                1 => cell.fg(alarm(subtunnel.state)),
                _ => cell,
            };
            align(column, cell)
        }))
    });
    let titles = (columns.iter()).map(|&(column, (title, _))| align(column, title.into()));
    let widths = columns.iter().map(|(_, (_, width))| *width as u16);
    Table::new(rows, widths).header(Row::new(titles).reversed())
}

fn alarm(state: SubtunnelState) -> Color {
    match state {
        SubtunnelState::Up => Color::Green,
        SubtunnelState::Down => Color::Red,
        _ => Color::Yellow,
    }
}
