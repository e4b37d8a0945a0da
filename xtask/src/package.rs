//! Has cargo-deb build the .deb that `agent/Cargo.toml` describes.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::system::{cargo, empty_folder, output, run, target_folder, workspace};

const CARGO_DEB: &str = "cargo-deb@3.8.0";

/// Packs the release binary, and returns the package's path. `synrace.deb` beside it leads to it too.
pub fn build() -> Result<PathBuf> {
    let target = target_folder()?;
    let folder = target.join("debian");
    empty_folder(&folder)?;
    let share = folder.join("share");
    let synrace = target.join("release/synrace");
    run(Command::new(synrace).arg("manuals").arg(&share))?;
    run(Command::new("gzip").arg("-9nr").arg(share.join("man")))?;

    let package = PathBuf::from(output(
        Command::new(install_cargo_deb()?)
            .current_dir(workspace())
            .args(["--package=synrace", "--locked", "--no-build"])
            .args(["--no-strip", "--fast"]),
    )?);
    symlink(package.strip_prefix(&folder)?, folder.join("synrace.deb"))?;
    Ok(package)
}

/// Debian 12 does not offer it. It leaves compression to `xz`, so it need not be optimised.
fn install_cargo_deb() -> Result<PathBuf> {
    let root = target_folder()?.join(CARGO_DEB);
    let program = root.join("bin/cargo-deb");
    if !program.exists() {
        run(cargo("install")
            .args([CARGO_DEB, "--debug", "--no-default-features"])
            .args(["--config=profile.dev.debug=false", "--root"])
            .arg(root))?;
    }
    Ok(program)
}
