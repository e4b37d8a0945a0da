//! The experiments of 2SYN (Toledo and Keslassy).

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use synrace_lab::emulator::Direction;
use synrace_lab::ms;
use synrace_testbed::Line;

use crate::contender::Contender::{EpsilonGreedy, PlainRace, Random, Thompson, Ucb};
use crate::driver::{Driver, TransferSpec};
use crate::scenario::{BestLink, KB, MB, Scenario};

const FILES: usize = 20;
const PAIRS: u8 = 5;
const PAPER: Scenario = Scenario {
    rivals: &[Random, PlainRace],
    ..Scenario::USUAL
};

/// A path of the paper's testbed, which buffers one RTT.
const fn path(rate: u64, rtt_ms: u64) -> Line {
    Line {
        buffer: ms(rtt_ms),
        ..Line::new(rate, rtt_ms)
    }
}

const LTE: Line = Line {
    up: 6,
    buffer: ms(300),
    jitter: ms(5),
    cellular: true,
    ..Line::new(25, 90)
};
const DSL: Line = Line {
    up: 10,
    ..Line::new(100, 70)
};

pub const PROPAGATION: Scenario = Scenario {
    name: "propagation",
    title: "300 Mbit/s at 120 ms (wan1) against 300 Mbit/s at 80 ms (wan2)",
    links: &[path(300, 120), path(300, 80)],
    script: |driver| driver.download_in_a_row(FILES as u32, MB),
    ..PAPER
};

pub const QUEUEING: Scenario = Scenario {
    name: "queueing",
    title: "Two paths of 60 Mbit/s at 120 ms, with five other flows on wan1",
    links: &[path(60, 120).with_neighbour(), path(60, 120)],
    load: 65,
    script: |driver| {
        driver.congest(1, Direction::Down, 5, 20_000_000);
        // The other flows are past slow start by then.
        driver.wait_until(ms(5000));
        driver.download_in_a_row(FILES as u32, MB);
    },
    ..PAPER
};

pub const DROP: Scenario = Scenario {
    name: "drop",
    title: "20 Mbit/s (wan1) against 60 Mbit/s that drops to 6 (wan2)",
    links: &[path(20, 30), path(60, 20)],
    best_link: BestLink::Changes,
    load: 15,
    script: |driver| {
        in_a_row(driver, Direction::Down, &[3 * MB; FILES], || {
            driver.slow_down(2, 6)
        })
    },
    ..PAPER
};

pub const WEB: Scenario = Scenario {
    name: "web",
    title: "LTE (wan1) against DSL (wan2), with the web-search mix",
    links: &[LTE, DSL],
    script: |driver| in_a_row(driver, Direction::Down, &web_search_sizes(driver), || ()),
    ..PAPER
};

pub const WEB_DROP: Scenario = Scenario {
    name: "web-drop",
    title: "LTE (wan1) against DSL that drops to 5 Mbit/s (wan2), with the web-search mix",
    best_link: BestLink::Changes,
    script: |driver| {
        in_a_row(driver, Direction::Down, &web_search_sizes(driver), || {
            driver.slow_down(2, 5)
        })
    },
    ..WEB
};

pub const CONGESTION_DOWN: Scenario = Scenario {
    name: "congestion-down",
    title: "Downloads over LTE (wan1) against DSL that ten other flows join (wan2)",
    // Half the rates, since the other flows keep the link full in every contender's lab.
    links: &[
        Line { down: 12, ..LTE },
        Line {
            down: 50,
            ..DSL.with_neighbour()
        },
    ],
    best_link: BestLink::Changes,
    load: 50,
    script: |driver| sudden_congestion(driver, Direction::Down, 1500 * KB),
    ..PAPER
};

pub const CONGESTION_UP: Scenario = Scenario {
    name: "congestion-up",
    title: "Uploads over LTE (wan1) against DSL that ten other flows join (wan2)",
    links: &[LTE, DSL.with_neighbour()],
    best_link: BestLink::Changes,
    script: |driver| sudden_congestion(driver, Direction::Up, 500 * KB),
    ..PAPER
};

pub const BANDITS: Scenario = Scenario {
    name: "bandits",
    title: "Five pairs at once, on 20 Mbit/s (wan1) against 30 Mbit/s (wan2)",
    links: &[path(20, 30), path(30, 20)],
    clients: PAIRS,
    rivals: &[EpsilonGreedy, Ucb, Thompson, PlainRace],
    load: 40,
    script: |driver| in_pairs(driver, 50, 400 * KB, || ()),
    ..PAPER
};

pub const BANDITS_DROP: Scenario = Scenario {
    name: "bandits-drop",
    title: "Five pairs at once, on 20 Mbit/s (wan1) against 30 Mbit/s that drops to 10 (wan2)",
    best_link: BestLink::Changes,
    script: |driver| in_pairs(driver, FILES as u32, MB, || driver.slow_down(2, 10)),
    ..BANDITS
};

/// The paper's trouble always begins after 40% of the files.
fn files_before_trouble(files: u32) -> u32 {
    files * 2 / 5
}

fn in_a_row(driver: &Driver, direction: Direction, sizes: &[u64], trouble: impl Fn()) {
    for (round, &bytes) in (1..).zip(sizes) {
        driver.transfer(TransferSpec {
            direction,
            ..TransferSpec::download(round, bytes)
        });
        if round == files_before_trouble(sizes.len() as u32) {
            trouble();
        }
    }
}

fn sudden_congestion(driver: &Driver, direction: Direction, bytes: u64) {
    in_a_row(driver, direction, &[bytes; FILES], || {
        driver.congest(2, direction, 10, 0)
    });
}

fn in_pairs(driver: &Driver, files: u32, bytes: u64, trouble: impl Fn() + Sync) {
    let finished = AtomicU32::new(0);
    let download_all = |pair| {
        for round in 1..=files {
            driver.transfer(TransferSpec {
                client: pair,
                destination: pair,
                ..TransferSpec::download(round, bytes)
            });
            if finished.fetch_add(1, Ordering::Relaxed) + 1
                == files_before_trouble(files * u32::from(PAIRS))
            {
                trouble();
            }
        }
    };
    thread::scope(|scope| {
        for pair in 1..=PAIRS {
            scope.spawn(move || download_all(pair));
        }
    });
}

/// Fifty files in the paper's proportions, spaced evenly on a log scale within each class.
/// Only their order depends on the seed.
fn web_search_sizes(driver: &Driver) -> Vec<u64> {
    let mut sizes = Vec::new();
    for (count, least, most) in [(31, 5 * KB, 100 * KB), (9, 100 * KB, MB), (10, MB, 5 * MB)] {
        let size = |step| {
            least as f64
                * (most as f64 / least as f64).powf((f64::from(step) + 0.5) / f64::from(count))
        };
        sizes.extend((0..count).map(|step| size(step) as u64));
    }
    driver.random().shuffle(&mut sizes);
    sizes
}
