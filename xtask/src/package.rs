//! Builds the .deb from the release binary and `packaging/`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::system::{output, run, target_folder, workspace};

/// From the workspace, and to the package.
const FILES: [(&str, &str); 13] = [
    ("packaging/debian/postinst", "DEBIAN/postinst"),
    ("packaging/debian/prerm", "DEBIAN/prerm"),
    ("packaging/debian/postrm", "DEBIAN/postrm"),
    (
        "packaging/synrace.service",
        "usr/lib/systemd/system/synrace.service",
    ),
    (
        "packaging/synrace-hub.service",
        "usr/lib/systemd/system/synrace-hub.service",
    ),
    (
        "packaging/hub.toml",
        "usr/share/doc/synrace/examples/hub.toml",
    ),
    (
        "packaging/config.toml",
        "usr/share/doc/synrace/examples/config.toml",
    ),
    (
        "packaging/prometheus/alerts.yml",
        "usr/share/synrace/prometheus/alerts.yml",
    ),
    (
        "packaging/grafana/dashboard.json",
        "usr/share/synrace/grafana/dashboard.json",
    ),
    ("README.md", "usr/share/doc/synrace/README.md"),
    ("LICENSE-MIT", "usr/share/doc/synrace/copyright"),
    ("LICENSE-APACHE", "usr/share/doc/synrace/LICENSE-APACHE"),
    (
        "ebpf/LICENSE-GPL-2.0",
        "usr/share/doc/synrace/LICENSE-GPL-2.0",
    ),
];

/// Returns the package's path. `synrace.deb` beside it leads to it too.
pub fn build() -> Result<PathBuf> {
    let folder = target_folder()?.join("debian");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let root = folder.join("root");
    stage(&root)?;

    let version = env!("CARGO_PKG_VERSION").replace('-', "~");
    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    let size = output(Command::new("du").arg("-sk").arg(&root))?;
    let control = fs::read_to_string(workspace().join("packaging/debian/control"))?
        .replace("@VERSION@", &version)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@SIZE@", size.split('\t').next().unwrap_or_default())
        .replace("@DEPENDS@", &libraries(&folder)?);
    fs::write(root.join("DEBIAN/control"), control)?;
    // Whatever the builder's umask.
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;

    let name = format!("synrace_{version}_{architecture}.deb");
    output(
        Command::new("dpkg-deb")
            .args([
                "--root-owner-group",
                "-Zgzip",
                "-z6",
                "--build",
                "root",
                &name,
            ])
            .current_dir(&folder),
    )?;
    symlink(&name, folder.join("synrace.deb"))?;
    Ok(folder.join(name))
}

fn stage(root: &Path) -> Result<()> {
    let copy = |from: &Path, to: &str| {
        let to = root.join(to);
        (to.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::copy(from, &to))
            .with_context(|| format!("cannot copy {}", from.display()))
    };
    let binary = target_folder()?.join("release/synrace");
    copy(&binary, "usr/sbin/synrace")?;
    for (from, to) in FILES {
        copy(&workspace().join(from), to)?;
    }
    for page in fs::read_dir(workspace().join("docs"))? {
        let page = page?;
        if page.file_type()?.is_file() {
            let name = page.file_name();
            let to = format!("usr/share/doc/synrace/docs/{}", name.display());
            copy(&page.path(), &to)?;
        }
    }
    for script in fs::read_dir(root.join("DEBIAN"))? {
        fs::set_permissions(script?.path(), Permissions::from_mode(0o755))?;
    }
    fs::create_dir_all(root.join("etc/synrace"))?;
    let share = root.join("usr/share");
    run(Command::new(binary).arg("manuals").arg(&share))?;
    run(Command::new("gzip").arg("-9nr").arg(share.join("man")))
}

/// The packages that the binary is linked against, as `Depends` lists them.
fn libraries(folder: &Path) -> Result<String> {
    // dpkg-shlibdeps insists on being in a source package.
    fs::create_dir_all(folder.join("debian"))?;
    fs::write(folder.join("debian/control"), "")?;
    let variable = output(
        Command::new("dpkg-shlibdeps")
            .args(["-O", "root/usr/sbin/synrace"])
            .current_dir(folder),
    )?;
    Ok(variable.replace("shlibs:Depends=", ""))
}
