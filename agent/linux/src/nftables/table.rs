//! Writes a table of the `inet` family, and puts it back when another program has changed it.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, InetHookNumber, NfTablesMessage as Nft,
    TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::listing::{Drops, Listing, in_inet};
use super::rule::Rule;
use crate::netlink::{Netlink, tolerate};

/// A base chain whose policy is to accept.
#[derive(PartialEq)]
pub struct Chain {
    pub name: &'static str,
    /// "filter" or "nat".
    pub kind: &'static str,
    pub hook: InetHookNumber,
    pub priority: i32,
    pub rules: Vec<Rule>,
}

pub struct Table {
    name: &'static str,
    /// The chains that this process last wrote, and how the kernel then listed them. Each kernel adds
    /// attributes of its own, so only its listing can be compared with a later one.
    written: Option<(Vec<Chain>, Listing)>,
}

#[derive(Default)]
pub struct Repair {
    /// The chains that were missing, or did something else.
    pub chains: Vec<&'static str>,
    /// Another program had changed what this process wrote.
    pub was_damaged: bool,
    /// There was no such table.
    pub was_missing: bool,
}

impl Table {
    pub fn named(name: &'static str) -> Self {
        Self {
            name,
            written: None,
        }
    }

    /// The counts of drops survive a repair. Without chains there is no table.
    pub fn ensure(&mut self, chains: Vec<Chain>) -> io::Result<Repair> {
        let names: Vec<_> = chains.iter().map(|chain| chain.name).collect();
        let (before, drops) = Listing::read(self.name, &names)?;
        if chains.is_empty() {
            self.written = None;
            if before.has_table() {
                Self::named(self.name).remove()?;
            }
            return Ok(Repair::default());
        }
        let expected = (self.written.as_ref()).filter(|(written, _)| *written == chains);
        if expected.is_some_and(|(_, listing)| *listing == before) {
            return Ok(Repair::default());
        }
        let was_damaged = expected.is_some();
        self.replace(&chains, drops)?;
        let (after, _) = Listing::read(self.name, &names)?;
        let differed = names
            .into_iter()
            .filter(|name| !before.does_the_work_of(&after, name));
        let repair = Repair {
            chains: differed.collect(),
            was_damaged,
            was_missing: !before.has_table(),
        };
        // A firewall's reload may have flushed it again already.
        let rules: usize = chains.iter().map(|chain| chain.rules.len()).sum();
        self.written = (after.rules() == rules).then_some((chains, after));
        Ok(repair)
    }

    /// The packets that its rules have dropped, by the reason given to [`Rule::drop`].
    pub fn drops(&self) -> Drops {
        Listing::read(self.name, &[]).map_or_else(|_| Drops::new(), |(_, drops)| drops)
    }

    pub fn remove(self) -> io::Result<()> {
        let outcome = commit(vec![(Nft::DeleteTable(self.message()), 0)]);
        let absent = [libc::ENOENT, libc::EOPNOTSUPP, libc::EPROTONOSUPPORT];
        tolerate(outcome, &absent)
    }

    /// In one transaction, so that no packet sees half of it.
    fn replace(&self, chains: &[Chain], mut drops: Drops) -> io::Result<()> {
        // Adding the table first lets the deletion succeed whether or not it was there.
        let mut changes = vec![
            (Nft::NewTable(self.message()), NLM_F_CREATE),
            (Nft::DeleteTable(self.message()), 0),
            (Nft::NewTable(self.message()), NLM_F_CREATE),
        ];
        for chain in chains {
            changes.push((Nft::NewChain(chain.message(self.name)), NLM_F_CREATE));
            changes.extend(chain.rules.iter().map(|rule| {
                let dropped = rule.reason.and_then(|reason| drops.remove(reason));
                let rule = rule.message(self.name, chain.name, dropped.unwrap_or(0));
                (Nft::NewRule(rule), NLM_F_CREATE | NLM_F_APPEND)
            }));
        }
        commit(changes)
    }

    fn message(&self) -> TableMessage {
        let attributes = vec![TableAttribute::Name(self.name.into())];
        TableMessage { attributes }
    }
}

impl Chain {
    fn message(&self, table: &str) -> ChainMessage {
        let attributes = vec![
            ChainAttribute::Table(table.into()),
            ChainAttribute::Name(self.name.into()),
            ChainAttribute::Type(self.kind.into()),
            ChainAttribute::Hook(vec![
                Hook::Number(HookNumber::Inet(self.hook)),
                Hook::Priority(self.priority.cast_unsigned()),
            ]),
        ];
        ChainMessage { attributes }
    }
}

fn commit(mut changes: Vec<(Nft, u16)>) -> io::Result<()> {
    if let Some((_, flags)) = changes.last_mut() {
        *flags |= NLM_F_ACK;
    }
    let bracket = |message| {
        let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
        [(NetfilterMessage::new(header, message), 0)]
    };
    let batch = (bracket(ControlMessage::BatchBegin).into_iter())
        .chain((changes.into_iter()).map(|(change, flags)| (in_inet(change), flags)))
        .chain(bracket(ControlMessage::BatchEnd));
    Netlink::open(NETLINK_NETFILTER)?.exchange(batch, drop)
}
