//! Loads the BPF object onto pinned maps, new or adopted.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::MapInfo;
use aya::programs::{ProgramError, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use synrace_common::LAYOUT_VERSION;
use synrace_linux::files::remove_if_present;

use super::maps::{self, Cell, FLOWS_PIN, Maps};
use super::program::Program;

const PINNED_MAPS: [&str; 20] = [
    "layout",
    "flows",
    "flow_cache",
    "transients",
    "mappings",
    "fragments",
    "arrivals",
    "bonded",
    "datagram_races",
    "site",
    "rules",
    "matches",
    "affinities",
    "odds",
    "pulse",
    "learned",
    "census",
    "tallies",
    "owners",
    "events",
];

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
const XDP_PROGRAMS: [&str; 2] = ["lan_xdp", "wan_xdp"];

/// 16 MiB. More would not stay in a CPU's caches anyway.
const MAX_CACHED_FLOWS: u32 = 1 << 18;

/// Where a table of another size is, until it has taken over.
const NEXT_FLOWS_PIN: &str = "flows_next";

pub struct Datapath {
    pin_dir: PathBuf,
    object: Ebpf,
    pub maps: Maps,
    /// How many flows the pinned table holds without evicting any.
    pub capacity: u32,
    pub cache_slots: u32,
}

impl Datapath {
    pub fn load(pin_dir: &Path, max_flows: u32) -> Result<Self> {
        if !maps::are_pinned(pin_dir)? {
            // A start that was killed half-way may have left some.
            unpin_maps(pin_dir)?;
        }
        Self::load_with(pin_dir, FLOWS_PIN, max_flows)
    }

    /// The same programs on the same maps, but with the flows copied into a table of another size.
    /// Also returns how many there are.
    pub fn successor(&self, capacity: u32) -> Result<(Self, u64)> {
        let live = self.maps.flow_counts.get()?.live();
        ensure!(
            live <= capacity.into(),
            "it holds {live} flows; set max_flows above that"
        );
        let mut next = Self::load_with(&self.pin_dir, NEXT_FLOWS_PIN, capacity)?;
        (self.maps.flows).for_each(|key, flow| next.maps.flows.insert(key, flow))?;
        Ok((next, live))
    }

    /// For a successor whose programs are attached.
    pub fn take_over_pin(&self) -> Result<()> {
        let [next, current] = [NEXT_FLOWS_PIN, FLOWS_PIN].map(|name| self.pin_dir.join(name));
        Ok(fs::rename(next, current)?)
    }

    fn load_with(pin_dir: &Path, flows_pin: &str, max_flows: u32) -> Result<Self> {
        remove_if_present(&pin_dir.join(NEXT_FLOWS_PIN))?;
        let spare = spare_entries()?;
        let cached_flows = max_flows.saturating_mul(4).min(MAX_CACHED_FLOWS);
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .map_max_entries("flows", max_flows + spare)
            .map_max_entries("flow_cache", cached_flows)
            .map_max_entries("transients", (max_flows / 16).max(65_536));
        for name in PINNED_MAPS {
            loader.map_pin_path(name, pin_dir.join(name));
        }
        loader.map_pin_path("flows", pin_dir.join(flows_pin));
        let object = loader.load(synrace_ebpf::OBJECT).context(
            "cannot create the BPF maps; lower max_flows if memory is short, and check that the \
             kernel has CONFIG_BPF_SYSCALL",
        )?;
        let entries = |pin| MapInfo::from_pin(pin_dir.join(pin)).map(|map| map.max_entries());
        let mut datapath = Self {
            object,
            maps: Maps::open(pin_dir, flows_pin)?,
            pin_dir: pin_dir.to_owned(),
            capacity: entries(flows_pin)?.saturating_sub(spare),
            cache_slots: entries("flow_cache")?,
        };
        for name in CLASSIFIERS {
            (datapath.classifier(name)?.load()).map_err(|error| rejected(name, &error))?;
        }
        for name in XDP_PROGRAMS {
            (datapath.xdp(name)?.load()).map_err(|error| rejected(name, &error))?;
        }
        Cell::open(pin_dir, "layout")?.set(LAYOUT_VERSION)?;
        drop(loader);
        release_free_memory();
        Ok(datapath)
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.program(name)?.try_into()?)
    }

    pub fn xdp(&mut self, name: &str) -> Result<&mut Xdp> {
        Ok(self.program(name)?.try_into()?)
    }

    fn program(&mut self, name: &str) -> Result<&mut aya::programs::Program> {
        (self.object.program_mut(name)).with_context(|| format!("no BPF program is named {name}"))
    }

    /// One of the programs that are never attached.
    pub fn callable(&self, name: &'static str) -> Result<Program<BorrowedFd<'_>>> {
        let program = self.object.program(name).context("no such BPF program")?;
        Ok(Program::new(name, program.fd()?.as_fd()))
    }
}

/// aya reads the kernel's whole BTF to load the object, and glibc would keep that memory.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is already free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// An LRU map starts to evict before it is full: each CPU takes free entries 128 at a time.
fn spare_entries() -> Result<u32> {
    let cpus = aya::util::nr_cpus().map_err(|(path, error)| anyhow!("{path}: {error}"))?;
    Ok((cpus as u32 + 1) * 256)
}

fn rejected(name: &str, error: &ProgramError) -> anyhow::Error {
    let cause = match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            let last_lines: Vec<_> = log.lines().rev().take(4).collect();
            format!("{io_error}: {}", last_lines.join(" / "))
        }
        other => other.to_string(),
    };
    anyhow!(
        "the kernel rejected the BPF program {name} ({cause}); check that it has CONFIG_BPF_JIT \
         and CONFIG_NET_CLS_BPF, and otherwise report this with the kernel's version"
    )
}

pub fn unpin_maps(pin_dir: &Path) -> Result<()> {
    (PINNED_MAPS.iter().chain([&NEXT_FLOWS_PIN]))
        .try_for_each(|name| remove_if_present(&pin_dir.join(name)))
}
