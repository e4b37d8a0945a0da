//! Portals, in simulated time. The tests in `tests/tests/e2e/liars/` have the real thing.

use std::net::IpAddr;
use std::time::Duration;

use synrace_common::{Answer, Connection};

use super::*;
use crate::health::delays::Source;
use crate::race::examples::{ms, won};

/// Hops away.
const PORTAL: u8 = 1;
const SERVER: u8 = 9;
const LAST: usize = 2;

struct World {
    trust: Trust,
    delays: Delays,
    now: Instant,
    port: u16,
}

impl World {
    fn new() -> Self {
        let (trust, delays) = Default::default();
        Self {
            trust,
            delays,
            now: Instant::now(),
            port: 80,
        }
    }

    /// A request on `link` that gets so many bytes. The last link's copy reaches the real server.
    fn fetch(&mut self, link: usize, host: u8, hops: u8, bytes: u32) {
        let mut connection = Connection {
            link,
            choices: LinkSet(0b11),
            ..Connection::default()
        };
        let host = IpAddr::from([203, 0, 113, host]).into();
        connection.id.key.remote_address = host;
        connection.id.key.remote_port = self.port.to_be();
        for (slot, hops) in [(link, hops), (LAST, SERVER)] {
            let seen = Sighting::new(Some(ms(5) * hops.into()), 64 - hops);
            self.delays
                .add(self.now, host, slot, Source::Handshake, seen);
        }
        let (rtt, ttl) = (Some(ms(5) * hops.into()), 64 - hops);
        self.trust.on_event(
            self.now,
            &won(Answer {
                connection,
                rtt,
                ttl,
                ..Answer::default()
            }),
            &self.delays,
        );
        (connection.client_seq, connection.acks[0]) = (300, bytes + 2);
        self.trust
            .on_event(self.now, &Event::Finished(connection), &self.delays);
    }

    fn ping(&mut self, link: usize, host: u8, hops: u8) {
        let (host, seen) = (
            IpAddr::from([203, 0, 113, host]).into(),
            Sighting::new(Some(ms(5) * hops.into()), 64 - hops),
        );
        self.delays.add(self.now, host, link, Source::Ping, seen);
    }

    fn distrust(&mut self) -> Distrust {
        let mut distrust = Distrust::default();
        self.trust.advance(self.now, &self.delays, |_| None);
        self.trust.place(&mut distrust);
        distrust
    }
}

#[test]
fn three_hosts_that_send_nothing_or_one_page_demote_a_link() {
    for (hops, bytes) in [(SERVER, 0), (PORTAL, 200), (PORTAL, 30_000)] {
        let mut world = World::new();
        (1..=3).for_each(|host| world.fetch(0, host, hops, bytes));
        assert_eq!(world.distrust().lying, LinkSet::of(0), "{bytes}");
    }
}

#[test]
fn one_host_takes_a_second_opinion() {
    for (elsewhere, lying) in [(0, LinkSet::NONE), (50_000, LinkSet::of(0))] {
        let mut world = World::new();
        (0..2).for_each(|_| world.fetch(0, 1, SERVER, 0));
        assert_eq!(
            (world.distrust().doubted, world.distrust().lying),
            (LinkSet::of(0), LinkSet::NONE)
        );
        world.fetch(1, 1, SERVER, elsewhere);
        (0..5).for_each(|_| world.fetch(0, 1, SERVER, 0));
        assert_eq!(
            (world.distrust().doubted, world.distrust().lying),
            (LinkSet::NONE, lying)
        );
    }
}

#[test]
fn short_or_equal_answers_from_far_away_are_no_evidence() {
    let mut world = World::new();
    for (host, bytes) in (1..30).zip([100, 100, 100, 30_000, 30_000, 30_000].into_iter().cycle()) {
        world.fetch(0, host, SERVER, bytes);
        assert!((world.distrust().doubted | world.distrust().lying).is_empty());
    }
}

#[test]
fn slow_pings_cast_doubt_only_once_there_are_several() {
    for (pings, lying) in [(1, LinkSet::NONE), (2, LinkSet::NONE), (3, LinkSet::of(0))] {
        let mut world = World::new();
        let host = IpAddr::from([203, 0, 113, 1]).into();
        let slow = Sighting::new(Some(ms(300)), 64 - SERVER);
        for _ in 0..pings {
            world.delays.add(world.now, host, 0, Source::Ping, slow);
        }
        (0..2).for_each(|_| world.fetch(0, 1, SERVER, 10_000));
        world.fetch(1, 1, SERVER, 300_000);
        assert_eq!(world.distrust().lying, lying, "{pings}");
    }
}

#[test]
fn a_liar_that_looks_far_away_is_tried_ever_more_rarely_until_it_delivers() {
    let mut world = World::new();
    (1..=3).for_each(|host| world.fetch(0, host, SERVER, 0));
    let trials = [29, 1, 59, 1, 120].map(|seconds| {
        world.now += Duration::from_secs(seconds);
        world.distrust().trial
    });
    assert_eq!(trials, [0, 1, 1, 2, 3]);
    world.fetch(0, 4, SERVER, 50_000);
    assert_eq!(world.distrust().lying, LinkSet::NONE);
}

#[test]
fn a_quiet_service_is_not_judged_by_its_hosts_others() {
    let mut world = World::new();
    world.port = 9000;
    [1, 2, 1]
        .into_iter()
        .for_each(|host| world.fetch(0, host, SERVER, 0));
    world.port = 80;
    world.fetch(1, 1, SERVER, 50_000);
    assert_eq!(world.distrust().lying, LinkSet::NONE);
}

#[test]
fn two_portals_do_not_excuse_each_other() {
    let mut world = World::new();
    for link in [0, 1] {
        world.ping(link, 2, SERVER);
        (0..2).for_each(|_| world.fetch(link, 1, PORTAL, 200));
    }
    assert_eq!(world.distrust().doubted, LinkSet(0b11));
    world.fetch(LAST, 1, SERVER, 50_000);
    assert_eq!(world.distrust().lying, LinkSet(0b11));
}

#[test]
fn a_portals_page_does_not_restore_its_link_after_a_restart() {
    let mut world = World::new();
    let left = Distrust {
        lying: LinkSet::of(0),
        ..Distrust::default()
    };
    world.trust.adopt(world.now, &left);
    (1..=2).for_each(|host| world.fetch(0, host, PORTAL, 30_000));
    assert_eq!(world.distrust().lying, LinkSet::of(0));
}
