//! The folders that hold synrace's state, and the locks that keep it to one agent.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

#[derive(Clone, clap::Args)]
pub struct Folders {
    /// Where maps and hooks are pinned; it must be on a BPF filesystem
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(default_value = "/sys/fs/bpf/synrace")]
    pub pin_dir: PathBuf,
    /// Where the control socket is
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(default_value = "/run/synrace")]
    run_dir: PathBuf,
    /// Where the quotas' counts and what adaptive has learned are kept across reboots
    #[arg(long, global = true, value_name = "DIR")]
    #[arg(default_value = "/var/lib/synrace")]
    state_dir: PathBuf,
}

/// Holds the locks. When dropped, it removes the folders if they are empty.
pub struct Claim(Vec<(PathBuf, File)>);

impl Folders {
    pub fn socket(&self) -> PathBuf {
        self.run_dir.join("control.sock")
    }

    pub fn saved_sysctls(&self) -> PathBuf {
        self.run_dir.join("sysctls.json")
    }

    pub fn hub_sysctls(&self) -> PathBuf {
        self.run_dir.join("hub-sysctls.json")
    }

    pub fn quota_file(&self) -> PathBuf {
        self.state_dir.join("quotas.json")
    }

    pub fn memory_file(&self) -> PathBuf {
        self.state_dir.join("learned.json")
    }

    pub fn hooks(&self) -> PathBuf {
        self.pin_dir.join("hooks")
    }

    pub fn claim(&self) -> Result<Claim> {
        self.claim_run_dir()?.and(&self.pin_dir)
    }

    pub fn claim_run_dir(&self) -> Result<Claim> {
        Claim(Vec::new()).and(&self.run_dir)
    }

    pub fn claim_existing(&self) -> Result<Claim> {
        let mut claim = Claim(Vec::new());
        for folder in [&self.run_dir, &self.pin_dir] {
            if folder.exists() {
                claim.lock(folder)?;
            }
        }
        Ok(claim)
    }
}

impl Claim {
    fn and(mut self, folder: &Path) -> Result<Self> {
        (DirBuilder::new().recursive(true).mode(0o700).create(folder))
            .with_context(|| format!("cannot create {}", folder.display()))?;
        self.lock(folder)?;
        Ok(self)
    }

    fn lock(&mut self, folder: &Path) -> Result<()> {
        let cannot = || format!("cannot lock {}", folder.display());
        let file = File::open(folder).with_context(cannot)?;
        match file.try_lock() {
            Ok(()) => self.0.push((folder.to_owned(), file)),
            Err(TryLockError::WouldBlock) => bail!(
                "another synrace agent is already running with {}; stop that one first",
                folder.display()
            ),
            Err(TryLockError::Error(error)) => return Err(error).with_context(cannot),
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        for (folder, _lock) in &self.0 {
            // This fails while the folder holds anything, which is the test that we want.
            let _ = fs::remove_dir(folder);
        }
    }
}
