//! `[[rule]]`: which links some traffic may use, and how one is chosen.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use serde::Deserialize;
use synrace_common::MAX_NAME;
use synrace_net::{Family, is_interface_name};

use super::choice::{Affinity, Algorithm};
use super::reading::{Lines, host_bits};
use super::values::{Dscp, Fwmark, Mac, Ports, Prefix, Protocol};
use crate::selection::{Field, Selection, addresses_in};

/// The defaults take the datapath's last place.
pub const MAX_RULES: usize = synrace_common::MAX_RULES - 1;

/// Returns the text of a file that a rule names.
pub type ReadFile<'a> = &'a dyn Fn(&Path) -> Result<String>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub name: Option<String>,
    source: Option<Vec<Prefix>>,
    not_source: Vec<Prefix>,
    source_file: Option<Vec<PathBuf>>,
    not_source_file: Vec<PathBuf>,
    destination: Option<Vec<Prefix>>,
    not_destination: Vec<Prefix>,
    destination_file: Option<Vec<PathBuf>>,
    not_destination_file: Vec<PathBuf>,
    protocol: Option<Vec<Protocol>>,
    not_protocol: Vec<Protocol>,
    port: Option<Vec<Ports>>,
    not_port: Vec<Ports>,
    source_port: Option<Vec<Ports>>,
    not_source_port: Vec<Ports>,
    dscp: Option<Vec<Dscp>>,
    not_dscp: Vec<Dscp>,
    fwmark: Option<Vec<Fwmark>>,
    not_fwmark: Vec<Fwmark>,
    mac: Option<Vec<Mac>>,
    not_mac: Vec<Mac>,
    /// The interface that the traffic came in on.
    lan: Option<Vec<String>>,
    not_lan: Vec<String>,
    pub via: Via,
    pub fallback: Fallback,
    pub algorithm: Option<Algorithm>,
    pub affinity: Option<Affinity>,
    pub priority: Option<Priority>,
    pub replicate: Option<bool>,
    pub fast_path: Option<bool>,
    pub public_address: Vec<IpAddr>,
    /// What the keys above come to.
    #[serde(skip)]
    pub selection: Arc<Selection>,
    /// Counted from 1.
    #[serde(skip)]
    pub number: usize,
    #[serde(skip)]
    pub lines: Lines,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Via {
    #[default]
    AnyLink,
    Links(Vec<String>),
    Bond,
    Bypass,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fallback {
    #[default]
    Any,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Priority {
    Normal,
    High,
}

impl TryFrom<toml::Value> for Via {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match (value.as_str(), Vec::deserialize(value.clone())) {
            (Some(word), _) if word.eq_ignore_ascii_case("bond") => Ok(Self::Bond),
            (Some(word), _) if word.eq_ignore_ascii_case("bypass") => Ok(Self::Bypass),
            (Some(link), _) => Ok(Self::Links(vec![link.into()])),
            (_, Ok(links)) if !links.is_empty() => Ok(Self::Links(links)),
            _ => Err("via is \"bond\", \"bypass\", or a list of links such as [\"wan1\"]"),
        }
    }
}

/// A prefix on each line, and `#` before a comment.
fn prefixes_in(text: &str, warnings: &mut Vec<String>) -> Result<Vec<IpNet>> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let entries =
        lines.map(|(number, line)| (number, line.split('#').next().unwrap_or_default().trim()));
    let mut prefixes = Vec::new();
    for (number, entry) in entries.filter(|(_, entry)| !entry.is_empty()) {
        prefixes.push(
            entry
                .parse::<Prefix>()
                .map_err(|why| anyhow!("line {number}: {why}"))?
                .0,
        );
        if warnings.is_empty() {
            warnings.extend(host_bits(entry).map(|warning| format!("line {number}: {warning}")));
        }
    }
    warnings.extend(
        prefixes
            .is_empty()
            .then(|| "it has no prefix; put one on each line".into()),
    );
    Ok(prefixes)
}

impl Rule {
    /// Its name, or else its number.
    pub fn label(&self) -> String {
        (self.name.clone()).unwrap_or_else(|| format!("rule {}", self.number))
    }

    /// For the start of a message about one of its keys.
    pub fn place(&self, key: &str) -> String {
        let name = self.name.iter().map(|name| format!(" ({name:?})"));
        format!(
            "{}rule {}{}",
            self.lines.of(key),
            self.number,
            name.collect::<String>()
        )
    }

    pub fn links(&self) -> &[String] {
        match &self.via {
            Via::Links(links) => links,
            Via::AnyLink | Via::Bond | Via::Bypass => &[],
        }
    }

    /// The interfaces that it names as LANs, each with its key.
    pub fn lans(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let wanted = self.lan.iter().flatten().map(|name| ("lan", name));
        wanted.chain(self.not_lan.iter().map(|name| ("not_lan", name)))
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let wanted = self
            .source_file
            .iter()
            .chain(&self.destination_file)
            .flatten();
        wanted
            .chain(&self.not_source_file)
            .chain(&self.not_destination_file)
    }

    pub fn allows_fast_path(&self) -> bool {
        self.fast_path != Some(false)
    }

    /// Each class of bonded traffic has a device of its own.
    pub fn bond_class(&self) -> usize {
        usize::from(self.priority == Some(Priority::High))
            | usize::from(self.replicate == Some(true)) << 1
    }

    /// Whether it needs `ip rule`s. The kernel does the bypassing, so it must know each `bypass` rule
    /// and each earlier rule that overlaps one. `from_here` is this rule and those after it.
    pub fn concerns_routing(&self, from_here: &[Self]) -> bool {
        (from_here.iter())
            .any(|later| later.via == Via::Bypass && self.selection.overlaps(&later.selection))
    }

    /// Works out `selection`.
    pub(super) fn select(&mut self, read_file: ReadFile, warnings: &mut Vec<String>) -> Result<()> {
        let mut gather = |listed: &[Prefix], files: &[PathBuf], key: &str| {
            let mut all: Vec<_> = listed.iter().map(|prefix| prefix.0).collect();
            for file in files {
                let (place, mut found) = (
                    format!("{}: {}", self.place(key), file.display()),
                    Vec::new(),
                );
                all.extend(
                    (read_file(file).and_then(|text| prefixes_in(&text, &mut found)))
                        .context(place.clone())?,
                );
                warnings.extend(found.iter().map(|warning| format!("{place}: {warning}")));
            }
            anyhow::Ok(all)
        };
        let mut selection = Selection::default();
        for (field, key, listed, files, unlisted, other_files) in [
            (
                Field::Source,
                "source_file",
                &self.source,
                &self.source_file,
                &self.not_source,
                &self.not_source_file,
            ),
            (
                Field::Destination,
                "destination_file",
                &self.destination,
                &self.destination_file,
                &self.not_destination,
                &self.not_destination_file,
            ),
        ] {
            let wanted = gather(
                listed.as_deref().unwrap_or_default(),
                files.as_deref().unwrap_or_default(),
                key,
            )?;
            let wanted = (listed.is_some() || files.is_some()).then_some(wanted);
            let unwanted = gather(unlisted, other_files, &format!("not_{key}"))?;
            selection.narrow(field, &wanted, &unwanted, addresses_in);
        }
        let one = |value: u64| [u128::from(value)..=value.into()];
        let numbers = |protocol: &Protocol| {
            Family::ALL
                .map(|family| protocol.number(family).into())
                .map(|n| n..=n)
        };
        let ports = |Ports(range): &Ports| [u128::from(*range.start())..=(*range.end()).into()];
        selection.narrow(Field::Protocol, &self.protocol, &self.not_protocol, numbers);
        selection.narrow(Field::Port, &self.port, &self.not_port, ports);
        selection.narrow(
            Field::SourcePort,
            &self.source_port,
            &self.not_source_port,
            ports,
        );
        selection.narrow(Field::Dscp, &self.dscp, &self.not_dscp, |dscp| {
            one(dscp.0.into())
        });
        selection.narrow(Field::Mac, &self.mac, &self.not_mac, |mac| one(mac.0));
        selection.set_lans(self.lan.as_deref(), &self.not_lan);
        let marks = |all: &[Fwmark]| all.iter().map(|mark| mark.0).collect::<Vec<_>>();
        selection.set_marks(self.fwmark.as_deref().map(marks), &marks(&self.not_fwmark));
        self.selection = selection.into();
        Ok(())
    }

    pub(super) fn validate(&self) -> Result<()> {
        let fault = |key: &str, text: &str| anyhow!("{}: {text}", self.place(key));
        let has_ports = self.port.is_some() || self.source_port.is_some();
        let is_fit = |name: &String| (1..MAX_NAME).contains(&name.len()) && !name.contains('\0');
        for (holds, key, text) in [
            (
                self.name.iter().all(is_fit),
                "name",
                "its name must have 1 to 63 bytes",
            ),
            (
                self.selection.is_empty() || !self.selection.families().is_empty(),
                "destination",
                "its source and destination are of different families; write a rule for each",
            ),
            (
                !has_ports
                    || (self.protocol.as_ref())
                        .is_none_or(|all| all.iter().any(|one| one.has_ports())),
                "port",
                "only TCP and UDP have ports; remove `port` and `source_port`",
            ),
            (
                self.lans().all(|(_, name)| is_interface_name(name)),
                "lan",
                "its `lan` cannot be an interface's name; use one of 1 to 15 bytes, from `ip link`",
            ),
            (
                self.via != Via::Bypass || (self.algorithm, self.affinity) == (None, None),
                "via",
                "synrace chooses no link for traffic that bypasses it; remove `algorithm` and `affinity`",
            ),
            (
                self.via != Via::Bypass || self.public_address.is_empty(),
                "public_address",
                "synrace does not translate traffic that bypasses it; remove `public_address`",
            ),
            (
                self.via != Via::AnyLink || self.fallback == Fallback::Any,
                "fallback",
                "`fallback` is for when a rule's links are down; add `via`",
            ),
            (
                self.via == Via::Bond || (self.priority, self.replicate) == (None, None),
                "priority",
                "`priority` and `replicate` are the bond's; add `via = \"bond\"`, or remove them",
            ),
        ] {
            ensure!(holds, fault(key, text));
        }
        Ok(())
    }

    #[cfg(test)]
    pub fn of(keys: &str) -> Self {
        super::Config::parse(&format!("[[rule]]\n{keys}"))
            .unwrap()
            .rule
            .remove(0)
    }
}
