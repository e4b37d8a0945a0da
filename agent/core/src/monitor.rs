//! Judges the links in both families by what the datapath sees, and lays its verdicts over the
//! control thread's snapshot.

use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use synrace_common::{
    Activity, Distrust, Event, Family, Flow, FlowKey, Grades, Learned, LinkSet, MAX_LINKS,
    MAX_SOURCES, Probe, Service, Site,
};

use crate::config::{Cancel, Config};
use crate::grades::{self, Figures};
use crate::health::Health;
use crate::health::delays::{Delays, Sighting, Source};
use crate::health::failback::Failback;
use crate::links::Link;
use crate::snapshot::{Snapshot, Verdicts};
use crate::sources;
use crate::trust::Trust;

const IDLE_POLL: Duration = Duration::from_millis(250);
/// How often the datapath is asked while there is traffic.
const POLL: Duration = Duration::from_millis(20);
/// While a flow waits for a verdict, every step that falls between two polls adds to its gap.
const URGENT_POLL: Duration = Duration::from_millis(4);
const FAST_POLLING: Duration = Duration::from_secs(2);

const TCP: usize = Service::SERVICE_TCP.0 as usize;
const UDP: usize = Service::SERVICE_UDP.0 as usize;
const DNS: usize = Service::SERVICE_DNS.0 as usize;

pub struct Monitor {
    families: [FamilyMonitor; 2],
    pub delays: Delays,
    trust: Trust,
    /// When `poll` should next be called.
    pub due: Instant,
    poll_fast_until: Instant,
    last_poll: Traffic,
}

/// When the datapath last saw each link asked and answered.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub learned: Learned,
    pub activity: Activity,
}

#[derive(Default)]
struct FamilyMonitor {
    health: Health,
    failback: Failback,
    failing_back: [LinkSet; MAX_LINKS],
    /// By link: the outage whose flows were last reset.
    given_up: [Option<Instant>; MAX_LINKS],
    /// By link and address: how many times its flows were ended. That advances the snapshot's epoch, so
    /// each thread can end flows without knowing of the other.
    endings: [[u8; MAX_SOURCES]; MAX_LINKS],
    /// Likewise: it is silent, and new flows take another address.
    abandoned: [[bool; MAX_SOURCES]; MAX_LINKS],
}

impl FamilyMonitor {
    /// A silent address's flows end only once there is another for them to start again on.
    fn judge_sources(&mut self, site: &mut Site, family: usize) {
        for (slot, link) in site.links.iter_mut().enumerate() {
            let (uplink, table) = (&mut link.uplinks[family], &mut site.sources[family][slot]);
            for (place, source) in table.iter_mut().enumerate() {
                let is_silent = self.health.is_silent(slot, place);
                let is_abandoned = is_silent && source.epoch != uplink.epoch;
                let was_abandoned = mem::replace(&mut self.abandoned[slot][place], is_abandoned);
                let endings = &mut self.endings[slot][place];
                *endings = endings.wrapping_add((is_abandoned && !was_abandoned).into());
                source.is_silent = is_silent.into();
            }
            sources::advance(uplink, table, self.endings[slot]);
        }
    }
}

#[derive(Default)]
pub struct Poll {
    /// Each with its source.
    pub probes: Vec<(IpAddr, Probe)>,
    /// The links that have now carried no TCP for the grace period.
    pub given_up: Vec<(usize, Family)>,
}

impl Monitor {
    pub fn new(now: Instant, last_poll: Traffic) -> Self {
        Self {
            families: Default::default(),
            delays: Delays::default(),
            trust: Trust::default(),
            due: now,
            poll_fast_until: now,
            last_poll,
        }
    }

    /// At a start, `before` has no links, and the `site` that an earlier agent has left.
    pub fn configure(&mut self, now: Instant, before: &Verdicts, snapshot: &Snapshot) {
        let old = &before.site;
        if before.snapshot.links.is_empty() {
            self.trust.adopt(now, &old.distrust);
        }
        for slot in before.links_replaced_in(snapshot).slots() {
            self.delays.forget(slot);
            self.trust.forget(slot);
        }
        let has_quota = |link: &&Link| {
            (snapshot.config.wan(&link.name)).is_some_and(|wan| wan.quota().is_some())
        };
        let metered = snapshot
            .links
            .iter()
            .filter(has_quota)
            .map(|link| link.slot)
            .collect();
        for (family, own) in Family::ALL.into_iter().zip(&mut self.families) {
            let (index, health) = (family as usize, &mut own.health);
            (before.links_replaced_in(snapshot).slots()).for_each(|slot| health.forget(slot));
            health.configure(snapshot.config.health.for_family(family));
            health.set_usable(now, snapshot.site.usable[index]);
            health.set_sources(&snapshot.site.sources[index]);
            health.set_metered(metered);
            let only = (snapshot.links.iter())
                .find(|link| snapshot.site.usable[index] == LinkSet::of(link.slot));
            let gateway = only.and_then(|link| link.uplink(family).gateway);
            health.set_gateway(gateway.filter(|gateway| Family::of(*gateway) == family));
            if before.snapshot.links.is_empty() && !old.healthy[index].is_empty() {
                // A benched link may be only degraded, so it has to be judged afresh.
                let working = old.healthy[index] | old.benched[index];
                health.assume_down(now, old.usable[index] & !working);
            }
        }
    }

    /// `at` is when the datapath saw it.
    pub fn on_event(&mut self, now: Instant, at: Instant, event: &Event, config: &Config) {
        match *event {
            Event::DestinationUsed { host, tcp_port } => {
                self.health(Family::of(host))
                    .on_destination(now, host, tcp_port);
                // The first flow after a quiet time is to be followed by probes at once.
                if now >= self.poll_fast_until {
                    (self.due, self.poll_fast_until) = (now, now + FAST_POLLING);
                }
            }
            Event::ProbeAnswered { probe, ttl } => {
                let health = &mut self.families[Family::of(probe.target) as usize].health;
                let seen = Sighting::new(health.on_probe_answer(at, probe), ttl);
                health.is_unsettled |=
                    self.delays
                        .add(now, probe.target.into(), probe.slot, Source::Ping, seen);
            }
            _ => {}
        }
        if let Some(answer) = event.answer() {
            let (host, slot) = (answer.connection.remote(), answer.connection.link);
            let health = &mut self.families[host.family() as usize].health;
            // A socket that is bound to a link may be talking to nothing further away than its modem.
            if let Some(rtt) = answer.rtt.filter(|_| answer.entrants.has_several()) {
                health.on_handshake(now, slot, rtt);
                self.delays.add(
                    now,
                    host,
                    slot,
                    Source::Handshake,
                    Sighting::new(Some(rtt), answer.ttl),
                );
            }
            // After an immediate reset, a loser's silence means nothing.
            if matches!(event, Event::Won { .. }) && config.cancel == Cancel::Timed {
                health.on_race_won(now, answer.entrants & !answer.refused & !answer.answered);
            }
        }
        if self.trust.on_event(now, event, &self.delays) {
            self.due = now;
        }
    }

    fn health(&mut self, family: Family) -> &mut Health {
        &mut self.families[family as usize].health
    }

    /// `flow_at` reads a flow from the datapath.
    pub fn poll(
        &mut self,
        now: Instant,
        traffic: &Traffic,
        verdicts: &Verdicts,
        flow_at: impl Fn(&FlowKey) -> Option<Flow>,
    ) -> Poll {
        self.note_traffic(now, &traffic.learned);
        self.note_protocols(now, &traffic.activity);
        self.last_poll = *traffic;
        self.trust.advance(now, &self.delays, flow_at);
        let [ipv4, ipv6] = self.families.each_mut().map(|own| &mut own.health);
        ipv4.follow(now, ipv6);
        ipv6.follow(now, ipv4);
        let grace = Duration::from_secs(verdicts.snapshot.config.health.grace_seconds.into());
        let mut poll = Poll::default();
        for (family, own) in Family::ALL.into_iter().zip(&mut self.families) {
            let source = |slot: usize| verdicts.site.links[slot].uplinks[family as usize].address;
            let probes = own.health.advance(now).into_iter();
            (poll.probes).extend(probes.map(|probe| (source(probe.slot).ip(), probe)));
            poll.probes.extend(own.health.compare_addresses(now));
            let failing = verdicts.site.distrust.failing[family as usize][TCP];
            let proven = own.health.proven() & !failing;
            let outranking =
                verdicts.site.outranking[family as usize].map(|better| better & proven);
            own.failing_back = own.failback.advance(now, outranking, grace);
            // A reset helps a client only if there is another link for it to reconnect on.
            let healthy = verdicts.site.healthy[family as usize];
            if healthy.is_empty() {
                continue;
            }
            for slot in verdicts.snapshot.links.iter().map(|link| link.slot) {
                let drops_tcp = own.health.protocols.drops_tcp_since(slot);
                let lost_at = (own.health.lost_at(slot))
                    .or(drops_tcp.filter(|_| healthy.intersects(!failing)));
                if lost_at.is_some_and(|lost| now - lost >= grace) && own.given_up[slot] != lost_at
                {
                    own.given_up[slot] = lost_at;
                    own.endings[slot] = own.endings[slot].map(|count| count.wrapping_add(1));
                    poll.given_up.push((slot, family));
                }
            }
        }
        let healths = self.families.each_ref().map(|own| &own.health);
        let is_busy = healths.iter().any(|health| health.is_busy(now))
            || now < self.poll_fast_until
            || self.trust.is_busy();
        let pause = match () {
            () if healths.iter().any(|health| health.is_urgent()) => URGENT_POLL,
            () if is_busy => POLL,
            () => IDLE_POLL,
        };
        self.due = now + pause;
        poll
    }

    fn note_traffic(&mut self, now: Instant, learned: &Learned) {
        for (family, FamilyMonitor { health, .. }) in self.families.iter_mut().enumerate() {
            let hops = learned.hops[family]
                .iter()
                .zip(self.last_poll.learned.hops[family]);
            for (slot, (hop, before)) in hops.enumerate() {
                let has_heard = hop.heard_at != before.heard_at;
                let has_asked = hop.asked_at != before.asked_at;
                if has_heard {
                    health.on_heard(now, slot);
                }
                let is_answered = hop.heard_at.wrapping_sub(hop.asked_at).cast_signed() >= 0;
                if has_asked && !(has_heard && is_answered) {
                    health.on_flow_waiting(now, slot);
                }
                if has_asked {
                    self.poll_fast_until = now + FAST_POLLING;
                }
            }
        }
    }

    fn note_protocols(&mut self, now: Instant, activity: &Activity) {
        for (family, FamilyMonitor { health, .. }) in self.families.iter_mut().enumerate() {
            let uplinks =
                (activity.uplinks[family].iter()).zip(&self.last_poll.activity.uplinks[family]);
            for (slot, (own, before)) in uplinks
                .enumerate()
                .filter(|(_, (own, before))| own != before)
            {
                let is_unanswered = |service: usize, asked_at: u32| {
                    own.heard_at[service] == before.heard_at[service]
                        || asked_at.wrapping_sub(own.heard_at[service]).cast_signed() > 0
                };
                for service in [TCP, UDP, DNS] {
                    if own.heard_at[service] != before.heard_at[service] {
                        health.protocols.on_heard(slot, Service(service as u32));
                    }
                    if own.asked_at[service] != before.asked_at[service]
                        && is_unanswered(service, own.asked_at[service])
                    {
                        health
                            .protocols
                            .on_asked(now, slot, Service(service as u32));
                    }
                }
                for (peer, (at, earlier)) in
                    own.peers_at.into_iter().zip(before.peers_at).enumerate()
                {
                    if at != earlier && is_unanswered(UDP, at) {
                        health.protocols.on_peer_asked(now, slot, peer);
                    }
                }
            }
        }
    }

    pub fn grades(&self, now: Instant, links: &[Link]) -> Grades {
        grades::of(
            now,
            links,
            self.families.each_ref().map(|own| &own.health),
            &self.delays,
        )
    }

    /// The worse of the link's two families.
    pub fn figures(&self, now: Instant, slot: usize) -> Figures {
        let [ipv4, ipv6] = Family::ALL.map(|family| {
            Figures::of(
                now,
                family,
                slot,
                &self.families[family as usize].health,
                &self.delays,
            )
        });
        ipv4.or_worse(ipv6)
    }

    fn distrust(&self, dropping: [[LinkSet; 2]; 2]) -> Distrust {
        let mut distrust = Distrust {
            failing: dropping.map(|[tcp, udp]| [tcp, udp, udp, LinkSet::NONE]),
            ..Distrust::default()
        };
        self.trust.place(&mut distrust);
        // With both lost there is nothing to fall back on, and a SYN may still outlast the outage.
        let healths = self.families.each_ref().map(|own| &own.health);
        // A portal is worse than a refusal, as the client would stay with it. The other family still reaches it.
        let portals = distrust.lying & healths[0].usable() & healths[1].usable();
        let is_lost = |health: &Health| {
            health.is_lost() || (health.usable() & !portals).is_empty() && !portals.is_empty()
        };
        distrust.lost_families = match healths.map(is_lost) {
            [true, false] => 1 << Family::V4 as u8,
            [false, true] => 1 << Family::V6 as u8,
            _ => 0,
        };
        distrust
    }

    /// `slow` are the links that `adaptive` has demoted.
    pub fn judge(&mut self, snapshot: Arc<Snapshot>, slow: LinkSet) -> Verdicts {
        let (mut site, mut tiers) = (snapshot.site, [0; MAX_LINKS]);
        (snapshot.links.iter()).for_each(|link| tiers[link.slot] = link.tier);
        let dropping = self
            .families
            .each_ref()
            .map(|own| own.health.protocols.failing());
        site.distrust = self.distrust(dropping);
        let demoted = slow | site.distrust.lying;
        site.demoted = demoted;
        for (family, own) in Family::ALL.into_iter().zip(&mut self.families) {
            let (index, sets) = (family as usize, own.health.link_sets(site.draining, &tiers));
            (own.health).set_standby(LinkSet::ALL.filter(|slot| !sets.outranking[slot].is_empty()));
            site.outranking[index] = sets.outranking;
            site.healthy[index] = sets.healthy;
            site.shunned[index] = sets.shunned;
            site.benched[index] = sets.benched;
            let best = snapshot.links.iter().min_by_key(|link| {
                (
                    !link.is_usable(family),
                    !sets.healthy.contains(link.slot),
                    sets.shunned.contains(link.slot),
                    site.distrust.lying.contains(link.slot),
                    link.tier,
                    demoted.contains(link.slot),
                    link.handicap,
                    link.uplink(family).metric,
                )
            });
            site.preferred[index] = best.map_or(0, |link| link.slot as u8);
            own.judge_sources(&mut site, index);
        }
        let families = self.families.each_ref();
        Verdicts {
            snapshot,
            site,
            states: families.map(|own| std::array::from_fn(|slot| own.health.state(slot))),
            failback: families.map(|own| own.failing_back),
            dropping,
            intercepting_dns: self.trust.intercepting_dns(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::State;
    use crate::snapshot::tests::verdicts;

    /// Two links and a host to ping, in simulated time.
    struct World {
        monitor: Monitor,
        verdicts: Verdicts,
        now: Instant,
    }

    impl World {
        /// `healthy` is what an earlier agent believed.
        fn adopting(healthy: u8) -> Self {
            let now = Instant::now();
            let wanted = verdicts(2, "health.targets = ['203.0.113.1']");
            let mut monitor = Monitor::new(now, Traffic::default());
            let mut left = Verdicts::default();
            (left.site, left.site.healthy) = (wanted.site, [LinkSet(healthy); 2]);
            monitor.configure(now, &left, &wanted.snapshot);
            let verdicts = monitor.judge(wanted.snapshot, LinkSet::NONE);
            Self {
                monitor,
                verdicts,
                now,
            }
        }

        fn run(&mut self, seconds: u64, working: u8) {
            let end = self.now + Duration::from_secs(seconds);
            let snapshot = self.verdicts.snapshot.clone();
            while self.monitor.due < end {
                self.now = self.monitor.due;
                let poll =
                    (self.monitor).poll(self.now, &Traffic::default(), &self.verdicts, |_| None);
                for (_, probe) in poll.probes {
                    if LinkSet(working).contains(probe.slot) {
                        let answer = Event::ProbeAnswered { probe, ttl: 60 };
                        self.monitor
                            .on_event(self.now, self.now, &answer, &snapshot.config);
                    }
                }
                self.verdicts = self.monitor.judge(snapshot.clone(), LinkSet::NONE);
            }
        }

        fn epochs(&self) -> [u8; 2] {
            [0, 1].map(|slot| self.verdicts.site.links[slot].uplinks[0].epoch)
        }
    }

    #[test]
    fn a_dead_link_is_left_at_once_and_its_flows_are_ended_once_after_the_grace() {
        let mut world = World::adopting(0b11);
        world.run(5, 0b11);
        let before = world.verdicts.clone();
        assert_eq!(before.preferred(Family::V4).unwrap().name, "wan2");
        world.run(8, 0b01);
        assert_eq!(world.verdicts.preferred(Family::V4).unwrap().name, "wan1");
        assert!(!world.verdicts.ends_more_flows_than(&before));
        world.run(60, 0b01);
        assert!(world.verdicts.ends_more_flows_than(&before));
        assert_eq!(world.epochs(), [1, 1 + sources::EPOCH_STEP]);
    }

    #[test]
    fn an_earlier_agents_verdict_holds_until_the_link_answers() {
        let mut world = World::adopting(0b01);
        assert_eq!(world.verdicts.states[0][1].0, State::Down);
        world.run(3, 0b11);
        assert_eq!(world.verdicts.states[0][1].0, State::Up);
        assert_eq!(world.epochs(), [1, 1]);
    }
}
