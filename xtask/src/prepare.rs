//! The first step of every task.

use anyhow::Result;

use crate::packages::{self, Need};
use crate::system::{cargo, run};

/// Installs `needs`, and builds the release binary that the lab runs.
pub fn prepare(needs: &[&[Need]], yes: bool) -> Result<()> {
    packages::ensure(&needs.concat(), yes)?;
    run(cargo("build").args(["--release", "--package", "synrace"]))
}
