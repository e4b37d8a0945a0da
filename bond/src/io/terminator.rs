//! Terminates the LAN's TCP connections in proxy mode, and relays them to their streams.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use mio::net::TcpListener;
use mio::{Interest, Registry, Token};

use super::device::{Buffers, Device};
use super::namespace::start_terminator;
use super::relay::{Relay, allow_many_sockets};
use super::worker::{LISTENER, RELAYS, TERMINATOR};
use crate::drops::Reason;
use crate::packet::{FlowKey, TCP};
use crate::peer::Peer;
use crate::proxy::{Proxy, stray_syn_ack};
use crate::streams::Event;

/// An earlier agent's connections are reset in batches, so that the replies fit the device's queue.
const ORPHANS_AT_ONCE: usize = 200;
const ORPHAN_PAUSE: Duration = Duration::from_millis(20);

pub struct Terminator {
    pub proxy: Proxy,
    pub device: Device,
    listener: TcpListener,
    can_accept: bool,
    registry: Registry,
    first_token: usize,
    relays: HashMap<u64, Relay>,
    /// Streams whose sockets have had an event.
    ready: Vec<u64>,
    scratch: Vec<u8>,
    orphans: Vec<(SocketAddr, SocketAddr)>,
    next_orphans: Instant,
}

impl Terminator {
    pub fn start(
        registry: &Registry,
        first_token: usize,
        orphans: Vec<(SocketAddr, SocketAddr)>,
    ) -> io::Result<Self> {
        allow_many_sockets()?;
        let (now, (device, mut listener)) = (Instant::now(), start_terminator()?);
        device.register(registry, Token(first_token + TERMINATOR))?;
        registry.register(
            &mut listener,
            Token(first_token + LISTENER),
            Interest::READABLE,
        )?;
        Ok(Self {
            proxy: Proxy::new(now),
            device,
            listener,
            can_accept: false,
            registry: registry.try_clone()?,
            first_token,
            relays: HashMap::new(),
            ready: Vec::new(),
            scratch: Vec::new(),
            orphans,
            next_orphans: now,
        })
    }

    pub fn on_event(&mut self, event: &mio::event::Event) {
        match event.token().0 - self.first_token {
            TERMINATOR => self.device.is_readable = true,
            LISTENER => self.can_accept = true,
            token => {
                let stream = (token - RELAYS) as u64;
                if let Some(relay) = self.relays.get_mut(&stream) {
                    relay.on_event(event);
                    self.ready.push(stream);
                }
            }
        }
    }

    pub fn due(&self) -> Option<Instant> {
        (!self.orphans.is_empty()).then_some(self.next_orphans)
    }

    /// Leaves packets in `proxy.for_lan`.
    pub fn tick(&mut self, now: Instant, peer: &mut Peer, buffers: &mut Buffers) -> io::Result<()> {
        self.on_stream_events(now, peer);
        (self.device).write(&mut self.proxy.for_terminator, buffers, &mut peer.drops);
        self.accept(peer);
        for stream in std::mem::take(&mut self.ready) {
            if let Some(relay) = self.relays.get_mut(&stream)
                && !relay.pump(peer.streams(), stream, &mut self.scratch)
            {
                self.relays.remove(&stream);
                self.proxy.close(now, stream);
            }
            self.device.is_readable = true;
        }
        self.proxy.sweep(now, peer);
        if self.due().is_some_and(|due| due <= now) {
            self.next_orphans = now + ORPHAN_PAUSE;
            let some = (self.orphans).drain(self.orphans.len().saturating_sub(ORPHANS_AT_ONCE)..);
            let flows = some.map(|(client, server)| FlowKey::new(TCP, client, server));
            (self.proxy.for_lan).extend(flows.filter_map(|flow| stray_syn_ack(&flow)));
        }
        self.collect_packets(now, peer, buffers)
    }

    pub fn collect_packets(
        &mut self,
        now: Instant,
        peer: &mut Peer,
        buffers: &mut Buffers,
    ) -> io::Result<()> {
        for packet in self.device.read(buffers, &mut peer.drops)? {
            self.proxy.on_terminator_packet(now, packet, peer);
        }
        Ok(())
    }

    /// Call this before reading from the LAN, since a new session reuses stream numbers.
    pub fn on_stream_events(&mut self, now: Instant, peer: &mut Peer) {
        for event in std::mem::take(&mut peer.streams().events) {
            match event {
                Event::Opened(stream) => drop(self.proxy.release(now, stream)),
                Event::Refused(stream, refusal) => drop(self.proxy.refuse(stream, refusal, peer)),
                Event::Ready(stream) => self.ready.push(stream),
                Event::SessionEnded => {
                    self.relays.clear();
                    self.proxy.end_session(now);
                    self.device.is_readable = true;
                }
                Event::Connect(..) => {}
            }
        }
    }

    /// After an error such as EMFILE, the next tick tries again.
    fn accept(&mut self, peer: &mut Peer) {
        while self.can_accept {
            let (socket, from) = match self.listener.accept() {
                Ok(accepted) => accepted,
                Err(error) => return self.can_accept = error.kind() != io::ErrorKind::WouldBlock,
            };
            let Some(stream) = self.proxy.accept(from) else {
                continue;
            };
            match Relay::new(
                socket,
                &self.registry,
                Token(self.first_token + RELAYS + stream as usize),
            ) {
                Ok(relay) => drop(self.relays.insert(stream, relay)),
                Err(_) => {
                    peer.drops.count(Reason::SocketError);
                    peer.streams().reset(stream);
                    self.proxy.close(Instant::now(), stream);
                }
            }
            self.ready.push(stream);
        }
    }
}
