//! A router and a hub on a simulated network, and numbered packets to send through them.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;

use super::network::{HUB, Network, Transit, Wan, ms, received};
use crate::hub::nat::SharedNat;
use crate::hub::{Gate, Shard};
use crate::packet::Header;
use crate::router::RouterCore;
use crate::*;
use Direction::{Down, Up};

pub const CLIENT: [u8; 4] = [192, 168, 1, 2];
pub const SERVER: [u8; 4] = [198, 51, 100, 1];
/// Leaves room for IPv4, UDP and the bond's headers.
const PAYLOAD: usize = 1400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Up,
    Down,
}

pub struct Simulation {
    pub network: Network,
    pub router: RouterCore,
    pub gate: Gate,
    pub hub: Shard,
    pub settings: RouterSettings,
    pub links: Vec<Link>,
    /// The class of the packets that the router is given.
    pub class: Class,
    /// The latest packets that reached the hub, for replaying.
    pub captured: Vec<Transit>,
}

/// What one flow's receiver saw.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Received {
    pub sent: u32,
    pub numbers: Vec<u32>,
    pub longest_gap: Duration,
    pub delays: Vec<Duration>,
}

impl Received {
    pub fn reordered(&self) -> usize {
        let pairs = self.numbers.windows(2);
        pairs.filter(|two| two[0] > two[1]).count()
    }

    pub fn megabits(&self, time: Duration) -> f64 {
        (self.numbers.len() * PAYLOAD) as f64 * 8e-6 / time.as_secs_f64()
    }
}

pub fn key(byte: u8) -> PrivateKey {
    PrivateKey::from_seed([byte; 32]).unwrap()
}

pub fn udp(from: ([u8; 4], u16), to: ([u8; 4], u16), payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv4(from.0, to.0, 64).udp(from.1, to.1);
    builder.write(&mut packet, payload).unwrap();
    packet
}

pub fn policy(peers: &[PublicKey]) -> HubPolicy {
    HubPolicy {
        peers: peers
            .iter()
            .map(|key| PeerPolicy {
                key: *key,
                ports: Vec::new(),
                max_flows: 50_000,
                bytes_per_second: None,
            })
            .collect(),
        families: Families {
            ipv4: true,
            ipv6: true,
        },
        own_addresses: vec![HUB.ip()],
    }
}

pub fn settings(scheduler: Scheduler) -> RouterSettings {
    RouterSettings {
        hub: Vec::new(),
        hub_key: key(1).public(),
        key: key(2),
        mode: Mode::Tunnel,
        scheduler,
        backups: Vec::new(),
        forwards: Vec::new(),
    }
}

impl Simulation {
    pub fn unconnected(settings: RouterSettings, wans: &[Wan], seed: u64) -> Self {
        let now = Instant::now();
        let mut network = Network::new(now, wans, seed);
        let link = |index: usize| Link {
            interface: format!("wan{}", index + 1),
            ifindex: index as u32,
            addresses: vec![Ipv4Addr::new(198, 19, index as u8, 2).into()],
            mtu: 1500,
            rank: 0,
        };
        let mut sim = Self {
            router: RouterCore::new(now, &settings, seed, &mut network).unwrap(),
            gate: Gate::new(now, &key(1), SharedNat::new(&key(1)), seed).unwrap(),
            hub: Shard::new(SharedNat::new(&key(1)), seed),
            network,
            settings,
            links: (0..wans.len()).map(link).collect(),
            class: Class::default(),
            captured: Vec::new(),
        };
        sim.restart_hub();
        sim.restart_router();
        sim
    }

    pub fn new(scheduler: Scheduler, wans: &[Wan], seed: u64) -> Self {
        Self::unconnected(settings(scheduler), wans, seed).connected()
    }

    pub fn connected(mut self) -> Self {
        self.await_subtunnels(self.links.len());
        self.pass(ms(1500));
        self
    }

    pub fn now(&self) -> Instant {
        self.network.now
    }

    /// As by `kill -9`.
    pub fn restart_hub(&mut self) {
        let now = self.now();
        let (nat, seed) = (SharedNat::new(&key(1)), self.network.random.u64(..));
        (self.gate, self.hub) = (
            Gate::new(now, &key(1), nat.clone(), seed).unwrap(),
            Shard::new(nat, seed),
        );
        self.gate.set_peers(&[key(2).public()]);
        (self.hub).set_policy(now, policy(&[key(2).public()]), &mut self.network);
    }

    pub fn restart_router(&mut self) {
        let (now, seed) = (self.now(), self.network.random.u64(..));
        self.router = RouterCore::new(now, &self.settings, seed, &mut self.network).unwrap();
        self.router.set_hub(now, vec![HUB]);
        self.apply_links();
    }

    pub fn apply_links(&mut self) {
        (self.router).set_links(self.network.now, &self.links, &mut self.network);
    }

    /// The report of the end that sends in this direction.
    pub fn report(&self, dir: Direction) -> BondReport {
        match dir {
            Up => self.router.report(self.now()),
            Down => self.hub.peers[&key(2).public()].report(self.now()),
        }
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn await_subtunnels(&mut self, count: usize) -> Duration {
        let start = self.now();
        let up = |report: BondReport| {
            let states = report.subtunnels.into_iter().map(|one| one.state);
            states.filter(|state| *state == SubtunnelState::Up).count()
        };
        while [Up, Down].map(|dir| up(self.report(dir))) != [count; 2] {
            assert!(self.now() < start + ms(30_000), "{:#?}", self.report(Up));
            self.pass(ms(10));
        }
        self.now() - start
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now() + time;
        while self.now() < end {
            self.step(end);
        }
    }

    /// Lets both ends act, and moves on to the next event or to `limit`.
    pub fn step(&mut self, limit: Instant) {
        let (now, network) = (self.network.now, &mut self.network);
        let due = (self.router.tick(now, network))
            .min(self.gate.tick(now, network))
            .min(self.hub.tick(now, network));
        let next = network.next_arrival().map_or(due, |at| at.min(due));
        network.now = next.min(limit).max(now + Duration::from_micros(50));
        while let Some(transit) = network.take_arrived() {
            let packet = received(transit.from, &transit.packet);
            match transit.socket {
                Some(socket) => (self.router).receive(network.now, socket, packet, network),
                None => {
                    if let Some((key, errand)) = self.gate.receive(network.now, packet, network) {
                        self.hub.take(network.now, key, errand, network);
                    }
                    if self.captured.len() < 200 {
                        self.captured.push(transit);
                    }
                }
            }
        }
    }

    pub fn send(&mut self, dir: Direction, packet: Vec<u8>) {
        let (now, header) = (self.now(), Header::of(&packet).unwrap());
        match dir {
            Up => self.router.send_packet(now, &header, self.class, packet),
            Down => {
                if let Some((key, errand)) = self.gate.route(header, packet) {
                    self.hub.take(now, key, errand, &mut self.network);
                }
            }
        }
    }

    pub fn take_delivered(&mut self, dir: Direction) -> Vec<Vec<u8>> {
        std::mem::take(match dir {
            Up => &mut self.hub.delivered,
            Down => &mut self.router.delivered,
        })
    }

    /// The address under which the server sees the client.
    pub fn mapped(&mut self) -> [u8; 4] {
        for _ in 0..100 {
            self.send(Up, udp((CLIENT, 9), (SERVER, 9), b"hello"));
            self.pass(ms(200));
            let source = |packet: &Vec<u8>| Header::of(packet).unwrap().flow.source;
            if let Some(IpAddr::V4(address)) = self.take_delivered(Up).last().map(source) {
                return address.octets();
            }
        }
        panic!("nothing reaches the hub");
    }

    /// Sends one flow at each rate, in Mbit/s, and calls `each_step` with the time so far.
    pub fn offer(
        &mut self,
        dir: Direction,
        rates: &[f64],
        time: Duration,
        mut each_step: impl FnMut(&mut Self, Duration),
    ) -> Vec<Received> {
        let (from, to) = match dir {
            Up => (CLIENT, SERVER),
            Down => (SERVER, self.mapped()),
        };
        let (start, mut flows) = (self.now(), vec![Received::default(); rates.len()]);
        let mut last_arrivals = vec![start; rates.len()];
        let packet_time = |flow: usize| PAYLOAD as f64 * 8e-6 / rates[flow];
        while self.now() < start + time + ms(1500) {
            let elapsed = self.now() - start;
            each_step(self, elapsed);
            for (index, flow) in flows.iter_mut().enumerate() {
                while f64::from(flow.sent) * packet_time(index) < elapsed.min(time).as_secs_f64() {
                    let mut payload = [0; PAYLOAD];
                    payload[..4].copy_from_slice(&flow.sent.to_be_bytes());
                    self.send(dir, udp((from, index as u16), (to, 5000), &payload));
                    flow.sent += 1;
                }
            }
            self.step(self.now() + ms(1));
            for packet in self.take_delivered(dir) {
                let index = usize::from(Header::of(&packet).unwrap().flow.ports.0);
                let (flow, now) = (&mut flows[index], self.now());
                let number = u32::from_be_bytes(packet[28..32].try_into().unwrap());
                let sent = start + Duration::from_secs_f64(f64::from(number) * packet_time(index));
                flow.numbers.push(number);
                flow.delays.push(now - sent);
                flow.longest_gap = flow.longest_gap.max(now - last_arrivals[index]);
                last_arrivals[index] = now;
            }
        }
        flows
    }
}
