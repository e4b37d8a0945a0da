//! The hub's TCP connections to the servers, one for each of its peers' streams.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashMapExt};
use mio::net::TcpStream;
use mio::{Registry, Token};
use socket2::{Domain, SockRef, Socket, Type};

use super::relay::{self, Relay};
use super::worker::RELAYS;
use crate::frame::Refusal;
use crate::hub::HubCore;
use crate::keys::PublicKey;
use crate::streams::{Event, Streams};

/// After this, a client that still waits retransmits its SYN, which starts another attempt.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

struct Upstream {
    relay: Relay,
    owner: (PublicKey, u64),
    is_connected: bool,
}

pub struct Upstreams {
    registry: Registry,
    egress: String,
    by_token: HashMap<Token, Upstream>,
    tokens: HashMap<(PublicKey, u64), Token>,
    last_token: usize,
    ready: Vec<Token>,
    scratch: Vec<u8>,
}

fn refusal(error: &io::Error) -> Refusal {
    match error.kind() {
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Refusal::Unreachable,
        ErrorKind::TimedOut => Refusal::TimedOut,
        _ => Refusal::Refused,
    }
}

impl Upstream {
    /// Returns whether to keep it.
    fn advance(&mut self, streams: &mut Streams, scratch: &mut Vec<u8>) -> bool {
        let stream = self.owner.1;
        if !self.is_connected && !streams.is_over(stream) {
            match self.has_connected() {
                Ok(false) => return true,
                Ok(true) => streams.confirm(stream),
                Err(error) => {
                    streams.refuse(stream, refusal(&error));
                    return false;
                }
            }
            self.is_connected = true;
        }
        self.relay.pump(streams, stream, scratch)
    }

    fn has_connected(&self) -> io::Result<bool> {
        let socket = SockRef::from(&self.relay.socket);
        if socket.peer_addr().is_ok() {
            return socket.set_tcp_user_timeout(None).map(|()| true);
        }
        match self.relay.failure {
            // The server has accepted, and reset at once.
            Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Ok(true),
            Some(kind) => Err(kind.into()),
            None => Ok(false),
        }
    }
}

impl Upstreams {
    pub fn new(registry: &Registry, egress: String) -> io::Result<Self> {
        relay::allow_many_sockets()?;
        Ok(Self {
            registry: registry.try_clone()?,
            egress,
            by_token: HashMap::new(),
            tokens: HashMap::new(),
            last_token: RELAYS,
            ready: Vec::new(),
            scratch: Vec::new(),
        })
    }

    pub fn on_event(&mut self, event: &mio::event::Event) {
        if let Some(upstream) = self.by_token.get_mut(&event.token()) {
            upstream.relay.on_event(event);
            self.ready.push(event.token());
        }
    }

    pub fn keep_peers(&mut self, is_kept: impl Fn(&PublicKey) -> bool) {
        self.by_token
            .retain(|_, upstream| is_kept(&upstream.owner.0));
        self.tokens.retain(|(key, _), _| is_kept(key));
    }

    pub fn tick(&mut self, now: Instant, core: &mut HubCore) {
        for peer in core.peers.values_mut() {
            for event in std::mem::take(&mut peer.streams().events) {
                peer.due = now;
                match event {
                    Event::Connect(stream, server) => {
                        if let Err(error) = self.connect((peer.key, stream), server) {
                            peer.streams().refuse(stream, refusal(&error));
                        }
                    }
                    Event::Ready(stream) => self.ready.extend(self.tokens.get(&(peer.key, stream))),
                    Event::SessionEnded => self.keep_peers(|key| *key != peer.key),
                    Event::Opened(_) | Event::Refused(..) => {}
                }
            }
        }
        for token in std::mem::take(&mut self.ready) {
            if let Some(upstream) = self.by_token.get_mut(&token)
                && let Some(peer) = core.peers.get_mut(&upstream.owner.0)
            {
                peer.due = now;
                if !upstream.advance(peer.streams(), &mut self.scratch) {
                    self.tokens.remove(&upstream.owner);
                    self.by_token.remove(&token);
                }
            }
        }
    }

    fn connect(&mut self, owner: (PublicKey, u64), server: SocketAddr) -> io::Result<()> {
        let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
        relay::configure(&socket)?;
        socket.bind_device(Some(self.egress.as_bytes()))?;
        socket.set_tcp_user_timeout(Some(CONNECT_TIMEOUT))?;
        match socket.connect(&server.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => self.last_token += 1,
        }
        let (token, socket) = (Token(self.last_token), TcpStream::from_std(socket.into()));
        let upstream = Upstream {
            relay: Relay::new(socket, &self.registry, token)?,
            owner,
            is_connected: false,
        };
        self.by_token.insert(token, upstream);
        self.tokens.insert(owner, token);
        Ok(())
    }
}
