use std::net::IpAddr;
use std::ops::{Bound, RangeBounds};

use ipnet::IpNet;
use synrace_net::Family;

use super::steps::{ESTABLISHED, NEW, Step, Subject, Verdict};

#[derive(Debug, Default)]
pub struct Ruleset {
    pub chains: Vec<Chain>,
    pub flowtables: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Chain {
    /// As nft names it: "inet filter".
    pub table: String,
    /// `None` in an `inet` table.
    pub family: Option<Family>,
    pub name: String,
    pub base: Option<Base>,
    /// For the hooks that belong to interfaces.
    pub devices: Vec<String>,
    pub rules: Vec<Rule>,
}

/// Where the kernel enters a chain.
#[derive(Clone, Copy, Debug)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
    pub is_nat: bool,
    /// Its policy.
    pub drops_the_rest: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    /// Of some interfaces, after their TC programs.
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    /// Of some interfaces, before their TC programs.
    Egress,
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub handle: u64,
    pub entrances: Vec<InterfaceTest>,
    pub exits: Vec<InterfaceTest>,
    pub traffic: Traffic,
    pub checks_reverse_path: bool,
    pub reverse_lookup: Lookup,
    pub assigns_helper: bool,
    /// It matches only packets that open a connection.
    pub is_for_new: bool,
    /// It matches only packets that were sent to the router's own address, as a port forward's are.
    pub is_for_router: bool,
    /// It matches only packets that were not.
    pub is_for_others: bool,
    pub action: Action,
    /// It does more than its action and its jumps say: it logs, limits, marks or rewrites, say, or
    /// it is there only to count.
    pub has_side_effects: bool,
    /// By a verdict or a verdict map.
    pub jumps: Vec<String>,
    /// Equal for rules that differ only in their exits, counters, logging and comments.
    pub signature: String,
    pub steps: Vec<Step>,
}

/// What a reverse-path check tells the routing rules, beside the packet's addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Lookup {
    #[default]
    ByAddress,
    ByMark,
    /// The interface that the packet came in on.
    ByEntrance,
}

/// The conditions of a rule that a `[[rule]]` can express.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traffic {
    pub family: Option<Family>,
    pub source: Option<IpNet>,
    pub destination: Option<IpNet>,
    pub protocol: Option<u8>,
    pub port: Option<u16>,
    /// There are other conditions too.
    pub is_narrower: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Action {
    #[default]
    Other,
    Accept,
    Refuse,
    Masquerade,
    /// With the address, unless a map gives it.
    Snat(Option<IpAddr>),
    ClampMss,
}

/// A comparison or a set lookup on `iif`, `oif` or their names.
#[derive(Clone, Debug)]
pub struct InterfaceTest {
    pub by_name: bool,
    pub is_inverted: bool,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// May be shorter than a name, which is how `wan*` is compared.
    pub first: Vec<u8>,
    pub end: Bound<Vec<u8>>,
    /// The other fields of a concatenation, and a map's value.
    pub rest: String,
    /// The chain that a verdict map leads to.
    pub jump: Option<String>,
}

impl Chain {
    /// As `nft -a list ruleset` shows it.
    pub fn place_of(&self, rule: &Rule) -> String {
        format!("`{} {}` handle {}", self.table, self.name, rule.handle)
    }

    /// A device that cannot be named, such as `wan*`, may be any.
    pub fn is_on(&self, interface: &str) -> bool {
        self.devices.is_empty() || self.devices.iter().any(|name| name == interface)
    }

    /// The index in `chains` of the one that a jump to `name` leads to from here.
    pub fn find_target(&self, chains: &[Chain], name: &str) -> Option<usize> {
        (chains.iter()).position(|other| other.table == self.table && other.name == name)
    }
}

impl Rule {
    pub fn is_only_for_later_packets(&self) -> bool {
        self.steps.iter().any(|step| step.stops(NEW))
    }

    /// It asks for another state, or for a service's port.
    pub fn passes_replies_by(&self) -> bool {
        let tests_port = |step: &Step| {
            matches!(step, Step::Test(test) if !test.is_inverted
            && test.operands.iter().any(|(_, operand)| operand.subject == Subject::Transport(2)))
        };
        self.steps
            .iter()
            .any(|step| step.stops(ESTABLISHED) || tests_port(step))
    }

    /// Whether it picks packets by their destination, and may pick those to a LAN's `host`.
    pub fn singles_out(&self, host: IpAddr) -> bool {
        let tests = self.steps.iter().filter_map(|step| match step {
            Step::Test(test) => test.admits_destination(host),
            _ => None,
        });
        let outcomes = tests.chain(self.is_for_others.then_some(true));
        self.traffic
            .family
            .is_none_or(|family| family == Family::of(host))
            && outcomes.reduce(|first, second| first && second) == Some(true)
    }

    pub fn returns(&self) -> bool {
        matches!(self.steps.last(), Some(Step::Verdict(Verdict::Return)))
    }
}

impl Entry {
    pub fn exactly(bytes: &[u8]) -> Self {
        Self {
            first: bytes.to_vec(),
            end: Bound::Included(bytes.to_vec()),
            rest: String::new(),
            jump: None,
        }
    }
}

impl InterfaceTest {
    fn entries_of(&self, name: &str, index: Option<u32>) -> Vec<&Entry> {
        let mut value = match self.by_name {
            true => name.as_bytes().to_vec(),
            false => index.unwrap_or(u32::MAX).to_ne_bytes().to_vec(),
        };
        value.resize(libc::IFNAMSIZ, 0);
        let holds_value = |entry: &&Entry| {
            let compared = value[..entry.first.len().min(value.len())].to_vec();
            (Bound::Included(entry.first.clone()), entry.end.clone()).contains(&compared)
        };
        self.entries.iter().filter(holds_value).collect()
    }

    /// Whether this is a verdict map that sends only other interfaces to `chain`.
    pub fn keeps_from(&self, chain: &str, name: &str, index: Option<u32>) -> bool {
        let leads_there = |entry: &Entry| entry.jump.as_deref() == Some(chain);
        self.entries.iter().any(leads_there)
            && !self.entries_of(name, index).into_iter().any(leads_there)
    }

    /// `None` if the interface fails the test; otherwise what else the test says about it.
    pub fn outcome(&self, name: &str, index: Option<u32>) -> Option<Vec<&str>> {
        let entries = self.entries_of(name, index).into_iter();
        let mut rests: Vec<_> = entries.map(|entry| entry.rest.as_str()).collect();
        rests.sort_unstable();
        let is_decisive = rests.iter().any(|rest| rest.is_empty());
        match self.is_inverted {
            true if is_decisive => None,
            false if rests.is_empty() => None,
            _ => {
                rests.retain(|rest| !rest.is_empty());
                Some(rests)
            }
        }
    }
}

impl Traffic {
    /// What is left of it in a chain that only `outer` reaches.
    pub fn within(self, outer: Self) -> Self {
        Self {
            family: self.family.or(outer.family),
            source: self.source.or(outer.source),
            destination: self.destination.or(outer.destination),
            protocol: self.protocol.or(outer.protocol),
            port: self.port.or(outer.port),
            is_narrower: self.is_narrower || outer.is_narrower,
        }
    }
}
