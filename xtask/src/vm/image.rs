//! Has mmdebstrap make a Debian system for a guest, from this machine's own apt sources.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::system::{output, root_prefix, run, search_path, target_folder};

/// The release whose archive has both series of kernels.
const RELEASE: &str = "bookworm";

/// Whatever becomes of the script, the system's files go, and what it has made can be read.
const AS_ROOT: &str = r#"rm -rf --one-file-system root all-modules; sh make.sh "$1"; status=$?
    rm -rf --one-file-system root all-modules; chmod a+r ./*; exit $status"#;

pub struct Image {
    architecture: &'static str,
    script: &'static str,
}

pub const AMD64: Image = Image {
    architecture: "amd64",
    script: include_str!("images/amd64.sh"),
};

pub const ARM64: Image = Image {
    architecture: "arm64",
    script: include_str!("images/arm64.sh"),
};

impl Image {
    /// Returns its folder. What an earlier run has made with the same script is kept.
    pub fn make(&self) -> Result<PathBuf> {
        let folder = target_folder()?.join(format!("vm/debian-{}", self.architecture));
        let made_by = folder.join("made-by.sh");
        if fs::read_to_string(&made_by).is_ok_and(|script| script == self.script) {
            return Ok(folder);
        }
        fs::create_dir_all(&folder)?;
        fs::write(&made_by, "")?;
        fs::write(folder.join("make.sh"), self.script)?;
        fs::write(folder.join("sources.list"), sources()?)?;
        run(Command::new(root_prefix()[0])
            .args(&root_prefix()[1..])
            .arg(format!("PATH={}", search_path()?.display()))
            .args(["sh", "-c", AS_ROOT, "image", RELEASE])
            .current_dir(&folder))
        .context("cannot make the guest's system; run this on Debian 12, after `apt-get update`")?;
        fs::rename(folder.join("make.sh"), made_by)?;
        Ok(folder)
    }
}

fn sources() -> Result<String> {
    let lines = output(
        Command::new("apt-get")
            .args(["indextargets", "--format"])
            .arg("deb $(REPO_URI) $(RELEASE) $(COMPONENT)")
            .args(["Created-By: Packages", "Origin: Debian"]),
    )?;
    let distinct: BTreeSet<_> = lines.lines().map(|line| format!("{line}\n")).collect();
    Ok(distinct.into_iter().collect())
}
