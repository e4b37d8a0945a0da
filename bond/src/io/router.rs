//! A router's bond, running.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use mio::Token;
use mio::event::Event;

use super::device::{Buffers, Device};
use super::terminator::Terminator;
use super::udp::Udp;
use super::worker::{DEVICES, Mailbox, RELAYS, SOCKETS, TERMINATOR, Work, Worker, random_seed};
use crate::drops::Reason;
use crate::peer::Peer;
use crate::router::RouterCore;
use crate::transport::Wire;
use crate::{BondReport, Class, Families, Link, Mode, PublicKey, Reachability, RouterSettings};

const LOOKUP_PAUSE: Duration = Duration::from_secs(5);

/// Runs until it is dropped.
pub struct Router {
    worker: Worker<RouterWork>,
    reach: Arc<Mutex<Reachability>>,
    hub_key: PublicKey,
}

struct RouterWork {
    core: RouterCore,
    udp: Udp,
    /// The default class comes first, and takes all packets for the LAN.
    devices: Vec<(Class, Device)>,
    terminator: Option<Terminator>,
    buffers: Buffers,
    mailbox: Mailbox<Self>,
    hub: Vec<String>,
    /// `None` while a lookup is under way, or none is needed.
    next_lookup: Option<Instant>,
    announced: Option<Families>,
    announce: Box<dyn Fn(Reachability)>,
}

impl Router {
    /// `orphans` are the clients and servers of an earlier router's TCP connections, which are reset
    /// in proxy mode. `on_change` is called whenever [`Router::reachability`] changes.
    pub fn start(
        settings: RouterSettings,
        mut devices: Vec<(Class, Device)>,
        orphans: Vec<(SocketAddr, SocketAddr)>,
        on_change: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        devices.sort_by_key(|(class, _)| class.index());
        if !(1..=Class::ALL.len()).contains(&devices.len()) {
            return Err(io::Error::other("a bond has one to four devices"));
        }
        let reach = Arc::new(Mutex::new(Reachability::default()));
        let (shared, hub_key) = (reach.clone(), settings.hub_key);
        let announce = move |new| {
            *shared.lock().unwrap_or_else(PoisonError::into_inner) = new;
            on_change();
        };
        let worker = Worker::start(move |registry, mailbox| {
            let (now, mut udp) = (Instant::now(), Udp::new(registry)?);
            let mut core = RouterCore::new(now, &settings, random_seed()?, &mut udp)?;
            let literal: Vec<_> = settings.hub.iter().flat_map(|hub| hub.parse()).collect();
            let has_names = literal.len() < settings.hub.len();
            core.set_hub(now, literal);
            for (token, (_, device)) in (DEVICES..).zip(&devices) {
                device.register(registry, Token(token))?;
            }
            let is_proxy = settings.mode == Mode::Proxy;
            let terminator = is_proxy.then(|| Terminator::start(registry, orphans));
            Ok(RouterWork {
                core,
                udp,
                devices,
                terminator: terminator.transpose()?,
                buffers: Buffers::default(),
                mailbox,
                hub: settings.hub,
                next_lookup: has_names.then_some(now),
                announced: None,
                announce: Box::new(announce),
            })
        })?;
        Ok(Self {
            worker,
            reach,
            hub_key,
        })
    }

    pub fn set_links(&self, links: Vec<Link>) {
        self.worker.mailbox.tell(move |work| {
            (work.core).set_links(Instant::now(), &links, &mut work.udp);
        });
    }

    pub fn reachability(&self) -> Reachability {
        let mut reach =
            (self.reach.lock()).map_or_else(|_| Reachability::default(), |last| last.clone());
        if !self.is_running() {
            reach.families = Families::default();
        }
        reach
    }

    pub fn report(&self) -> BondReport {
        let report = (self.worker.mailbox).ask(|work| work.core.peer.report(Instant::now()));
        let now = Instant::now();
        report.unwrap_or_else(|| Peer::new(now, self.hub_key, 0).report(now))
    }

    pub fn is_running(&self) -> bool {
        self.worker.is_running()
    }
}

pub(super) fn resolve(hub: &[String]) -> Vec<SocketAddr> {
    let found = hub.iter().flat_map(|one| one.to_socket_addrs());
    found.flatten().collect()
}

impl RouterWork {
    fn write_to_lan(&mut self) {
        let (device, core) = (&self.devices[0].1, &mut self.core);
        let proxied = self.terminator.as_mut().map(|one| &mut one.proxy.for_lan);
        for packets in proxied.into_iter().chain([&mut core.delivered]) {
            device.write(packets, &mut self.buffers, &mut core.peer.drops);
        }
    }

    fn read_from_lan(&mut self, now: Instant) -> io::Result<()> {
        let core = &mut self.core;
        if let Some(terminator) = &mut self.terminator {
            terminator.follow_streams(now, &mut core.peer);
        }
        for (class, device) in &mut self.devices {
            for (header, packet) in device.read(&mut self.buffers, &mut core.peer.drops)? {
                let tunnelled = match &mut self.terminator {
                    Some(one) => {
                        (one.proxy).take_from_lan(now, (header, packet), *class, &mut core.peer)
                    }
                    None => Some(packet),
                };
                if let Some(packet) = tunnelled {
                    core.send_packet(now, &header, *class, packet);
                }
            }
        }
        Ok(())
    }

    /// Names are looked up again for as long as the hub is away, since it may have moved.
    fn look_up_hub(&mut self, now: Instant, is_away: bool) -> io::Result<()> {
        if (self.next_lookup.take_if(|due| is_away && *due <= now)).is_none() {
            return Ok(());
        }
        let (hub, mailbox) = (self.hub.clone(), self.mailbox.clone());
        let look_up = move || {
            let found = resolve(&hub);
            mailbox.tell(move |work| {
                let now = Instant::now();
                work.next_lookup = Some(now + LOOKUP_PAUSE);
                if !found.is_empty() {
                    work.core.set_hub(now, found);
                    work.announced = None;
                }
            });
        };
        std::thread::Builder::new().spawn(look_up).map(drop)
    }
}

impl Work for RouterWork {
    fn notice(&mut self, event: &Event) {
        match event.token().0 {
            token @ DEVICES..TERMINATOR => self.devices[token - DEVICES].1.is_readable = true,
            token @ SOCKETS..RELAYS => self.udp.notice(token - SOCKETS),
            _ => (self.terminator.iter_mut()).for_each(|terminator| terminator.notice(event)),
        }
    }

    fn turn(&mut self) -> io::Result<Instant> {
        let now = Instant::now();
        for (socket, arrival) in self.udp.read() {
            self.core.receive(now, socket, arrival, &mut self.udp);
        }
        self.write_to_lan();
        self.read_from_lan(now)?;
        if let Some(terminator) = &mut self.terminator {
            terminator.turn(now, &mut self.core.peer, &mut self.buffers)?;
        }
        self.write_to_lan();
        let core = &mut self.core;
        let due = core.turn(now, &mut self.udp);
        self.udp.flush();
        let failures = std::mem::take(&mut self.udp.failures);
        core.peer.drops.add(Reason::SocketError, failures);

        let families = core.families(now);
        if self.announced.replace(families) != Some(families) {
            (self.announce)(core.reachability(now));
        }
        self.look_up_hub(now, families == Families::default())?;
        let events = &mut self.core.peer.streams().events;
        let (is_proxy_busy, proxy_due) = match &self.terminator {
            Some(terminator) => (
                terminator.device.is_readable || !events.is_empty(),
                terminator.due(),
            ),
            None => {
                events.clear();
                (false, None)
            }
        };
        let is_readable = self.devices.iter().any(|(_, device)| device.is_readable);
        Ok(
            match is_proxy_busy || is_readable || self.udp.is_readable() {
                true => now,
                false => proxy_due.map_or(due, |other| other.min(due)),
            },
        )
    }

    fn stop(&mut self) {
        let now = Instant::now();
        (self.core.peer).restart(now, "the router has stopped", &mut self.udp);
        // Closing the sockets makes the resets that their clients are to get.
        if let Some(terminator) = &mut self.terminator {
            let (peer, buffers) = (&mut self.core.peer, &mut self.buffers);
            terminator.follow_streams(now, peer);
            while terminator.device.is_readable
                && terminator.collect_packets(now, peer, buffers).is_ok()
            {}
        }
        self.write_to_lan();
        self.udp.flush();
        (self.announce)(Reachability {
            families: Families::default(),
            ..self.core.reachability(Instant::now())
        });
    }
}
