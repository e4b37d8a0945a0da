//! The table of links.

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, Table};

use super::history::{History, Sample};
use crate::report::status::{LinkStatus, Status};
use crate::report::text::{bit_rate, milliseconds, printable};

/// Without the full block, which would join the row above.
const BARS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];
const CHART_WIDTHS: std::ops::RangeInclusive<u16> = 10..=60;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Name,
    State,
    Srtt,
    SrttChart,
    Queue,
    Share,
    Wins,
    Download,
    Upload,
    TrafficChart,
}

use Column::*;

/// As a terminal narrows, these go in this order.
const DISPENSABLE: [Column; 6] = [TrafficChart, Wins, SrttChart, Upload, Download, Queue];

impl Column {
    fn is_chart(self) -> bool {
        matches!(self, SrttChart | TrafficChart)
    }

    fn align(self, line: Line<'static>) -> Line<'static> {
        match self {
            Name | State => line,
            _ => line.right_aligned(),
        }
    }
}

fn columns(name_width: u16, width: u16) -> Vec<(Column, &'static str, u16)> {
    let chart = *CHART_WIDTHS.start();
    let mut columns = vec![
        (Name, "LINK", name_width),
        (State, "STATE", 8),
        (Srtt, "SRTT", 9),
        (SrttChart, "HISTORY", chart),
        (Queue, "QUEUE", 9),
        (Share, "SHARE", 5),
        (Wins, "WINS", 8),
        (Download, "DOWN", 12),
        (Upload, "UP", 12),
        (TrafficChart, "TRAFFIC", chart),
    ];
    let needed =
        |columns: &[(_, _, u16)]| columns.iter().map(|(.., width)| width + 1).sum::<u16>() - 1;
    for dispensable in DISPENSABLE {
        if needed(&columns) > width {
            columns.retain(|(column, ..)| *column != dispensable);
        }
    }
    let spare = width.saturating_sub(needed(&columns));
    let charts = columns.iter().filter(|(column, ..)| column.is_chart());
    let wider = (chart + spare / charts.count().max(1) as u16).min(*CHART_WIDTHS.end());
    for (.., width) in columns.iter_mut().filter(|(column, ..)| column.is_chart()) {
        *width = wider;
    }
    columns
}

/// For a link's name, wherever it appears.
pub fn colour(index: usize) -> Color {
    const COLOURS: [Color; 4] = [Color::Cyan, Color::Magenta, Color::Blue, Color::Yellow];
    COLOURS[index % COLOURS.len()]
}

pub fn name(link: &LinkStatus, index: usize) -> Line<'static> {
    Line::from(printable(&link.port.interface).fg(colour(index)).bold())
}

pub fn table(links: &[LinkStatus], history: &History, width: u16) -> Table<'static> {
    let name_width = links.iter().map(|link| name(link, 0).width()).max();
    let columns = columns(name_width.unwrap_or(0).clamp(4, 15) as u16, width);
    // All links are drawn to one scale, so that they can be compared. It has a floor, or the
    // chatter on an idle link would fill the chart.
    let chart = |link, width: u16, least_scale: f64, value: fn(&Sample) -> Option<f64>| {
        let shown = |link| history.samples(link).rev().take(width.into()).map(value);
        let all = links.iter().flat_map(|link| shown(&link.port.interface));
        let highest = all.flatten().fold(least_scale, f64::max);
        let bar = |value: f64| BARS[((value / highest * 6.0).round() as usize).min(6)];
        let bars: Vec<_> = shown(link).map(|value| value.map_or(' ', bar)).collect();
        bars.into_iter().rev().collect::<String>()
    };
    let rows = links.iter().enumerate().map(|(index, link)| {
        let interface = &link.port.interface;
        let latest = history.samples(interface).next_back();
        let rates = latest.and_then(|sample| sample.bits_per_second);
        let rate = |direction: usize| rates.map_or("-".into(), |rates| bit_rate(rates[direction]));
        let share = history.share_of_wins(interface);
        let share = share.map_or("-".into(), |share| format!("{:.0}%", share * 100.0));
        let coloured = |chart: String| chart.fg(colour(index)).into();
        Row::new(columns.iter().map(|&(column, _, width)| {
            column.align(match column {
                Name => name(link, index),
                State => link.condition().fg(alarm(link)).into(),
                Srtt => milliseconds(link.srtt_seconds).into(),
                SrttChart => coloured(chart(interface, width, 1e-3, |s| s.srtt_seconds)),
                Queue => milliseconds(link.queueing_delay_seconds).into(),
                Share => share.clone().into(),
                Wins => link.wins.to_string().into(),
                Download => rate(0).into(),
                Upload => rate(1).into(),
                TrafficChart => {
                    let both = |sample: &Sample| Some(sample.bits_per_second?.iter().sum());
                    coloured(chart(interface, width, 1e5, both))
                }
            })
        }))
    });
    let titles = (columns.iter()).map(|&(column, title, _)| column.align(title.into()));
    Table::new(rows, columns.iter().map(|(.., width)| *width)).header(Row::new(titles).reversed())
}

pub fn notes(status: &Status) -> Vec<Line<'static>> {
    let of_links = status.links.iter().enumerate().filter_map(|(index, link)| {
        let notes = Some(link.notes()).filter(|notes| !notes.is_empty())?;
        Some(name(link, index) + Span::from(format!(": {}", printable(&notes.join("; ")))))
    });
    let of_file = (status.quota_file_problem.iter()).map(|text| printable(text).red().into());
    of_links.chain(of_file).collect()
}

fn alarm(link: &LinkStatus) -> Color {
    match link.condition() {
        "up" => Color::Green,
        "down" => Color::Red,
        _ => Color::Yellow,
    }
}
