//! The drawing, on ratatui's test backend.

use anyhow::anyhow;
use ratatui::Terminal;
use ratatui::backend::TestBackend;

use super::*;
use crate::report::races::{Answer, RaceReport};
use crate::report::status::tests::status;

/// After `seconds` in which link N has had N Mbit/s of download and N wins a second.
fn overview(links: u64, seconds: u64) -> Box<Overview> {
    let mut status = status(links);
    for (number, link) in (1..).zip(&mut status.links) {
        link.download_bytes = number * seconds * 125_000;
        link.upload_bytes = seconds * 1000;
        link.wins = number * seconds;
        link.srtt_seconds = Some((number * seconds) as f64 / 128.0);
    }
    let answers = [
        Answer::Lost(Some(0.1234)),
        Answer::Won(Some(0.0101)),
        Answer::Refused,
        Answer::Silent,
    ];
    let names = status.links.iter().map(|link| link.port.interface.clone());
    let race = RaceReport {
        age_seconds: 3,
        source: "198.18.0.11:40000".parse().unwrap(),
        destination: "203.0.113.1:443".parse().unwrap(),
        answers: names.zip(answers.into_iter().cycle()).collect(),
    };
    let races = vec![race];
    Box::new(Overview { status, races })
}

fn after(start: Instant, seconds: u64) -> Instant {
    start + Duration::from_secs(seconds)
}

fn watched(links: u64, start: Instant) -> History {
    let mut history = History::default();
    (1..=4).for_each(|seconds| history.record(after(start, seconds), Ok(overview(links, seconds))));
    history
}

/// The lines that are not empty, with single spaces between their words.
fn shown(history: &History, now: Instant, width: u16, height: u16) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    let drawn = terminal.draw(|frame| screen::draw(frame, history, now));
    let rows = drawn.unwrap().buffer.content.chunks(width.max(1).into());
    rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>())
        .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
        .filter(|row| !row.is_empty())
        .collect()
}

#[test]
fn a_wide_terminal_shows_everything() {
    let start = Instant::now();
    assert_eq!(
        shown(&watched(3, start), start, 100, 24),
        [
            "synrace 0 races, 0 of 1000 flows q quits",
            "LINK STATE SRTT HISTORY QUEUE SHARE WINS DOWN UP TRAFFIC",
            "wan1 up 31.2 ms ▂▂▃▃ - 17% 4 1.0 Mbit/s 8.0 kbit/s ▃▃▃",
            "wan2 up 62.5 ms ▂▃▄▅ - 33% 8 2.0 Mbit/s 8.0 kbit/s ▅▅▅",
            "wan3 up 93.8 ms ▃▄▆▇ - 50% 12 3.0 Mbit/s 8.0 kbit/s ▇▇▇",
            "Latest races ms to answer, * won, - silent",
            "AGE SOURCE DESTINATION wan1 wan2 wan3",
            "3s 198.18.0.11:40000 203.0.113.1:443 123.4 *10.1 refused",
        ]
    );
}

#[test]
fn eight_links_fit_in_80_by_24() {
    let start = Instant::now();
    let lines = shown(&watched(8, start), start, 80, 24);
    let last_link = "wan8 up 250.0 ms ▃▄▆▇ - 22% 8.0 Mbit/s 8.0 kbit/s";
    assert_eq!(lines[9], last_link);
    let race = "3s 203.0.113.1:443 123.4 *10.1 ref. - 123.4 *10.1 ref. -";
    assert_eq!(lines[12], race);
}

#[test]
fn a_small_terminal_keeps_what_matters_most() {
    let start = Instant::now();
    assert_eq!(
        shown(&watched(2, start), start, 30, 4)[1..],
        [
            "LINK STATE SRTT SHARE",
            "wan1 up 31.2 ms 33%",
            "wan2 up 62.5 ms 67%"
        ]
    );
    for history in [watched(0, start), watched(8, start)] {
        for (width, height) in [
            (0, 0),
            (1, 1),
            (1, 40),
            (7, 12),
            (33, 13),
            (57, 2),
            (500, 14),
        ] {
            let lines = shown(&history, start, width, height);
            let has_headline = lines.first().is_some_and(|line| line.starts_with('s'));
            assert_eq!(has_headline, width > 0);
        }
    }
}

#[test]
fn an_agent_that_hangs_goes_and_returns_leaves_a_gap() {
    let start = Instant::now();
    let mut history = watched(1, start);
    assert!(shown(&history, after(start, 10), 80, 24)[0].contains("has not answered for 6 s"));
    history.record(after(start, 11), Err(anyhow!("no agent is running")));
    assert!(shown(&history, start, 80, 24)[0].contains("no agent is running"));

    history.record(after(start, 12), Ok(overview(1, 1)));
    let lines = shown(&history, start, 80, 24);
    assert_eq!(lines[2], "wan1 up 7.8 ms ▃▄▆▇ ▃ - 100% - -");
    assert!(lines[0].contains("0 races"));
}

#[test]
fn names_and_reasons_stay_text() {
    let (mut history, mut overview, now) = (History::default(), overview(1, 1), Instant::now());
    overview.status.links[0].port.interface = "\x1b[2J".into();
    overview.status.links[0].reason = Some("no\ncarrier".into());
    history.record(now, Ok(overview));
    assert_eq!(shown(&history, now, 80, 24)[3], r"\u{1b}[2J: no\ncarrier");
}

#[test]
fn a_bond_fits_in_80_columns_and_sheds_some_below() {
    let (mut history, mut overview, now) = (History::default(), overview(2, 1), Instant::now());
    overview.status.bond = Some(crate::report::bond::tests::bond("wan2"));
    history.record(now, Ok(overview));
    assert_eq!(
        shown(&history, now, 80, 24)[4..10],
        [
            "Bond up, tunnel, htmt, IPv4 only",
            "LINK STATE SRTT WINDOW FREE WEIGHT LOSS RECEIVING SENDING",
            "wan1 up 20.0 ms 84.0 kB 12 124.2 1.5% 27.0 Mbit/s 800.0 kbit/s",
            "wan2 down - 0 B 0 0.0 0.0% 0.0 kbit/s 0.0 kbit/s",
            "wan2: timed out",
            "Drops: 3 queue_full",
        ]
    );
    let narrow = shown(&history, now, 40, 24);
    assert_eq!(narrow[6], "wan1 up 20.0 ms 27.0 Mbit/s");
    assert_eq!(shown(&history, now, 1, 2)[0], "s");
}
