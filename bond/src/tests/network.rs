//! Links between a router and a hub, with a rate, a queue, delay, loss and reordering.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use noq_proto::{FourTuple, Transmit};

use crate::Link;
use crate::router::Sockets;
use crate::transport::{UdpPacket, UdpSink};

pub const HUB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(203, 0, 113, 10)), 7443);
/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;

#[derive(Clone)]
pub struct Wan {
    pub megabits: f64,
    pub rtt: Duration,
    pub queue_bytes: usize,
    pub loss: f64,
    /// Each packet is late by up to this much, whatever that does to the order.
    pub jitter: Duration,
    pub largest_packet: usize,
    pub is_cut: bool,
    /// What a NAT adds to the router's port.
    pub port_shift: u16,
}

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn wan(megabits: u32, rtt_ms: u64) -> Wan {
    Wan {
        megabits: megabits.into(),
        rtt: ms(rtt_ms),
        queue_bytes: 256 << 10,
        loss: 0.0,
        jitter: Duration::ZERO,
        largest_packet: 1472,
        is_cut: false,
        port_shift: 0,
    }
}

#[derive(Clone)]
pub struct Transit {
    /// `None` for the hub.
    pub socket: Option<usize>,
    pub from: SocketAddr,
    pub packet: Vec<u8>,
}

pub struct Network {
    pub now: Instant,
    pub wans: Vec<Wan>,
    pub random: fastrand::Rng,
    /// Each of the router's sockets, with its link and its address.
    sockets: BTreeMap<usize, (usize, SocketAddr)>,
    /// When the bottleneck is free, by link and by whether it leads to the hub.
    busy_until: BTreeMap<(usize, bool), Instant>,
    transit: BTreeMap<(Instant, u64), Transit>,
    sent: u64,
    /// What the hub has sent to addresses that are not the router's.
    pub strays: Vec<(SocketAddr, Vec<u8>)>,
}

pub fn received(from: SocketAddr, packet: &[u8]) -> UdpPacket {
    UdpPacket {
        path: FourTuple::from_remote(from),
        ecn: None,
        timestamp: None,
        bytes: packet.into(),
    }
}

impl Network {
    pub fn new(now: Instant, wans: &[Wan], seed: u64) -> Self {
        Self {
            now,
            wans: wans.into(),
            random: fastrand::Rng::with_seed(seed),
            sockets: BTreeMap::new(),
            busy_until: BTreeMap::new(),
            transit: BTreeMap::new(),
            sent: 0,
            strays: Vec::new(),
        }
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.transit.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn take_arrived(&mut self) -> Option<Transit> {
        self.next_arrival().filter(|at| *at <= self.now)?;
        self.transit.pop_first().map(|(_, transit)| transit)
    }

    fn seen_from_outside(&self, (wan, mut address): (usize, SocketAddr)) -> SocketAddr {
        address.set_port(address.port() + self.wans[wan].port_shift);
        address
    }

    fn carry(&mut self, index: usize, transit: Transit) {
        let (wan, size) = (&self.wans[index], transit.packet.len());
        let busy_until = self.busy_until.entry((index, transit.socket.is_none()));
        let busy_until = busy_until.or_insert(self.now);
        let time_for = |bytes| Duration::from_secs_f64(bytes as f64 * 8e-6 / wan.megabits);
        let start = self.now.max(*busy_until);
        if wan.is_cut || size > wan.largest_packet || start > self.now + time_for(wan.queue_bytes) {
            return;
        }
        *busy_until = start + time_for(size + HEADERS);
        let arrival = *busy_until + wan.rtt / 2 + wan.jitter.mul_f64(self.random.f64());
        self.sent += 1;
        if self.random.f64() >= wan.loss {
            self.transit.insert((arrival, self.sent), transit);
        }
    }
}

impl UdpSink for Network {
    fn send(&mut self, socket: usize, transmit: &Transmit, packet: &[u8]) {
        let (to, packet) = (transmit.destination, packet.to_vec());
        let is_addressee = |(_, own): &(_, &_)| self.seen_from_outside(**own) == to;
        let (wan, socket, from) = if to == HUB {
            let own = self.sockets[&socket];
            (own.0, None, self.seen_from_outside(own))
        } else if let Some((socket, (wan, _))) = self.sockets.iter().find(is_addressee) {
            (*wan, Some(*socket), HUB)
        } else {
            return self.strays.push((to, packet));
        };
        let transit = Transit {
            socket,
            from,
            packet,
        };
        self.carry(wan, transit);
    }
}

impl Sockets for Network {
    fn open(&mut self, socket: usize, link: &Link, source: IpAddr) -> io::Result<()> {
        let address = (source, self.random.u16(10_000..60_000)).into();
        self.sockets
            .insert(socket, (link.ifindex as usize, address));
        Ok(())
    }

    fn close(&mut self, socket: usize) {
        self.sockets.remove(&socket);
    }
}
