//! Builds the package for arm64 on another kind of machine.

use std::path::{PathBuf, absolute};

use anyhow::{Context, Result};
use clap::Args;

use crate::package;
use crate::packages::{self, ARM64_BUILD};
use crate::system::{cargo, run, target_folder};

const TRIPLE: &str = "aarch64-unknown-linux-gnu";

#[derive(Args)]
#[group(id = "cross")]
pub struct Options {
    /// Use a package that is cross-compiled for arm64
    #[arg(long)]
    pub arm64: bool,
    /// Cross-compile with this compiler, if the usual one lacks the target; it may be older
    #[arg(long, value_name = "FILE", requires = "arm64")]
    rustc: Option<PathBuf>,
}

impl Options {
    /// Call it after the release build, whose binary writes the manuals.
    pub fn build_package(&self, yes: bool) -> Result<PathBuf> {
        packages::ensure(ARM64_BUILD, yes)?;
        // A folder of its own, so that the long build locks nobody out of target/release.
        let target = target_folder()?.join("arm64");
        let mut build = cargo("build");
        build
            .args(["--release", "--package=synrace", "--target", TRIPLE])
            .env("CARGO_TARGET_DIR", &target)
            .env(
                "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER",
                "aarch64-linux-gnu-gcc",
            );
        if let Some(rustc) = &self.rustc {
            build.env("RUSTC", absolute(rustc)?);
            build.arg("--ignore-rust-version");
        }
        run(&mut build).with_context(|| {
            format!(
                "cannot build for arm64; if `core` is missing, run `rustup target add {TRIPLE}`"
            )
        })?;
        package::build_in(&target, Some(TRIPLE))
    }
}
