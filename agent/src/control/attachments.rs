//! Puts the programs on the links and LANs, with the fast path that suits each.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use synrace_common::{LinkSet, Port, Site};
use synrace_core::config::{Config, FastPath};
use synrace_core::fast_path::{self, Choice};
use synrace_core::links::{Link, assign_slots};
use synrace_linux::{cure, driver};
use synrace_net::{Driver, Interface, Network};
use tracing::warn;

use crate::datapath::Datapath;
use crate::datapath::hooks::{Hook, Hooks};
use crate::folders::Folders;
use crate::report::text::printable;

pub struct Attachments {
    hooks: Hooks,
    /// The hooks that are wanted and in place, by ifindex.
    attached: Vec<(u32, Hook)>,
    /// By interface name.
    fast_paths: BTreeMap<String, Choice>,
    /// The interfaces that have XDP, and their drivers as they were just after it was attached.
    with_xdp: Vec<(Interface, Driver)>,
    /// Why a driver has refused XDP, by ifindex and MTU. Each further try could reset its NIC.
    refusals: BTreeMap<(u32, u32), String>,
    /// Keeps XDP off the interfaces that do not have it yet.
    pub holds_xdp_back: bool,
}

impl Attachments {
    pub fn new(folders: &Folders) -> Self {
        Self {
            hooks: Hooks::new(folders.hooks()),
            attached: Vec::new(),
            fast_paths: BTreeMap::new(),
            with_xdp: Vec::new(),
            refusals: BTreeMap::new(),
            holds_xdp_back: false,
        }
    }

    /// Goes on past an interface that fails, and notes in a link why it has.
    pub fn attach(
        &mut self,
        datapath: &mut Datapath,
        config: &Config,
        network: &Network,
        links: &mut [Link],
    ) -> Result<()> {
        self.hooks.take_over(datapath, network);
        self.attached.clear();
        self.fast_paths.clear();
        self.with_xdp.clear();
        (self.refusals)
            .retain(|(ifindex, _), _| network.interfaces.iter().any(|on| on.index == *ifindex));
        let mut outcome = Ok(());
        for link in links {
            let Some(interface) = &link.interface else {
                continue;
            };
            let hooked = self.hook(datapath, interface, &[Hook::WanIngress, Hook::WanEgress]);
            link.failure = hooked.as_ref().err().map(|error| format!("{error:#}"));
            if hooked.is_ok() {
                let choice = self.hooks.choose_fast_path(config, interface);
                self.hook_xdp(datapath, interface, choice, Hook::WanXdp);
            }
            outcome = outcome.and(hooked);
        }
        for interface in config.lan.iter().filter_map(|name| network.interface(name)) {
            let choice = self.hooks.choose_fast_path(config, interface);
            let hooks: &[_] = match choice.path {
                FastPath::Off => &[],
                _ if choice.spares_ingress => &[Hook::LanEgress],
                _ => &[Hook::LanEgress, Hook::LanIngress],
            };
            outcome = outcome.and(self.hook(datapath, interface, hooks));
            self.hook_xdp(datapath, interface, choice, Hook::LanXdp);
        }
        for (name, choice) in &self.fast_paths {
            (choice.obstacle_to_skipping(config, name).iter())
                .for_each(|text| warn!("{}", printable(text)));
        }
        outcome
    }

    fn hook(&mut self, datapath: &mut Datapath, on: &Interface, hooks: &[Hook]) -> Result<()> {
        for hook in hooks {
            (self.hooks.ensure(datapath, on, *hook))
                .with_context(|| format!("cannot attach to {:?}", on.name))?;
            self.attached.push((on.index, *hook));
        }
        Ok(())
    }

    /// The TC fast path is there in any case, for whatever XDP passes on or cannot attach to.
    fn hook_xdp(
        &mut self,
        datapath: &mut Datapath,
        on: &Interface,
        mut choice: Choice,
        hook: Hook,
    ) {
        if choice.path != FastPath::Xdp {
            self.refusals.remove(&(on.index, on.mtu));
        } else if let Err(reason) = self.try_xdp(datapath, on, hook) {
            choice = Choice::new(FastPath::Tc, reason);
        } else {
            let driver = driver::of(on);
            if let Some(obstacle) = fast_path::obstacle_to_redirects(&driver) {
                choice.reason += &format!("; {obstacle}, so packets toward it go by TC");
            }
            (fast_path::xdp_hazards(&on.name, &driver).iter())
                .for_each(|text| warn!("{}", printable(text)));
            self.with_xdp.push((on.clone(), driver));
        }
        self.fast_paths.insert(on.name.clone(), choice);
    }

    fn try_xdp(
        &mut self,
        datapath: &mut Datapath,
        on: &Interface,
        hook: Hook,
    ) -> Result<(), String> {
        if self.holds_xdp_back && !self.hooks.has(on, hook) {
            return Err("XDP comes once all else is in place".into());
        }
        if let Some(reason) = self.refusals.get(&(on.index, on.mtu)) {
            return Err(reason.clone());
        }
        self.hook(datapath, on, &[hook]).map_err(|error| {
            let reason = format!("XDP cannot be attached: {}", error.root_cause());
            // These come before the driver is asked, as when another XDP program is there.
            let is_passing = matches!(
                cure::errno(&error),
                Some(libc::EBUSY | libc::EEXIST | libc::EMFILE)
            );
            if !is_passing {
                self.refusals.insert((on.index, on.mtu), reason.clone());
            }
            reason
        })
    }

    /// Tells the datapath of the LANs, and of what each interface's fast path can do.
    pub fn place(&mut self, site: &mut Site, config: &Config, network: &Network, links: &[Link]) {
        let is_watched = |link: &&Link| self.fast_path(&link.name).spares_ingress;
        let watched = links.iter().filter(is_watched);
        site.watched = watched.map(|link| link.slot).collect();
        site.asking_conntrack = LinkSet::NONE;
        for link in links.iter().filter(|_| !config.skip_netfilter) {
            if let Some(choice) = self.fast_paths.get_mut(&link.name)
                && choice.path != FastPath::Off
                && link
                    .attached()
                    .is_some_and(Interface::has_qdisc_that_asks_conntrack)
            {
                site.asking_conntrack.set(link.slot, true);
                choice.reason += "; uploads take the kernel's path, for CAKE's `nat`";
            }
        }
        let names: Vec<_> = config.lan.iter().map(String::as_str).collect();
        let slots = assign_slots(&names, &site.lans);
        site.lans.fill(Port::default());
        for (name, slot) in names.into_iter().zip(slots) {
            let is_fast = self.fast_path(name).path != FastPath::Off;
            site.lans[slot] = Port::new(name, network.interface(name).filter(|_| is_fast));
        }
        let wans = site.links.iter_mut().map(|link| &mut link.port);
        for port in wans.chain(&mut site.lans) {
            let takes_redirects = |(on, driver): &(Interface, Driver)| {
                on.index == port.ifindex && fast_path::obstacle_to_redirects(driver).is_none()
            };
            port.takes_xdp = self.with_xdp.iter().any(takes_redirects).into();
        }
    }

    pub fn detach_the_rest(&mut self) -> Result<()> {
        self.hooks.keep_only(&self.attached)
    }

    pub fn are_all_swapped(&self) -> bool {
        self.hooks.run_only_our_programs()
    }

    pub fn are_intact(&self) -> bool {
        // Nothing announces a new number of queues or CPUs.
        self.hooks.are_as_we_left_them()
            && (self.with_xdp.iter()).all(|(on, seen)| driver::of(on) == *seen)
    }

    pub fn fast_path(&self, interface: &str) -> Choice {
        let choice = self.fast_paths.get(interface).cloned();
        choice.unwrap_or_else(|| Choice::new(FastPath::Off, "not attached"))
    }

    pub fn has_fast_path(&self) -> bool {
        (self.fast_paths.values()).any(|choice| choice.path != FastPath::Off)
    }
}
