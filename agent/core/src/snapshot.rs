//! What the two threads tell each other.

use std::iter::zip;
use std::sync::Arc;

use synrace_common::{Family, Flow, FlowKey, LinkSet, MAX_LINKS, Site};

use crate::aliases::Aliases;
use crate::config::Config;
use crate::health::State;
use crate::links::Link;

/// All that the control thread has settled. It never changes once it is sent.
#[derive(Clone, Default, PartialEq)]
pub struct Snapshot {
    pub config: Config,
    pub links: Vec<Link>,
    pub aliases: Arc<Aliases>,
    /// The race thread fills in the fields that depend on the links' health.
    pub site: Site,
}

/// A snapshot, and what the race thread makes of its links.
#[derive(Clone, Default)]
pub struct Verdicts {
    pub snapshot: Arc<Snapshot>,
    /// What the datapath's `site` map holds.
    pub site: Site,
    /// By family and link, with the reason for a state that probes have led to.
    pub states: [[(State, Option<&'static str>); MAX_LINKS]; 2],
    /// As `Site::outranking`, but only the links that have worked for the grace period.
    pub failback: [[LinkSet; MAX_LINKS]; 2],
    /// By family: the links that drop TCP, and those that drop UDP.
    pub dropping: [[LinkSet; 2]; 2],
    pub intercepting_dns: LinkSet,
}

impl PartialEq for Verdicts {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.snapshot, &other.snapshot)
            && (&self.site, &self.states, &self.failback)
                == (&other.site, &other.states, &other.failback)
            && (self.dropping, self.intercepting_dns) == (other.dropping, other.intercepting_dns)
    }
}

impl Verdicts {
    pub fn state(&self, link: &Link, family: Family) -> State {
        self.states[family as usize][link.slot].0
    }

    /// Why the link is not up in this family.
    pub fn reason<'a>(&self, link: &'a Link, family: Family) -> Option<&'a str> {
        (link.obstacle(family)).or(self.states[family as usize][link.slot].1)
    }

    /// What a link that is alive fails at in this family, and why.
    pub fn faults(&self, link: &Link, family: Family) -> Vec<(&'static str, &'static str)> {
        let [tcp, udp] = self.dropping[family as usize];
        let faults = [
            (tcp, "tcp", "TCP gets no answers"),
            (udp, "udp", "UDP gets no answers"),
            (
                self.intercepting_dns,
                "dns",
                "it answers DNS queries itself",
            ),
        ];
        let own = faults
            .into_iter()
            .filter(|(links, ..)| links.contains(link.slot) && link.is_usable(family));
        own.map(|(_, protocol, why)| (protocol, why)).collect()
    }

    pub fn is_outranked(&self, link: &Link, family: Family) -> bool {
        !self.site.outranking[family as usize][link.slot].is_empty()
    }

    /// A link of a better tier works, in every family that this one has.
    pub fn stands_by(&self, link: &Link) -> bool {
        let is_outranked = |family| self.is_outranked(link, family);
        let is_out = |family| is_outranked(family) || !link.is_usable(family);
        Family::ALL.into_iter().any(is_outranked) && Family::ALL.into_iter().all(is_out)
    }

    /// The link for what cannot be raced, if it works.
    pub fn preferred(&self, family: Family) -> Option<&Link> {
        let slot = usize::from(self.site.preferred[family as usize]);
        let link = self.snapshot.links.iter().find(|link| link.slot == slot);
        link.filter(|_| self.site.healthy[family as usize].contains(slot))
    }

    /// The slots that another link takes over.
    pub fn links_replaced_in(&self, next: &Snapshot) -> LinkSet {
        LinkSet::ALL
            .filter(|slot| self.site.links[slot].port.name != next.site.links[slot].port.name)
    }

    pub fn must_fail_back(&self, key: &FlowKey, flow: &Flow) -> bool {
        let (family, slot) = (key.family(), usize::from(flow.link) % MAX_LINKS);
        (self.failback[family][slot] & self.site.outranking[family][slot]).intersects(flow.choices)
    }

    /// Whether flows may have to end that could stay under the `earlier` verdicts.
    pub fn ends_more_flows_than(&self, earlier: &Self) -> bool {
        let mut pairs = zip(
            self.failback.as_flattened(),
            earlier.failback.as_flattened(),
        );
        (self.site.sources, self.site.names_version)
            != (earlier.site.sources, earlier.site.names_version)
            || pairs.any(|(now, then)| now.intersects(!*then))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::{links, site};

    /// For `wan1` to `wan<count>` in slots from 0, all healthy. `keys` go before their sections.
    pub fn verdicts(count: u32, keys: &str) -> Verdicts {
        let wans = (1..=count).map(|number| format!("\n[[wan]]\ninterface = 'wan{number}'"));
        let config = Config::parse(&(keys.to_owned() + &wans.collect::<String>())).unwrap();
        let mut site = Site::default();
        let links = links::discover(&config, &synrace_net::example::network(count), &site);
        site::place_links(&mut site, &links);
        site::place_settings(&mut site, &config);
        site.healthy = [site.usable[0]; 2];
        Verdicts {
            snapshot: Arc::new(Snapshot {
                config,
                links,
                site,
                ..Snapshot::default()
            }),
            site,
            ..Verdicts::default()
        }
    }
}
