//! The router's end: keeps a subtunnel to the hub on every link.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::drops::Reason;
use crate::frame::{Frame, HOSTS_PER_FRAME, Hello, Message, Welcome};
use crate::lane::Lane;
use crate::packet::Header;
use crate::peer::Peer;
use crate::transport::quic::Caller;
use crate::transport::{Arrival, Wire};
use crate::{Class, Families, Link, Mode, Reachability, RouterSettings, Scheduler};

/// How long a call may take, before and after the hub is first heard.
const RINGING: Duration = Duration::from_secs(3);
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Between the starts of two calls. After many failures they grow rare, as a link may be metered.
const SHORT_PAUSE: Duration = Duration::from_millis(500);
const LONG_PAUSE: Duration = Duration::from_secs(10);
const MANY_FAILURES: usize = 25;
/// New connections wait for the bond this long before they race.
const GRACE: Duration = Duration::from_secs(2);
const REMEMBERED_HOSTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A router's sockets, one for each lane.
pub trait Sockets: Wire {
    /// Each call gets a new port, which a NAT with a stuck mapping has not seen.
    fn open(&mut self, socket: usize, link: &Link, source: IpAddr) -> io::Result<()>;
    fn close(&mut self, socket: usize);
}

/// Stands beside the lane of the same index.
struct Line {
    link: Link,
    next_call: Instant,
    /// Calls since one succeeded.
    calls: usize,
    has_heard: bool,
}

pub struct RouterCore {
    pub peer: Peer,
    caller: Caller,
    choice: (Mode, Scheduler),
    hub: Vec<SocketAddr>,
    lines: Vec<Line>,
    next_lane: usize,
    hosts: LruCache<IpAddr, ()>,
    /// Packets for the LAN.
    pub delivered: Vec<Vec<u8>>,
}

impl RouterCore {
    pub fn new(
        now: Instant,
        settings: &RouterSettings,
        seed: u64,
        wire: &mut dyn Wire,
    ) -> io::Result<Self> {
        let choice = (settings.mode, settings.scheduler);
        let mut peer = Peer::new(now, settings.hub_key, seed);
        peer.choice = Some(choice);
        peer.restart(now, "", wire);
        Ok(Self {
            peer,
            caller: Caller::new(&settings.key, settings.hub_key)?,
            choice,
            hub: Vec::new(),
            lines: Vec::new(),
            next_lane: 0,
            hosts: LruCache::sparse(REMEMBERED_HOSTS),
            delivered: Vec::new(),
        })
    }

    pub fn set_hub(&mut self, now: Instant, hub: Vec<SocketAddr>) {
        if self.hub != hub {
            self.lines.iter_mut().for_each(|line| line.next_call = now);
            self.hub = hub;
        }
    }

    pub fn set_links(&mut self, now: Instant, links: &[Link], sockets: &mut dyn Sockets) {
        for index in (0..self.lines.len()).rev() {
            let name = &self.lines[index].link.interface;
            if !links.iter().any(|link| link.interface == *name) {
                self.peer.close_lane(now, index, "its link left", sockets);
                sockets.close(self.peer.lanes.remove(index).id);
                self.lines.remove(index);
            }
        }
        for link in links {
            let known = (self.lines.iter()).position(|line| line.link.interface == link.interface);
            let fresh = Line {
                link: link.clone(),
                next_call: now,
                calls: 0,
                has_heard: false,
            };
            let Some(index) = known else {
                let lane = Lane::new(self.next_lane, link.interface.clone(), link.rank);
                self.peer.lanes.push(lane);
                self.lines.push(fresh);
                self.next_lane += 1;
                continue;
            };
            let (old, lane) = (&self.lines[index].link, &mut self.peer.lanes[index]);
            // An address of the other family may come and go without harm.
            let remote = lane.subtunnel.as_ref().and_then(|one| one.remote());
            let basis = |link: &Link| (link.ifindex, link.mtu, remote.map(|hub| source(link, hub)));
            lane.rank = link.rank;
            if basis(old) != basis(link) || remote.is_none() && old != link {
                (self.peer).close_lane(now, index, "its link changed", sockets);
                self.lines[index] = fresh;
            } else {
                self.lines[index].link = fresh.link;
            }
        }
    }

    pub fn send_packet(&mut self, now: Instant, header: &Header, class: Class, packet: Vec<u8>) {
        if self.peer.send_packet(now, header, class, packet) {
            self.hosts.put(header.flow.source, ());
            if class != Class::default() {
                (self.peer.session).hint(Frame::FlowClass(header.flow.reversed(), class));
            }
        }
    }

    pub fn receive(&mut self, now: Instant, socket: usize, arrival: Arrival, wire: &mut dyn Wire) {
        let index = self.peer.lanes.iter().position(|lane| lane.id == socket);
        let is_ours = |index: &usize| {
            let subtunnel = self.peer.lanes[*index].subtunnel.as_mut();
            subtunnel.is_some_and(|subtunnel| subtunnel.take_packet(now, arrival))
        };
        let Some(index) = index.filter(is_ours) else {
            return self.peer.drops.count(Reason::NoSuchConnection);
        };
        self.lines[index].has_heard = true;
        while let Some(frame) = self.peer.next_frame(now, index) {
            match frame {
                Frame::Welcome(welcome) => self.take_welcome(now, index, welcome, wire),
                Frame::Padding(_) => {}
                _ if !self.peer.lanes[index].is_greeted => {
                    self.peer.drops.count(Reason::UnexpectedFrame);
                }
                Frame::Stream(_, Message::Open { .. }) => {
                    self.peer.drops.count(Reason::UnexpectedFrame);
                }
                frame => {
                    let accepted = self.peer.accept(now, frame);
                    self.delivered.extend(accepted.map(|(_, packet)| packet));
                }
            }
        }
    }

    fn take_welcome(&mut self, now: Instant, index: usize, welcome: Welcome, wire: &mut dyn Wire) {
        match self.peer.session.remote_id {
            None => {
                self.peer.begin_session(now, welcome.session);
                let hosts: Vec<_> = self.hosts.iter().rev().map(|(host, ())| *host).collect();
                for some in hosts.chunks(HOSTS_PER_FRAME) {
                    self.peer.session.notify(Frame::Hosts(some.into()));
                }
            }
            // Starting afresh on both sides leaves no doubt about what either remembers.
            Some(known) if known != welcome.session => {
                self.peer.restart(now, "the hub has restarted", wire);
                self.lines.iter_mut().for_each(|line| line.next_call = now);
                return;
            }
            Some(_) => {}
        }
        self.peer.families = welcome.families;
        self.peer.lanes[index].come_up();
        self.lines[index].calls = 0;
    }

    /// Returns when to call it again, at the latest.
    pub fn turn(&mut self, now: Instant, sockets: &mut dyn Sockets) -> Instant {
        if self.peer.has_lost_patience(now) {
            self.peer.restart(now, "the hub was away too long", sockets);
        }
        for index in 0..self.lines.len() {
            self.keep_line(now, index, sockets);
        }
        self.peer.turn(now, sockets);
        let lines = self.lines.iter().zip(&self.peer.lanes);
        let calls = lines.filter(|(_, lane)| lane.subtunnel.is_none());
        calls.fold(self.peer.due, |due, (line, _)| due.min(line.next_call))
    }

    fn keep_line(&mut self, now: Instant, index: usize, sockets: &mut dyn Sockets) {
        let (line, lane) = (&self.lines[index], &self.peer.lanes[index]);
        let limit = if line.has_heard { HANDSHAKE } else { RINGING };
        if !lane.is_greeted && (lane.subtunnel.as_ref()).is_some_and(|one| now > one.born + limit) {
            let reason = "the hub does not answer; check `hub`, and that UDP reaches it";
            self.peer.close_lane(now, index, reason, sockets);
        }
        if self.peer.lanes[index].subtunnel.is_none()
            && now >= self.lines[index].next_call
            && let Err(error) = self.call(now, index, sockets)
        {
            self.peer.lanes[index].fail(&error.to_string());
        }
        let (lane, session) = (&mut self.peer.lanes[index], self.peer.session.local_id);
        if let Some(subtunnel) = &mut lane.subtunnel {
            subtunnel.manifest.greet(Frame::Hello(Hello {
                session,
                mode: self.choice.0,
                scheduler: self.choice.1,
                rank: lane.rank,
                link: lane.link.clone(),
            }));
        }
    }

    /// Tries the hub's addresses in turn.
    fn call(&mut self, now: Instant, index: usize, sockets: &mut dyn Sockets) -> io::Result<()> {
        let (line, lane) = (&mut self.lines[index], &mut self.peer.lanes[index]);
        let way = ways(&line.link, &self.hub).map(|ways| ways[line.calls % ways.len()]);
        line.calls += 1;
        line.has_heard = false;
        line.next_call = match line.calls < MANY_FAILURES {
            true => now + SHORT_PAUSE,
            false => now + LONG_PAUSE,
        };
        let (source, hub) = way?;
        sockets.open(lane.id, &line.link, source)?;
        let seed = self.peer.random.u64(..);
        lane.subtunnel = Some(self.caller.call(now, hub, (lane.id, line.link.mtu), seed)?);
        Ok(())
    }

    pub fn families(&self, now: Instant) -> Families {
        match self.peer.last_worked.is_some_and(|at| now < at + GRACE) {
            true => self.peer.families,
            false => Families::default(),
        }
    }

    pub fn reachability(&self, now: Instant) -> Reachability {
        Reachability {
            families: self.families(now),
            hub_addresses: self.hub.iter().map(SocketAddr::ip).collect(),
        }
    }
}

/// Each address of the hub that the link can call, with the source for it. Never none.
pub fn ways(link: &Link, hub: &[SocketAddr]) -> io::Result<Vec<(IpAddr, SocketAddr)>> {
    let ways: Vec<_> = (hub.iter())
        .filter_map(|hub| Some((source(link, *hub)?, *hub)))
        .collect();
    match (ways.is_empty(), hub.is_empty()) {
        (false, _) => Ok(ways),
        (_, true) => Err(io::Error::other("the hub's name has not been resolved")),
        (_, false) => Err(io::Error::other("it has no address of the hub's family")),
    }
}

fn source(link: &Link, hub: SocketAddr) -> Option<IpAddr> {
    (link.addresses.iter().copied()).find(|address| address.is_ipv4() == hub.is_ipv4())
}
