//! Finds the firewalls that would drop a hub's traffic. A packet must pass every table, so the
//! hub's own cannot overrule the forward chain that Docker or ufw has closed.

use std::collections::HashSet;

use nix::net::if_::if_nametoindex;
use synrace_bond::Families;
use synrace_linux::ruleset::{self, Action, Chain, Hook, InterfaceTest, Rule};
use synrace_net::{Family, TCP, UDP};

use crate::config::Config;
use crate::device::DEVICE;
use crate::{firewall, policy};

/// A packet of which only this much is known.
#[derive(Clone, Copy)]
struct Packet<'a> {
    family: Family,
    entrance: &'a str,
    /// `None` if it is for the hub itself.
    exit: Option<&'a str>,
    /// Its protocol and port, if it opens a connection from the Internet.
    call: Option<(u8, u16)>,
}

/// What the firewalls must let through.
#[derive(Clone)]
pub struct Needs {
    egress: String,
    families: Families,
    listen: u16,
    /// One of those that peers may have forwarded.
    port: Option<u16>,
}

impl Needs {
    pub fn of(config: &Config, families: Families) -> Self {
        let mut ports = config.peers.iter().flat_map(|peer| &peer.ports);
        Self {
            egress: config.settings.egress.clone(),
            families,
            listen: config.settings.listen.port(),
            port: ports.next().map(|ports| *ports.0.start()),
        }
    }
}

pub fn warnings(needs: &Needs) -> Vec<String> {
    let chains = match ruleset::read(&[firewall::TABLE]) {
        Ok(ruleset) => ruleset.chains,
        Err(error) => return vec![error.to_string()],
    };
    let (egress, listen) = (needs.egress.as_str(), needs.listen);
    let cure = format!("let it accept all that comes from or goes to {DEVICE}");
    let complaint = |chain: &Chain| {
        let drops = |entrance, exit, call| {
            let packet = |family| Packet {
                family,
                entrance,
                exit,
                call,
            };
            policy::each(needs.families).any(|family| packet(family).is_dropped_by(chain, &chains))
        };
        let drops_callers = |port| {
            [TCP, UDP]
                .iter()
                .all(|protocol| drops(egress, Some(DEVICE), Some((*protocol, port))))
        };
        let what = if drops(DEVICE, Some(egress), None) || drops(egress, Some(DEVICE), None) {
            format!("the peers' traffic; {cure}")
        } else if needs.port.is_some_and(drops_callers) {
            format!("the callers of the peers' ports; {cure}")
        } else if drops(egress, None, Some((UDP, listen))) {
            format!("the routers' subtunnels; let it accept UDP port {listen}")
        } else {
            return None;
        };
        Some(format!(
            "the chain `{} {}` seems to drop {what}",
            chain.table, chain.name
        ))
    };
    let mut warnings: Vec<_> = chains.iter().filter_map(complaint).collect();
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
        let hook = self.exit.map_or(Hook::Input, |_| Hook::Forward);
        let Some(base) = chain.base.filter(|base| base.hook == hook) else {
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
        let rules = chain.rules.iter().filter(|rule| self.matches(rule));
        let mut rules = rules.take_while(|rule| !rule.returns());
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
        let is_for_some_hosts = traffic.source.or(traffic.destination).is_some();
        let fits = match self.call {
            // A rule that lets some callers in is trusted to be for ours.
            Some((protocol, port)) => {
                let lets_in = rule.action == Action::Accept || rule.returns();
                traffic.protocol.is_none_or(|only| only == protocol)
                    && traffic.port.is_none_or(|only| only == port)
                    && !rule.is_only_for_later_packets()
                    && (lets_in
                        || !is_for_some_hosts
                            && (!traffic.is_narrower || !rule.jumps.is_empty() && rule.is_for_new))
            }
            // The unknown condition is most likely `ct state`. It is trusted to fit in a rule that
            // lets replies through, or that was written for the hub's device.
            None => {
                let is_trusted = rule.action == Action::Accept
                    && (self.exit == Some(DEVICE) || !rule.entrances.is_empty());
                !is_for_some_hosts
                    && traffic.protocol.is_none()
                    && (!traffic.is_narrower || is_trusted)
            }
        };
        fits && passes(&rule.entrances, self.entrance)
            && passes(&rule.exits, self.exit.unwrap_or_default())
            && traffic.family.is_none_or(|family| family == self.family)
    }
}
