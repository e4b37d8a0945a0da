//! The state that spans all of a peer's subtunnels. It lasts until an end restarts or times out.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroUsize;
use std::time::Instant;

use foldhash::fast::FixedState;
use lru::LruCache;

use crate::class::Class;
use crate::drops::{Drops, Reason};
use crate::frame::{CHUNK_OVERHEAD, Fragment, Frame, Message};
use crate::packet::FlowKey;
use crate::queue::{Queues, STALE};
use crate::reassembly::Reassembly;
use crate::reorder::Reorder;
use crate::schedule::{Context, FlowId, Path, Schedule, Scheduler, stripe};
use crate::settings::MAX_STREAMS;
use crate::streams::Streams;
use crate::transport::{Subtunnel, Unacked};

/// A full path still takes control frames and replicas while fewer slots than this are queued.
const EXTRA_SLOTS: u64 = 32;
/// An honest peer acknowledges long before it has made us queue so many frames.
const MAX_QUEUED_FRAMES: usize = 1 << 18;
const MAX_OPTIONAL_FRAMES: usize = 256;
const MAX_CLASSED_FLOWS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();

pub struct Session {
    /// A new ID tells the other end of a restart. IDs count up from a random start.
    pub local_id: u64,
    pub remote_id: Option<u64>,
    pub schedule: Box<dyn Schedule>,
    pub buffers: SendBuffers,
    pub reassembly: Reassembly,
    pub reorder: Reorder,
    /// On a hub, the flows that are not of the default class.
    pub classes: LruCache<FlowKey, Class>,
    /// Control frames bypass the scheduler.
    control: VecDeque<Frame>,
    /// Frames to send again before any new data, each with the time at which it was queued.
    reinjected: VecDeque<(Instant, Frame)>,
}

/// The data that waits for the scheduler: packets in tunnel mode, and streams in proxy mode.
pub struct SendBuffers {
    pub queues: Queues,
    pub streams: Streams,
    last_packet: u32,
    /// For each path: when its current round trip began, and the bytes of replicas sent in it.
    replicas: BTreeMap<usize, (Instant, u64)>,
}

/// The working subtunnels.
#[derive(Default)]
pub struct ActivePaths<'a> {
    pub paths: Vec<Path>,
    pub subtunnels: Vec<&'a mut Subtunnel>,
    /// Whether their other end can put a flow back in order.
    pub can_stripe: bool,
    /// Only control frames may go. Hiding the free slots would not stop priority, or a scheduler that queues.
    pub is_over_limit: bool,
}

struct Dispatch<'a, 'f> {
    now: Instant,
    active: ActivePaths<'f>,
    buffers: &'a mut SendBuffers,
    drops: &'a mut Drops,
}

impl Session {
    pub fn new(now: Instant, scheduler: Scheduler, random: &mut fastrand::Rng) -> Self {
        let hasher = FixedState::with_seed(random.u64(..));
        Self {
            local_id: random.u64(..),
            remote_id: None,
            schedule: scheduler.build(now, hasher.clone()),
            buffers: SendBuffers {
                queues: Queues::new(hasher.clone()),
                streams: Streams::new(hasher),
                last_packet: 0,
                replicas: BTreeMap::new(),
            },
            reassembly: Reassembly::default(),
            reorder: Reorder::default(),
            classes: LruCache::sparse(MAX_CLASSED_FLOWS),
            control: VecDeque::new(),
            reinjected: VecDeque::new(),
        }
    }

    pub fn send_control(&mut self, frame: Frame) {
        self.control.push_back(frame);
    }

    /// For an optional frame that LAN hosts can trigger at will. It is dropped if too many wait.
    pub fn try_send_control(&mut self, frame: Frame) {
        if self.control.len() < MAX_OPTIONAL_FRAMES {
            self.send_control(frame);
        }
    }

    /// Whether to refuse new streams, because so many have yet to be opened or reset.
    pub fn is_behind(&self) -> bool {
        self.control.len() + self.buffers.streams.control.len() > 2 * MAX_STREAMS
    }

    pub fn is_overloaded(&self) -> bool {
        self.control.len() + self.reinjected.len() > MAX_QUEUED_FRAMES
    }

    /// Queues frames for any subtunnel. A lost IP packet stays lost, unless it is striped.
    pub fn reinject(&mut self, now: Instant, frames: Vec<Unacked>) {
        for unacked in frames {
            match unacked {
                Unacked::Lost(frame) if !frame.is_reliable() && !frame.is_striped() => {}
                Unacked::Lost(frame) | Unacked::Unconfirmed(frame) => {
                    if let Frame::Stream(stream, Message::Chunk { offset, bytes }) = &frame {
                        let last = (offset + bytes.len() as u64).saturating_sub(1);
                        if self.buffers.streams.is_consumed(*stream, last) {
                            continue;
                        }
                        self.buffers.streams.counters.resent_bytes += bytes.len() as u64;
                    }
                    self.reinjected.push_back((now, frame));
                }
            }
        }
    }

    pub fn expire(&mut self, now: Instant, drops: &mut Drops) {
        self.buffers.queues.expire(now, drops);
        self.buffers.streams.housekeeping();
        (self.buffers.replicas).retain(|_, (since, _)| now - *since <= STALE);
        let before = self.reinjected.len();
        (self.reinjected).retain(|(since, frame)| frame.is_reliable() || now - *since <= STALE);
        drops.add(Reason::Stale, before - self.reinjected.len());
    }

    /// Runs the scheduler. Returns when to do so again, at the latest.
    pub fn dispatch(
        &mut self,
        now: Instant,
        mut active: ActivePaths,
        drops: &mut Drops,
    ) -> Option<Instant> {
        for (flow, class) in self.buffers.streams.woken.drain(..) {
            self.schedule.wake(now, FlowId::Stream(flow), class);
        }
        self.flush_control(&mut active);
        if active.is_over_limit {
            return None;
        }
        while let Some((_, next)) = self.reinjected.front()
            && let Some(path) = active.for_repeating(next)
            && let Some((_, frame)) = self.reinjected.pop_front()
        {
            active.push(path, frame, false);
        }
        let mut dispatch = Dispatch {
            now,
            active,
            buffers: &mut self.buffers,
            drops,
        };
        let due = self.schedule.run(now, &mut dispatch);
        let mut active = dispatch.active;
        self.flush_control(&mut active);
        due
    }

    fn flush_control(&mut self, active: &mut ActivePaths) {
        self.control.extend(self.buffers.streams.control.drain(..));
        while let Some(path) = active.fastest(takes_extra)
            && let Some(frame) = self.control.pop_front()
        {
            active.push(path, frame, true);
        }
    }
}

fn takes_extra(path: &Path) -> bool {
    path.free_slots() > 0 || path.queued < EXTRA_SLOTS * path.slot
}

impl ActivePaths<'_> {
    fn fastest(&self, is_eligible: impl Fn(&Path) -> bool) -> Option<usize> {
        let fit = (0..self.paths.len()).filter(|path| is_eligible(&self.paths[*path]));
        fit.min_by_key(|path| self.paths[*path].srtt)
    }

    fn for_repeating(&self, frame: &Frame) -> Option<usize> {
        if frame.is_striped() {
            stripe::earliest(&self.paths)
        } else {
            self.fastest(|path| path.free_slots() > 0)
        }
    }

    fn push(&mut self, path: usize, frame: Frame, is_urgent: bool) {
        self.paths[path].queued += frame.size() as u64;
        self.subtunnels[path].tracker.push(frame, is_urgent);
    }
}

impl SendBuffers {
    /// Replicas bypass the scheduler, so they may fill only half of a busy path.
    fn admits_replica(&mut self, now: Instant, path: &Path, size: usize) -> bool {
        let (since, bytes) = self.replicas.entry(path.id).or_insert((now, 0));
        if now >= *since + path.srtt {
            (*since, *bytes) = (now, 0);
        }
        let is_admitted = *bytes < path.window / 2 || path.free_slots() > 1;
        *bytes += if is_admitted { size as u64 } else { 0 };
        is_admitted
    }

    fn next(
        &mut self,
        now: Instant,
        flow: FlowId,
        (room, is_striped): (usize, bool),
        drops: &mut Drops,
    ) -> Option<Frame> {
        if let FlowId::Stream(stream) = flow {
            return self.streams.next_chunk(stream, room - CHUNK_OVERHEAD);
        }
        let packet = self.queues.pop(now, flow, drops)?;
        self.last_packet = self.last_packet.wrapping_add(1);
        let follows = self.queues.chain(flow, self.last_packet, is_striped);
        Some(Frame::Packet(Fragment {
            follows,
            ..Fragment::whole(self.last_packet, packet)
        }))
    }
}

impl Context for Dispatch<'_, '_> {
    fn paths(&self) -> &[Path] {
        &self.active.paths
    }

    fn backlog(&self, flow: FlowId) -> usize {
        match flow {
            FlowId::Packets(_) => self.buffers.queues.backlog(flow),
            FlowId::Stream(stream) => self.buffers.streams.backlog(stream),
        }
    }

    fn can_stripe(&self) -> bool {
        self.active.can_stripe
    }

    fn send(&mut self, flow: FlowId, class: Class, path: usize, is_striped: bool) -> usize {
        let room = self.active.subtunnels[path].room();
        let Some(frame) = self
            .buffers
            .next(self.now, flow, (room, is_striped), self.drops)
        else {
            return 0;
        };
        let size = frame.size();
        let others = (0..self.active.paths.len()).filter(|other| *other != path);
        for other in others.filter(|_| class.replicate) {
            let other_path = &self.active.paths[other];
            if takes_extra(other_path)
                && (class.priority || self.buffers.admits_replica(self.now, other_path, size))
            {
                self.active.push(other, frame.clone(), class.priority);
            }
        }
        self.active.push(path, frame, class.priority);
        size
    }

    fn pad(&mut self, path: usize) {
        let padding = Frame::padding(self.active.subtunnels[path].room());
        self.active.push(path, padding, false);
    }
}
