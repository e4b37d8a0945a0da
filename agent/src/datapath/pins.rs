//! The pins, and how they move when maps are replaced in an upgrade or a resize.
//!
//! The new maps are made in `next/`, which is all that can fail for lack of memory. The old ones then
//! go to `previous/`, `flows` last, and the new ones take their paths. An agent that is killed at any
//! point leaves one of three states, and the next one goes on from there:
//!
//! - no `previous/`: nothing has happened, or all has;
//! - `previous/` without `flows`: no new map has its path yet, so whatever is pinned is old;
//! - `previous/flows`: whatever is pinned is new, and any that is missing was still empty.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use synrace_common::{Flow, FlowKey, Fragment, LAYOUT_VERSION, Race, Site};
use synrace_core::tables::{MATCHES, Sizes};
use synrace_linux::files::remove_if_present;

use super::maps::{Cell, Table};
use super::stored::Stored;

pub const MAPS: [&str; 42] = [
    "layout",
    "flows",
    "flow_cache",
    "transients",
    "ports",
    "port_filter",
    "hosts",
    "census",
    "per_cpu",
    "mappings",
    "fragments",
    "arrivals",
    "forwards",
    "callers",
    "bonded",
    "datagram_races",
    "site",
    "rules",
    "matches",
    "rule_labels",
    "labels",
    "hits",
    "aliases",
    "alias_tags",
    "pools",
    "usage",
    "records",
    "records_lost",
    "affinities",
    "resolvers",
    "calls",
    "delays",
    "plans",
    "activity",
    "grades",
    "forecast",
    "odds",
    "pulse",
    "learned",
    "tallies",
    "owners",
    "events",
];

/// These describe what is in `flows`, and are replaced with it.
const WITH_FLOWS: [&str; 7] = [
    "flow_cache",
    "transients",
    "ports",
    "port_filter",
    "hosts",
    "census",
    "per_cpu",
];

/// The others whose values have changed since layout 1.
const VALUE_SIZES: [(&str, usize); 3] = [
    ("site", size_of::<Site>()),
    ("fragments", size_of::<Fragment>()),
    ("datagram_races", size_of::<Race>()),
];

/// Where 0.1.0 kept a table of another size until that had taken over.
const FLOWS_NEXT_V1: &str = "flows_next";

pub fn next(pin_dir: &Path) -> PathBuf {
    pin_dir.join("next")
}

pub fn previous(pin_dir: &Path) -> PathBuf {
    pin_dir.join("previous")
}

/// `None` unless a complete set of maps is pinned. A layout from the future is an error.
pub fn layout(pin_dir: &Path) -> Result<Option<u32>> {
    if !pin_dir.join("layout").exists() {
        return Ok(None);
    }
    let version = Cell::<u32>::open(pin_dir, "layout")?.get()?;
    ensure!(
        version <= LAYOUT_VERSION,
        "the maps in {} have layout {version}, and this release knows only those up to \
         {LAYOUT_VERSION}; run the release that made them, or start afresh with `synrace down`",
        pin_dir.display()
    );
    Ok((version != 0).then_some(version))
}

/// The maps that a new `flows` does not share with the one that is pinned. It comes last.
pub fn outdated(pin_dir: &Path, sizes: Sizes) -> Result<Vec<&'static str>> {
    let stored = |name| Stored::open_if_present(&pin_dir.join(name));
    let mut names = Vec::from(WITH_FLOWS);
    for (name, size) in VALUE_SIZES {
        names.extend(
            stored(name)?
                .is_some_and(|map| map.value_size != size)
                .then_some(name),
        );
    }
    for (name, entries) in sizes.of_other_maps().into_iter().chain([MATCHES]) {
        let is_small = stored(name)?.is_some_and(|map| map.max_entries < entries);
        names.extend((is_small && !names.contains(&name)).then_some(name));
    }
    names.push("flows");
    Ok(names)
}

/// Moves the outdated maps to `previous/`, unless that has been done.
pub fn set_aside(pin_dir: &Path, outdated: &[&str]) -> Result<()> {
    let previous = previous(pin_dir);
    if previous.join("flows").exists() {
        return Ok(());
    }
    fs::create_dir_all(&previous)?;
    Cell::open(pin_dir, "layout")?.set(LAYOUT_VERSION)?;
    move_pins(outdated, pin_dir, &previous)
}

/// Gives the maps in `next/` their paths.
pub fn bring_in(pin_dir: &Path) -> Result<()> {
    move_pins(&MAPS, &next(pin_dir), pin_dir)?;
    remove_leftovers(pin_dir)
}

fn move_pins(names: &[&str], from: &Path, to: &Path) -> Result<()> {
    let mut present = names.iter().filter(|name| from.join(name).exists());
    present.try_for_each(|name| {
        fs::rename(from.join(name), to.join(name))
            .with_context(|| format!("cannot move {}", from.join(name).display()))
    })
}

pub fn remove_leftovers(pin_dir: &Path) -> Result<()> {
    let next = next(pin_dir);
    if next.exists() {
        fs::remove_dir_all(&next).with_context(|| format!("cannot remove {}", next.display()))?;
    }
    remove_if_present(&pin_dir.join(FLOWS_NEXT_V1))
}

/// In one step, since a part of it would look like a replacement that has only begun.
pub fn remove_previous(pin_dir: &Path) -> Result<()> {
    remove_leftovers(pin_dir)?;
    if previous(pin_dir).exists() {
        fs::rename(previous(pin_dir), next(pin_dir))?;
    }
    remove_leftovers(pin_dir)
}

pub fn remove_all(pin_dir: &Path) -> Result<()> {
    (MAPS.iter()).try_for_each(|name| remove_if_present(&pin_dir.join(name)))?;
    remove_previous(pin_dir)
}

/// What the datapath has been told, if there is one. A new `site` starts from the one it replaces.
pub fn installed_site(pin_dir: &Path) -> Result<Option<Site>> {
    if layout(pin_dir)?.is_none() {
        return Ok(None);
    }
    let mut found = Site::default();
    for folder in [pin_dir, &previous(pin_dir)] {
        let stored = Stored::open_if_present(&folder.join("site"))?;
        let read = |map: Stored| map.next_batch::<u32, Site>(&mut Default::default());
        if let Some(&(_, site)) = stored.map(read).transpose()?.unwrap_or_default().first()
            && found == Site::default()
        {
            found = site;
        }
    }
    if found.secrets == [0; _] {
        // Layout 1 had its cache's settings here.
        (found.max_flows_per_host, found.report_interval_us) = (0, 0);
        (found.distrust, found.aliased, found.names_version) = Default::default();
        (found.logs_flows, found.notes_macs) = (0, 0);
    }
    Ok(Some(found))
}

/// The maps in a folder that hold flows. In layout 1, `transients` did too.
pub fn flow_tables(folder: &Path) -> Result<Vec<Stored>> {
    let mut tables = Vec::new();
    for name in ["transients", "flows"] {
        let stored = Stored::open_if_present(&folder.join(name))?;
        tables.extend(stored.filter(|map| map.key_size == size_of::<FlowKey>()));
    }
    Ok(tables)
}

/// Visits the flows of any layout, as far as `Flow::race`. Those that have not been moved yet are
/// among them.
pub fn for_each_flow(
    pin_dir: &Path,
    mut visit: impl FnMut(FlowKey, Flow) -> Result<()>,
) -> Result<()> {
    let moved = Table::<FlowKey, Flow>::open(pin_dir, "flows").ok();
    for (folder, moved) in [(pin_dir, None), (&previous(pin_dir), moved)] {
        let is_moved = |key: &FlowKey| moved.as_ref().is_some_and(|new| new.get(key).is_some());
        for table in flow_tables(folder)? {
            table.for_each_batch(|batch| {
                let mut rest = batch.into_iter().filter(|(key, _)| !is_moved(key));
                rest.try_for_each(|(key, flow)| visit(key, flow))
            })?;
        }
    }
    Ok(())
}
