//! Divides the screen. The links come first, then the bond and the busiest hosts, and the races get what is left.

use std::time::{Duration, Instant};

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::history::History;
use super::{bond, hosts, links, races};
use crate::report;
use crate::report::text::printable;

/// An agent that hangs gives no error for a long time.
const OVERDUE: Duration = Duration::from_secs(4);
/// Rows. The hosts get a third of what is left beyond these.
const LEAST_FOR_OTHERS: u16 = 8;

pub fn draw(frame: &mut Frame, history: &History, now: Instant) {
    let [top, rest] =
        Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(frame.area());
    frame.render_widget(headline(history, now), top);
    let Some((_, overview)) = &history.latest else {
        return;
    };
    let all = &overview.status.links;
    let notes = links::notes(&overview.status);
    let (table_rows, note_rows) = (all.len() as u16 + 1, notes.len() as u16);
    let gap = u16::from(rest.height > table_rows + note_rows + 6);
    let mut area = rest;
    let mut take = |rows: u16| {
        let taken = Rect {
            height: rows.min(area.height),
            ..area
        };
        area.y += taken.height;
        area.height -= taken.height;
        taken
    };
    take(gap);
    frame.render_widget(links::table(all, history, rest.width), take(table_rows));
    for note in notes {
        frame.render_widget(note, take(1));
    }
    if let Some(bond) = &overview.status.bond {
        take(gap);
        frame.render_widget(bond::headline(bond), take(1));
        let rows = bond.subtunnels.len() as u16 + 1;
        frame.render_widget(bond::table(bond, all, rest.width), take(rows));
        for note in report::bond::notes(bond) {
            frame.render_widget(Line::from(note), take(1));
        }
    }
    let host_rows = (history.hosts.0.len() as u16)
        .min(rest.height.saturating_sub(table_rows + LEAST_FOR_OTHERS) / 3);
    if host_rows > 0 {
        take(gap);
        frame.render_widget(
            hosts::table(&history.hosts.0[..host_rows.into()], rest.width),
            take(host_rows + 1),
        );
    }
    take(gap);
    let races = races::table(&overview.races, all, rest.width);
    frame.render_widget(races, take(u16::MAX));
}

fn headline(history: &History, now: Instant) -> Line<'static> {
    let name = "synrace  ".bold();
    let state = match (&history.failure, &history.latest) {
        (Some(failure), _) => printable(failure).red().bold(),
        (None, None) => "asking the agent".into(),
        (None, Some((at, _))) if now.saturating_duration_since(*at) > OVERDUE => {
            let text = format!("the agent has not answered for {} s", (now - *at).as_secs());
            text.red().bold()
        }
        (None, Some((_, overview))) => overview.status.summary().into(),
    };
    Line::from_iter([name, state, "  q quits".dim()])
}
