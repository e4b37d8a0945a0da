//! Builds each release in `tests/releases.txt` from this repository's history, as
//! `target/releases/COMMIT/synrace`, for the tests that compare the current build with it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::system::{
    cargo, empty_folder, output, run, target_folder, workspace, workspace_members,
};

const RELEASES: &str = include_str!("../../tests/releases.txt");

/// Call it after the current release build, whose dependencies it borrows.
pub fn build() -> Result<()> {
    for line in RELEASES.lines() {
        let (version, commit) = (line.split_once(' '))
            .context("each line of tests/releases.txt is a version and a commit")?;
        let folder = target_folder()?.join("releases").join(commit);
        if !folder.join("synrace").exists() {
            build_one(commit, &folder)
                .with_context(|| format!("cannot build release {version}"))?;
        }
    }
    Ok(())
}

/// Packs the first release's binary with its own control file, scripts and units. Call it after [`build`].
pub fn pack_first(deb: &Path) -> Result<()> {
    let first = RELEASES
        .lines()
        .next()
        .and_then(|line| line.split_once(' '));
    let (version, commit) = first.context("tests/releases.txt names no release")?;
    let folder = target_folder()?.join("releases").join(commit);
    let root = folder.join("package");
    empty_folder(&root)?;
    for part in [
        "DEBIAN",
        "etc/synrace",
        "usr/sbin",
        "usr/lib/systemd/system",
    ] {
        fs::create_dir_all(root.join(part))?;
    }
    let show = |path: &str| {
        let object = format!("{commit}:packaging/{path}");
        output(
            Command::new("git")
                .current_dir(workspace())
                .args(["show", &object]),
        )
        .map(|text| text + "\n")
    };
    let control = (show("debian/control")?.replace("@VERSION@", version))
        .replace("@ARCHITECTURE@", "amd64")
        .replace("@SIZE@", "0")
        .replace("@DEPENDS@", "libc6");
    fs::write(root.join("DEBIAN/control"), control)?;
    for script in ["postinst", "prerm", "postrm"] {
        fs::write(
            root.join("DEBIAN").join(script),
            show(&format!("debian/{script}"))?,
        )?;
    }
    for unit in ["synrace.service", "synrace-hub.service"] {
        fs::write(root.join("usr/lib/systemd/system").join(unit), show(unit)?)?;
    }
    fs::copy(folder.join("synrace"), root.join("usr/sbin/synrace"))?;
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;
    run(Command::new("chmod")
        .args(["-R", "755"])
        .arg(root.join("DEBIAN")))?;
    run(Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Znone", "--build"])
        .args([&root, deb]))?;
    Ok(fs::remove_dir_all(root)?)
}

fn build_one(commit: &str, folder: &Path) -> Result<()> {
    let source = folder.join("source");
    empty_folder(&source)?;
    let target = source.join("target");
    fs::create_dir(&target)?;
    let archive = source.join("source.tar");
    run(Command::new("git")
        .current_dir(workspace())
        .args(["archive", commit, "--output"])
        .arg(&archive))
    .context(
        "it comes from git's history; use a clone, after `git fetch --unshallow` if shallow",
    )?;
    run(Command::new("tar")
        .current_dir(&source)
        .arg("-xf")
        .arg(archive))?;

    // Cargo cannot tell the release's crates from the current ones of the same names. So it gets a
    // copy of the current build, from which those are cleaned out.
    run(Command::new("cp")
        .current_dir(target_folder()?)
        .args(["-a", "release", "CACHEDIR.TAG"])
        .arg(&target))?;
    let old_cargo = |subcommand| {
        let mut cargo = cargo(subcommand);
        cargo.current_dir(&source);
        cargo.env("CARGO_TARGET_DIR", &target);
        cargo.env("CARGO_BUILD_BUILD_DIR", &target);
        cargo
    };
    run(old_cargo("clean").args(["--release", "--workspace"]))?;

    // Optimising its own crates would take several times as long, and no test measures it.
    let unoptimised = |name| format!("--config=profile.release.package.{name}.opt-level=0");
    let members = workspace_members(old_cargo("metadata"))?;
    run(old_cargo("build")
        .args(["--release", "--package", "synrace"])
        .args(members.iter().map(unoptimised)))?;
    fs::rename(target.join("release/synrace"), folder.join("synrace"))?;
    Ok(fs::remove_dir_all(source)?)
}
