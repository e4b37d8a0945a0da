//! `cargo xtask`: installs what is missing, builds as the user, and runs the lab as root.

mod arm64;
mod fuzz;
mod isolation;
mod licences;
mod package;
mod packages;
mod prepare;
mod releases;
mod retries;
mod system;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use prepare::prepare;
use system::{cargo, run};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Runs synrace in its network lab")]
struct Arguments {
    #[command(subcommand)]
    task: Task,
    /// Install missing system packages without asking
    #[arg(long, short, global = true)]
    yes: bool,
}

#[derive(Subcommand)]
enum Task {
    /// Show races being won as a link is congested and then cut
    Demo,
    /// Measure speed and capacity beside nftables masquerade and a bare XDP redirect
    #[command(disable_help_flag = true)]
    Bench {
        /// Rows and flags; --help lists them
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Compare ways to choose a link in the papers' scenarios and ours, and write CSV and plots
    #[command(disable_help_flag = true)]
    Experiment {
        /// Scenarios and flags; --help lists them
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Fuzz the datapath's parsers and the nftables decoder
    Fuzz(fuzz::Options),
    /// Count the instructions that synrace, masquerade and an nftables flowtable take, in QEMU
    Instructions {
        /// Flags of `bench`, such as --contenders xdp
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Build the .deb, in target/debian/
    Package(arm64::Options),
    /// Run the unit, packet-level and end-to-end tests
    Test(test::Options),
    /// Run the packet-level tests and real races on Debian's 6.1 and 6.12 kernels in QEMU
    Vm(vm::Options),
}

fn main() -> ExitCode {
    let Arguments { task, yes } = Arguments::parse();
    match perform(task, yes) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task, yes: bool) -> Result<()> {
    match task {
        Task::Demo => {
            prepare(&[packages::BUILD, packages::LAB], yes)?;
            run_in_lab("synrace-lab", &[])
        }
        Task::Bench { arguments } => {
            use packages::{BUILD, LAB, RIVALS, TESTS, UDP_PEERS};
            prepare(&[BUILD, LAB, TESTS, RIVALS, UDP_PEERS], yes)?;
            run_in_lab("synrace-bench", &arguments)
        }
        Task::Experiment { arguments } => {
            prepare(&[packages::BUILD, packages::LAB], yes)?;
            run_in_lab("synrace-experiments", &arguments)
        }
        Task::Fuzz(options) => fuzz::run(&options, yes),
        Task::Instructions { arguments } => vm::count_instructions(&arguments, yes),
        Task::Package(cross) => {
            prepare(&[packages::BUILD, packages::PACKAGING], yes)?;
            let package = match cross.arm64 {
                true => cross.build_package(yes)?,
                false => package::build()?,
            };
            println!("{}", package.display());
            Ok(())
        }
        Task::Test(options) => test::run(&options, yes),
        Task::Vm(options) => vm::run(&options, yes),
    }
}

/// Builds and runs the one binary of `package`.
fn run_in_lab(package: &str, arguments: &[String]) -> Result<()> {
    let selection = ["--release", "--package", package];
    // In two steps, to show the build's progress but not the runner's long command line.
    run(cargo("build").args(selection))?;
    run(cargo("run")
        .args(["--config", &isolation::cargo_runner_setting(&[])?])
        .args(selection)
        .args(["--quiet", "--"])
        .args(arguments))
}
