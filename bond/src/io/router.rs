//! Runs a router's end of the bond on its sockets and TUN devices.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use mio::Token;
use mio::event::Event;

use super::device::{Buffers, Device};
use super::terminator::Terminator;
use super::udp::Udp;
use super::worker::{DEVICES, Mailbox, RELAYS, SOCKETS, TERMINATOR, Task, Worker, random_seed};
use crate::class::Class;
use crate::drops::Reason;
use crate::keys::PublicKey;
use crate::peer::Peer;
use crate::report::BondReport;
use crate::router::RouterCore;
use crate::settings::{Families, Link, Mode, Reachability, RouterSettings};
use crate::transport::UdpSink;

const LOOKUP_PAUSE: Duration = Duration::from_secs(5);

/// Runs until it is dropped.
pub struct Router {
    worker: Worker<RouterTask>,
    reach: Arc<Mutex<Reachability>>,
    hub_key: PublicKey,
}

struct RouterTask {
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
    /// `orphans` are the TCP connections of an earlier agent, as client and server. Proxy mode
    /// resets them. `on_change` is called whenever [`Router::reachability`] changes.
    pub fn start(
        settings: RouterSettings,
        mut devices: Vec<(Class, Device)>,
        orphans: Vec<(SocketAddr, SocketAddr)>,
        on_change: impl Fn(Families) + Send + 'static,
    ) -> io::Result<Self> {
        devices.sort_by_key(|(class, _)| class.index());
        if !(1..=Class::ALL.len()).contains(&devices.len()) {
            return Err(io::Error::other("a bond has one to four devices"));
        }
        let reach = Arc::new(Mutex::new(Reachability::default()));
        let (shared, hub_key) = (reach.clone(), settings.hub_key);
        let announce = move |new| {
            // Under the lock, so that whoever reads the news knows that `on_change` has had it.
            let mut reach = shared.lock().unwrap_or_else(PoisonError::into_inner);
            *reach = new;
            on_change(reach.families);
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
            Ok(RouterTask {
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
        self.worker.mailbox.tell(move |task| {
            (task.core).set_links(Instant::now(), &links, &mut task.udp);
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
        let report = (self.worker.mailbox).ask(|task| task.core.peer.report(Instant::now()));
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

impl RouterTask {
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
            terminator.on_stream_events(now, &mut core.peer);
        }
        for (class, device) in &mut self.devices {
            for (header, packet) in device.read(&mut self.buffers, &mut core.peer.drops)? {
                let tunnelled = match &mut self.terminator {
                    Some(one) => {
                        (one.proxy).on_lan_packet(now, (header, packet), *class, &mut core.peer)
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

    /// Resolves the hub's names again while it is unreachable, since its address may have changed.
    fn look_up_hub(&mut self, now: Instant, is_away: bool) -> io::Result<()> {
        if (self.next_lookup.take_if(|due| is_away && *due <= now)).is_none() {
            return Ok(());
        }
        let (hub, mailbox) = (self.hub.clone(), self.mailbox.clone());
        let look_up = move || {
            let found = resolve(&hub);
            mailbox.tell(move |task| {
                let now = Instant::now();
                task.next_lookup = Some(now + LOOKUP_PAUSE);
                if !found.is_empty() {
                    task.core.set_hub(now, found);
                    task.announced = None;
                }
            });
        };
        std::thread::Builder::new().spawn(look_up).map(drop)
    }
}

impl Task for RouterTask {
    fn on_event(&mut self, event: &Event) {
        match event.token().0 {
            token @ DEVICES..TERMINATOR => self.devices[token - DEVICES].1.is_readable = true,
            token @ SOCKETS..RELAYS => self.udp.on_event(token - SOCKETS),
            _ => (self.terminator.iter_mut()).for_each(|terminator| terminator.on_event(event)),
        }
    }

    fn tick(&mut self) -> io::Result<Instant> {
        let now = Instant::now();
        for (socket, arrival) in self.udp.read() {
            self.core.receive(now, socket, arrival, &mut self.udp);
        }
        self.write_to_lan();
        self.read_from_lan(now)?;
        if let Some(terminator) = &mut self.terminator {
            terminator.tick(now, &mut self.core.peer, &mut self.buffers)?;
        }
        self.write_to_lan();
        let core = &mut self.core;
        let due = core.tick(now, &mut self.udp);
        self.udp.flush();
        let failures = std::mem::take(&mut self.udp.failures);
        core.peer.drops.add(Reason::SocketError, failures);

        let families = core.families(now);
        if self.announced.replace(families) != Some(families) {
            (self.announce)(core.reachability(now));
        }
        self.look_up_hub(now, families == Families::default())?;
        let events = &mut self.core.peer.streams().events;
        if self.terminator.is_none() {
            events.clear();
        }
        let terminator = self.terminator.as_ref();
        let is_busy = !events.is_empty()
            || terminator.is_some_and(|one| one.device.is_readable)
            || self.devices.iter().any(|(_, device)| device.is_readable)
            || self.udp.is_readable();
        let due = (terminator.and_then(Terminator::due)).map_or(due, |other| other.min(due));
        Ok(if is_busy { now } else { due })
    }

    fn stop(&mut self) {
        let now = Instant::now();
        (self.core.peer).restart(now, "the router has stopped", &mut self.udp);
        // Closing the sockets generates RSTs, which still have to reach the clients.
        if let Some(terminator) = &mut self.terminator {
            let (peer, buffers) = (&mut self.core.peer, &mut self.buffers);
            terminator.on_stream_events(now, peer);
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
