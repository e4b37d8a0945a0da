//! Finds and installs the Debian or Ubuntu packages that a task needs.

use std::fs;
use std::io::{IsTerminal, stdin};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::system::{is_root, root_prefix, run, search_path, unpacked_folder};

#[derive(Clone, Copy)]
pub struct Need {
    /// A file that exists, or a command line that succeeds, once the need is met.
    /// A relative path is among the unpacked packages.
    proof: &'static str,
    /// The first of these that the distribution offers meets it.
    packages: &'static [&'static str],
}

const fn need(proof: &'static str, packages: &'static [&'static str]) -> Need {
    Need { proof, packages }
}

pub const BUILD: &[Need] = &[
    need("clang --version", &["clang"]),
    need("/usr/include/bpf/bpf_helpers.h", &["libbpf-dev"]),
    need("/usr/include/linux/bpf.h", &["linux-libc-dev"]),
];

pub const LAB: &[Need] = &[
    need("ip -Version", &["iproute2"]),
    need("nft --version", &["nftables"]),
    // nft looks up the names of protocols there.
    need("/etc/protocols", &["netbase"]),
    need("curl --version", &["curl"]),
];

pub const TESTS: &[Need] = &[
    need("/usr/include/libelf.h", &["libelf-dev"]),
    need("/usr/include/zlib.h", &["zlib1g-dev"]),
    need("pkg-config --version", &["pkg-config"]),
    need("make --version", &["make"]),
    need("bpftool version", &["bpftool", "linux-tools-generic"]),
    need("busybox true", &["busybox-static"]),
    need("conntrack --version", &["conntrack"]),
    need("ethtool --version", &["ethtool"]),
    need("iperf3 --version", &["iperf3"]),
    need("ping -V", &["iputils-ping"]),
    need("promtool --version", &["promtool", "prometheus"]),
    need("strace -V", &["strace"]),
];

/// A resolver, two QUIC servers, and their clients.
pub const UDP_PEERS: &[Need] = &[
    need("dig -v", &["bind9-dnsutils"]),
    need("unbound -V", &["unbound"]),
    need("caddy version", &["caddy"]),
    need("gtlsclient --help", &["ngtcp2-client"]),
    need("gtlsserver --help", &["ngtcp2-server"]),
    need("openssl version", &["openssl"]),
];

/// What the guides, the flow log and the status page are tried with, and what checks the page's code.
pub const COMPANIONS: &[Need] = &[
    need("chromedriver --version", &["chromium-driver"]),
    need("dnsmasq --version", &["dnsmasq-base"]),
    need("logrotate --version", &["logrotate"]),
    need("usr/sbin/miniupnpd", &["miniupnpd-nftables"]),
    need("usr/bin/upnpc", &["miniupnpc"]),
    need("usr/bin/nfcapd", &["nfdump"]),
    need("npx --version", &["npm"]),
];

/// libFuzzer with the sanitizers, and what puts names to their addresses.
pub const FUZZING: &[Need] = &[
    need("dpkg -L libclang-rt-dev", &["libclang-rt-dev"]),
    need("llvm-symbolizer --version", &["llvm"]),
];

/// What the bond's speed is compared with.
pub const RIVALS: &[Need] = &[
    need("wireguard-go --version", &["wireguard-go"]),
    need("wg --version", &["wireguard-tools"]),
];

pub const PACKAGING: &[Need] = &[need("dpkg-shlibdeps --version", &["dpkg-dev"])];

pub const ARM64_BUILD: &[Need] = &[
    need(
        "aarch64-linux-gnu-gcc --version",
        &["gcc-aarch64-linux-gnu"],
    ),
    need(
        "/usr/aarch64-linux-gnu/include/stdint.h",
        &["libc6-dev-arm64-cross"],
    ),
];

/// For trying `check`, the package and its scripts, the dashboard, and a redundant pair.
pub const OPERATION: &[Need] = &[
    need("iptables-nft --version", &["iptables"]),
    need("keepalived --version", &["keepalived"]),
    need("lintian --version", &["lintian"]),
    need("prometheus --version", &["prometheus"]),
    need("shellcheck --version", &["shellcheck"]),
    need("systemd-analyze --version", &["systemd"]),
];

pub const VM: &[Need] = &[
    need("qemu-system-x86_64 --version", &["qemu-system-x86"]),
    need("bin/busybox", &["busybox-static"]),
    need("usr/sbin/pppd", &["ppp"]),
    need("usr/sbin/pppoe-server", &["pppoe"]),
    need("usr/bin/wg", &["wireguard-tools"]),
];

/// For making a whole Debian system, and serving it as its providers would.
pub const DEPLOYED: &[Need] = &[
    need("mmdebstrap --version", &["mmdebstrap"]),
    need("mke2fs -V", &["e2fsprogs"]),
    need("dnsmasq --version", &["dnsmasq-base"]),
];

pub const ARM64_GUEST: &[Need] = &[need("qemu-system-aarch64 --version", &["qemu-system-arm"])];

/// Installing these would add a service or replace a part of the system, so they are unpacked
/// into `target/` instead.
const UNPACK_ONLY: [&str; 13] = [
    "logrotate",
    "miniupnpc",
    "miniupnpd-nftables",
    "nfdump",
    "caddy",
    "ngtcp2-server",
    "unbound",
    "keepalived",
    "prometheus",
    "busybox-static",
    "ppp",
    "pppoe",
    "wireguard-tools",
];

pub fn ensure(needs: &[Need], yes: bool) -> Result<()> {
    let missing: Vec<_> = needs.iter().filter(|need| !need.is_met()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing
        .iter()
        .map(|need| need.packages[0])
        .collect::<Vec<_>>()
        .join(", ");
    ensure!(
        Path::new("/usr/bin/apt-get").exists(),
        "install your system's packages for {names}, then try again"
    );
    ensure!(
        yes || is_root() || user_agrees(&names)?,
        "these packages are missing: {names}; install them, or pass --yes"
    );

    run(apt_get_as_root().arg("update"))?;
    let chosen: Vec<_> = missing
        .iter()
        .map(|need| need.offered_package())
        .collect::<Result<_>>()?;
    let (unpacked, mut installed): (Vec<_>, Vec<_>) = chosen
        .into_iter()
        .partition(|name| UNPACK_ONLY.contains(name));
    let libraries =
        (unpacked.iter().map(|name| missing_libraries(name))).collect::<Result<Vec<_>>>()?;
    installed.extend(libraries.iter().flatten().map(String::as_str));
    if !installed.is_empty() {
        run(apt_get_as_root()
            .args(["install", "--yes", "--no-install-recommends"])
            .args(installed))?;
    }
    for package in unpacked {
        unpack_into(package, &unpacked_folder()?)?;
    }
    for need in missing {
        ensure!(
            need.is_met(),
            "`{}` is still not there after installing its package",
            need.proof
        );
    }
    Ok(())
}

impl Need {
    fn is_met(&self) -> bool {
        let Some((program, argument)) = self.proof.split_once(' ') else {
            return unpacked_folder().is_ok_and(|folder| folder.join(self.proof).exists());
        };
        let mut command = Command::new(program);
        command
            .args(argument.split(' '))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        search_path().is_ok_and(|path| {
            command
                .env("PATH", path)
                .status()
                .is_ok_and(|status| status.success())
        })
    }

    fn offered_package(&self) -> Result<&'static str> {
        // A virtual package, as bpftool is on Ubuntu 24.04, has no version to list.
        let has_version = |name: &&str| {
            let versions = Command::new("apt-cache").args(["madison", name]).output();
            versions
                .is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("Packages"))
        };
        let offered = self.packages.iter().copied().find(has_version);
        offered.with_context(|| format!("apt offers no package {}", self.packages.join(" or ")))
    }
}

fn user_agrees(names: &str) -> Result<bool> {
    if !stdin().is_terminal() {
        return Ok(false);
    }
    eprint!("Install {names} with sudo apt-get? [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

fn apt_get_as_root() -> Command {
    let mut command = Command::new(root_prefix()[0]);
    // Unasked, iperf3 takes its default of not running as a service.
    command.args(&root_prefix()[1..]).args([
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "--quiet",
    ]);
    command
}

/// The shared libraries that installing `package` would bring.
fn missing_libraries(package: &str) -> Result<Vec<String>> {
    let plan = Command::new("apt-get")
        .args(["install", "--simulate", "--no-install-recommends", package])
        .output()?;
    Ok((String::from_utf8_lossy(&plan.stdout).lines())
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .filter(|name| name.starts_with("lib") && !name.starts_with("libjs-"))
        .map(String::from)
        .collect())
}

/// Refreshes apt's lists if that needs no question, and says whether it did.
pub fn update_lists(yes: bool) -> Result<bool> {
    let may = yes || is_root();
    if may {
        run(apt_get_as_root().arg("update"))?;
    }
    Ok(may)
}

pub fn unpack_into(package: &str, folder: &Path) -> Result<()> {
    let downloads = folder.join("downloads");
    fs::create_dir_all(&downloads)?;
    run(Command::new("apt-get")
        .args(["download", package])
        .current_dir(&downloads))?;
    for archive in fs::read_dir(&downloads)? {
        run(Command::new("dpkg-deb")
            .arg("--extract")
            .arg(archive?.path())
            .arg(folder))?;
    }
    Ok(fs::remove_dir_all(downloads)?)
}
