//! Loads the BPF object onto pinned maps, new or adopted.

use std::collections::HashMap;
use std::fs;
use std::iter::chain;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use aya::programs::{ProgramError, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use synrace_common::{Flow, FlowCounts, FlowUpdate, LAYOUT_VERSION, Site};
use synrace_core::tables::{MATCHES, MOST_FLOWS, Sizes};
use synrace_linux::cure::{OrCure, UNSUPPORTED};

use super::features;
use super::maps::{Cell, Maps};
use super::pins;
use super::program::Program;
use super::stored::Stored;

const CLASSIFIERS: [&str; 9] = [
    "wan_egress",
    "wan_ingress",
    "lan_ingress",
    "lan_egress",
    "update_flows",
    "explain",
    "replay",
    "send_to_lan",
    "send_to_wan",
];

pub struct Datapath {
    pub pin_dir: PathBuf,
    object: Ebpf,
    pub maps: Maps,
    /// Those of the pinned table, which may have been made for another configuration.
    pub sizes: Sizes,
    /// Its programs take over the flows in `previous/`.
    pub is_migrating: bool,
}

impl Datapath {
    /// Adopts the pinned maps, or makes new ones. With an older layout, it begins a migration.
    pub fn load(pin_dir: &Path, max_flows: u32) -> Result<Self> {
        let cpus = aya::util::nr_cpus().map_err(|(path, error)| anyhow!("{path}: {error}"))? as u32;
        let (sizes, previous) = (Sizes { max_flows, cpus }, pins::previous(pin_dir));
        pins::remove_leftovers(pin_dir)?;
        let datapath = match pins::layout(pin_dir)? {
            None => {
                // A start that was killed half-way may have left some.
                pins::remove_all(pin_dir)?;
                Self::load_with(pin_dir, sizes, &[], None)?
            }
            Some(_) if previous.exists() => {
                pins::set_aside(pin_dir, &pins::outdated(pin_dir, sizes)?)?;
                Self::load_with(
                    pin_dir,
                    with_room_for(&previous, sizes)?,
                    &[],
                    Some(&previous),
                )?
            }
            Some(LAYOUT_VERSION) => Self::load_with(pin_dir, sizes, &[], None)?,
            Some(_) => Self::replace(pin_dir, with_room_for(pin_dir, sizes)?)?,
        };
        Cell::open(pin_dir, "layout")?.set(LAYOUT_VERSION)?;
        Ok(datapath)
    }

    /// Begins a migration to a table of another size.
    pub fn successor(&self, max_flows: u32) -> Result<Self> {
        let live = self.maps.flow_counts()?.live();
        ensure!(
            live <= max_flows.into(),
            "it holds {live} flows; set max_flows above that"
        );
        Self::replace(
            &self.pin_dir,
            Sizes {
                max_flows,
                ..self.sizes
            },
        )
    }

    fn replace(pin_dir: &Path, sizes: Sizes) -> Result<Self> {
        let outdated = pins::outdated(pin_dir, sizes)?;
        fs::create_dir_all(pins::next(pin_dir))?;
        Self::load_with(pin_dir, sizes, &outdated, Some(pin_dir))
            .or_else(|error| pins::remove_leftovers(pin_dir).and(Err(error)))
    }

    /// Makes the `outdated` maps anew, and any that are missing. `previous` is the folder with the
    /// flows to take over.
    pub(super) fn load_with(
        pin_dir: &Path,
        sizes: Sizes,
        outdated: &[&str],
        previous: Option<&Path>,
    ) -> Result<Self> {
        let pin = |name: &str| match outdated.contains(&name) {
            true => pins::next(pin_dir).join(name),
            false => pin_dir.join(name),
        };
        let mut entries = HashMap::new();
        for (name, wanted) in chain(sizes.of_flow_table(), sizes.of_other_maps()).chain([MATCHES]) {
            let stored = Stored::open_if_present(&pin(name))?;
            entries.insert(name, stored.map_or(wanted, |map| map.max_entries));
        }
        let (previous_layout, old_maps) = previous.map(old_maps).transpose()?.unwrap_or_default();
        let bytes = features::object()?;
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("cache_slots", &entries["flow_cache"], true)
            .override_global("queue_slots", &entries["transients"], true)
            .override_global("previous_layout", &previous_layout, true);
        for (name, entries) in &entries {
            loader.map_max_entries(name, *entries);
        }
        for (name, path) in chain(pins::MAPS.map(|name| (name, pin(name))), old_maps) {
            loader.map_pin_path(name, path);
        }
        let mut object = loader.load(&bytes).or_cure(
            "cannot create the BPF maps",
            &[(
                &[libc::ENOMEM, libc::E2BIG],
                "memory is short, so lower max_flows",
            )],
        )?;
        drop((loader, bytes));
        load_programs(&mut object)?;
        release_free_memory();
        if !outdated.is_empty() {
            pins::set_aside(pin_dir, outdated)?;
            pins::bring_in(pin_dir)?;
        }
        prepare_site(pin_dir)?;
        let datapath = Self {
            object,
            maps: Maps::open(pin_dir)?,
            pin_dir: pin_dir.to_owned(),
            sizes: Sizes {
                max_flows: sizes.capacity(entries["flows"], entries["transients"]),
                ..sizes
            },
            is_migrating: previous.is_some(),
        };
        if previous.is_some() {
            datapath.copy_rules()?;
            datapath.copy_small_maps()?;
        }
        Ok(datapath)
    }

    pub fn update_flows(&self, updates: impl IntoIterator<Item = FlowUpdate>) -> Result<()> {
        (self.callable("update_flows")?).update(&Vec::from_iter(updates))
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(program(&mut self.object, name)?.try_into()?)
    }

    /// Loads it at its first use, since many routers have none, and verifying it takes a while.
    pub fn xdp(&mut self, name: &str) -> Result<&mut Xdp> {
        let program: &mut Xdp = program(&mut self.object, name)?.try_into()?;
        if program.fd().is_err() {
            judge_load(name, program.load())?;
        }
        Ok(program)
    }

    /// One of the programs that are never attached.
    pub fn callable(&self, name: &'static str) -> Result<Program<BorrowedFd<'_>>> {
        let program = self.object.program(name).context("no such BPF program")?;
        Ok(Program::new(name, program.fd()?.as_fd()))
    }
}

fn program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut aya::programs::Program> {
    (object.program_mut(name)).with_context(|| format!("no BPF program is named {name}"))
}

fn load_programs(object: &mut Ebpf) -> Result<()> {
    for name in CLASSIFIERS {
        let program: &mut SchedClassifier = program(object, name)?.try_into()?;
        judge_load(name, program.load())?;
    }
    Ok(())
}

/// A migration loses no flow, even if `max_flows` has been lowered meanwhile.
fn with_room_for(folder: &Path, sizes: Sizes) -> Result<Sizes> {
    let census = Stored::open(&folder.join("census"))?;
    let counts: Vec<(u32, FlowCounts)> = census.next_batch(&mut Default::default())?;
    let live = counts.first().map_or(0, |(_, counts)| counts.live());
    let max_flows = sizes.max_flows.max(live.min(MOST_FLOWS.into()) as u32);
    Ok(Sizes { max_flows, ..sizes })
}

/// The layout of the flows in `folder`, and the pins for the object's maps of that layout.
fn old_maps(folder: &Path) -> Result<(u32, Vec<(&'static str, PathBuf)>)> {
    let (layout, names) = match Stored::open(&folder.join("flows"))?.value_size == size_of::<Flow>()
    {
        true => (2, [("flows_v2", "flows"), ("ports_v2", "ports")]),
        false => (1, [("flows_v1", "flows"), ("transients_v1", "transients")]),
    };
    Ok((
        layout,
        names.map(|(name, pin)| (name, folder.join(pin))).into(),
    ))
}

/// No program may run on a new `site` before that has its secrets, and all that the old one had.
fn prepare_site(pin_dir: &Path) -> Result<()> {
    let mut map = Cell::<Site>::open(pin_dir, "site")?;
    if map.get()?.secrets != [0; _] {
        return Ok(());
    }
    let mut site = pins::installed_site(pin_dir)?.unwrap_or_default();
    getrandom::fill(bytemuck::cast_slice_mut(&mut site.secrets))
        .map_err(|error| anyhow!("no random numbers: {error}"))?;
    map.set(site)
}

/// aya reads the kernel's whole BTF to load the object, and glibc would keep that memory.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is already free.
    unsafe {
        libc::malloc_trim(0);
    }
}

fn judge_load(name: &str, outcome: Result<(), ProgramError>) -> Result<()> {
    let briefly = outcome.map_err(|error| match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            // The complaint comes just before the statistics.
            let complaint = log
                .rfind("verification time")
                .map_or(&*log, |end| &log[..end]);
            let mut last_lines: Vec<_> = complaint.lines().rev().take(3).collect();
            last_lines.reverse();
            match anyhow::Error::from(io_error) {
                error if last_lines.is_empty() => error,
                error => error.context(last_lines.join(" / ")),
            }
        }
        other => other.into(),
    });
    let report =
        "upgrade a kernel older than Linux 6.1, and otherwise report this with its version";
    briefly.or_cure(
        format_args!("cannot load the BPF program {name}"),
        &[
            (UNSUPPORTED, report),
            (&[libc::EACCES, libc::E2BIG], report),
        ],
    )
}
