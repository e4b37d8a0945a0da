//! The table of the latest races.

use std::net::SocketAddr;

use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Row, Table};

use super::links;
use crate::report::races::{Answer, RaceReport};
use crate::report::status::LinkStatus;

const AGE_WIDTH: u16 = 4;
const LEAST_TIME_WIDTH: u16 = 6;

pub fn table(races: &[RaceReport], links: &[LinkStatus], width: u16) -> Table<'static> {
    let widest = |address: fn(&RaceReport) -> SocketAddr| {
        let widths = races.iter().map(|race| address(race).to_string().len());
        widths.fold("DESTINATION".len(), usize::max) as u16 + 1
    };
    // The times matter most, then the destination, the age and the source.
    let count = links.len() as u16;
    let mut spare = width.saturating_sub(count * (LEAST_TIME_WIDTH + 1));
    let destination = widest(|race| race.destination).min(spare);
    spare -= destination;
    let [age, source] = [AGE_WIDTH, widest(|race| race.source)].map(|wanted| {
        let left = spare.checked_sub(wanted + 1);
        spare = left.unwrap_or(spare);
        left.map(|_| wanted)
    });
    let time = (LEAST_TIME_WIDTH + spare / count.max(1)).min(15);
    let leading = [age, source, Some(destination)];
    let row = |first: [String; 3], times: Vec<Line<'static>>| {
        let first = first.into_iter().zip(leading);
        let first = first.filter_map(|(text, width)| width.map(|_| text.into()));
        Row::new(first.chain(times.into_iter().map(Line::right_aligned)))
    };
    let rows = races.iter().map(|race| {
        let (source, destination) = (race.source.to_string(), race.destination.to_string());
        let answer_on = |link: &LinkStatus| match race.answers.get(&link.port.interface) {
            Some(answer) => cell(*answer, time).into(),
            None => Line::default(),
        };
        let answers = links.iter().map(answer_on).collect();
        row([age_of(race), source, destination], answers)
    });
    let name = |link| Line::from(links::name(link, 0).to_string());
    let titles = ["AGE", "SOURCE", "DESTINATION"].map(String::from);
    let header = row(titles, links.iter().map(name).collect());
    let widths = (leading.into_iter().flatten()).chain(links.iter().map(|_| time));
    let title = Line::from_iter([
        "Latest races".bold(),
        "  ms to answer, * won, - silent".dim(),
    ]);
    (Table::new(rows, widths).header(header.reversed())).block(Block::new().title(title))
}

fn cell(answer: Answer, width: u16) -> Span<'static> {
    let time = |seconds: Option<f64>| match seconds.map(|seconds| seconds * 1e3) {
        Some(ms @ 999.95..) => format!("{ms:.0}"),
        Some(ms) => format!("{ms:.1}"),
        None => "?".into(),
    };
    match answer {
        Answer::Won(seconds) => format!("*{}", time(seconds)).green().bold(),
        Answer::Lost(seconds) => time(seconds).into(),
        Answer::Refused if width > LEAST_TIME_WIDTH => "refused".red(),
        Answer::Refused => "ref.".red(),
        Answer::Silent => "-".dim(),
    }
}

fn age_of(race: &RaceReport) -> String {
    match race.age_seconds {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
