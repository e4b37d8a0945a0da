//! What must hold between the rules and the links, and what is probably not meant.

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use synrace_common::MAX_ALIASES;

use super::reading::with_commas;
use super::rule::MAX_RULES;
use super::{Algorithm, Config, Fallback, FastPath, Via};
use crate::aliases::pool_addresses;
use crate::selection::Field;
use crate::selectors::{self, MOST_IP_RULES, MOST_SELECTORS, Spelling};

/// In all rules together, after neighbours have been merged.
const MOST_RANGES: usize = 500_000;

impl Config {
    pub(super) fn validate_rules(&self) -> Result<()> {
        let mut kernel_rules = 0;
        for (index, rule) in self.rule.iter().enumerate() {
            rule.validate()?;
            let place = |key| rule.place(key);
            ensure!(
                rule.via != Via::Bond || self.bond.is_some(),
                "{} goes via the bond, and there is none; add a [bond] section",
                place("via")
            );
            ensure!(
                rule.name.is_none()
                    || self.rule[..index]
                        .iter()
                        .all(|earlier| earlier.name != rule.name),
                "{} has the name of an earlier rule; give it another",
                place("name")
            );
            ensure!(
                !rule.selection.asks_about(Field::Mac)
                    || !self.lan.is_empty() && self.fast_path != FastPath::Off,
                "{}: a MAC is seen only on a LAN with a fast path; name its interface in the top-level `lan`",
                place("mac")
            );
            if !rule.concerns_routing(&self.rule[index..]) {
                continue;
            }
            let spelled = Spelling::of(rule, &["lo"])
                .exactly()
                .filter(|_| !rule.selection.asks_about(Field::Dscp));
            kernel_rules += spelled.map_or(usize::MAX / 2, |all| all.len());
            ensure!(
                kernel_rules <= MOST_SELECTORS,
                "{}: the kernel cannot bypass by DSCP, by MAC or by more than {} combinations of values; put the \
                 `bypass` rules first, or set a mark in the firewall and match `fwmark`",
                place(""),
                with_commas(MOST_SELECTORS)
            );
        }
        ensure!(
            selectors::for_bypassing(&self.rule, &["lo"], &[]).is_exact,
            "the `bypass` rules would take more than {} `ip rule`s, as a negated port takes one for each protocol; \
             give those rules a `protocol`",
            with_commas(MOST_IP_RULES)
        );
        let selections = || self.rule.iter().map(|rule| &rule.selection);
        ensure!(
            selections()
                .map(|own| own.marks().len().max(1))
                .sum::<usize>()
                <= MAX_RULES,
            "the rules match too many marks: each `fwmark` counts as one of at most {MAX_RULES} rules, and each \
             `not_fwmark` as one for each bit of its mask; use narrower masks"
        );
        let prefixes = selections().flat_map(|own| {
            [Field::Source, Field::Destination].map(|field| own.fewest_prefixes(field).0)
        });
        ensure!(
            selections().map(|own| own.range_count()).sum::<usize>() <= MOST_RANGES
                && prefixes.flatten().flatten().nth(MOST_RANGES).is_none(),
            "the rules have more than {} prefixes; shorten their files",
            with_commas(MOST_RANGES)
        );
        Ok(())
    }

    /// Two untranslated copies of a SYN would be one connection, which the loser's RST would end.
    pub(super) fn validate_addresses(&self) -> Result<()> {
        let nest = |a: &IpNet, b: &IpNet| a.contains(b) || b.contains(a);
        for (index, wan) in self.wan.iter().enumerate() {
            for other in &self.wan[..index] {
                if let Some(prefix) = wan.prefixes.iter().find(|own| other.prefixes.contains(own)) {
                    bail!(
                        "{}two links have the prefix {}; give it to one of them",
                        wan.lines.of("prefixes"),
                        prefix.0
                    );
                }
                if let Some(prefix) = (wan.pool.iter())
                    .find(|own| other.pool.iter().any(|theirs| nest(&own.0, &theirs.0)))
                {
                    bail!(
                        "{}two pools have addresses of {}; give each to one link",
                        wan.lines.of("pool"),
                        prefix.0
                    );
                }
            }
        }
        let pooled = self
            .wan
            .iter()
            .flat_map(|wan| &wan.pool)
            .flat_map(|prefix| pool_addresses(prefix.0));
        let fixed = self
            .rule
            .iter()
            .flat_map(|rule| rule.public_address.iter().copied());
        let all: Vec<_> = fixed.chain(pooled).take(MAX_ALIASES).collect();
        ensure!(
            all.len() < MAX_ALIASES,
            "the pools and the rules have more than {} public addresses; make the pools smaller",
            with_commas(MAX_ALIASES - 1)
        );
        if let Some(address) = all.iter().find(|ip| {
            ip.is_unspecified()
                || ip.is_multicast()
                || ip.is_loopback()
                || ip.to_canonical() != **ip
        }) {
            bail!("{address} cannot be a public address; correct that `pool` or `public_address`");
        }
        Ok(())
    }

    /// Each of these was accepted by a release, and so cannot be an error.
    pub(super) fn likely_mistakes(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (index, rule) in self.rule.iter().enumerate() {
            let (mut left, mut hiders) = (rule.selection.tightened(), Vec::new());
            let matches_nothing = left.is_empty();
            for earlier in &self.rule[..index] {
                if !left.is_empty() && left.subtract(&earlier.selection) {
                    hiders.push(earlier.number.to_string());
                }
            }
            if matches_nothing {
                warnings.push(format!(
                    "{} matches nothing; correct its keys",
                    rule.place("")
                ));
            } else if left.is_empty() {
                let why = match &hiders[..] {
                    [number] => format!("rule {number} hides it; put it before that one"),
                    _ => format!(
                        "rules {} together hide it; put it before those",
                        hiders.join(", ")
                    ),
                };
                warnings.push(format!("{} never applies, as {why}", rule.place("")));
            }
            if (&rule.via, rule.fallback) == (&Via::Bypass, Fallback::Drop) {
                let place = rule.place("fallback");
                warnings.push(format!("{place}: `fallback = \"drop\"` does nothing with `bypass`; drop that traffic in the firewall"));
            }
        }
        if !self.uses(|used| used == Algorithm::Weighted) {
            let weighted = self.wan.iter().filter(|wan| wan.weight.is_some());
            warnings.extend(weighted.map(|wan| {
                format!("{}`weight` does nothing without `algorithm = \"weighted\"`; set that, or remove it", wan.lines.of("weight"))
            }));
        }
        warnings
    }
}
