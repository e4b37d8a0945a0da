//! Boots one guest, which runs the tests and powers off. It has no network to the outside, and
//! sees this machine's files read-only under `/host`.

use std::env;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::kernel::Kernel;
use crate::system::{self, busybox, target_folder, unpacked_folder};

const INIT: &str = include_str!("init.sh");
/// What `init.sh` prints last if all went well.
const SUCCESS: &str = "every suite passed";

/// Only a guest that hangs gets this far.
const TIME_LIMIT: &str = "30m";

/// A kernel warning ends the guest, and so fails the run. The second line only saves time:
/// with random addresses, above all, QEMU would translate each program anew at every start.
/// The kernel's check of its timer fails on a busy machine.
const KERNEL_FLAGS: &str = "console=ttyS0 quiet panic=-1 oops=panic panic_on_warn=1 no_timer_check \
    maxcpus=1 norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests";

#[derive(Clone, Copy)]
pub enum Clock {
    Real,
    /// Advances by a nanosecond for each instruction. Such a guest has one CPU.
    Instructions,
}

pub struct TestCommand {
    /// Starts the second CPU, which then stays online.
    pub two_cpus: bool,
    pub program: PathBuf,
    pub arguments: Vec<String>,
}

/// `on_line` gets each line of the guest's console.
pub fn run(
    kernel: &Kernel,
    clock: Clock,
    commands: &[TestCommand],
    on_line: impl Fn(&str),
) -> Result<()> {
    let series = kernel.series;
    let initramfs = pack(&kernel.root(), &job(commands)?)?;
    let mut qemu = (qemu(&kernel.image(), &initramfs, clock).stdin(Stdio::null()))
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    let console = qemu.stdout.take().context("QEMU has no console")?;
    let mut passed = false;
    for line in BufReader::new(console).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_end();
        passed |= line == SUCCESS;
        if !line.is_empty() {
            on_line(line);
        }
    }
    let status = qemu.wait()?;
    ensure!(
        status.success(),
        "QEMU failed with Linux {series}, or ran for over {TIME_LIMIT} ({status})"
    );
    ensure!(passed, "tests failed on Linux {series}");
    Ok(())
}

fn qemu(image: &Path, initramfs: &Path, clock: Clock) -> Command {
    let processor = match clock {
        Clock::Real if has_kvm() => "-smp 2 -accel kvm",
        Clock::Real => "-smp 2 -accel tcg",
        Clock::Instructions => "-smp 1 -accel tcg -icount shift=0",
    };
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", TIME_LIMIT, "qemu-system-x86_64"])
        .args(["-nodefaults", "-no-reboot", "-nic", "none"])
        .args(["-display", "none", "-serial", "stdio"])
        .args(["-m", "2G", "-append", KERNEL_FLAGS])
        .args(processor.split(' '))
        .arg("-virtfs")
        .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
        .arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(initramfs);
    // Two cables with a NIC at each end, all inside the guest: eth0 to eth1, and eth2 to eth3.
    for nic in 0..4 {
        let hub = nic / 2;
        qemu.args(["-netdev", &format!("hubport,id=nic{nic},hubid={hub}")]);
        qemu.args([
            "-device",
            &format!("virtio-net-pci,netdev=nic{nic},romfile="),
        ]);
    }
    qemu
}

/// Some sandboxes have the device without the processor's support behind it.
pub fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    (processor.split_whitespace()).any(|flag| flag == "vmx" || flag == "svm")
        && (File::options().read(true).write(true).open("/dev/kvm")).is_ok()
}

/// The script that tells `init.sh` what to run.
fn job(commands: &[TestCommand]) -> Result<String> {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let in_guest = |path: &Path| quote(&format!("/host{}", path.display()));
    let binary = match env::var_os("SYNRACE_BIN") {
        Some(path) => absolute(path)?,
        None => target_folder()?.join("release/synrace"),
    };
    let mut job = format!(
        "export SYNRACE_BIN={} SYNRACE_UNPACKED={}\n",
        in_guest(&binary),
        in_guest(&unpacked_folder()?),
    );
    for command in commands {
        if command.two_cpus {
            job += "echo 1 >/sys/devices/system/cpu/cpu1/online\n";
        }
        let arguments: Vec<_> = command.arguments.iter().map(|word| quote(word)).collect();
        job += &format!(
            "suite {} {}\n",
            in_guest(&command.program),
            arguments.join(" ")
        );
    }
    Ok(job)
}

fn pack(root: &Path, job: &str) -> Result<PathBuf> {
    fs::copy(busybox()?, root.join("busybox"))?;
    fs::write(root.join("job"), job)?;
    fs::write(root.join("init"), INIT)?;
    fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
    let archive = root.with_extension("cpio");
    system::run(
        Command::new("sh")
            .args(["-c", "find . | ./busybox cpio -o -H newc -R 0:0"])
            .current_dir(root)
            .stdout(File::create(&archive)?),
    )?;
    Ok(archive)
}
