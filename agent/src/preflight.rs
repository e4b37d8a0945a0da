//! What the machine must offer. Each refusal names its cure.

use std::fs;
use std::path::{self, Path};

use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use synrace_linux::cure::OrCure;

/// Enough for two datapaths, as in a resize, with both sockets full of clients.
const DESCRIPTORS: libc::rlim_t = 512;

const CAP_NET_ADMIN: u32 = 12;
const CAP_NET_RAW: u32 = 13;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

/// Libraries take a probe that fails for want of a descriptor as a feature that the kernel lacks.
pub fn reserve_descriptors() -> Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(
        hard >= DESCRIPTORS,
        "synrace may open only {hard} file descriptors, and needs {DESCRIPTORS}; raise its limit \
         with LimitNOFILE or `ulimit -n`"
    );
    if soft < DESCRIPTORS {
        setrlimit(Resource::RLIMIT_NOFILE, DESCRIPTORS, hard)?;
    }
    Ok(())
}

/// Returns a test of whether this process has a capability.
fn capabilities() -> Result<impl Fn(u32) -> bool> {
    let status = fs::read_to_string("/proc/self/status")
        .or_cure("cannot read /proc", &[(&[libc::ENOENT], "mount it")])?;
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .unwrap_or(0);
    Ok(move |capability: u32| effective >> capability & 1 == 1)
}

pub fn require_network_privileges() -> Result<()> {
    ensure!(
        capabilities()?(CAP_NET_ADMIN),
        "this needs privileges; run it as root (with sudo), or grant CAP_NET_ADMIN"
    );
    Ok(())
}

pub fn require_privileges() -> Result<()> {
    let has = capabilities()?;
    ensure!(
        has(CAP_NET_ADMIN)
            && has(CAP_NET_RAW)
            && (has(CAP_SYS_ADMIN) || has(CAP_BPF) && has(CAP_PERFMON)),
        "this needs privileges; run it as root (with sudo), or grant CAP_NET_ADMIN, CAP_NET_RAW, \
         CAP_BPF and CAP_PERFMON"
    );
    Ok(())
}

pub fn require_bpffs(pin_dir: &Path) -> Result<()> {
    let pin_dir = path::absolute(pin_dir)?;
    let filesystem = pin_dir.ancestors().find_map(|folder| statfs(folder).ok());
    ensure!(
        filesystem.is_some_and(|filesystem| filesystem.filesystem_type() == BPF_FS_MAGIC),
        "{} is not on a BPF filesystem (bpffs); run `mount -t bpf bpf /sys/fs/bpf`, or point \
         --pin-dir into one",
        pin_dir.display()
    );
    Ok(())
}
