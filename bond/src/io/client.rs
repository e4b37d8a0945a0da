//! A router's sockets and sessions toward one hub.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use mio::Registry;
use mio::event::Event;

use super::device::{Buffers, Device};
use super::terminator::Terminator;
use super::udp::Udp;
use super::worker::{RELAYS, SOCKETS, TOKENS_OF_A_HUB, random_seed};
use crate::class::Class;
use crate::drops::Reason;
use crate::packet::Header;
use crate::router::RouterCore;
use crate::settings::{Families, Mode, RouterSettings};
use crate::transport::UdpSink;

const LOOKUP_PAUSE: Duration = Duration::from_secs(5);

pub struct Client {
    pub core: RouterCore,
    pub udp: Udp,
    terminator: Option<Terminator>,
    names: Vec<String>,
    /// `None` while a lookup is under way, or none is needed.
    next_lookup: Option<Instant>,
}

pub fn resolve(hub: &[String]) -> Vec<SocketAddr> {
    let found = hub.iter().flat_map(|one| one.to_socket_addrs());
    found.flatten().collect()
}

impl Client {
    pub fn start(
        registry: &Registry,
        index: usize,
        settings: RouterSettings,
        orphans: Vec<(SocketAddr, SocketAddr)>,
    ) -> io::Result<Self> {
        let (now, first_token) = (Instant::now(), index * TOKENS_OF_A_HUB);
        let mut udp = Udp::new(registry, first_token + SOCKETS)?;
        let mut core = RouterCore::new(now, &settings, random_seed()?, &mut udp)?;
        let literal: Vec<_> = settings.hub.iter().flat_map(|hub| hub.parse()).collect();
        let has_names = literal.len() < settings.hub.len();
        core.set_hub(now, literal);
        let terminator = (settings.mode == Mode::Proxy)
            .then(|| Terminator::start(registry, first_token, orphans));
        Ok(Self {
            core,
            udp,
            terminator: terminator.transpose()?,
            names: settings.hub,
            next_lookup: has_names.then_some(now),
        })
    }

    pub fn on_event(&mut self, event: &Event) {
        match event.token().0 % TOKENS_OF_A_HUB {
            token @ SOCKETS..RELAYS => self.udp.on_event(token - SOCKETS),
            _ => (self.terminator.iter_mut()).for_each(|terminator| terminator.on_event(event)),
        }
    }

    /// Call this before reading from the LAN.
    pub fn receive(&mut self, now: Instant) {
        for (socket, arrival) in self.udp.read() {
            self.core.receive(now, socket, arrival, &mut self.udp);
        }
        if let Some(terminator) = &mut self.terminator {
            terminator.on_stream_events(now, &mut self.core.peer);
        }
    }

    pub fn send(&mut self, now: Instant, header: Header, class: Class, mut packet: Vec<u8>) {
        let core = &mut self.core;
        if let Some(answer) = core.forwards.answer(&core.peer, &header, &mut packet) {
            return core.send_packet(now, &answer, class, packet);
        }
        let tunnelled = match &mut self.terminator {
            Some(one) => (one.proxy).on_lan_packet(now, (header, packet), class, &mut core.peer),
            None => Some(packet),
        };
        if let Some(packet) = tunnelled {
            core.send_packet(now, &header, class, packet);
        }
    }

    pub fn write_to_lan(&mut self, device: &Device, buffers: &mut Buffers) {
        let proxied = self.terminator.as_mut().map(|one| &mut one.proxy.for_lan);
        for packets in proxied.into_iter().chain([&mut self.core.delivered]) {
            device.write(packets, buffers, &mut self.core.peer.drops);
        }
    }

    /// Returns when to call it again, at the latest.
    pub fn tick(
        &mut self,
        now: Instant,
        device: &Device,
        buffers: &mut Buffers,
    ) -> io::Result<Instant> {
        if let Some(terminator) = &mut self.terminator {
            terminator.tick(now, &mut self.core.peer, buffers)?;
        }
        self.write_to_lan(device, buffers);
        let due = self.core.tick(now, &mut self.udp);
        self.udp.flush();
        let (peer, terminator) = (&mut self.core.peer, self.terminator.as_ref());
        peer.drops
            .add(Reason::SocketError, std::mem::take(&mut self.udp.failures));
        if terminator.is_none() {
            peer.streams().events.clear();
        }
        let is_busy = !peer.streams().events.is_empty()
            || !self.core.delivered.is_empty()
            || terminator.is_some_and(|one| one.device.is_readable)
            || self.udp.is_readable();
        let due = (terminator.and_then(Terminator::due)).map_or(due, |other| other.min(due));
        Ok(if is_busy { now } else { due })
    }

    /// The hub's names are resolved again while it is unreachable, since its address may have changed.
    pub fn names_to_look_up(&mut self, now: Instant) -> Option<Vec<String>> {
        let is_away = self.core.families(now) == Families::default();
        (self.next_lookup.take_if(|due| is_away && *due <= now)).map(|_| self.names.clone())
    }

    pub fn on_lookup(&mut self, now: Instant, found: Vec<SocketAddr>) {
        self.next_lookup = Some(now + LOOKUP_PAUSE);
        if !found.is_empty() {
            self.core.set_hub(now, found);
        }
    }

    pub fn stop(&mut self, now: Instant, device: &Device, buffers: &mut Buffers) {
        let peer = &mut self.core.peer;
        peer.restart(now, "the router has stopped", &mut self.udp);
        // Closing the sockets generates RSTs, which still have to reach the clients.
        if let Some(terminator) = &mut self.terminator {
            terminator.on_stream_events(now, peer);
            while terminator.device.is_readable
                && terminator.collect_packets(now, peer, buffers).is_ok()
            {}
        }
        self.write_to_lan(device, buffers);
        self.udp.flush();
    }
}
