//! Finds a link that answers DNS queries with an address of its own, or with none.
//!
//! Honest answers differ between links too, as a CDN gives each its nearest server. So it takes more: the
//! answer comes from too near, or several names all get one address while they differ on another link.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use etherparse::{SlicedPacket, TransportSlice};
use simple_dns::Packet;
use simple_dns::rdata::RData;
use synrace_common::{FlowKey, LinkSet, MAX_LINKS};

use super::signs::{self, Sign};
use crate::health::delays::{Delays, Sighting};

/// Answers that may yet get a twin from another link.
const MOST_KEPT: usize = 128;
const NAMES_TO_CONVICT: usize = 3;
/// A portal lets a few names through, such as its own.
const ANSWERS_TO_CLEAR: u8 = 3;
/// For a link whose answers are not seen any more, because DNS is not raced.
const VERDICT_LASTS: Duration = Duration::from_secs(120);

#[derive(Clone)]
struct Lookup {
    key: FlowKey,
    id: u16,
    slot: usize,
    seen: Sighting,
    name: String,
    addresses: Vec<IpAddr>,
}

#[derive(Default)]
struct Record {
    /// In a row and with the same addresses, each with another link's answer if that differed.
    suspects: Vec<(Lookup, Option<Vec<IpAddr>>)>,
    /// The addresses that it makes up, and when it last did.
    verdict: Option<(Vec<IpAddr>, Instant)>,
    true_answers: u8,
    /// Another link's answers for the names in a row that had no address on this one.
    denied: Vec<Lookup>,
    /// Another link has confirmed these, though they looked made up.
    confirmed: Vec<IpAddr>,
}

#[derive(Default)]
pub struct Lookups {
    recent: VecDeque<Lookup>,
    records: [Record; MAX_LINKS],
}

fn share_any(some: &[IpAddr], others: &[IpAddr]) -> bool {
    some.iter().any(|address| others.contains(address))
}

fn parse(key: FlowKey, slot: usize, seen: Sighting, frame: &[u8]) -> Option<Lookup> {
    let TransportSlice::Udp(udp) = SlicedPacket::from_ethernet(frame).ok()?.transport? else {
        return None;
    };
    let message = Packet::parse(udp.payload()).ok()?;
    let addresses = message
        .answers
        .iter()
        .filter_map(|record| match &record.rdata {
            RData::A(a) => Some(IpAddr::from(Ipv4Addr::from(a.address))),
            RData::AAAA(aaaa) => Some(Ipv6Addr::from(aaaa.address).into()),
            _ => None,
        });
    Some(Lookup {
        key,
        id: message.id(),
        slot,
        seen,
        name: message.questions.first()?.qname.to_string().to_lowercase(),
        addresses: addresses.collect(),
    })
}

impl Lookups {
    pub fn on_answer(
        &mut self,
        now: Instant,
        key: FlowKey,
        slot: usize,
        seen: Sighting,
        frame: &[u8],
        delays: &Delays,
    ) {
        let Some(lookup) = parse(key, slot, seen, frame) else {
            return;
        };
        self.records[slot].on_answer(now, &lookup, delays);
        let is_twin = |old: &&Lookup| {
            (old.key, old.id, &old.name) == (key, lookup.id, &lookup.name) && old.slot != slot
        };
        for twin in self.recent.iter().filter(is_twin) {
            for (own, other) in [(twin, &lookup), (&lookup, twin)] {
                let is_made_up = (self.records[other.slot].verdict.as_ref())
                    .is_some_and(|(made_up, _)| share_any(made_up, &other.addresses));
                if !(is_made_up && own.addresses.is_empty()) {
                    self.records[own.slot].compare(now, own, other, delays);
                }
            }
        }
        self.recent.truncate(MOST_KEPT - 1);
        self.recent.push_front(lookup);
    }

    pub fn advance(&mut self, now: Instant) {
        for record in &mut self.records {
            record.verdict.take_if(|(_, at)| now - *at >= VERDICT_LASTS);
        }
    }

    pub fn forget(&mut self, slot: usize) {
        self.records[slot] = Record::default();
    }

    pub fn intercepting(&self) -> LinkSet {
        LinkSet::ALL.filter(|slot| self.records[slot].verdict.is_some())
    }
}

impl Record {
    fn convict(&mut self, now: Instant, lookup: &Lookup) {
        let (made_up, at) = self.verdict.get_or_insert((Vec::new(), now));
        if !share_any(made_up, &lookup.addresses) {
            // A portal has one address in each family.
            made_up.retain(|old| {
                lookup
                    .addresses
                    .iter()
                    .all(|new| new.is_ipv4() != old.is_ipv4())
            });
            made_up.extend(&lookup.addresses);
        }
        (*at, self.true_answers) = (now, 0);
    }

    /// Takes an answer by itself, which is all there is if queries are not raced.
    fn on_answer(&mut self, now: Instant, lookup: &Lookup, delays: &Delays) {
        let Some(first) = lookup.addresses.first() else {
            return;
        };
        self.denied.clear();
        match &self.verdict {
            Some((made_up, _)) if share_any(made_up, &lookup.addresses) => {
                return self.convict(now, lookup);
            }
            Some((made_up, _))
                if made_up.is_empty()
                    || made_up.iter().any(|old| old.is_ipv4() == first.is_ipv4()) =>
            {
                self.true_answers += 1;
                self.verdict
                    .take_if(|_| self.true_answers >= ANSWERS_TO_CLEAR);
            }
            _ => {}
        }
        self.suspects.retain(|(old, _)| {
            old.addresses[0].is_ipv4() != first.is_ipv4()
                || share_any(&old.addresses, &lookup.addresses)
        });
        if share_any(&self.confirmed, &lookup.addresses) {
            return;
        }
        let sign = signs::of(
            lookup.seen,
            lookup.key.remote_address,
            lookup.slot,
            delays,
            &[],
        );
        let is_another_name = |(old, _): &(Lookup, _)| {
            old.name != lookup.name && share_any(&old.addresses, &lookup.addresses)
        };
        if sign >= Sign::Weak && self.suspects.iter().any(is_another_name) {
            self.convict(now, lookup);
        }
        self.suspects.truncate(4 * NAMES_TO_CONVICT);
        self.suspects.insert(0, (lookup.clone(), None));
    }

    /// `other` answers the same query on another link.
    fn compare(&mut self, now: Instant, own: &Lookup, other: &Lookup, delays: &Delays) {
        let sign = signs::of(
            own.seen,
            own.key.remote_address,
            own.slot,
            delays,
            &[other.seen],
        );
        // A link may simply be shorter than the other. No honest resolver is its gateway, though.
        let is_near = sign == Sign::Strong || sign == Sign::Weak && own.seen.hops == 0;
        if own.addresses.is_empty() {
            if !other.addresses.is_empty() {
                // One address for several names that do not exist is the other link's invention.
                self.denied.retain(|old| {
                    old.name != own.name && !share_any(&old.addresses, &other.addresses)
                });
                self.denied.truncate(NAMES_TO_CONVICT);
                self.denied.push(other.clone());
                if is_near || self.denied.len() >= NAMES_TO_CONVICT {
                    self.convict(now, own);
                }
            }
            return;
        }
        if share_any(&own.addresses, &other.addresses) {
            self.suspects.clear();
            if self
                .verdict
                .take_if(|(made_up, _)| share_any(made_up, &own.addresses))
                .is_some()
            {
                self.confirmed = own.addresses.clone();
            }
            return;
        }
        let is_it = |(old, _): &&mut (Lookup, _)| (old.key, old.id) == (own.key, own.id);
        if let Some((_, elsewhere)) = self.suspects.iter_mut().find(is_it) {
            *elsewhere = Some(other.addresses.clone());
        }
        let mut contradicted: Vec<_> = (self.suspects.iter())
            .filter(|(old, _)| share_any(&old.addresses, &own.addresses))
            .filter_map(|(old, elsewhere)| Some((&old.name, elsewhere.as_ref()?)))
            .collect();
        contradicted.sort();
        contradicted.dedup_by_key(|(name, _)| *name);
        let varies = contradicted
            .iter()
            .any(|(_, there)| !share_any(there, &other.addresses));
        if is_near || contradicted.len() >= NAMES_TO_CONVICT && (varies || sign == Sign::Weak) {
            self.convict(now, own);
        }
    }
}
