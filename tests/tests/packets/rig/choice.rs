//! Rules for the router, and a look at the links that it then chooses.

use std::cell::Cell;

use bytemuck::bytes_of;
use libbpf_rs::{MapCore, MapFlags};
use synrace_common::{LinkSet, Matches, Pattern, Rule, Rulebook};

use super::{Connection, Fate, Packet, Router, udp};

/// Races each flow afresh on these links, and falls back on the others.
pub fn via(links: u8) -> Rule {
    Rule {
        links: LinkSet(links),
        falls_back: 1,
        order: [0, 1, 2, 3, 4, 5, 6, 7],
        ..Rule::default()
    }
}

pub fn via_bond() -> Rule {
    Rule {
        bonds: 1,
        ..via(u8::MAX)
    }
}

impl Router<'_> {
    /// Fills the other rulebook and switches to it, as the agent does.
    pub fn set_rules(&self, rules: &[(Pattern, Rule)]) {
        let rules = [rules, &[(Pattern::default(), via(u8::MAX))]].concat();
        let book = self.read::<synrace_common::Site>("site").rulebook ^ 1;
        let trie = self.machine.map("matches");
        for key in trie.keys().filter(|key| key[4] == book).collect::<Vec<_>>() {
            trie.delete(&key).unwrap();
        }
        let matches = Matches::of(rules.iter().map(|(pattern, _)| pattern));
        for (key, set) in matches.entries(book) {
            trie.update(bytes_of(&key), bytes_of(&set), MapFlags::ANY)
                .unwrap();
        }
        let rulebook = Rulebook::new(matches.fields(), rules.iter().map(|(_, rule)| *rule));
        (self.machine.map("rules"))
            .update(
                bytes_of(&u32::from(book)),
                bytes_of(&rulebook),
                MapFlags::ANY,
            )
            .unwrap();
        self.configure(|site| site.rulebook = book);
    }

    /// For all traffic.
    pub fn set_rule(&self, rule: Rule) {
        self.set_rules(&[(Pattern::default(), rule)]);
    }

    /// From a new port of client 1 to port 443 of server 1.
    pub fn new_connection(&self) -> Connection {
        thread_local!(static FLOWS: Cell<u32> = const { Cell::new(0) });
        self.plan.nth_connection(FLOWS.replace(FLOWS.get() + 1))
    }

    #[track_caller]
    pub fn links_of(&self, packet: &Packet) -> Vec<usize> {
        match self.egress(packet) {
            Fate::Dropped("no_link") => Vec::new(),
            fate => fate.links(),
        }
    }

    /// The links of a new connection and of a new UDP flow.
    pub fn choices(&self) -> (Vec<usize>, Vec<usize>) {
        let tcp = self.new_connection();
        (
            self.links_of(&tcp.syn()),
            self.links_of(&udp(tcp.client, tcp.server)),
        )
    }
}
