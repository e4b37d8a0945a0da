//! Races of DNS queries and QUIC Initials.

mod dns;
mod entrants;
mod messages;
mod quic;
mod resolvers;

use synrace_common::{DatagramRaceKey, Race};

use crate::rig::*;

const DNS: usize = 0;
const QUIC: usize = 1;

const HELD: Fate = Fate::Dropped("refusal_held");
const LOST: Fate = Fate::Dropped("lost_race");

fn start_racing(router: &Router) {
    router.start_afresh();
    router.configure(|site| site.raced_protocols = 0b11);
}

/// Three links, with both protocols raced.
fn with_races(test: impl Fn(&Router, Plan) + Sync) {
    with_router(3, |router, plan| {
        start_racing(router);
        test(router, plan);
    });
}

impl Router<'_> {
    #[track_caller]
    fn assert_copies(&self, packet: &Packet, links: &[usize]) {
        let copy = |link| packet.from(at_port(self.plan.wan(link), packet.source.port()));
        assert_eq!(self.egress(packet), sent_on(links.iter().copied(), copy));
    }

    /// A packet for the client comes in on the link.
    #[track_caller]
    fn hear(&self, link: usize, packet: &Packet) -> Fate {
        let wan = at_port(self.plan.wan(link), packet.destination.port());
        self.ingress(link, &packet.to(wan))
    }

    #[track_caller]
    fn assert_delivers(&self, link: usize, packet: &Packet) {
        assert_eq!(self.hear(link, packet), received(packet));
    }

    /// The link's copy of `packet` is refused by an ICMP error that quotes `kept` bytes.
    #[track_caller]
    fn refuse(&self, link: usize, packet: &Packet, kept: usize) -> Fate {
        let copy = packet.from(at_port(self.plan.wan(link), packet.source.port()));
        self.ingress(link, &unreachable(&copy, kept))
    }

    /// The number of races, and each link's wins.
    fn score(&self, protocol: usize) -> (u64, [u64; 3]) {
        let counters = self.counters();
        assert_eq!((counters.races, counters.wins), (0, [0; 8]));
        let wins = [0, 1, 2].map(|link| counters.datagram_wins[protocol][link]);
        (counters.datagram_races[protocol], wins)
    }

    /// Moves the start of every race back.
    fn age_races(&self, seconds: i64) {
        let age = |race: &mut Race| {
            race.started_us = race.started_us.wrapping_sub((seconds * 1_000_000) as u32);
        };
        for (key, mut race) in self.entries::<DatagramRaceKey, Race>("datagram_races") {
            age(&mut race);
            self.store("datagram_races", &key, &race);
        }
        for (key, _) in self.flows() {
            self.edit_flow(key, |flow| age(&mut flow.race));
        }
    }
}

fn unreachable(packet: &Packet, kept: usize) -> Packet {
    packet.error(packet.destination, Complaint::Unreachable, kept)
}
