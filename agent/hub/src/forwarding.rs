//! Turns forwarding on as narrowly as the kernel allows: for IPv4 on the egress alone, and for
//! IPv6 on the whole machine, whose interfaces go on behaving as a host's.
//!
//! Another program, such as Docker, may later turn forwarding on for itself. From then on the
//! setting is that program's: the hub neither fences it in nor takes it back.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use synrace_linux::sysctls;
use synrace_net::Family;

use crate::device::DEVICE;

/// Where the kernel forwards only because the hub has asked, and so the firewall must stop all
/// traffic but the peers'.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Opening {
    V4From(String),
    V6,
}

fn conf(family: Family, scope: &str, key: &str) -> String {
    let version = if family == Family::V4 { 4 } else { 6 };
    format!("net/ipv{version}/conf/{scope}/{key}")
}

fn switch(family: Family, egress: &str) -> String {
    let scope = if family == Family::V4 { egress } else { "all" };
    conf(family, scope, "forwarding")
}

/// Turning forwarding on for the whole machine sets this too, and the hub leaves it as it was.
fn default_switch(family: Family) -> String {
    conf(family, "default", "forwarding")
}

fn opening(switch: &str) -> Option<Opening> {
    match switch.split('/').collect::<Vec<_>>()[..] {
        [_, "ipv6", _, "all", "forwarding"] => Some(Opening::V6),
        [_, "ipv4", _, scope, "forwarding"] if scope != "default" => {
            Some(Opening::V4From(scope.into()))
        }
        _ => None,
    }
}

/// The families whose forwarding is still to be turned on.
pub fn missing(families: impl Iterator<Item = Family>, egress: &str) -> Vec<Family> {
    let is_off = |family: &Family| sysctls::read(&switch(*family, egress)) == Some(0);
    families.filter(is_off).collect()
}

/// Those that there will be once the `missing` families are turned on.
pub fn openings(record: &Path, missing: &[Family], egress: &str) -> Result<Vec<Opening>> {
    yield_to_others(record)?;
    let coming = missing.iter().map(|family| switch(*family, egress));
    let switches = sysctls::load(record)?.into_keys().chain(coming);
    let openings = switches.filter_map(|name| opening(&name));
    Ok(openings.sorted().dedup().collect())
}

pub fn turn_on(record: &Path, missing: &[Family], egress: &str) -> Result<()> {
    for &family in missing {
        let (name, default_switch) = (switch(family, egress), default_switch(family));
        sysctls::forget(record, |name| name == default_switch)?;
        sysctls::remember(record, &default_switch)?;
        let change = || sysctls::change(record, &name, 1, "to forward the peers' traffic");
        match family {
            Family::V4 => change()?,
            Family::V6 => keep_learned_routes(record).and_then(|()| keeping_roles(change))?,
        }
    }
    // This one goes with the device.
    sysctls::set_if_present(&conf(Family::V4, DEVICE, "forwarding"), 1)
}

pub fn restore(record: &Path) -> Result<()> {
    yield_to_others(record)?;
    let defaults = Family::ALL.map(default_switch);
    sysctls::forget(record, |name| defaults.iter().any(|one| one == name))?;
    // `accept_ra` comes last, as giving an interface back a router's role deletes routes too.
    keeping_roles(|| sysctls::restore_only(record, &conf(Family::V6, "all", "forwarding")))?;
    sysctls::restore(record)
}

fn yield_to_others(record: &Path) -> Result<()> {
    let saved = sysctls::load(record)?;
    for family in Family::ALL {
        let default_switch = default_switch(family);
        if saved.get(&default_switch).is_some_and(|old| old == "0")
            && sysctls::read(&default_switch) == Some(1)
        {
            let folder = default_switch.trim_end_matches("default/forwarding");
            // With `accept_ra` put back, the machine would now lose its learned routes.
            sysctls::forget(record, |name| name.starts_with(folder))?;
        }
    }
    Ok(())
}

/// Each interface's value of an IPv6 setting, and the default one, by the sysctl's name.
fn ipv6_settings(key: &str) -> BTreeMap<String, u64> {
    let scopes = fs::read_dir("/proc/sys/net/ipv6/conf").into_iter();
    (scopes.flatten())
        .filter_map(|scope| scope.ok()?.file_name().into_string().ok())
        .filter(|scope| scope != "all")
        .map(|scope| conf(Family::V6, &scope, key))
        .filter_map(|name| sysctls::read(&name).map(|value| (name, value)))
        .collect()
}

/// As IPv6 forwarding comes on, the kernel deletes the routes that routers have advertised,
/// except on interfaces whose `accept_ra` is 2.
fn keep_learned_routes(record: &Path) -> Result<()> {
    let roles = ipv6_settings("forwarding");
    for (name, value) in ipv6_settings("accept_ra") {
        let role = format!("{}forwarding", name.trim_end_matches("accept_ra"));
        let has_no_routes = ["default", "lo"].map(|scope| conf(Family::V6, scope, "accept_ra"));
        if value == 1 && roles.get(&role) == Some(&0) && !has_no_routes.contains(&name) {
            sysctls::change(record, &name, 2, "to keep its advertised routes")?;
        }
    }
    Ok(())
}

/// The machine's IPv6 switch overwrites each interface's, which only says whether that interface
/// acts as a host or as a router toward its neighbours.
fn keeping_roles(change: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = ipv6_settings("forwarding");
    change()?;
    (before.into_iter()).try_for_each(|(name, value)| sysctls::set_if_present(&name, value))
}
