//! Finds the firewalls that would drop a hub's traffic. A packet must pass every table, so the
//! hub's own cannot overrule the forward chain that Docker or ufw has closed.

use std::collections::HashSet;

use itertools::iproduct;
use nix::net::if_::if_nametoindex;
use synrace_bond::Families;
use synrace_linux::ruleset::{self, Action, Chain, Hook, InterfaceTest, Rule};
use synrace_net::Family;

use crate::device::DEVICE;
use crate::{firewall, policy};

/// A peer's packet or a reply to one, of which only the family and the interfaces are known.
struct Packet<'a> {
    family: Family,
    entrance: &'a str,
    exit: &'a str,
}

pub fn warnings(egress: &str, families: Families) -> Vec<String> {
    let chains = match ruleset::read(&[firewall::TABLE]) {
        Ok(ruleset) => ruleset.chains,
        Err(error) => return vec![error.to_string()],
    };
    let is_closed = |chain: &&Chain| {
        let ways = [(DEVICE, egress), (egress, DEVICE)];
        let mut packets =
            iproduct!(policy::each(families), ways).map(|(family, (entrance, exit))| Packet {
                family,
                entrance,
                exit,
            });
        packets.any(|packet| packet.is_dropped_by(chain, &chains))
    };
    let cure = format!("let it accept all that comes from or goes to {DEVICE}");
    let mut warnings: Vec<_> = (chains.iter().filter(is_closed))
        .map(|Chain { table, name, .. }| {
            format!("the chain `{table} {name}` seems to drop the peers' traffic; {cure}")
        })
        .collect();
    let legacy_tables = ruleset::legacy_tables();
    if legacy_tables.iter().any(|name| name.ends_with("filter")) {
        warnings.push(format!(
            "cannot read legacy iptables; if its FORWARD chain drops by default, {cure}"
        ));
    }
    warnings
}

impl Packet<'_> {
    fn is_dropped_by(&self, chain: &Chain, chains: &[Chain]) -> bool {
        let Some(base) = chain.base.filter(|base| base.hook == Hook::Forward) else {
            return false;
        };
        chain.family.is_none_or(|family| family == self.family)
            && (self.verdict(chain, chains, &mut HashSet::new()))
                .map_or(base.drops_the_rest, |action| action == Action::Refuse)
    }

    /// A chain that gave no verdict once will give none again, hence `visited`.
    fn verdict<'a>(
        &self,
        chain: &Chain,
        chains: &'a [Chain],
        visited: &mut HashSet<&'a str>,
    ) -> Option<Action> {
        let mut rules = chain.rules.iter().filter(|rule| self.matches(rule));
        rules.find_map(|rule| match rule.action {
            Action::Accept | Action::Refuse => Some(rule.action),
            _ => (chains.iter())
                .filter(|target| target.table == chain.table && rule.jumps.contains(&target.name))
                .find_map(|target| {
                    (visited.insert(&target.name)).then(|| self.verdict(target, chains, visited))?
                }),
        })
    }

    fn matches(&self, rule: &Rule) -> bool {
        let passes = |tests: &[InterfaceTest], name: &str| {
            let index = if_nametoindex(name).ok();
            tests.iter().all(|test| test.outcome(name, index).is_some())
        };
        let traffic = rule.traffic;
        let is_for_some =
            traffic.source.or(traffic.destination).is_some() || traffic.protocol.is_some();
        // The unknown condition is most likely `ct state`. It is trusted to fit in a rule that
        // lets replies through, or that was written for the hub's device.
        let is_trusted =
            rule.action == Action::Accept && (self.exit == DEVICE || !rule.entrances.is_empty());
        passes(&rule.entrances, self.entrance)
            && passes(&rule.exits, self.exit)
            && traffic.family.is_none_or(|family| family == self.family)
            && !is_for_some
            && (!traffic.is_narrower || is_trusted)
    }
}
