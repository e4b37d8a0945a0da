//! Whom a probe may be sent to: hosts that the user named, or that the LAN was talking to anyway.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use synrace_common::LinkSet;

/// How long after the LAN last used a destination it may still be asked.
const MEMORY: Duration = Duration::from_secs(600);

/// Routine probes stop once the LAN has been quiet for this long.
const RECENT: Duration = Duration::from_secs(60);

/// Of each sort: those that have answered a probe, and those that have not.
const MOST_KEPT: usize = 8;

struct Target {
    address: IpAddr,
    /// `None` for one that the user named.
    last_used: Option<Instant>,
    /// The links on which it has answered.
    answered_on: LinkSet,
    /// How often it was asked since it last answered.
    unanswered: u32,
    /// One that the LAN has connected to.
    tcp_port: Option<u16>,
    last_timed: Option<Instant>,
}

#[derive(Default)]
pub struct Targets(Vec<Target>);

impl Targets {
    pub fn set_named(&mut self, named: &[IpAddr]) {
        self.0
            .retain(|target| target.last_used.is_none() == named.contains(&target.address));
        for address in named {
            self.add(*address, None);
        }
    }

    pub fn forget_destinations(&mut self) {
        self.0.retain(|target| target.last_used.is_none());
    }

    pub fn note_use(&mut self, now: Instant, address: IpAddr, tcp_port: Option<u16>) {
        self.add(address, Some(now));
        if let Some(target) = self.0.iter_mut().find(|target| target.address == address) {
            target.tcp_port = tcp_port.or(target.tcp_port);
        }
        for is_proven in [false, true] {
            let of_sort =
                |t: &Target| t.last_used.is_some() && t.answered_on.is_empty() != is_proven;
            let sort = self.0.iter().enumerate().filter(|(_, t)| of_sort(t));
            if sort.clone().count() > MOST_KEPT
                && let Some((oldest, _)) = sort.min_by_key(|(_, target)| target.last_used)
            {
                self.0.remove(oldest);
            }
        }
    }

    fn add(&mut self, address: IpAddr, last_used: Option<Instant>) {
        match self.0.iter_mut().find(|target| target.address == address) {
            Some(target) => target.last_used = target.last_used.and(last_used),
            None => self.0.push(Target {
                address,
                last_used,
                answered_on: LinkSet::NONE,
                unanswered: 0,
                tcp_port: None,
                last_timed: None,
            }),
        }
    }

    pub fn note_answer(&mut self, address: IpAddr, slot: usize) {
        if let Some(target) = self.0.iter_mut().find(|target| target.address == address) {
            target.answered_on.set(slot, true);
            target.unanswered = 0;
        }
    }

    /// How many of `addresses` have answered on the link before.
    pub fn proven_among(&self, addresses: &[IpAddr], slot: usize) -> usize {
        let is_proven = |t: &&Target| t.answered_on.contains(slot);
        let proven = self.0.iter().filter(is_proven);
        proven.filter(|t| addresses.contains(&t.address)).count()
    }

    pub fn any_is_recent(&self, now: Instant) -> bool {
        (self.0.iter()).any(|target| target.last_used.is_none_or(|used| now - used < RECENT))
    }

    fn fit(&mut self, now: Instant) -> Vec<&mut Target> {
        self.0
            .retain(|target| target.last_used.is_none_or(|used| now - used < MEMORY));
        // A private address is probably a modem's, which answers on one link, line or no line.
        let has_public = self.0.iter().any(|target| !is_private(target.address));
        (self.0.iter_mut())
            .filter(|t| !has_public || t.last_used.is_none() || !is_private(t.address))
            .collect()
    }

    /// For a routine round: those that answer take turns, and a newcomer gets one try beside them.
    pub fn take_turn(&mut self, now: Instant) -> Vec<IpAddr> {
        let is_answering = |t: &&mut Target| !t.answered_on.is_empty() && t.unanswered < 3;
        let (answering, others): (Vec<_>, Vec<_>) =
            self.fit(now).into_iter().partition(is_answering);
        let regular = answering.into_iter().min_by_key(|target| target.last_timed);
        let newcomer = (others.into_iter())
            .filter(|target| target.last_timed.is_none_or(|then| now - then >= RECENT))
            .max_by_key(|target| target.last_used);
        let chosen = regular.into_iter().chain(newcomer).map(|target| {
            target.unanswered = target.unanswered.saturating_add(1);
            target.last_timed = Some(now);
            target.address
        });
        chosen.collect()
    }

    /// For the probes that are no pings: the latest hosts, with their TCP ports.
    pub fn latest(&mut self, now: Instant) -> impl Iterator<Item = (IpAddr, Option<u16>)> {
        let mut fit = self.fit(now);
        fit.sort_by_key(|target| Reverse(target.last_used));
        (fit.into_iter()).map(|target| (target.address, target.tcp_port))
    }

    /// The likeliest to answer, on `slot` above all.
    pub fn choose(&mut self, now: Instant, most: usize, slot: usize) -> Vec<IpAddr> {
        let mut fit = self.fit(now);
        fit.sort_by_key(|target| {
            let on_this_link = target.answered_on.contains(slot);
            (
                // One that has stopped answering gives the others a turn.
                target.unanswered / 8,
                target.last_used.is_some(),
                target.answered_on.is_empty(),
                !on_this_link,
                Reverse(target.last_used),
            )
        });
        let chosen = fit.into_iter().take(most).map(|target| {
            target.unanswered = target.unanswered.saturating_add(1);
            target.address
        });
        chosen.collect()
    }
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_private() || v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unique_local(),
    }
}
