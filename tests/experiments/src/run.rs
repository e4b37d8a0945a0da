//! One run: a fresh lab and agent, one contender, one seed.
//!
//! Each has a process of its own. Building a lab forks, which would stall the emulators of other
//! labs in the same process.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use synrace_lab::addresses::SERVER_ADDRESSES;
use synrace_lab::{Family, Lab, Site, ms};
use synrace_testbed::{CpuMeter, Line, favour_measuring, mean, trace_names};

use super::driver::{self, Driver};
use super::job::Job;
use super::pool::Task;
use super::results::{Outcome, Run};
use super::scenario::Scenario;
use super::{scenarios, traffic};

impl Task for Job {
    type Outcome = Outcome;
    const FLAG: &str = "--job";

    fn load(&self) -> Result<u32> {
        Ok(scenarios::named(&self.scenario)?.load)
    }

    fn label(&self) -> String {
        format!(
            "{:<15} {:<14} seed {}",
            self.scenario, self.contender, self.seed
        )
    }

    fn summary(&self, Outcome { run, transfers }: &Outcome) -> String {
        let seconds = mean(transfers.iter().map(|transfer| transfer.seconds));
        format!("{seconds:.3} s a transfer; {}", run.machine_load())
    }
}

/// Prints an empty line once the lab stands, and the [`Outcome`] as JSON at the end.
pub fn perform(job: &Job) -> Result<()> {
    let scenario = scenarios::named(&job.scenario)?;
    let lab = build_lab(scenario, job.seed);
    let mut agent = lab.start_agent_with_config(&job.contender.config(scenario.links));
    favour_measuring([agent.process_id()]);
    start_server(&lab)?;
    println!();

    lab.emulator.take_lateness();
    let (cpu, began) = (CpuMeter::start()?, Instant::now());
    let driver = Driver::new(&lab, job, scenario);
    (scenario.script)(&driver);
    let lateness = lab.emulator.take_lateness();
    ensure!(agent.is_running(), "the agent ended:\n{}", agent.log());

    let frames = lateness.frames.max(1) as f64;
    let rounded = |value: f64| (value * 100.0).round() / 100.0;
    let run = Run {
        contender: job.contender,
        seed: job.seed,
        traces: trace_names(&job.traces),
        seconds: rounded(began.elapsed().as_secs_f64()),
        cpu_percent: rounded(100.0 * cpu.busy_share()?),
        frames: lateness.frames,
        late_frames_percent: rounded(100.0 * lateness.late_frames as f64 / frames),
        mean_lateness_ms: rounded(1e3 * lateness.total.as_secs_f64() / frames),
        worst_lateness_ms: rounded(1e3 * lateness.worst.as_secs_f64()),
    };
    let transfers = driver.into_transfers();
    println!("{}", serde_json::to_string(&Outcome { run, transfers })?);
    Ok(())
}

fn build_lab(scenario: &Scenario, seed: u64) -> Lab {
    let lab = Site::with_links(scenario.links.iter().map(Line::link))
        .clients(scenario.clients)
        .seed(seed)
        .emulator_tick(ms(1))
        .build();
    for (line, wan) in scenario.links.iter().zip(&lab.wans) {
        line.shape(wan);
    }
    // Every client can have a destination of its own.
    for number in SERVER_ADDRESSES + 1..=scenario.clients {
        lab.server.ip(&format!(
            "address add {} dev lo\n",
            driver::destination(number)
        ));
    }
    // Or one transfer's window and RTT would shape the next, even on another link.
    for host in lab.clients.iter().chain([&lab.server]) {
        host.set_sysctl("net.ipv4.tcp_no_metrics_save", 1);
    }
    lab
}

fn start_server(lab: &Lab) -> Result<()> {
    let mut links = HashMap::new();
    for wan in &lab.wans {
        links.extend(wan.sources(Family::V4).map(|source| (source, wan.number)));
    }
    Ok(traffic::serve(&lab.server, move |source| {
        links.get(&source).copied().unwrap_or(0)
    })?)
}
