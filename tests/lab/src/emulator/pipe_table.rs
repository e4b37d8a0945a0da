//! All of an emulator's pipes, and which of them a frame takes.

use std::net::IpAddr;
use std::time::Duration;

use super::pipe::{Conditions, Pipe};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Toward the server.
    Up,
    Down,
}

pub struct Frame {
    pub bytes: Vec<u8>,
    /// The port at which it leaves the emulator.
    pub exit: usize,
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct Entry {
    /// The position of the link's own pipe in this direction.
    link: usize,
    /// The far address that has this pipe to itself.
    remote: Option<IpAddr>,
    pipe: Pipe<Frame>,
}

pub struct PipeTable {
    /// The links' own pipes come first, up and down for each.
    entries: Vec<Entry>,
    seeds: fastrand::Rng,
}

impl PipeTable {
    pub fn new(cables: impl Iterator<Item = Conditions>, seed: u64) -> PipeTable {
        let mut pipes = PipeTable {
            entries: Vec::new(),
            seeds: fastrand::Rng::with_seed(seed),
        };
        for (link, conditions) in cables.flat_map(|both_ways| [both_ways; 2]).enumerate() {
            pipes.add(link, None, conditions);
        }
        pipes
    }

    fn add(&mut self, link: usize, remote: Option<IpAddr>, conditions: Conditions) -> usize {
        let pipe = Pipe::new(conditions, self.seeds.u64(..));
        self.entries.push(Entry { link, remote, pipe });
        self.entries.len() - 1
    }

    /// The pipe of a `remote` is made on first use, with the link's conditions of that moment.
    pub fn pipe(
        &mut self,
        cable: usize,
        direction: Direction,
        remote: Option<IpAddr>,
    ) -> &mut Pipe<Frame> {
        let link = 2 * cable + direction as usize;
        let known =
            (self.entries.iter()).position(|entry| (entry.link, entry.remote) == (link, remote));
        let entry =
            known.unwrap_or_else(|| self.add(link, remote, self.entries[link].pipe.conditions()));
        &mut self.entries[entry].pipe
    }

    /// The pipe for a frame. A cut link takes every frame, and so loses it.
    pub fn route(
        &mut self,
        cable: usize,
        direction: Direction,
        involves: impl Fn(IpAddr) -> bool,
    ) -> &mut Pipe<Frame> {
        let link = 2 * cable + direction as usize;
        let own = (self.entries.iter())
            .position(|entry| entry.link == link && entry.remote.is_some_and(&involves))
            .filter(|_| !self.entries[link].pipe.conditions().cut);
        &mut self.entries[own.unwrap_or(link)].pipe
    }

    /// The pipe in which a frame moves next, and when.
    pub fn earliest(&mut self, now: Duration) -> Option<(Duration, &mut Pipe<Frame>)> {
        (self.entries.iter_mut())
            .filter_map(|entry| Some((entry.pipe.next_event(now)?, &mut entry.pipe)))
            .min_by_key(|&(at, _)| at)
    }
}
