//! `cargo xtask vm --deployed` and `--arm64`: prepares a Debian system and the packages, and runs
//! the tests in `tests/tests/deployed`, which boot it.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::{Options, guest, image};
use crate::packages::{self, ARM64_GUEST, DEPLOYED, PACKAGING};
use crate::system::{self, empty_folder, target_folder};
use crate::test::cargo_test;
use crate::{isolation, package, releases};

/// Debian 12's own.
const USUAL_SERIES: &str = "6.1";
const ARM64_TESTS: &str = "arm64::";

pub fn run(options: &Options, yes: bool) -> Result<()> {
    packages::ensure(&[PACKAGING, DEPLOYED].concat(), yes)?;
    let (system, debs) = match options.cross.arm64 {
        true => {
            packages::ensure(ARM64_GUEST, yes)?;
            let debs = target_folder()?.join("vm/debs-arm64");
            empty_folder(&debs)?;
            fs::copy(options.cross.build_package(yes)?, debs.join("current.deb"))?;
            (image::ARM64.make()?, debs)
        }
        false => {
            let debs = target_folder()?.join("vm/debs-amd64");
            empty_folder(&debs)?;
            fs::copy(package::build()?, debs.join("current.deb"))?;
            releases::build()?;
            releases::pack_first(&debs.join("released.deb"))?;
            (image::AMD64.make()?, debs)
        }
    };
    let mut cargo = cargo_test()?;
    cargo.args(["--test", "deployed"]);
    if options.no_run {
        return system::run(cargo.arg("--no-run"));
    }
    let series = options.kernel.as_deref().unwrap_or(USUAL_SERIES);
    let accelerator = if guest::has_kvm() { "kvm" } else { "tcg" };
    let runner = isolation::cargo_runner_setting(&[
        ("SYNRACE_GUEST", &system),
        ("SYNRACE_GUEST_KERNEL", Path::new(series)),
        ("SYNRACE_GUEST_ACCELERATOR", Path::new(accelerator)),
        ("SYNRACE_GUEST_DEBS", &debs),
        // An emulated processor takes many seconds to boot, and to verify the datapath.
        ("SYNRACE_PATIENCE_SECONDS", Path::new("180")),
    ])?;
    // Each guest keeps a core busy.
    let threads = format!("--test-threads={}", std::thread::available_parallelism()?);
    cargo.args(["--config", &runner, "--", &threads]);
    match options.cross.arm64 {
        true => cargo.arg(ARM64_TESTS),
        false => cargo.args(["--skip", ARM64_TESTS]).args(&options.filters),
    };
    system::run(&mut cargo)
}
