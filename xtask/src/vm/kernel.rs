//! Finds, downloads and unpacks a Debian kernel. Nothing is installed.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages;
use crate::system::{busybox, empty_folder, run, target_folder};

/// The modules that a guest may need, as paths below `kernel/`. The rest are mostly drivers.
const MODULES: &str = "arch/x86/crypto crypto lib fs/9p fs/fscache fs/netfs drivers/virtio \
    drivers/net/ppp drivers/net/slip drivers/net/wireguard drivers/net/net_failover.ko \
    drivers/net/ifb.ko drivers/net/ipvlan drivers/net/macvlan.ko \
    drivers/net/tun.ko drivers/net/veth.ko drivers/net/virtio_net.ko \
    net/802 net/8021q net/9p net/bridge net/core net/ipv4 net/ipv6 net/llc net/netfilter net/sched";

pub struct Kernel {
    pub series: &'static str,
    /// As `uname -r` prints it.
    release: String,
    folder: PathBuf,
}

impl Kernel {
    /// The newest of `series` that apt offers.
    pub fn newest(series: &'static str, yes: bool) -> Result<Self> {
        let mut release = newest_release(series, &offered_images()?);
        if release.is_none() && packages::update_lists(yes)? {
            release = newest_release(series, &offered_images()?);
        }
        let release = release.with_context(|| {
            format!(
                "apt offers no linux-image-{series}.*-amd64-unsigned; run this on Debian 12 with \
                 its security updates among the sources, after `apt-get update`"
            )
        })?;
        Ok(Self {
            series,
            folder: target_folder()?.join("vm").join(&release),
            release,
        })
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    /// The guest's root folder, which starts with only the modules in it.
    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// Does nothing if an earlier run got to the end, with the same modules.
    pub fn fetch(&self) -> Result<()> {
        let stamp = self.folder.join("modules.txt");
        if fs::read_to_string(&stamp).is_ok_and(|fetched| fetched == MODULES) {
            return Ok(());
        }
        empty_folder(&self.folder)?;
        let release = &self.release;
        let package = self.folder.join("package");
        packages::unpack_into(&format!("linux-image-{release}-unsigned"), &package)?;

        let modules = format!("lib/modules/{release}/kernel");
        let from = [package.join(&modules), package.join("usr").join(&modules)]
            .into_iter()
            .find(|folder| folder.exists())
            .with_context(|| format!("the package of Linux {release} has no modules"))?;
        let spellings = |name| [String::from(name), format!("{name}.xz")];
        for name in MODULES.split_whitespace().flat_map(spellings) {
            let to = self.root().join(&modules).join(&name);
            if let Some(parent) = to.parent()
                && from.join(&name).exists()
            {
                fs::create_dir_all(parent)?;
                fs::rename(from.join(&name), to)?;
            }
        }
        let built_in = "../modules.builtin";
        fs::rename(
            from.join(built_in),
            self.root().join(&modules).join(built_in),
        )?;
        // Here and once, rather than in every slow guest.
        run(Command::new("find")
            .arg(self.root())
            .args(["-name", "*.ko.xz", "-exec"])
            .arg(busybox()?)
            .args(["unxz", "{}", "+"]))?;
        run(Command::new(busybox()?)
            .args(["depmod", "-b"])
            .arg(self.root())
            .arg(release))?;
        fs::rename(
            package.join(format!("boot/vmlinuz-{release}")),
            self.image(),
        )?;
        fs::remove_dir_all(package)?;
        Ok(fs::write(stamp, MODULES)?)
    }
}

fn offered_images() -> Result<String> {
    let output = Command::new("apt-cache")
        .args(["pkgnames", "linux-image-"])
        .output()
        .context("the kernels come from apt, which is missing; run this on Debian 12")?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn newest_release(series: &str, packages: &str) -> Option<String> {
    let numbers = |release: &&str| -> Vec<u32> {
        let words = release.split(|letter: char| !letter.is_ascii_digit());
        words.filter_map(|word| word.parse().ok()).collect()
    };
    // A flavour, such as `cloud` or `rt`, would come between the revision and the architecture.
    let is_plain = |release: &&str| {
        (release.strip_suffix("-amd64"))
            .is_some_and(|rest| rest.ends_with(|letter: char| letter.is_ascii_digit()))
    };
    (packages.lines())
        .filter_map(|name| name.strip_prefix("linux-image-")?.strip_suffix("-unsigned"))
        .filter(|release| release.starts_with(&format!("{series}.")))
        .filter(is_plain)
        .max_by_key(numbers)
        .map(String::from)
}

#[cfg(test)]
mod tests {
    use super::newest_release;

    #[test]
    fn the_newest_plain_kernel_of_a_series_is_chosen() {
        let offered = "linux-image-6.1.0-9-amd64-unsigned\n\
            linux-image-6.1.0-40-amd64-unsigned\n\
            linux-image-6.1.0-41-cloud-amd64-unsigned\n\
            linux-image-6.1.0-42-amd64\n\
            linux-image-6.12.101+deb12-amd64-unsigned\n\
            linux-image-6.12.57+deb12-amd64-unsigned\n";
        let newest = |series| newest_release(series, offered);
        assert_eq!(newest("6.1").unwrap(), "6.1.0-40-amd64");
        assert_eq!(newest("6.12").unwrap(), "6.12.101+deb12-amd64");
        assert_eq!(newest("6.6"), None);
    }
}
