//! Runs a router's end of the bond: its TUN devices, and a client for each hub.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use mio::Token;
use mio::event::Event;

use super::client::{Client, resolve};
use super::device::{Buffers, Device};
use super::worker::{DEVICES, Mailbox, TERMINATOR, TOKENS_OF_A_HUB, Task, Worker};
use crate::class::Class;
use crate::failover::{Contact, Failover};
use crate::keys::PublicKey;
use crate::peer::Peer;
use crate::report::BondReport;
use crate::settings::{Families, Link, MAX_BACKUPS, Reachability, RouterSettings};

/// Runs until it is dropped.
pub struct Router {
    worker: Worker<RouterTask>,
    reach: Arc<Mutex<Reachability>>,
    hub_key: PublicKey,
}

/// Both are called on the bond's thread.
pub struct Listeners {
    /// For whenever [`Router::reachability`] changes.
    pub on_change: Box<dyn Fn(Families) + Send>,
    /// Takes the protocol, a LAN host and its caller, before the host gets the caller's packet. The answers
    /// must come into the bond.
    pub on_forward: Box<dyn FnMut(u8, SocketAddr, SocketAddr) + Send>,
}

struct RouterTask {
    clients: Vec<Client>,
    failover: Failover,
    /// The default class comes first, and takes all packets for the LAN.
    devices: Vec<(Class, Device)>,
    buffers: Buffers,
    mailbox: Mailbox<Self>,
    announced: Option<Families>,
    reach: Arc<Mutex<Reachability>>,
    listeners: Listeners,
}

impl Router {
    /// `orphans` are the TCP connections of an earlier agent, as client and server. Proxy mode resets them.
    pub fn start(
        settings: RouterSettings,
        mut devices: Vec<(Class, Device)>,
        mut orphans: Vec<(SocketAddr, SocketAddr)>,
        listeners: Listeners,
    ) -> io::Result<Self> {
        devices.sort_by_key(|(class, _)| class.index());
        if !(1..=Class::ALL.len()).contains(&devices.len()) || settings.backups.len() > MAX_BACKUPS
        {
            return Err(io::Error::other(
                "a bond has one to four devices, and as many hubs",
            ));
        }
        // Those were never the proxy's.
        orphans.retain(|(client, _)| {
            settings
                .forwards
                .iter()
                .all(|forward| forward.to != *client)
        });
        let (reach, hub_key) = (Arc::<Mutex<Reachability>>::default(), settings.hub_key);
        let shared = Arc::clone(&reach);
        let worker = Worker::start(move |registry, mailbox| {
            for (token, (_, device)) in (DEVICES..).zip(&devices) {
                device.register(registry, Token(token))?;
            }
            let start = |(index, settings)| {
                Client::start(registry, index, settings, std::mem::take(&mut orphans))
            };
            let clients: Vec<_> = settings
                .each_hub()
                .enumerate()
                .map(start)
                .collect::<io::Result<_>>()?;
            Ok(RouterTask {
                failover: Failover::new(Instant::now(), clients.len()),
                clients,
                devices,
                buffers: Buffers::default(),
                mailbox,
                announced: None,
                reach: shared,
                listeners,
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
            for client in &mut task.clients {
                client
                    .core
                    .set_links(Instant::now(), &links, &mut client.udp);
            }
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
        let now = Instant::now();
        (self.worker.mailbox.ask(RouterTask::report).flatten())
            .unwrap_or_else(|| Peer::new(now, self.hub_key, 0).report(now))
    }

    pub fn is_running(&self) -> bool {
        self.worker.is_running()
    }
}

impl RouterTask {
    fn report(&mut self) -> Option<BondReport> {
        let now = Instant::now();
        let mut reports = self.clients.iter().enumerate().map(|(index, client)| {
            let report = client.core.report(now);
            BondReport {
                takes_new_flows: report.up && index == self.failover.best(now, None),
                ..report
            }
        });
        let first = reports.next()?;
        Some(BondReport {
            backups: reports.collect(),
            ..first
        })
    }

    fn announce(&mut self, families: Families) {
        if self.announced.replace(families) != Some(families) {
            let hub_addresses = self
                .clients
                .iter()
                .flat_map(|client| client.core.hub_addresses())
                .collect();
            // Under the lock, so that whoever reads the news knows that `on_change` has had it.
            let mut reach = self.reach.lock().unwrap_or_else(PoisonError::into_inner);
            *reach = Reachability {
                families,
                hub_addresses,
            };
            (self.listeners.on_change)(families);
        }
    }

    fn look_up(&self, index: usize, names: Vec<String>) -> io::Result<()> {
        let mailbox = self.mailbox.clone();
        let look_up = move || {
            let found = resolve(&names);
            mailbox.tell(move |task| {
                task.clients[index].on_lookup(Instant::now(), found);
                task.announced = None;
            });
        };
        std::thread::Builder::new().spawn(look_up).map(drop)
    }
}

impl Task for RouterTask {
    fn on_event(&mut self, event: &Event) {
        match event.token().0 {
            token @ DEVICES..TERMINATOR => self.devices[token - DEVICES].1.is_readable = true,
            token => self.clients[token / TOKENS_OF_A_HUB].on_event(event),
        }
    }

    fn tick(&mut self) -> io::Result<Instant> {
        let now = Instant::now();
        for (index, client) in self.clients.iter_mut().enumerate() {
            client.receive(now);
            for flow in client.core.forwards.announcements.drain(..) {
                self.failover.pin(now, flow, index);
                (self.listeners.on_forward)(flow.protocol, flow.source(), flow.destination());
            }
            client.write_to_lan(&self.devices[0].1, &mut self.buffers);
        }
        for (class, device) in &mut self.devices {
            for (header, packet) in
                device.read(&mut self.buffers, &mut self.clients[0].core.peer.drops)?
            {
                self.clients[self.failover.hub_for(now, &header, &packet)]
                    .send(now, header, *class, packet);
            }
        }
        let mut due = self
            .devices
            .iter()
            .any(|(_, device)| device.is_readable)
            .then_some(now);
        let mut reached = Families::default();
        for index in 0..self.clients.len() {
            let client = &mut self.clients[index];
            let own_due = client.tick(now, &self.devices[0].1, &mut self.buffers)?;
            due = Some(due.map_or(own_due, |due| due.min(own_due)));
            let Families { ipv4, ipv6 } = client.core.families(now);
            (reached.ipv4, reached.ipv6) = (reached.ipv4 || ipv4, reached.ipv6 || ipv6);
            let contact = Contact {
                families: client.core.peer.families,
                last_worked: client.core.peer.last_worked,
                last_heard: client.core.last_heard,
            };
            self.failover.observe(now, index, contact);
            if let Some(names) = client.names_to_look_up(now) {
                self.look_up(index, names)?;
            }
        }
        self.announce(reached);
        Ok(due.unwrap_or(now))
    }

    fn stop(&mut self) {
        for client in &mut self.clients {
            client.stop(Instant::now(), &self.devices[0].1, &mut self.buffers);
        }
        self.announce(Families::default());
    }
}
