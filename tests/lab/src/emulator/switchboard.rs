//! All of an emulator's pipes, and which of them a frame takes.

use std::net::IpAddr;
use std::time::Duration;

use super::{Conditions, Direction, Pipe};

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

struct Lane {
    /// The position of the link's own lane in this direction.
    link: usize,
    /// The far address that has this lane to itself.
    remote: Option<IpAddr>,
    pipe: Pipe<Frame>,
}

pub struct Switchboard {
    /// The links' own lanes come first, up and down for each.
    lanes: Vec<Lane>,
    seeds: fastrand::Rng,
}

impl Switchboard {
    pub fn new(cables: impl Iterator<Item = Conditions>, seed: u64) -> Switchboard {
        let mut switchboard = Switchboard {
            lanes: Vec::new(),
            seeds: fastrand::Rng::with_seed(seed),
        };
        for (link, conditions) in cables.flat_map(|both_ways| [both_ways; 2]).enumerate() {
            switchboard.add(link, None, conditions);
        }
        switchboard
    }

    fn add(&mut self, link: usize, remote: Option<IpAddr>, conditions: Conditions) -> usize {
        let pipe = Pipe::new(conditions, self.seeds.u64(..));
        self.lanes.push(Lane { link, remote, pipe });
        self.lanes.len() - 1
    }

    /// The pipe of a `remote` is made on first use, with the link's conditions of that moment.
    pub fn pipe(
        &mut self,
        cable: usize,
        direction: Direction,
        remote: Option<IpAddr>,
    ) -> &mut Pipe<Frame> {
        let link = 2 * cable + direction as usize;
        let known = (self.lanes.iter()).position(|lane| (lane.link, lane.remote) == (link, remote));
        let lane =
            known.unwrap_or_else(|| self.add(link, remote, self.lanes[link].pipe.conditions()));
        &mut self.lanes[lane].pipe
    }

    /// The pipe for a frame. A cut link takes every frame, and so loses it.
    pub fn route(
        &mut self,
        cable: usize,
        direction: Direction,
        involves: impl Fn(IpAddr) -> bool,
    ) -> &mut Pipe<Frame> {
        let link = 2 * cable + direction as usize;
        let own = (self.lanes.iter())
            .position(|lane| lane.link == link && lane.remote.is_some_and(&involves))
            .filter(|_| !self.lanes[link].pipe.conditions().cut);
        &mut self.lanes[own.unwrap_or(link)].pipe
    }

    /// The pipe in which a frame moves next, and when.
    pub fn earliest(&mut self, now: Duration) -> Option<(Duration, &mut Pipe<Frame>)> {
        (self.lanes.iter_mut())
            .filter_map(|lane| Some((lane.pipe.next_event(now)?, &mut lane.pipe)))
            .min_by_key(|&(at, _)| at)
    }
}
