//! An office: many hosts fetch files of all sizes at random times, and fill about half of the links.

use std::thread;
use std::time::Duration;

use synrace_testbed::Line;

use crate::contender::Contender::Weighted;
use crate::driver::{Driver, TransferSpec};
use crate::scenario::{Criterion, KB, MB, Scenario};

const HOSTS: u8 = 20;
const SERVERS: u8 = 10;
const FILES: u32 = 600;
const FILES_IN_A_ROUND: u32 = 20;
const SIZES: [f64; 2] = [(10 * KB) as f64, (3 * MB) as f64];
const LOAD: f64 = 0.5;

const OFFICE: Scenario = Scenario {
    clients: HOSTS,
    rivals: &[Weighted],
    also_judged_by: Some(Criterion::SmallFiles),
    load: 50,
    script,
    ..Scenario::USUAL
};

pub const RATE: Scenario = Scenario {
    name: "office-rate",
    title: "An office on 20 Mbit/s (wan1) and 80 Mbit/s (wan2), both at 30 ms",
    links: &[Line::new(20, 30), Line::new(80, 30)],
    ..OFFICE
};

pub const RTT: Scenario = Scenario {
    name: "office-rtt",
    title: "An office on 50 Mbit/s at 15 ms (wan1) and 50 Mbit/s at 50 ms (wan2)",
    links: &[Line::new(50, 15), Line::new(50, 50)],
    ..OFFICE
};

pub const BOTH: Scenario = Scenario {
    name: "office-both",
    title: "An office on 20 Mbit/s at 15 ms (wan1) and 80 Mbit/s at 40 ms (wan2)",
    links: &[Line::new(20, 15), Line::new(80, 40)],
    ..OFFICE
};

pub const BACKUP: Scenario = Scenario {
    name: "office-backup",
    title: "An office on 80 Mbit/s at 15 ms (wan1) and 20 Mbit/s at 50 ms (wan2)",
    links: &[Line::new(80, 15), Line::new(20, 50)],
    ..OFFICE
};

/// Sizes are log-uniform, and have nothing to do with the host or the server.
fn script(driver: &Driver) {
    let ([least, most], mut random) = (SIZES, driver.random());
    let mean_bits = 8.0 * (most - least) / (most / least).ln();
    let sum: f64 = driver.scenario.links.iter().map(Line::goodput).sum();
    let mut start = Duration::ZERO;
    thread::scope(|scope| {
        for file in 0..FILES {
            start += Duration::from_secs_f64(-(1.0 - random.f64()).ln() * mean_bits / (sum * LOAD));
            let bytes = least * (most / least).powf(random.f64());
            let spec = TransferSpec {
                client: random.u8(1..=HOSTS),
                destination: random.u8(1..=SERVERS),
                ..TransferSpec::download(file / FILES_IN_A_ROUND + 1, bytes as u64)
            };
            driver.wait_until(start);
            scope.spawn(move || driver.transfer(spec));
        }
    });
}
