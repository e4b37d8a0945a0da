//! Where things are, and how to run them.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Found from this program's own place, so that `CARGO_TARGET_DIR` is honoured.
pub fn target_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(program
        .ancestors()
        .nth(2)
        .context("xtask is not in a target folder")?
        .to_owned())
}

/// Holds packages that are unpacked rather than installed.
pub fn unpacked_folder() -> Result<PathBuf> {
    Ok(target_folder()?.join("unpacked"))
}

/// Statically linked, so that a guest can run it before it has any library.
pub fn busybox() -> Result<PathBuf> {
    Ok(unpacked_folder()?.join("bin/busybox"))
}

/// The user's `PATH`, plus the places where the lab's tools are but a user does not look.
pub fn search_path() -> Result<OsString> {
    // Ubuntu's bpftool on the PATH is a wrapper that insists on the running kernel's build.
    let kernel_tools = fs::read_dir("/usr/lib/linux-tools")
        .into_iter()
        .flatten()
        .flatten();
    let mut folders: Vec<_> = kernel_tools.map(|entry| entry.path()).collect();
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    folders.extend([
        "/usr/sbin".into(),
        "/sbin".into(),
        unpacked_folder()?.join("bin"),
        unpacked_folder()?.join("usr/bin"),
        unpacked_folder()?.join("usr/sbin"),
    ]);
    Ok(env::join_paths(folders)?)
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// The start of a command line that runs as root; `NAME=value` words may follow it.
pub fn root_prefix() -> &'static [&'static str] {
    if is_root() {
        &["env"]
    } else {
        &["sudo", "env"]
    }
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command
        .status()
        .with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

/// Like [`run`], and returns what the command printed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = (command.stderr(Stdio::inherit()).output())
        .with_context(|| format!("cannot start {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed ({})",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo
        .current_dir(workspace())
        .args([subcommand, "--locked"]);
    // `cargo run` has set these for xtask itself. ring's build script watches them, so ring and all
    // above it would be built again after every cargo command that is not ours.
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The names of the packages in the workspace that `metadata`, a `cargo metadata` command, runs in.
pub fn workspace_members(mut metadata: Command) -> Result<Vec<String>> {
    let listing = output(metadata.args(["--no-deps", "--format-version=1"]))?;
    let listing: Value = serde_json::from_str(&listing)?;
    Ok((listing["packages"].as_array().into_iter().flatten())
        .filter_map(|package| Some(package["name"].as_str()?.to_owned()))
        .collect())
}

/// Creates the folder, or clears it of what an earlier run left.
pub fn empty_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}
