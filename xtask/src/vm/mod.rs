//! `cargo xtask vm`: runs tests on Debian's kernels in QEMU, all guests at once.
//! `cargo xtask instructions`: runs one benchmark there.

mod deployed;
mod guest;
mod image;
mod kernel;

use std::panic::resume_unwind;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::Value;

use crate::packages::{BUILD, LAB, TESTS, VM};
use crate::prepare::prepare;
use crate::system::{self, cargo, output, target_folder};
use crate::test::cargo_test;
use crate::{arm64, retries};
use guest::{Clock, TestCommand};
use kernel::Kernel;

/// Each series, and the tests that are about the other one.
const SERIES: [(&str, &str); 2] = [("6.1", "linux_6_12::"), ("6.12", "linux_6_1::")];

/// The benchmarks need Linux 6.6.
const BENCH_SERIES: &str = "6.12";

const SUITES: [&str; 2] = ["packets", "vm"];

/// Only these get a second CPU. An emulated CPU spins while it waits for one that the machine has
/// descheduled, which doubles what the other tests cost.
const PARALLEL_TESTS: &str = "two_cpus::";

#[derive(Args)]
pub struct Options {
    /// Run only the tests whose names contain one of these, and show their output at once
    filters: Vec<String>,
    /// Boot only this kernel
    #[arg(long, value_parser = PossibleValuesParser::new(SERIES.map(|(series, _)| series)))]
    kernel: Option<String>,
    /// Only install the packages, fetch the kernels and build the tests
    #[arg(long)]
    no_run: bool,
    /// Instead, try the package on a whole Debian system, under systemd
    #[arg(long, conflicts_with = "arm64")]
    deployed: bool,
    #[command(flatten)]
    cross: arm64::Options,
}

pub fn run(options: &Options, yes: bool) -> Result<()> {
    prepare_guests(yes)?;
    if options.deployed || options.cross.arm64 {
        return deployed::run(options, yes);
    }
    let wanted = |series| options.kernel.as_deref().is_none_or(|only| only == series);
    let chosen = SERIES.into_iter().filter(|(series, _)| wanted(*series));
    let kernels: Vec<_> = chosen
        .map(|(series, foreign_tests)| Ok((Kernel::newest(series, yes)?, foreign_tests)))
        .collect::<Result<_>>()?;
    let suites = build_suites()?;

    let consoles = Mutex::new(String::new());
    let test = |(kernel, foreign_tests): &(Kernel, &str)| {
        kernel.fetch()?;
        if options.no_run {
            return Ok(());
        }
        let commands = commands(&suites, foreign_tests, &options.filters)?;
        guest::run(kernel, Clock::Real, &commands, |line| {
            let series = kernel.series;
            println!("{series:>4} | {line}");
            *consoles.lock().expect("no guest panics") += &format!("{line} (Linux {series})\n");
        })
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let start = |kernel| scope.spawn(move || test(kernel));
        let guests: Vec<_> = kernels.iter().map(start).collect();
        (guests.into_iter())
            .filter_map(|guest| guest.join().unwrap_or_else(|p| resume_unwind(p)).err())
            .map(|error| format!("{error:#}"))
            .collect()
    });
    if !options.no_run {
        print!("{}", retries::summary(&consoles.into_inner()?));
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

pub fn count_instructions(arguments: &[String], yes: bool) -> Result<()> {
    prepare_guests(yes)?;
    system::run(cargo("build").args(["--release", "--package", "synrace-bench"]))?;
    let kernel = Kernel::newest(BENCH_SERIES, yes)?;
    kernel.fetch()?;
    let command = TestCommand {
        two_cpus: false,
        program: target_folder()?.join("release/synrace-bench"),
        arguments: [&["flowtable".to_owned()], arguments].concat(),
    };
    guest::run(&kernel, Clock::Instructions, &[command], |line| {
        println!("{line}")
    })
}

fn prepare_guests(yes: bool) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guests run this machine's programs on amd64 kernels; use an x86-64 machine"
    );
    prepare(&[BUILD, LAB, TESTS, VM], yes)
}

/// What a guest runs: each suite on one CPU, and then the parallel tests on two.
fn commands(
    suites: &[PathBuf],
    foreign_tests: &str,
    filters: &[String],
) -> Result<Vec<TestCommand>> {
    // One at a time, so that the packet-level tests share one load of the datapath.
    let mut flags = vec!["--test-threads=1", "--color=never", "--skip", foreign_tests];
    flags.extend((!filters.is_empty()).then_some("--nocapture"));
    let (mut commands, mut parallel_commands) = (Vec::new(), Vec::new());
    for suite in suites {
        let command = |two_cpus, selection: Vec<&str>| TestCommand {
            two_cpus,
            program: suite.clone(),
            arguments: (flags.iter().copied().chain(selection))
                .map(String::from)
                .collect(),
        };
        let mut others = vec!["--skip", PARALLEL_TESTS];
        others.extend(filters.iter().map(String::as_str));
        commands.push(command(false, others));

        let listing = output(Command::new(suite).arg("--list").args(filters))?;
        let parallel: Vec<_> = (listing.lines())
            .filter_map(|line| line.strip_suffix(": test"))
            .filter(|name| name.contains(PARALLEL_TESTS))
            .collect();
        if !parallel.is_empty() {
            parallel_commands.push(command(true, parallel));
        }
    }
    commands.append(&mut parallel_commands);
    Ok(commands)
}

fn build_suites() -> Result<Vec<PathBuf>> {
    let messages = output(
        cargo_test()?
            // Emulation magnifies what unoptimised code costs.
            .arg("--config=profile.release.package.synrace-tests.opt-level=1")
            .arg("--no-run")
            .arg("--message-format=json-render-diagnostics")
            .args(SUITES.iter().flat_map(|suite| ["--test", suite])),
    )?;
    let messages: Vec<Value> = serde_json::Deserializer::from_str(&messages)
        .into_iter()
        .collect::<Result<_, _>>()?;
    let executable = |suite: &&str| {
        (messages.iter())
            .filter(|message| message["target"]["name"] == *suite)
            .find_map(|message| message["executable"].as_str().map(PathBuf::from))
            .with_context(|| format!("cargo built no test named {suite}"))
    };
    SUITES.iter().map(executable).collect()
}
