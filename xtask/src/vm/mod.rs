//! `cargo xtask vm`: runs tests on Debian's kernels in QEMU, all guests at once.

mod guest;
mod kernel;

use std::panic::resume_unwind;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::Value;

use crate::system::{cargo, output};
use crate::{packages, prepare};
use kernel::Kernel;

/// Each series, and the tests that are about the other one.
const SERIES: [(&str, &str); 2] = [("6.1", "linux_6_12::"), ("6.12", "linux_6_1::")];

const SUITES: [&str; 2] = ["packets", "vm"];

#[derive(Args)]
pub struct Options {
    /// Run only the tests whose names contain one of these, and show their output at once
    filters: Vec<String>,
    /// Boot only this kernel
    #[arg(long, value_parser = PossibleValuesParser::new(SERIES.map(|(series, _)| series)))]
    kernel: Option<String>,
    /// Only fetch the kernels and build the tests
    #[arg(long)]
    no_run: bool,
}

pub fn run(options: &Options, yes: bool) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guests run this machine's programs on amd64 kernels; use an x86-64 machine"
    );
    prepare(&[packages::BUILD, packages::LAB, packages::TESTS], yes)?;
    if !options.no_run {
        packages::ensure(packages::VM, yes)?;
    }
    let wanted = |series| options.kernel.as_deref().is_none_or(|only| only == series);
    let chosen = SERIES.into_iter().filter(|(series, _)| wanted(*series));
    let kernels: Vec<_> = chosen
        .map(|(series, foreign_tests)| Ok((Kernel::newest(series, yes)?, foreign_tests)))
        .collect::<Result<_>>()?;
    let suites = build_suites()?;

    let test = |(kernel, foreign_tests): &(Kernel, &str)| {
        // One at a time, so that the packet-level tests share one load of the datapath.
        let mut arguments = vec!["--test-threads=1", "--color=never", "--skip", foreign_tests];
        arguments.extend(options.filters.iter().map(String::as_str));
        if !options.filters.is_empty() {
            arguments.push("--nocapture");
        }
        kernel.fetch()?;
        if options.no_run {
            return Ok(());
        }
        guest::run(kernel, &suites, &arguments)
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let start = |kernel| scope.spawn(move || test(kernel));
        let guests: Vec<_> = kernels.iter().map(start).collect();
        (guests.into_iter())
            .filter_map(|guest| guest.join().unwrap_or_else(|p| resume_unwind(p)).err())
            .map(|error| format!("{error:#}"))
            .collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

fn build_suites() -> Result<Vec<PathBuf>> {
    // Emulation magnifies what unoptimised code costs, so the busiest crates are built again.
    let optimise = |name| format!("--config=profile.test.package.{name}.opt-level=2");
    // The whole workspace, for the same features, and so the same dependencies, as `xtask test`.
    let messages = output(
        cargo("test")
            .args(["--workspace", "--no-run"])
            .args(["synrace-tests", "synrace-lab", "etherparse"].map(optimise))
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
