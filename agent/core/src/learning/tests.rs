//! `adaptive` in simulated time, over links that carry a doubling window up to their rate.

use std::net::IpAddr;
use std::time::Duration;

use synrace_common::Answer;

use super::*;
use crate::race::examples::ms;
use crate::snapshot::tests::verdicts;

#[derive(Clone, Copy)]
struct Link {
    rtt: Duration,
    mbit: f64,
}

fn link(rtt: u64, mbit: f64) -> Link {
    Link { rtt: ms(rtt), mbit }
}

struct World {
    learning: Learning,
    links: Vec<Link>,
    now: Instant,
    host: Address,
    flows: u32,
    site: Site,
}

impl World {
    fn new(links: &[Link]) -> Self {
        Self {
            learning: Learning::default(),
            links: links.to_vec(),
            now: Instant::now(),
            host: host(1),
            flows: 0,
            site: verdicts(2, "").site,
        }
    }

    fn tell(&mut self, event: Event) {
        self.learning.on_event(self.now, &event, &self.site);
    }

    /// Runs a race, and returns its winner.
    fn connect(&mut self) -> Connection {
        self.flows += 1;
        let mut flow = Connection {
            algorithm: Algorithm::ADAPTIVE,
            ..Connection::default()
        };
        (flow.id.client_isn, flow.id.key.remote_address) = (self.flows, self.host);
        for (link, Link { rtt, .. }) in (0..).zip(self.links.clone()) {
            self.tell(Event::Lost(answer(flow.on_link(link), Some(rtt))));
        }
        let plan = self.learning.plan(self.now, self.host);
        let (handicaps, demoted) = (
            self.learning.handicaps(self.now, &plan),
            self.learning.demoted(self.now),
        );
        let winner = (0..self.links.len()).min_by_key(|slot| {
            let rank = [!plan.trial, demoted].map(|links| links.contains(*slot));
            (rank, self.links[*slot].rtt + handicaps[*slot])
        });
        flow.link = winner.unwrap();
        self.tell(won(flow, 0));
        flow
    }

    /// From byte `from` on, with the window starting afresh.
    fn carry(&mut self, flow: &mut Connection, bytes: u32) {
        let (link, start, from) = (self.links[flow.link], self.now, flow.acks[DOWN]);
        for done in (1..=bytes.div_ceil(16_384)).map(|step| bytes.min(step * 16_384)) {
            let rounds = transfers::slow_start_rounds(done.into()).ceil();
            let sending = Duration::from_secs_f64(f64::from(done) * 8.0 / link.mbit / 1e6);
            self.now = start + link.rtt.mul_f64(rounds).max(link.rtt + sending);
            flow.acks[DOWN] = from + done;
            self.tell(Event::Progressed(*flow));
        }
    }

    fn download(&mut self, bytes: u32) -> usize {
        let mut flow = self.connect();
        self.carry(&mut flow, bytes);
        self.tell(Event::Finished(flow));
        self.now += ms(100);
        flow.link
    }

    fn downloads(&mut self, count: usize, bytes: u32) -> Vec<usize> {
        (0..count).map(|_| self.download(bytes)).collect()
    }
}

fn answer(connection: Connection, rtt: Option<Duration>) -> Answer {
    Answer {
        connection,
        rtt,
        entrants: LinkSet(0b11),
        ..Answer::default()
    }
}

fn won(flow: Connection, picked: u8) -> Event<'static> {
    Event::Won {
        answer: answer(flow, None),
        picked: LinkSet(picked),
        placed: 0,
    }
}

fn host(number: u8) -> Address {
    IpAddr::from([203, 0, 113, number]).into()
}

fn count(links: &[usize], slot: usize) -> usize {
    links.iter().filter(|link| **link == slot).count()
}

#[test]
fn large_flows_take_the_wide_link_and_small_ones_the_short_link() {
    let mut world = World::new(&[link(10, 10.0), link(25, 200.0)]);
    assert_eq!(world.downloads(6, 3_000_000), [0, 1, 1, 1, 1, 1]);
    world.host = host(2);
    assert_eq!(world.downloads(4, 5000), [1, 0, 0, 0]);
    assert_eq!(world.learning.demoted(world.now), LinkSet::NONE);
    let measured = world.learning.bytes_per_second(world.now, 0, DOWN).unwrap();
    assert!((1.2e6..1.3e6).contains(&measured), "{measured}");
}

#[test]
fn where_only_the_rtt_matters_it_is_a_plain_race() {
    let mut world = World::new(&[link(120, 300.0), link(80, 300.0)]);
    assert_eq!(world.downloads(100, 1_000_000), [1; 100]);
}

#[test]
fn it_leaves_a_link_that_has_slowed_and_finds_out_when_that_is_over() {
    let mut world = World::new(&[link(20, 2.0), link(20, 6.0)]);
    assert_eq!(world.downloads(8, 2_000_000)[2..], [1; 6]);
    world.links[1].mbit = 0.6;
    let after_the_drop = world.downloads(400, 2_000_000);
    assert_eq!(after_the_drop[..12], [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let trials = count(&after_the_drop, 1);
    assert!((2..=5).contains(&trials), "{after_the_drop:?}");
    world.links[1].mbit = 6.0;
    assert!(count(&world.downloads(200, 2_000_000)[130..], 1) > 65);
}

#[test]
fn one_unlucky_transfer_is_soon_forgiven() {
    let mut world = World::new(&[link(20, 100.0), link(20, 60.0)]);
    world.downloads(10, 3_000_000);
    world.links[0].mbit = 35.0;
    assert_eq!(world.download(3_000_000), 0);
    world.links[0].mbit = 100.0;
    assert!(count(&world.downloads(15, 3_000_000), 1) <= 4);
}

#[test]
fn a_burst_is_spread_by_capacity() {
    let mut world = World::new(&[link(10, 10.0), link(20, 40.0)]);
    let burst = |world: &mut World| (0..50).map(|_| world.connect().link).collect::<Vec<_>>();
    let on_first = count(&burst(&mut world), 0);
    assert!((24..=27).contains(&on_first), "nothing is known yet");
    world.now += ms(5000);
    world.downloads(4, 5_000_000);
    assert!((9..=11).contains(&count(&burst(&mut world), 0)));
}

#[test]
fn a_slow_host_or_an_idle_connection_says_nothing_against_a_link() {
    let mut world = World::new(&[link(10, 100.0), link(30, 50.0)]);
    world.downloads(3, 10_000_000);
    let before = world.learning.bytes_per_second(world.now, 0, DOWN).unwrap();
    let mut kept_open = world.connect();
    for _ in 0..5 {
        world.carry(&mut kept_open, 10_000_000);
        world.now += ms(3000);
        world.learning.advance(world.now, &Site::default());
    }
    world.links = vec![link(10, 1.0), link(30, 1.0)];
    for number in 2..20 {
        world.host = host(number);
        world.download(200_000);
    }
    let after = world.learning.bytes_per_second(world.now, 0, DOWN).unwrap();
    assert!(after > before * 0.9, "{before} fell to {after}");
    assert_eq!(world.learning.demoted(world.now), LinkSet::NONE);
}

#[test]
fn a_link_that_carries_little_is_demoted() {
    let mut world = World::new(&[link(2, 0.5), link(30, 100.0)]);
    assert_eq!(world.downloads(3, 1_000_000), [0, 1, 1]);
    let reason = world.learning.why_demoted(world.now, 0).unwrap();
    assert!(reason.starts_with("it carries 0.50 Mbit/s"), "{reason}");
}

#[test]
fn a_bandit_gives_up_a_link_that_refuses_or_ignores_the_host() {
    let site = Site {
        healthy: [LinkSet(0b11); 2],
        ..Site::default()
    };
    let flow = Connection {
        algorithm: Algorithm::EPSILON_GREEDY,
        choices: LinkSet(0b11),
        ..Connection::default()
    };
    let refused = Event::Refused {
        answer: answer(flow.on_link(1), None),
        frame: &[],
    };
    for failure in [refused, won(flow, 0b10)] {
        let (mut learning, now) = (Learning::default(), Instant::now());
        let finished = Event::Finished(Connection {
            acks: [9000, 0],
            ..flow
        });
        for event in [won(flow, 0b01), finished, failure] {
            learning.on_event(now, &event, &site);
        }
        let updates = learning.take_new_odds().into_iter();
        let odds: Vec<_> = updates.map(|(_, odds)| odds.links[1] / 100).collect();
        assert_eq!(odds, [600, 30]);
    }
}

#[test]
fn a_lasting_slowdown_is_not_forgiven() {
    let mut world = World::new(&[link(70, 100.0), link(90, 25.0)]);
    world.downloads(10, 2_000_000);
    world.links[0].mbit = 5.0;
    assert_eq!(world.download(900_000), 0);
    assert_eq!(world.downloads(20, 2_000_000), [1; 20]);
}

#[test]
fn only_a_host_that_serves_files_is_planned_as_bulk() {
    for (bytes, is_bulk) in [(5000, 0), (1_000_000, 1)] {
        let mut world = World::new(&[link(40, 100.0), link(46, 100.0)]);
        world.downloads(3, bytes);
        assert_eq!(world.learning.plan(world.now, world.host).is_bulk, is_bulk);
    }
}

#[test]
fn the_datapath_is_told_only_of_a_plan_that_has_changed() {
    let mut world = World::new(&[link(10, 100.0), link(30, 100.0)]);
    world.downloads(20, 5000);
    assert_eq!(world.learning.take_new_plans(world.now).len(), 1);
    world.downloads(20, 5000);
    assert_eq!(world.learning.take_new_plans(world.now).len(), 0);
    world.download(5_000_000);
    assert_eq!(world.learning.take_new_plans(world.now).len(), 1);
}

#[test]
fn what_was_learned_follows_its_link_into_another_slot_until_it_is_stale() {
    let mut world = World::new(&[link(10, 10.0), link(25, 200.0)]);
    world.downloads(4, 3_000_000);
    let mut links = verdicts(2, "").snapshot.links.clone();
    let saved = serde_json::to_string(&world.learning.memory(world.now, &links)).unwrap();
    links.iter_mut().for_each(|link| link.slot = 1 - link.slot);
    for (age, first) in [(60, 0), (3600, 1)] {
        let mut next = World::new(&[link(25, 200.0), link(10, 10.0)]);
        (next.learning).restore(serde_json::from_str(&saved).unwrap(), next.now, &links);
        next.now += Duration::from_secs(age);
        assert_eq!(next.download(3_000_000), first);
    }
}
