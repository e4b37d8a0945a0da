//! Two links in simulated time, with a call on the first healthy one.

use super::*;
use crate::race::examples::ms;

const STEP: Duration = Duration::from_millis(5);
const ONE_TIER: [u32; MAX_LINKS] = [1; MAX_LINKS];

fn host(number: u8) -> IpAddr {
    [203, 0, 113, number].into()
}

struct World {
    health: Health,
    start: Instant,
    now: Instant,
    rtts: [Duration; 2],
    cut: [bool; 2],
    /// Every so many probes on the first link are lost.
    lose_every: Option<usize>,
    /// Hosts, each with the links on which it cannot be reached.
    unreachable: Vec<(IpAddr, u8)>,
    /// The peer of a call that sends a packet every 20 ms.
    call: Option<IpAddr>,
    call_link: usize,
    /// Answers on their way: when, on which link, and to which probe, if not to the call.
    answers: Vec<(Instant, usize, Option<Probe>)>,
    probes: Vec<Probe>,
}

impl World {
    /// `limits` are the keys of `[health]`.
    fn new(rtt: Duration, limits: &str) -> Self {
        let (now, mut health) = (Instant::now(), Health::default());
        health.configure(config::parse(limits).unwrap());
        health.set_usable(now, LinkSet(0b11));
        Self {
            health,
            start: now,
            now,
            rtts: [rtt; 2],
            cut: [false; 2],
            lose_every: None,
            unreachable: Vec::new(),
            call: Some(host(1)),
            call_link: 0,
            answers: Vec::new(),
            probes: Vec::new(),
        }
    }

    fn in_a_call(rtt: Duration) -> Self {
        let mut world = Self::new(rtt, "");
        world.run(ms(3000));
        world
    }

    fn send(&mut self, slot: usize, to: IpAddr, probe: Option<Probe>) {
        let is_blocked = |(host, links): &(IpAddr, u8)| *host == to && links >> slot & 1 == 1;
        if !self.cut[slot] && !self.unreachable.iter().any(is_blocked) {
            self.answers.push((self.now + self.rtts[slot], slot, probe));
        }
    }

    fn step(&mut self) {
        self.now += STEP;
        let now = self.now;
        for (_, slot, probe) in self.answers.extract_if(.., |(due, ..)| *due <= now) {
            match probe {
                _ if self.cut[slot] => {}
                Some(probe) => _ = self.health.on_probe_answer(now, probe),
                None => self.health.on_heard(now, slot),
            }
        }
        let healthy = self.sets().healthy;
        if !healthy.contains(self.call_link) {
            self.call_link = healthy.slots().next().unwrap_or(self.call_link);
        }
        let is_packet_due = (now - self.start).as_millis().is_multiple_of(20);
        if let Some(peer) = self.call.filter(|_| is_packet_due) {
            self.health.on_destination(now, peer, None);
            self.health.on_flow_waiting(now, self.call_link);
            self.send(self.call_link, peer, None);
        }
        for probe in self.health.advance(now) {
            self.probes.push(probe);
            let on_first = self.probes.iter().filter(|probe| probe.slot == 0).count();
            if probe.slot != 0 || !self.lose_every.is_some_and(|n| on_first.is_multiple_of(n)) {
                self.send(probe.slot, probe.target, Some(probe));
            }
        }
    }

    fn sets(&self) -> LinkSets {
        self.health.link_sets(LinkSet::NONE, &ONE_TIER)
    }

    fn states(&self) -> [State; 2] {
        [0, 1].map(|slot| self.health.state(slot).0)
    }

    fn run(&mut self, time: Duration) {
        (0..time.as_millis() / STEP.as_millis()).for_each(|_| self.step());
    }

    fn time_until(&mut self, states: [State; 2]) -> Duration {
        let start = self.now;
        while self.states() != states {
            self.step();
            assert!(self.now - start < ms(60_000), "still {:?}", self.states());
        }
        self.now - start
    }

    fn assert_stays(&mut self, states: [State; 2], time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
            assert_eq!(self.states(), states, "at {:?}", self.now - self.start);
        }
    }
}

use State::{Degraded, Down, Up};

#[test]
fn a_silent_outage_is_found_quickly() {
    for (rtt, within) in [(20, 300), (100, 600), (200, 900)] {
        let mut world = World::in_a_call(ms(rtt));
        world.cut[0] = true;
        let took = world.time_until([Down, Up]);
        assert!(took <= ms(within), "{took:?} at an RTT of {rtt} ms");
    }
}

#[test]
fn a_link_returns_within_3_s_or_10_s_once_it_flaps() {
    let mut world = World::in_a_call(ms(20));
    for (least, most) in [(1, 3), (1, 3), (6, 10), (6, 10)] {
        world.call_link = 0;
        world.cut[0] = true;
        world.time_until([Down, Up]);
        world.run(ms(1000));
        assert_eq!(world.sets().benched.0, u8::from(least > 1));
        world.cut[0] = false;
        let took = world.time_until([Up, Up]).as_secs();
        assert!((least..most).contains(&took), "{took} s");
        assert_eq!(world.call_link, 1);
    }
}

#[test]
fn a_destination_that_is_dead_everywhere_condemns_no_link() {
    let mut world = World::in_a_call(ms(20));
    world.unreachable.push((host(1), 0b11));
    world.assert_stays([Up, Up], ms(30_000));
}

#[test]
fn a_destination_that_one_link_cannot_reach_does_not_condemn_it() {
    let mut world = World::in_a_call(ms(20));
    world.unreachable.push((host(2), 0b01));
    world.call = Some(host(2));
    for _ in 0..100 {
        world.health.on_race_won(world.now, LinkSet(0b01));
        world.assert_stays([Up, Up], ms(100));
    }
}

#[test]
fn races_alone_find_a_dead_link() {
    let mut world = World::new(ms(20), "");
    world.call = None;
    (0..3).for_each(|_| world.health.on_race_won(world.now, LinkSet(0b10)));
    assert_eq!(
        world.time_until([Up, Down]),
        ms(2000),
        "it has never been timed"
    );
    world.health.on_handshake(world.now, 1, ms(0));
    assert!(world.time_until([Up, Up]) < ms(3000));
    assert_eq!(world.probes, [], "no host was named or used");
}

#[test]
fn an_idle_link_is_checked_while_the_lan_is_active_and_left_alone_after() {
    let mut world = World::in_a_call(ms(20));
    world.cut[1] = true;
    assert!(world.time_until([Up, Down]) < ms(12_000));
    world.cut[1] = false;
    world.time_until([Up, Up]);
    world.call = None;
    world.run(ms(61_000));
    world.probes.clear();
    world.run(ms(60_000));
    assert_eq!(world.probes, []);
}

#[test]
fn all_links_can_be_down_and_either_can_return() {
    for first_back in [0, 1] {
        let mut world = World::new(ms(20), "targets = ['203.0.113.8', '203.0.113.9']");
        world.run(ms(3000));
        world.cut = [true; 2];
        world.time_until([Down, Down]);
        world.cut[first_back] = false;
        let mut states = [Down; 2];
        states[first_back] = Up;
        assert!(world.time_until(states) < ms(3000));
    }
}

#[test]
fn a_link_that_was_only_slow_is_pardoned_at_its_first_answer() {
    let mut world = World::in_a_call(ms(20));
    world.rtts[0] = ms(700);
    world.time_until([Down, Up]);
    assert!(world.time_until([Up, Up]) < ms(700));
    world.assert_stays([Up, Up], ms(30_000));
}

#[test]
fn limits_degrade_a_link_until_it_is_well_within_them() {
    let mut world = World::new(ms(20), "max_loss_percent = 10\nmax_delay_ms = 100");
    world.lose_every = Some(15);
    world.assert_stays([Up, Up], ms(20_000));
    world.lose_every = Some(4);
    world.time_until([Degraded, Up]);
    world.step();
    assert_eq!((world.call_link, world.sets().benched.0), (1, 0b01));
    world.lose_every = Some(15);
    world.assert_stays([Degraded, Up], ms(20_000));
    world.lose_every = None;
    world.time_until([Up, Up]);

    world.rtts = [ms(150), ms(90)];
    world.time_until([Degraded, Up]);
    world.rtts[1] = ms(120);
    world.time_until([Degraded, Degraded]);
    assert_eq!(world.sets().healthy.0, 0b11, "better than nothing");
}

#[test]
fn a_draining_link_is_used_again_if_no_other_works() {
    let mut world = World::in_a_call(ms(20));
    let shunned = |world: &World| world.health.link_sets(LinkSet(0b10), &ONE_TIER).shunned;
    assert_eq!(shunned(&world).0, 0b10);
    world.cut[0] = true;
    world.time_until([Down, Up]);
    assert_eq!(shunned(&world).0, 0);
}

#[test]
fn the_grace_time_stops_when_a_link_is_heard_again() {
    let mut world = World::in_a_call(ms(20));
    world.cut[0] = true;
    world.time_until([Down, Up]);
    assert!(world.health.lost_at(0).is_some());
    world.cut[0] = false;
    world.assert_stays([Down, Up], ms(600));
    assert_eq!(world.health.lost_at(0), None);
}

#[test]
fn a_link_that_was_heard_before_it_was_asked_has_its_rtt_measured() {
    let mut world = World::new(ms(20), "");
    world.health.on_heard(world.now, 0);
    world.run(ms(3000));
    world.cut[0] = true;
    assert!(world.time_until([Down, Up]) <= ms(300));
}

#[test]
fn a_target_that_one_link_cannot_reach_does_not_degrade_it() {
    let mut world = World::new(ms(20), "targets = ['203.0.113.9']\nmax_loss_percent = 1");
    world.unreachable.push((host(9), 0b01));
    world.assert_stays([Up, Up], ms(30_000));
}

#[test]
fn a_flapping_link_returns_even_if_nothing_answers_pings() {
    let mut world = World::new(ms(20), "");
    world.call = None;
    for _ in 0..3 {
        world.run(ms(100));
        (0..3).for_each(|_| world.health.on_race_won(world.now, LinkSet(0b10)));
        world.time_until([Up, Down]);
        let fell = world.now;
        while !world.sets().benched.is_empty() {
            world.step();
            assert!(world.now - fell < ms(4000), "it never races again");
        }
        world.health.on_handshake(world.now, 1, ms(0));
        assert!(world.time_until([Up, Up]) <= ms(6000));
    }
}

#[test]
fn a_standby_link_is_asked_rarely_and_still_witnesses_an_outage() {
    for is_answered in [true, false] {
        let mut world = World::new(ms(20), "max_loss_percent = 10");
        world.health.set_standby(LinkSet(0b10));
        if !is_answered {
            world.unreachable.push((host(1), 0b11));
        }
        world.run(ms(300_000));
        let on_standby = world.probes.iter().filter(|probe| probe.slot == 1).count();
        let most = if is_answered { 6 } else { 200 };
        assert!((1..=most).contains(&on_standby), "{on_standby} probes");
        if is_answered {
            world.cut[0] = true;
            assert!(world.time_until([State::Down, State::Up]) < ms(500));
        }
    }
}

#[test]
fn a_poor_link_gives_way_only_to_its_own_tier_or_a_better_one() {
    let mut world = World::new(ms(20), "max_delay_ms = 100");
    world.rtts[0] = ms(300);
    world.time_until([Degraded, Up]);
    assert_eq!(world.sets().healthy.0, 0b10);
    let tiers = [1, 2, 1, 1, 1, 1, 1, 1];
    let link_sets = world.health.link_sets(LinkSet::NONE, &tiers);
    assert_eq!((link_sets.healthy.0, link_sets.benched.0), (0b11, 0));
    assert_eq!(link_sets.outranking[..2], [0, 0b01].map(LinkSet));
    let while_draining = world.health.link_sets(LinkSet(0b01), &tiers);
    assert_eq!(while_draining.outranking[1].0, 0);
}
