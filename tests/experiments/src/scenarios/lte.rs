//! Two cellular links whose capacity follows traces, recorded or generated.

use synrace_lab::ms;
use synrace_testbed::{Line, Recording, follow_traces};

use crate::driver::{Driver, TransferSpec};
use crate::scenario::{BestLink, KB, Scenario};

const ROUNDS: u32 = 32;
const ROUND_MS: u64 = 1500;

/// The traces replace the rate, which only sizes the buffer.
const fn cellular(rtt_ms: u64) -> Line {
    Line {
        buffer: ms(300),
        cellular: true,
        ..Line::new(5, rtt_ms)
    }
}

pub const TRACES: Scenario = Scenario {
    name: "traces",
    title: "Two LTE links that follow capacity traces, at 50 ms (wan1) and 60 ms (wan2)",
    links: &[cellular(50), cellular(60)],
    best_link: BestLink::Changes,
    load: 5,
    takes_traces: true,
    script,
    ..Scenario::USUAL
};

fn script(driver: &Driver) {
    let stretch = ms(ROUND_MS) * ROUNDS;
    follow_traces(
        driver.lab,
        &driver.job.traces,
        driver.job.seed,
        stretch,
        Recording::generate,
    );
    // By the clock, so that every contender meets the same moments of the traces.
    std::thread::scope(|scope| {
        for round in 1..=ROUNDS {
            driver.wait_until(ms(ROUND_MS) * round);
            scope.spawn(move || driver.transfer(TransferSpec::download(round, 300 * KB)));
        }
    });
}
