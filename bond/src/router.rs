//! The router's end: keeps a subtunnel to the hub on every link.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::class::Class;
use crate::drops::Reason;
use crate::forwards::Forwards;
use crate::frame::{Frame, HOSTS_PER_FRAME, Hello, Message, Welcome};
use crate::member::Member;
use crate::packet::Header;
use crate::peer::Peer;
use crate::report::BondReport;
use crate::schedule::Scheduler;
use crate::settings::{Families, Link, Mode, RouterSettings};
use crate::transport::{Client, Subtunnel, UdpPacket, UdpSink};

/// How long to wait for the hub's first packet, and for the whole handshake.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time between connection attempts. It grows after many failures, as a link may be metered.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const SLOW_RETRY_INTERVAL: Duration = Duration::from_secs(10);
const FAST_RETRIES: usize = 25;
/// After the last subtunnel fails, new connections still use the bond for this long.
const GRACE: Duration = Duration::from_secs(2);
const REMEMBERED_HOSTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A router's sockets, one for each member link.
pub trait Sockets: UdpSink {
    /// Each attempt gets a new source port, in case a NAT's mapping for the old one is stuck.
    fn open(&mut self, socket: usize, link: &Link, source: IpAddr) -> io::Result<()>;
    fn close(&mut self, socket: usize);
}

/// What only the router knows of a link. It has the same index as the link's [`Member`].
struct LinkState {
    link: Link,
    next_attempt: Instant,
    /// Connection attempts since the last one that succeeded.
    attempts: usize,
    has_response: bool,
}

pub struct RouterCore {
    pub peer: Peer,
    pub forwards: Forwards,
    pub last_heard: Option<Instant>,
    client: Client,
    config: (Mode, Scheduler),
    hub: Vec<SocketAddr>,
    links: Vec<LinkState>,
    next_member_id: usize,
    hosts: LruCache<IpAddr, ()>,
    /// Packets for the LAN.
    pub delivered: Vec<Vec<u8>>,
}

impl RouterCore {
    pub fn new(
        now: Instant,
        settings: &RouterSettings,
        seed: u64,
        udp: &mut dyn UdpSink,
    ) -> io::Result<Self> {
        let config = (settings.mode, settings.scheduler);
        let mut peer = Peer::new(now, settings.hub_key, seed);
        peer.config = Some(config);
        peer.restart(now, "", udp);
        Ok(Self {
            peer,
            forwards: Forwards::new(settings.forwards.clone()),
            last_heard: None,
            client: Client::new(&settings.key, settings.hub_key)?,
            config,
            hub: Vec::new(),
            links: Vec::new(),
            next_member_id: 0,
            hosts: LruCache::sparse(REMEMBERED_HOSTS),
            delivered: Vec::new(),
        })
    }

    pub fn set_hub(&mut self, now: Instant, hub: Vec<SocketAddr>) {
        if self.hub != hub {
            self.retry_now(now);
            self.hub = hub;
        }
    }

    fn retry_now(&mut self, now: Instant) {
        for state in &mut self.links {
            state.next_attempt = now;
        }
    }

    pub fn set_links(&mut self, now: Instant, links: &[Link], sockets: &mut dyn Sockets) {
        for index in (0..self.links.len()).rev() {
            let name = &self.links[index].link.interface;
            if !links.iter().any(|link| link.interface == *name) {
                self.peer.disconnect(now, index, "its link left", sockets);
                sockets.close(self.peer.members.remove(index).id);
                self.links.remove(index);
            }
        }
        for link in links {
            let known =
                (self.links.iter()).position(|state| state.link.interface == link.interface);
            let fresh = LinkState {
                link: link.clone(),
                next_attempt: now,
                attempts: 0,
                has_response: false,
            };
            let Some(index) = known else {
                let member = Member::new(self.next_member_id, link.interface.clone(), link.rank);
                self.peer.members.push(member);
                self.links.push(fresh);
                self.next_member_id += 1;
                continue;
            };
            let (old, member) = (&self.links[index].link, &mut self.peer.members[index]);
            // An address of the other family may come and go without harm.
            let remote = member.subtunnel.as_ref().and_then(|one| one.remote());
            let basis = |link: &Link| (link.ifindex, link.mtu, remote.map(|hub| source(link, hub)));
            member.rank = link.rank;
            if basis(old) != basis(link) || remote.is_none() && old != link {
                (self.peer).disconnect(now, index, "its link changed", sockets);
                self.links[index] = fresh;
            } else {
                self.links[index].link = fresh.link;
            }
        }
    }

    pub fn send_packet(&mut self, now: Instant, header: &Header, class: Class, packet: Vec<u8>) {
        if self.peer.send_packet(now, header, class, packet) {
            self.hosts.put(header.flow.source, ());
            if class != Class::default() {
                (self.peer.session)
                    .try_send_control(Frame::FlowClass(header.flow.reversed(), class));
            }
        }
    }

    pub fn receive(
        &mut self,
        now: Instant,
        socket: usize,
        packet: UdpPacket,
        udp: &mut dyn UdpSink,
    ) {
        let index = self.peer.members.iter().position(|one| one.id == socket);
        let is_ours = |index: &usize| {
            let subtunnel = self.peer.members[*index].subtunnel.as_mut();
            subtunnel.is_some_and(|subtunnel| subtunnel.on_packet(now, packet))
        };
        let Some(index) = index.filter(is_ours) else {
            return self.peer.drops.count(Reason::NoSuchConnection);
        };
        self.links[index].has_response = true;
        self.last_heard = Some(now);
        while let Some(frame) = self.peer.next_frame(now, index) {
            match frame {
                Frame::Welcome(welcome) => self.on_welcome(now, index, welcome, udp),
                Frame::Padding(_) => {}
                _ if !self.peer.members[index].is_established => {
                    self.peer.drops.count(Reason::UnexpectedFrame);
                }
                Frame::Stream(_, Message::Open { .. }) => {
                    self.peer.drops.count(Reason::UnexpectedFrame);
                }
                frame => self.peer.accept(now, frame),
            }
        }
        self.deliver(now);
    }

    fn deliver(&mut self, now: Instant) {
        while let Some((header, mut packet)) = self.peer.next_packet() {
            let is_a_callers = header.flow.destination.is_unspecified();
            if is_a_callers
                && self
                    .forwards
                    .admit(now, &self.peer, &header, &mut packet)
                    .is_none()
            {
                self.peer.drops.count(Reason::NotForwarded);
            } else {
                self.delivered.push(packet);
            }
        }
    }

    fn on_welcome(&mut self, now: Instant, index: usize, welcome: Welcome, udp: &mut dyn UdpSink) {
        match self.peer.session.remote_id {
            None => {
                self.peer.begin_session(now, welcome.session);
                let hosts: Vec<_> = self.hosts.iter().rev().map(|(host, ())| *host).collect();
                for some in hosts.chunks(HOSTS_PER_FRAME) {
                    self.peer.session.send_control(Frame::Hosts(some.into()));
                }
            }
            // Restart here too, so that both ends begin with empty state.
            Some(known) if known != welcome.session => {
                self.peer.restart(now, "the hub has restarted", udp);
                self.retry_now(now);
                return;
            }
            Some(_) => {}
        }
        (self.peer.families, self.peer.offer) = (welcome.families, welcome.offer);
        self.peer.members[index].establish();
        self.links[index].attempts = 0;
    }

    pub fn tick(&mut self, now: Instant, sockets: &mut dyn Sockets) -> Instant {
        if self.peer.has_timed_out(now) {
            self.peer.restart(now, "the hub was away too long", sockets);
        }
        for index in 0..self.links.len() {
            self.keep_connected(now, index, sockets);
        }
        self.peer.tick(now, sockets);
        self.forwards.announce_listeners(now);
        self.deliver(now);
        let links = self.links.iter().zip(&self.peer.members);
        let down = links.filter(|(_, member)| member.subtunnel.is_none());
        down.fold(self.peer.due, |due, (state, _)| due.min(state.next_attempt))
    }

    fn keep_connected(&mut self, now: Instant, index: usize, sockets: &mut dyn Sockets) {
        let (state, member) = (&self.links[index], &self.peer.members[index]);
        let timeout = match state.has_response {
            true => HANDSHAKE_TIMEOUT,
            false => RESPONSE_TIMEOUT,
        };
        let is_late = |subtunnel: &Subtunnel| now > subtunnel.created + timeout;
        if !member.is_established && member.subtunnel.as_ref().is_some_and(is_late) {
            let reason = "the hub does not answer; check `hub`, and that UDP reaches it";
            self.peer.disconnect(now, index, reason, sockets);
        }
        if self.peer.members[index].subtunnel.is_none()
            && now >= self.links[index].next_attempt
            && let Err(error) = self.connect(now, index, sockets)
        {
            self.peer.members[index].fail(&error.to_string());
        }
        let (member, session) = (&mut self.peer.members[index], self.peer.session.local_id);
        if let Some(subtunnel) = &mut member.subtunnel {
            subtunnel.tracker.greet(Frame::Hello(Hello {
                session,
                mode: self.config.0,
                scheduler: self.config.1,
                rank: member.rank,
                link: member.link.clone(),
                wants_forwards: !self.forwards.is_empty(),
            }));
        }
    }

    /// Tries the hub's addresses in turn.
    fn connect(&mut self, now: Instant, index: usize, sockets: &mut dyn Sockets) -> io::Result<()> {
        let (state, member) = (&mut self.links[index], &mut self.peer.members[index]);
        let pair = address_pairs(&state.link, &self.hub).map(|all| all[state.attempts % all.len()]);
        state.attempts += 1;
        state.has_response = false;
        state.next_attempt = match state.attempts < FAST_RETRIES {
            true => now + RETRY_INTERVAL,
            false => now + SLOW_RETRY_INTERVAL,
        };
        let (source, hub) = pair?;
        sockets.open(member.id, &state.link, source)?;
        let seed = self.peer.random.u64(..);
        let socket = (member.id, state.link.mtu);
        member.subtunnel = Some(self.client.connect(now, hub, socket, seed)?);
        Ok(())
    }

    pub fn families(&self, now: Instant) -> Families {
        match self.peer.last_worked.is_some_and(|at| now < at + GRACE) {
            true => self.peer.families,
            false => Families::default(),
        }
    }

    pub fn hub_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.hub.iter().map(SocketAddr::ip)
    }

    pub fn report(&self, now: Instant) -> BondReport {
        BondReport {
            forwards: self.forwards.report(&self.peer),
            ..self.peer.report(now)
        }
    }
}

/// Pairs each hub address with the link's source address of that family. Fails if there is no pair.
pub fn address_pairs(link: &Link, hub: &[SocketAddr]) -> io::Result<Vec<(IpAddr, SocketAddr)>> {
    let pairs: Vec<_> = (hub.iter())
        .filter_map(|hub| Some((source(link, *hub)?, *hub)))
        .collect();
    match (pairs.is_empty(), hub.is_empty()) {
        (false, _) => Ok(pairs),
        (_, true) => Err(io::Error::other("the hub's name has not been resolved")),
        (_, false) => Err(io::Error::other("it has no address of the hub's family")),
    }
}

fn source(link: &Link, hub: SocketAddr) -> Option<IpAddr> {
    (link.addresses.iter().copied()).find(|address| address.is_ipv4() == hub.is_ipv4())
}
