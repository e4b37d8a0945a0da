//! The hub's TCP connections to the servers, one for each of its peers' streams.

use std::io::{self, ErrorKind};
use std::time::Instant;

use foldhash::{HashMap, HashMapExt};
use mio::net::TcpStream;
use mio::{Registry, Token};
use socket2::{SockRef, Socket};

use super::connector::Connector;
use super::relay::{self, Relay};
use super::worker::RELAYS;
use crate::frame::Refusal;
use crate::hub::Shard;
use crate::keys::PublicKey;
use crate::streams::{Event, Streams};

struct Upstream {
    relay: Relay,
    owner: (PublicKey, u64),
    is_connected: bool,
}

pub struct Upstreams {
    registry: Registry,
    connector: Connector,
    /// Those that the connector has yet to begin.
    ordered: HashMap<Token, (PublicKey, u64)>,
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
    pub fn new(registry: &Registry, connector: Connector) -> io::Result<Self> {
        relay::allow_many_sockets()?;
        Ok(Self {
            registry: registry.try_clone()?,
            connector,
            ordered: HashMap::new(),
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
        self.ordered.retain(|_, (key, _)| is_kept(key));
    }

    pub fn tick(&mut self, now: Instant, core: &mut Shard) {
        for peer in core.peers.values_mut() {
            for event in std::mem::take(&mut peer.streams().events) {
                peer.due = now;
                match event {
                    Event::Connect(stream, server) => {
                        self.last_token += 1;
                        match self.connector.order(Token(self.last_token), server) {
                            Ok(()) => drop(
                                self.ordered
                                    .insert(Token(self.last_token), (peer.key, stream)),
                            ),
                            Err(error) => peer.streams().refuse(stream, refusal(&error)),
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

    /// Takes the connector's answer.
    pub fn on_connecting(&mut self, token: Token, socket: io::Result<Socket>, shard: &mut Shard) {
        let Some(owner) = self.ordered.remove(&token) else {
            return;
        };
        match socket.and_then(|socket| {
            Relay::new(TcpStream::from_std(socket.into()), &self.registry, token)
        }) {
            Ok(relay) => {
                self.by_token.insert(
                    token,
                    Upstream {
                        relay,
                        owner,
                        is_connected: false,
                    },
                );
                self.tokens.insert(owner, token);
                // Its stream may have been reset meanwhile.
                self.ready.push(token);
            }
            Err(error) => {
                if let Some(peer) = shard.peers.get_mut(&owner.0) {
                    peer.streams().refuse(owner.1, refusal(&error));
                    peer.due = Instant::now();
                }
            }
        }
    }
}
