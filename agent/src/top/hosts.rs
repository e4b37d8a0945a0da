//! The table of the busiest hosts.

use itertools::Itertools;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use crate::report::hosts::{Host, TITLES};
use crate::report::text::{bit_rate, printable};

/// For `TITLES`. As a terminal narrows, the last go first.
const WIDTHS: [u16; 5] = [6, 12, 12, 10, 9];

pub fn table(hosts: &[Host], width: u16) -> Table<'static> {
    let address_width = (hosts
        .iter()
        .map(|host| host.address.to_string().len() as u16))
    .fold(4, u16::max);
    let mut spare = width.saturating_sub(address_width);
    let fits = |wanted: &u16| {
        spare
            .checked_sub(wanted + 1)
            .map(|left| spare = left)
            .is_some()
    };
    let widths: Vec<_> = WIDTHS.into_iter().take_while(fits).collect();
    let row = |host: String, figures: [String; 5], links: String| {
        let figures = figures
            .into_iter()
            .take(widths.len())
            .map(|text| Line::from(text).right_aligned());
        Row::new(
            [host.into()]
                .into_iter()
                .chain(figures)
                .chain([format!(" {links}").into()]),
        )
    };
    let rows = hosts.iter().map(|host| {
        let mut links = host.links.iter().map(|link| {
            let rate = link.traffic.download_bits_per_second + link.traffic.upload_bits_per_second;
            format!("{} {}", printable(&link.interface), bit_rate(rate))
        });
        row(
            host.address.to_string(),
            host.traffic.columns(),
            links.join(", "),
        )
    });
    let header = row("HOST".into(), TITLES.map(String::from), "BY LINK".into());
    let all_widths = [address_width]
        .into_iter()
        .chain(widths.clone())
        .chain([spare.saturating_sub(1)]);
    Table::new(rows, all_widths).header(header.reversed())
}
