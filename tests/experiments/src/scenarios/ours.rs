//! Cases in which the first SYN-ACK points at the wrong link, and a check of the lab itself.

use std::thread;

use synrace_lab::emulator::Direction;
use synrace_lab::{Proxy, ms};
use synrace_testbed::Line;

use crate::driver::{Driver, TransferSpec};
use crate::scenario::{Criterion, KB, MB, Scenario};

const FILES: u32 = 20;

pub const THIN_WIDE: Scenario = Scenario {
    name: "thin-wide",
    title: "10 Mbit/s at 10 ms (wan1) against 200 Mbit/s at 25 ms (wan2)",
    links: &[Line::new(10, 10), Line::new(200, 25)],
    also_judged_by: Some(Criterion::LeavingFirstLink),
    load: 30,
    script: |driver| driver.download_in_a_row(FILES, 3 * MB),
    ..Scenario::USUAL
};

pub const LOSSY: Scenario = Scenario {
    name: "lossy",
    title: "50 Mbit/s at 20 ms with 1% loss (wan1) against 50 Mbit/s at 30 ms (wan2)",
    links: &[Line::new(50, 20), Line::new(50, 30)],
    load: 20,
    script: |driver| {
        (driver.lab.wan(1)).change_one_way(Direction::Down, |conditions| conditions.loss = 0.01);
        driver.download_in_a_row(FILES, 2 * MB);
    },
    ..Scenario::USUAL
};

pub const PROXY: Scenario = Scenario {
    name: "proxy",
    title: "A proxy at 10 ms that relays 2 Mbit/s (wan1) against 50 Mbit/s at 40 ms (wan2)",
    links: &[Line::new(50, 10), Line::new(50, 40)],
    script: |driver| {
        let bits_per_second = 2_000_000;
        (driver.lab.wan(1)).set_proxy(Some(Proxy::SlowRelay { bits_per_second }));
        driver.download_in_a_row(FILES, 500 * KB);
    },
    ..Scenario::USUAL
};

pub const BURST: Scenario = Scenario {
    name: "burst",
    title: "50 flows at once, on 50 Mbit/s at 15 ms (wan1) and 100 Mbit/s at 30 ms (wan2)",
    links: &[Line::new(50, 15), Line::new(100, 30)],
    also_judged_by: Some(Criterion::SumOfLinks),
    learning_rounds: 1,
    load: 100,
    script: bursts,
    ..Scenario::USUAL
};

pub const CALIBRATION: Scenario = Scenario {
    name: "calibration",
    title: "The lab itself: 20 Mbit/s at 40 ms (wan1) and 200 Mbit/s at 25 ms (wan2)",
    links: &[Line::new(20, 40), Line::new(200, 25)],
    also_judged_by: Some(Criterion::Fidelity),
    learning_rounds: 1,
    load: 70,
    script: |driver| driver.download_in_a_row(4, 20 * MB),
    ..Scenario::USUAL
};

fn bursts(driver: &Driver) {
    for round in 1..=4 {
        thread::scope(|scope| {
            for _ in 0..50 {
                scope.spawn(|| driver.transfer(TransferSpec::download(round, 1500 * KB)));
            }
        });
        thread::sleep(ms(1000));
    }
}
