//! Finds a link that completes handshakes, and then delivers nothing or the same page every time.
//!
//! A connection is *suspect* if it receives nothing, or if its handshake came from too near and it receives
//! little, or as much as the one before. Two in a row cast doubt, and the host's next connection takes
//! another link for a second opinion. With strong signs, or three in a row and several hosts, the link is
//! demoted without one. Whatever a host turns out to send over another link too is no evidence.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use synrace_common::{Address, Answer, Distrust, Family, LinkSet, MAX_LINKS, NEXT_TO_NOTHING};

use super::deliveries::{Delivery, Received};
use super::signs::{self, Sign};
use crate::health::delays::{Delays, Sighting, Source};

const TO_DOUBT: usize = 2;
const TO_DEMOTE: usize = 3;
/// For a link that has lately delivered pages of several sizes, as a proxy that does relay would.
const TO_DOUBT_A_RELAY: usize = 8;
const RELAY_SIZES: usize = 3;
const LARGEST_PAGE: u32 = 1 << 20;

const MEMORY: Duration = Duration::from_secs(1800);
const MOST_EXCUSED: usize = 64;
const DOUBT_LASTS: Duration = Duration::from_secs(30);

/// Each trial may cost somebody a connection.
const FIRST_TRIAL: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
struct Demotion {
    trial_due: Instant,
    pause: Duration,
    /// How near the portal is in each family. Once answers come from further, it has gone.
    hops: [Option<u8>; 2],
    /// When a handshake last came from that near, by family.
    seen_at: [Option<Instant>; 2],
}

#[derive(Default)]
struct Record {
    /// The suspect connections since the last good one of their family.
    suspects: VecDeque<Delivery>,
    relayed_at: Option<Instant>,
    demotion: Option<Demotion>,
    restored_at: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Doubt {
    host: Address,
    links: LinkSet,
    since: Instant,
}

#[derive(Default)]
pub struct Portals {
    records: [Record; MAX_LINKS],
    doubt: Option<Doubt>,
    /// Hosts that have sent the same over two links, the oldest first.
    excused: VecDeque<(Address, Received, Instant)>,
    on_trial: LinkSet,
    trial: u8,
}

impl Received {
    fn page(self) -> Option<u32> {
        match self {
            Self::Bytes(bytes @ NEXT_TO_NOTHING..) => Some(bytes),
            _ => None,
        }
    }

    /// A page may repeat the address that was asked for.
    fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::Bytes(own), Self::Bytes(other)) => own.abs_diff(other) <= own / 10 + 16,
            _ => self == other,
        }
    }

    /// `None` until the connection has ended.
    fn differs_from(self, suspect: Self) -> Option<bool> {
        match self {
            Self::Something if suspect != Self::Nothing => None,
            Self::Plenty if suspect.page().is_some() => None,
            _ => Some(!self.is_like(suspect)),
        }
    }
}

fn sign(delivery: &Delivery, delays: &Delays) -> Sign {
    signs::of(
        delivery.handshake,
        delivery.host,
        delivery.slot,
        delays,
        &[],
    )
}

/// The two hosts' handshakes are equally quick on this link, and on another are slower and far apart.
fn is_flat(first: &Delivery, second: &Delivery, delays: &Delays) -> bool {
    let hosts = [first, second].map(|delivery| delays.sightings(delivery.host));
    let rtts = |slot| {
        let [one, other] = hosts.map(|sighting| sighting(slot, Source::Handshake)?.rtt);
        one.zip(other)
    };
    let Some((a, b)) = rtts(first.slot) else {
        return false;
    };
    let varies = |(c, d): (Duration, Duration)| {
        c.min(d) > a.max(b) * 2 && c.abs_diff(d) > Duration::from_millis(10)
    };
    a.abs_diff(b) < a / 5 + Duration::from_millis(2) && (0..MAX_LINKS).filter_map(rtts).any(varies)
}

impl Record {
    /// Whether one of the suspects is evidence.
    fn counts(&self, own: &Delivery, delays: &Delays) -> bool {
        let others = || (self.suspects.iter()).filter(|other| !std::ptr::eq(*other, own));
        let is_near = || match sign(own, delays) {
            Sign::Vouched => false,
            Sign::Unknown => others().any(|other| is_flat(own, other, delays)),
            Sign::Weak | Sign::Strong => true,
        };
        let is_canned = own.received.page().is_none()
            || others().any(|other| other.received.is_like(own.received));
        own.received == Received::Nothing || is_canned && is_near()
    }

    fn evidence(&self, delays: &Delays) -> Vec<&Delivery> {
        (self.suspects.iter())
            .filter(|one| self.counts(one, delays))
            .collect()
    }

    fn has_several_pages(&self) -> bool {
        let mut sizes = Vec::<Received>::new();
        for page in self
            .suspects
            .iter()
            .map(|one| one.received)
            .filter(|one| one.page().is_some())
        {
            sizes.extend((!sizes.iter().any(|size| size.is_like(page))).then_some(page));
        }
        sizes.len() >= RELAY_SIZES
    }

    fn demote(&mut self, now: Instant) {
        let mut hops = [None; 2];
        // A link that is back so soon was restored wrongly.
        if self.restored_at.is_none_or(|then| now - then > FIRST_TRIAL) {
            for suspect in &self.suspects {
                hops[suspect.host.family() as usize] = Some(suspect.handshake.hops);
            }
        }
        self.demotion.get_or_insert(Demotion {
            trial_due: now + FIRST_TRIAL,
            pause: FIRST_TRIAL,
            hops,
            seen_at: [None; 2],
        });
    }

    /// A portal may leave one family alone, whose connections then show nothing.
    fn has_portal_outside(&self, now: Instant, family: Family) -> bool {
        self.demotion.is_some_and(|demotion| {
            let is_there = |at: &Instant| now - *at < FIRST_TRIAL;
            demotion.hops[family as usize].is_none()
                && demotion.seen_at.iter().flatten().any(is_there)
        })
    }

    fn restore(&mut self, now: Instant) {
        if self.demotion.take().is_some() {
            self.restored_at = Some(now);
            self.suspects.clear();
        }
    }
}

impl Portals {
    pub fn adopt(&mut self, now: Instant, left: &Distrust) {
        left.lying
            .slots()
            .for_each(|slot| self.records[slot].demote(now));
        self.trial = left.trial;
    }

    pub fn forget(&mut self, slot: usize) {
        self.records[slot] = Record::default();
        self.end_doubt(slot);
    }

    fn end_doubt(&mut self, slot: usize) {
        self.doubt.take_if(|doubt| {
            doubt.links.set(slot, false);
            doubt.links.is_empty()
        });
    }

    /// A demoted link still gets copies of SYNs, so its return costs no connection.
    pub fn on_handshake(&mut self, now: Instant, answer: &Answer) {
        let (record, family) = (
            &mut self.records[answer.connection.link],
            answer.connection.id.key.family(),
        );
        let hops = Sighting::new(None, answer.ttl).hops;
        let Some(demotion) = &mut record.demotion else {
            return;
        };
        match demotion.hops[family].filter(|near| *near <= signs::ACCESS_HOPS) {
            Some(near) if near < hops => record.restore(now),
            Some(_) => demotion.seen_at[family] = Some(now),
            None => {}
        }
    }

    pub fn on_delivery(&mut self, now: Instant, delivery: &Delivery, delays: &Delays) {
        for slot in (0..MAX_LINKS).filter(|slot| *slot != delivery.slot) {
            self.take_second_opinion(now, slot, delivery, delays);
        }
        let is_excused = |(host, received, at): &(Address, Received, Instant)| {
            *host == delivery.host && received.is_like(delivery.received) && now - *at < MEMORY
        };
        if self.excused.iter().any(is_excused) {
            return;
        }
        let record = &mut self.records[delivery.slot];
        if record.has_portal_outside(now, delivery.host.family()) {
            return;
        }
        if delivery.is_update {
            let is_its =
                |old: &Delivery| (old.host, old.received) == (delivery.host, Received::Nothing);
            let place = record.suspects.iter().position(is_its);
            place.map(|place| record.suspects.remove(place));
        }
        let sign = sign(delivery, delays);
        let is_good = match delivery.received {
            Received::Nothing => false,
            Received::Bytes(bytes) => {
                // A demoted link's trial is judged against what it sent before.
                let mut before = record.suspects.iter().map(|old| old.received);
                let is_new = bytes >= NEXT_TO_NOTHING
                    && (sign < Sign::Weak || before.clone().any(|old| old.page().is_some()))
                    && !before.any(|old| old.is_like(delivery.received));
                sign == Sign::Vouched || bytes > LARGEST_PAGE || record.demotion.is_some() && is_new
            }
            Received::Something | Received::Plenty if sign >= Sign::Weak => return,
            Received::Something | Received::Plenty => true,
        };
        if !is_good {
            record.suspects.truncate(TO_DOUBT_A_RELAY - 1);
            record.suspects.push_front(*delivery);
        }
        let counts = (record.suspects.front()).is_some_and(|latest| record.counts(latest, delays));
        // One without a sign may yet show, beside the next, that the link is equally quick to all.
        let is_plain = !is_good && !counts && sign == Sign::Unknown;
        if is_good || is_plain || record.has_several_pages() {
            let family = delivery.host.family();
            if !is_plain && sign >= Sign::Weak {
                record.relayed_at = Some(now);
            }
            record.restore(now);
            record.suspects.retain(|old| {
                old.host.family() != family || is_plain && old.received != Received::Nothing
            });
            if self
                .doubt
                .is_some_and(|doubt| doubt.host.family() == family)
            {
                self.end_doubt(delivery.slot);
            }
        } else if counts {
            self.judge(now, delivery, delays);
        }
    }

    fn judge(&mut self, now: Instant, latest: &Delivery, delays: &Delays) {
        let record = &mut self.records[latest.slot];
        let evidence = record.evidence(delays);
        let is_strong = evidence.iter().all(|one| sign(one, delays) == Sign::Strong);
        let is_empty = evidence
            .iter()
            .take(TO_DOUBT)
            .all(|one| one.received == Received::Nothing);
        let relays = record.relayed_at.is_some_and(|then| now - then < MEMORY);
        let least = if relays && !is_empty {
            TO_DOUBT_A_RELAY
        } else {
            TO_DOUBT
        };
        if evidence.len() < least || record.demotion.is_some() {
            return;
        }
        // One server may have an address in each family.
        let hosts = evidence.iter().map(|one| one.host.ip());
        let hosts =
            BTreeSet::from_iter(hosts.filter(|host| Family::of(*host) == latest.host.family()));
        let is_near = evidence.iter().any(|one| sign(one, delays) >= Sign::Weak);
        let enough_hosts = if is_near { 2 } else { TO_DEMOTE };
        if is_strong || evidence.len() >= TO_DEMOTE && hosts.len() >= enough_hosts {
            record.demote(now);
            self.end_doubt(latest.slot);
        } else {
            // The second opinion may itself come from a portal.
            let earlier = self.doubt.filter(|doubt| doubt.host == latest.host);
            self.doubt = Some(Doubt {
                host: latest.host,
                links: earlier.map_or(LinkSet::NONE, |doubt| doubt.links)
                    | LinkSet::of(latest.slot),
                since: now,
            });
        }
    }

    /// `delivery` came over another link than `slot`.
    fn take_second_opinion(
        &mut self,
        now: Instant,
        slot: usize,
        delivery: &Delivery,
        delays: &Delays,
    ) {
        let record = &self.records[slot];
        let is_doubted = self
            .doubt
            .is_some_and(|doubt| doubt.links.contains(slot) && doubt.host == delivery.host);
        let suspects = (record.suspects.iter())
            .filter(|old| old.host == delivery.host && (is_doubted || record.demotion.is_some()));
        // One quiet service says nothing of its host's others, unless something else answered for it.
        let is_comparable = |old: &&Delivery| {
            old.port == delivery.port
                || sign(old, delays) >= Sign::Weak
                || suspects.clone().any(|other| other.port != old.port)
        };
        let Some(suspect) = suspects.clone().find(is_comparable) else {
            return;
        };
        let Some(differs) = delivery.received.differs_from(suspect.received) else {
            return;
        };
        if !differs && sign(delivery, delays) >= Sign::Weak {
            return;
        }
        if is_doubted {
            self.end_doubt(slot);
        }
        let record = &mut self.records[slot];
        if differs {
            return record.demote(now);
        }
        self.excused
            .drain(..self.excused.len().saturating_sub(MOST_EXCUSED - 1));
        self.excused
            .push_back((delivery.host, delivery.received, now));
        record.suspects.retain(|old| old.host != delivery.host);
        if record.evidence(delays).len() < TO_DOUBT {
            record.restore(now);
        }
    }

    pub fn advance(&mut self, now: Instant) {
        self.doubt.take_if(|doubt| now - doubt.since >= DOUBT_LASTS);
        for (slot, record) in self.records.iter_mut().enumerate() {
            if let Some(demotion) = record.demotion.as_mut().filter(|own| own.trial_due <= now) {
                demotion.pause = (demotion.pause * 2).min(LONGEST_PAUSE);
                demotion.trial_due = now + demotion.pause;
                (self.on_trial, self.trial) = (LinkSet::of(slot), self.trial.wrapping_add(1));
            }
        }
        self.on_trial &= self.lying();
    }

    pub fn lying(&self) -> LinkSet {
        LinkSet::ALL.filter(|slot| self.records[slot].demotion.is_some())
    }

    pub fn doubted(&self) -> LinkSet {
        self.doubt.map_or(LinkSet::NONE, |doubt| doubt.links)
    }

    pub fn place(&self, distrust: &mut Distrust) {
        distrust.lying = self.lying();
        distrust.doubted = self.doubted();
        distrust.doubted_host = self.doubt.map(|doubt| doubt.host).unwrap_or_default();
        (distrust.on_trial, distrust.trial) = (self.on_trial & self.lying(), self.trial);
    }
}
