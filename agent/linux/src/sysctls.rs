//! Reads and changes sysctls. The old values are saved first, for `down`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::info;

use crate::cure::{FORBIDDEN, OrCure};
use crate::files::remove_if_present;

type Saved = BTreeMap<String, String>;

fn path(name: &str) -> PathBuf {
    Path::new("/proc/sys").join(name)
}

pub fn read(name: &str) -> Option<u64> {
    fs::read_to_string(path(name)).ok()?.trim().parse().ok()
}

/// Saves nothing, as for an interface of our own, whose old values nobody will want back.
pub fn set_if_present(name: &str, value: u64) -> Result<()> {
    if read(name).is_none_or(|current| current == value) {
        return Ok(());
    }
    setting(name, fs::write(path(name), value.to_string()))
}

pub fn has_ipv6(interface: &str) -> bool {
    read(&format!("net/ipv6/conf/{interface}/disable_ipv6")) == Some(0)
}

fn setting<T>(name: &str, outcome: io::Result<T>) -> Result<T> {
    let cures = [(FORBIDDEN, "make /proc/sys writable")];
    outcome.or_cure(format_args!("cannot set the sysctl {name}"), &cures)
}

pub fn change(record: &Path, name: &str, value: u64, why: &str) -> Result<()> {
    remember(record, name)?;
    setting(name, fs::write(path(name), value.to_string()))?;
    info!(target: "repair", "set {name:?} to {value}, {why}; `synrace down` restores it");
    Ok(())
}

/// Saves the present value, unless an older one is saved.
pub fn remember(record: &Path, name: &str) -> Result<()> {
    let old = setting(name, fs::read_to_string(path(name)))?;
    let mut saved = load(record)?;
    saved.entry(name.into()).or_insert(old.trim().into());
    save(record, &saved)
}

/// Keeps `down` from restoring the sysctls whose names pass `test`.
pub fn forget(record: &Path, test: impl Fn(&str) -> bool) -> Result<()> {
    let mut saved = load(record)?;
    match saved.extract_if(.., |name, _| test(name)).count() {
        0 => Ok(()),
        _ => save(record, &saved),
    }
}

fn save(record: &Path, saved: &Saved) -> Result<()> {
    let draft = record.with_extension("new");
    fs::write(&draft, serde_json::to_vec(saved)?)
        .and_then(|()| fs::rename(&draft, record))
        .with_context(|| format!("cannot write {}", record.display()))
}

pub fn load(record: &Path) -> Result<Saved> {
    let saved = match fs::read(record) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Saved::new()),
        read => serde_json::from_slice(&read?),
    };
    saved.with_context(|| format!("{} is damaged; remove it", record.display()))
}

fn put_back(name: &str, value: &str) -> Result<()> {
    // The interface may be gone, and its sysctls with it.
    if read(name).is_some_and(|current| current.to_string() != value) {
        fs::write(path(name), value).with_context(|| format!("cannot restore {name}"))?;
    }
    Ok(())
}

pub fn restore_only(record: &Path, name: &str) -> Result<()> {
    (load(record)?.get(name)).map_or(Ok(()), |value| put_back(name, value))?;
    forget(record, |saved| saved == name)
}

pub fn restore(record: &Path) -> Result<()> {
    (load(record)?.iter()).try_for_each(|(name, value)| put_back(name, value))?;
    remove_if_present(record)
}
