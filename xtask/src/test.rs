//! `cargo xtask test`: builds and runs the unit, packet-level and end-to-end tests.

use std::fs;
use std::panic::resume_unwind;
use std::process::Command;
use std::thread;

use anyhow::Result;
use clap::Args;

use crate::packages::{BUILD, COMPANIONS, LAB, OPERATION, PACKAGING, TESTS, UDP_PEERS};
use crate::prepare::prepare;
use crate::system::{self, cargo, target_folder, workspace_members};
use crate::{isolation, package, releases, retries};

/// The bond's tests simulate many minutes of traffic, and the lab carries every emulated frame.
const BUSY_CRATES: [&str; 2] = ["synrace-bond", "synrace-lab"];

#[derive(Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Only install the packages and build the tests
    #[arg(long)]
    no_run: bool,
    /// Passed to each test binary, such as --nocapture
    #[arg(last = true)]
    harness_arguments: Vec<String>,
}

pub fn run(options: &Options, yes: bool) -> Result<()> {
    prepare(
        &[
            BUILD, LAB, TESTS, PACKAGING, OPERATION, UDP_PEERS, COMPANIONS,
        ],
        yes,
    )?;
    // Side by side, since each keeps only one core busy for much of its time.
    thread::scope(|scope| {
        let package = scope.spawn(package::build);
        releases::build()?;
        package.join().unwrap_or_else(|panic| resume_unwind(panic))
    })?;
    let mut cargo = cargo_test()?;
    // No comment holds an example, and rustdoc would take a while to find that out.
    cargo.arg("--tests");
    if options.no_run {
        return system::run(cargo.arg("--no-run"));
    }
    // It is made here, so that it belongs to the user although root writes to it.
    let log = target_folder()?.join(format!("retries-{}.log", std::process::id()));
    fs::write(&log, "")?;
    let runner = isolation::cargo_runner_setting(&[("SYNRACE_RETRY_LOG", &log)])?;
    let outcome = system::run(
        (cargo.args(["--config", &runner, "--no-fail-fast", "--"]))
            .args(&options.filter)
            .args(&options.harness_arguments),
    );
    print!("{}", retries::summary(&fs::read_to_string(&log)?));
    fs::remove_file(log)?;
    outcome
}

/// Builds tests on the release binary's dependencies, which are therefore compiled only once.
/// Our own crates are built as for debugging, with their assertions and overflow checks.
pub fn cargo_test() -> Result<Command> {
    let members = workspace_members(cargo("metadata"))?;
    let mut cargo = cargo("test");
    // The experiments have no tests, and ask for features of serde that would rebuild much.
    cargo.args(["--release", "--workspace", "--exclude=synrace-experiments"]);
    for name in members.iter().map(String::as_str) {
        let opt_level = format!("opt-level={}", u8::from(BUSY_CRATES.contains(&name)));
        let checks = ["debug-assertions=true", "overflow-checks=true"];
        for setting in [&opt_level, "incremental=true"].into_iter().chain(checks) {
            cargo.arg(format!("--config=profile.release.package.{name}.{setting}"));
        }
    }
    Ok(cargo)
}
