//! Clients and servers at the two ends of streams, which check every byte.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use super::network::ms;
use super::simulation::Direction::Down;
use super::simulation::{SERVER, Simulation, key};
use crate::Class;
use crate::streams::{Event, PumpStatus, Socket, Streams};

/// An application, as the socket that leads to it.
#[derive(Clone, Debug, Default)]
pub struct Application {
    /// It sends so much, and then ends its side, or resets.
    pub length: u64,
    pub resets: bool,
    /// It sends nothing before the other side has ended.
    pub listens_first: bool,
    /// It has closed its socket after its last byte, and so resets a writer.
    pub has_left: bool,
    /// It stops reading after so much.
    pub read_limit: Option<u64>,
    /// It has written only so much yet.
    pub write_limit: Option<u64>,
    pub salt: u64,
    pub sent: u64,
    pub received: u64,
    pub saw_end: Option<Instant>,
    pub closed: Option<PumpStatus>,
    pub now: Option<Instant>,
}

pub fn sending(length: u64) -> Application {
    Application {
        length,
        ..Application::default()
    }
}

pub fn listening(length: u64) -> Application {
    Application {
        listens_first: true,
        ..sending(length)
    }
}

fn byte_at(salt: u64, offset: u64) -> u8 {
    ((offset ^ salt << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

impl Read for Application {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.listens_first && self.saw_end.is_none() || self.write_limit == Some(self.sent) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let count = buffer
            .len()
            .min((self.write_limit.unwrap_or(self.length) - self.sent) as usize);
        if count == 0 && self.resets {
            return Err(ErrorKind::ConnectionReset.into());
        }
        for byte in &mut buffer[..count] {
            *byte = byte_at(self.salt, self.sent);
            self.sent += 1;
        }
        Ok(count)
    }
}

impl Write for Application {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.has_left {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let count = (self.read_limit.unwrap_or(u64::MAX) - self.received).min(bytes.len() as u64);
        for byte in &bytes[..count as usize] {
            assert_eq!(*byte, byte_at(self.salt, self.received));
            self.received += 1;
        }
        (count > 0)
            .then_some(count as usize)
            .ok_or(ErrorKind::WouldBlock.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for Application {
    fn finish_writing(&mut self) -> io::Result<()> {
        self.saw_end = self.now;
        Ok(())
    }

    fn failure(&self) -> Option<ErrorKind> {
        None
    }
}

pub struct Pair {
    pub client: Application,
    pub server: Application,
    pub opened: Option<Instant>,
}

/// Does what `io` does with real sockets. A pair's index is the port that its client asks for.
#[derive(Default)]
pub struct Applications {
    pub pairs: Vec<Pair>,
    at_router: BTreeMap<u64, usize>,
    at_hub: BTreeMap<u64, usize>,
    scratch: Vec<u8>,
}

fn at_hub(sim: &mut Simulation) -> &mut Streams {
    let peer = sim.hub.peers.get_mut(&key(2).public()).unwrap();
    peer.due = sim.network.now;
    peer.streams()
}

impl Applications {
    pub fn connect(
        &mut self,
        sim: &mut Simulation,
        client: Application,
        server: Application,
    ) -> bool {
        let index = self.pairs.len();
        let streams = sim.router.peer.streams();
        let Some(stream) = streams.open((SERVER, index as u16).into(), Class::default()) else {
            return false;
        };
        let [client, server] = [client, server].map(|one| Application {
            salt: index as u64,
            ..one
        });
        self.pairs.push(Pair {
            client,
            server,
            opened: None,
        });
        self.at_router.insert(stream, index);
        true
    }

    fn sockets(&mut self, is_hub: bool) -> &mut BTreeMap<u64, usize> {
        match is_hub {
            true => &mut self.at_hub,
            false => &mut self.at_router,
        }
    }

    /// The sockets of an end that has died are reset.
    pub fn lose(&mut self, is_hub: bool) {
        for index in std::mem::take(self.sockets(is_hub)).into_values() {
            let Pair { client, server, .. } = &mut self.pairs[index];
            if is_hub { server } else { client }.closed = Some(PumpStatus::Broken);
        }
    }

    /// As an event on each socket would.
    pub fn mark_all_ready(&mut self, sim: &mut Simulation) {
        let ready = |stream: &u64| Event::Ready(*stream);
        (sim.router.peer.streams().events).extend(self.at_router.keys().map(ready));
        at_hub(sim).events.extend(self.at_hub.keys().map(ready));
    }

    pub fn act(&mut self, sim: &mut Simulation) {
        let now = sim.now();
        self.follow(now, sim.router.peer.streams(), false);
        self.follow(now, at_hub(sim), true);
    }

    fn follow(&mut self, now: Instant, streams: &mut Streams, is_hub: bool) {
        for event in std::mem::take(&mut streams.events) {
            let stream = match event {
                Event::SessionEnded => {
                    self.lose(is_hub);
                    continue;
                }
                Event::Connect(stream, server) => {
                    self.at_hub.insert(stream, server.port().into());
                    streams.confirm(stream);
                    stream
                }
                Event::Opened(stream) => {
                    self.pairs[self.at_router[&stream]].opened = Some(now);
                    stream
                }
                Event::Ready(stream) | Event::Refused(stream, _) => stream,
            };
            let Some(&index) = self.sockets(is_hub).get(&stream) else {
                continue;
            };
            let Pair { client, server, .. } = &mut self.pairs[index];
            let socket = if is_hub { server } else { client };
            socket.now = Some(now);
            let was_listening = socket.saw_end.is_none();
            let status = streams.pump(stream, socket, &mut self.scratch);
            if was_listening && socket.saw_end.is_some() {
                streams.events.push(Event::Ready(stream));
            }
            if status != PumpStatus::Open {
                socket.closed = Some(status);
                self.sockets(is_hub).remove(&stream);
            }
        }
    }

    pub fn are_closed(&self) -> bool {
        self.at_router.is_empty() && self.at_hub.is_empty()
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(
        &mut self,
        sim: &mut Simulation,
        mut is_done: impl FnMut(&mut Self, &mut Simulation, Duration) -> bool,
    ) -> Duration {
        let start = sim.now();
        loop {
            let time = sim.now() - start;
            if is_done(self, sim, time) {
                return time;
            }
            assert!(time < ms(400_000), "{:#?}", sim.report(Down));
            self.act(sim);
            let is_busy =
                !sim.router.peer.streams().events.is_empty() || !at_hub(sim).events.is_empty();
            sim.step(sim.now() + ms(if is_busy { 0 } else { 20 }));
        }
    }

    #[track_caller]
    pub fn run(&mut self, sim: &mut Simulation) -> Duration {
        self.run_until(sim, |applications, _, _| applications.are_closed())
    }
}
