//! Attaches the programs so that they outlive the agent. Each hook has a pin named
//! `<ifindex>-<program>`, and a new agent swaps its own program in without a gap.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::programs::XdpMode;
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::TcAttachOptions;
use strum::{EnumIter, EnumString, IntoEnumIterator, IntoStaticStr};
use synrace_core::config::Config;
use synrace_core::fast_path::{self, Choice, OtherPrograms};
use synrace_linux::driver;
use synrace_linux::files::remove_if_present;
use synrace_linux::tc_filters::{Side, filters};
use synrace_net::{Interface, Network};

use super::clsact;
use super::object::Datapath;
use super::syscall::{PinnedHook, has_tcx, tcx_programs};

/// Each is named after its program. The two that open flows come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Hook {
    WanIngress,
    WanXdp,
    LanXdp,
    LanEgress,
    WanEgress,
    LanIngress,
}

impl Hook {
    fn program(self) -> &'static str {
        self.into()
    }

    /// `None` for XDP.
    fn tc_side(self) -> Option<Side> {
        match self {
            Self::WanEgress | Self::LanEgress => Some(Side::Egress),
            Self::WanIngress | Self::LanIngress => Some(Side::Ingress),
            Self::WanXdp | Self::LanXdp => None,
        }
    }

    /// Where the hook is a `tc` filter, on kernels without TCX.
    fn filter_side(self) -> Option<Side> {
        (self.tc_side()).filter(|_| !has_tcx())
    }
}

pub struct Hooks {
    folder: PathBuf,
    /// The hooks known to run this agent's programs.
    ours: HashSet<(u32, Hook)>,
    /// How many TCX programs of others each interface had when we last looked, by side.
    others_in_tcx: HashMap<u32, [usize; 2]>,
}

impl Hooks {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            ours: HashSet::new(),
            others_in_tcx: HashMap::new(),
        }
    }

    pub fn ensure(&mut self, datapath: &mut Datapath, on: &Interface, hook: Hook) -> Result<()> {
        let pin = pin_path(&self.folder, on.index, hook);
        let is_ours = self.ours.contains(&(on.index, hook));
        fs::create_dir_all(&self.folder)?;
        if let Some(side) = hook.filter_side() {
            let program = datapath.classifier(hook.program())?;
            clsact::ensure(program, on, side, &pin, is_ours)?;
        } else if !try_is_attached(&pin)? {
            remove_if_present(&pin)?;
            attach(datapath, on, hook)?.pin(&pin)?;
        } else if !is_ours {
            swap_program(datapath, &pin, hook)?;
        }
        self.ours.insert((on.index, hook));
        Ok(())
    }

    /// Swaps our programs into the hooks that are there, in one go. In a migration an old program knows
    /// nothing of a new one's flows, so the order matters. What fails here shows in `ensure`.
    pub fn take_over(&mut self, datapath: &mut Datapath, network: &Network) {
        let mut hooks: Vec<_> =
            (pinned(&self.folder).filter(|hook| !self.ours.contains(hook))).collect();
        hooks.sort_by_key(|(_, hook)| *hook as u8);
        for (_, hook) in hooks.iter().filter(|(_, hook)| hook.tc_side().is_none()) {
            // Loading takes long, so it comes before the first swap.
            let _ = datapath.xdp(hook.program());
        }
        for (ifindex, hook) in hooks {
            let on = network.interfaces.iter().find(|on| on.index == ifindex);
            let pin = pin_path(&self.folder, ifindex, hook);
            if let Some(on) = on.filter(|_| hook.filter_side().is_some() || is_attached(&pin)) {
                let _ = self.ensure(datapath, on, hook);
            }
        }
    }

    pub fn has(&self, on: &Interface, hook: Hook) -> bool {
        self.ours.contains(&(on.index, hook))
    }

    pub fn run_only_our_programs(&self) -> bool {
        pinned(&self.folder).all(|hook| self.ours.contains(&hook))
    }

    pub fn choose_fast_path(&mut self, config: &Config, on: &Interface) -> Choice {
        let others = self.other_programs(on);
        fast_path::choose(config, on, others, &driver::of(on))
    }

    fn other_programs(&mut self, on: &Interface) -> OtherPrograms {
        let in_tcx = self.count_others_in_tcx(on.index);
        self.others_in_tcx.insert(on.index, in_tcx);
        let has_filter = |side| {
            let mut filters = filters(on.index, side).into_iter().flatten();
            filters.any(|filter| has_tcx() || filter != clsact::OURS)
        };
        OtherPrograms {
            at_ingress: in_tcx[0] > 0 || has_filter(Side::Ingress),
            at_egress: in_tcx[1] > 0 || on.has_qdisc("clsact") && has_filter(Side::Egress),
        }
    }

    fn count_others_in_tcx(&self, ifindex: u32) -> [usize; 2] {
        [Side::Ingress, Side::Egress].map(|side| {
            let hooks = Hook::iter().filter(|hook| hook.tc_side() == Some(side));
            let ours = hooks.filter(|hook| is_attached(&pin_path(&self.folder, ifindex, *hook)));
            tcx_programs(ifindex, side == Side::Egress)
                .unwrap_or(0)
                .saturating_sub(ours.count())
        })
    }

    /// Nothing announces a change to TCX or a detached link, so this has to be asked now and then.
    pub fn are_as_we_left_them(&self) -> bool {
        (self.others_in_tcx.iter())
            .all(|(ifindex, seen)| self.count_others_in_tcx(*ifindex) == *seen)
            && self.ours.iter().all(|(ifindex, hook)| {
                hook.filter_side().is_some()
                    || is_attached(&pin_path(&self.folder, *ifindex, *hook))
            })
    }

    pub fn keep_only(&mut self, wanted: &[(u32, Hook)]) -> Result<()> {
        self.ours.retain(|hook| wanted.contains(hook));
        (self.others_in_tcx).retain(|ifindex, _| wanted.iter().any(|(on, _)| on == ifindex));
        let unwanted = pinned(&self.folder).filter(|hook| !wanted.contains(hook));
        for (ifindex, hook) in unwanted.collect::<Vec<_>>() {
            let pin = pin_path(&self.folder, ifindex, hook);
            let detached = match hook.filter_side() {
                Some(side) => clsact::detach(ifindex, side, &pin),
                None => PinnedHook::open(&pin)
                    .and_then(|link| link.detach())
                    .map_err(Into::into),
            };
            detached.with_context(|| format!("cannot detach {}", pin.display()))?;
            remove_if_present(&pin)?;
        }
        Ok(())
    }
}

pub fn remove_all(folder: &Path) -> Result<()> {
    Hooks::new(folder.to_owned()).keep_only(&[])?;
    if folder.exists() {
        fs::remove_dir_all(folder)
            .with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}

fn pin_path(folder: &Path, ifindex: u32, hook: Hook) -> PathBuf {
    folder.join(format!("{ifindex}-{}", hook.program()))
}

fn pinned(folder: &Path) -> impl Iterator<Item = (u32, Hook)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        let name = entry.file_name();
        let (ifindex, program) = name.to_str()?.split_once('-')?;
        Some((ifindex.parse().ok()?, program.parse().ok()?))
    })
}

fn is_attached(pin: &Path) -> bool {
    try_is_attached(pin).unwrap_or(false)
}

/// A shortage of descriptors must not pass for a lost hook, whose pin would then be removed.
fn try_is_attached(pin: &Path) -> io::Result<bool> {
    match PinnedHook::open(pin) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        opened => Ok(opened?.is_attached()),
    }
}

fn attach(datapath: &mut Datapath, on: &Interface, hook: Hook) -> Result<FdLink> {
    let Some(side) = hook.tc_side() else {
        let program = datapath.xdp(hook.program())?;
        let link = program.attach_to_if_index(on.index, XdpMode::Driver)?;
        return Ok(program.take_link(link)?.try_into()?);
    };
    // First, so that other programs see packets on the link that they really take.
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let program = datapath.classifier(hook.program())?;
    let link = program.attach_with_options(&on.name, clsact::attach_type(side), first)?;
    Ok(program.take_link(link)?.try_into()?)
}

/// Dropping a pinned link only closes our descriptor.
fn swap_program(datapath: &mut Datapath, pin: &Path, hook: Hook) -> Result<()> {
    let link = FdLink::from(PinnedLink::from_pin(pin)?);
    if hook.tc_side().is_some() {
        let program = datapath.classifier(hook.program())?;
        let link = program.attach_to_link(link.try_into()?)?;
        program.take_link(link)?;
    } else {
        let program = datapath.xdp(hook.program())?;
        let link = program.attach_to_link(link.try_into()?)?;
        program.take_link(link)?;
    }
    Ok(())
}
