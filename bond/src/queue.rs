//! Packets that wait for a subtunnel. Each flow has a queue, which CoDel keeps short (RFC 8289).

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::fast::FixedState;

use crate::drops::{Drops, Reason};
use crate::packet::FlowKey;
use crate::reassembly::DUPLICATE_WINDOW;
use crate::schedule::{FlowId, FlowMap};

pub const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The memory that a packet takes beyond its bytes, so that small ones are bounded too.
const PACKET_COST: usize = 96;
/// Further flows share this many queues.
const MAX_FLOWS: usize = 8192;
const SHARED_QUEUES: u64 = 256;

/// Looser than CoDel's own 5 and 100 ms: a flow that changes links has to wait for its last packet.
const TARGET: Duration = Duration::from_millis(25);
const INTERVAL: Duration = Duration::from_millis(200);
pub const STALE: Duration = Duration::from_secs(1);

struct FlowQueue {
    packets: VecDeque<(Instant, Bytes)>,
    cost: usize,
    last_arrival: Instant,
    /// While there is a standing queue: when to drop next, and how many drops there have been.
    next_drop: Option<Instant>,
    drop_count: u32,
    /// The number of its latest packet, if that was striped.
    last_striped: Option<u32>,
}

pub struct Queues {
    flows: FlowMap<FlowQueue>,
    cost: usize,
}

impl FlowQueue {
    fn take(&mut self) -> Option<(Instant, Bytes)> {
        let front = self.packets.pop_front()?;
        self.cost -= front.1.len() + PACKET_COST;
        Some(front)
    }

    fn next(&mut self, now: Instant, drops: &mut Drops) -> Option<Bytes> {
        loop {
            let (arrival, packet) = self.take()?;
            if now - arrival > STALE {
                drops.count(Reason::Stale);
            } else if now - arrival < TARGET || self.packets.is_empty() {
                (self.next_drop, self.drop_count) = (None, self.drop_count / 2);
                return Some(packet);
            } else if now < *self.next_drop.get_or_insert(now + INTERVAL) {
                return Some(packet);
            } else {
                self.drop_count += 1;
                self.next_drop = Some(now + INTERVAL.div_f64(f64::from(self.drop_count).sqrt()));
                drops.count(Reason::QueueDelay);
            }
        }
    }
}

impl Queues {
    pub fn new(hasher: FixedState) -> Self {
        Self {
            flows: FlowMap::with_hasher(hasher),
            cost: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.cost
    }

    pub fn packets(&self) -> usize {
        self.flows.values().map(|flow| flow.packets.len()).sum()
    }

    /// The queue for a flow's packets, and whether it is a new one.
    pub fn id_of(&self, key: &FlowKey) -> (FlowId, bool) {
        let hash = self.flows.hasher().hash_one(key);
        let is_new = !self.flows.contains_key(&FlowId::Packets(hash));
        match is_new && self.flows.len() >= MAX_FLOWS {
            true => (FlowId::Packets(hash % SHARED_QUEUES), false),
            false => (FlowId::Packets(hash), is_new),
        }
    }

    pub fn backlog(&self, id: FlowId) -> usize {
        self.flows.get(&id).map_or(0, |flow| flow.packets.len())
    }

    pub fn push(&mut self, now: Instant, id: FlowId, packet: Bytes, drops: &mut Drops) {
        let flow = self.flows.entry(id).or_insert_with(|| FlowQueue {
            packets: VecDeque::new(),
            cost: 0,
            last_arrival: now,
            next_drop: None,
            drop_count: 0,
            last_striped: None,
        });
        flow.cost += packet.len() + PACKET_COST;
        self.cost += packet.len() + PACKET_COST;
        flow.last_arrival = now;
        flow.packets.push_back((now, packet));
        if self.cost > MAX_QUEUED_BYTES {
            self.make_room(drops);
        }
    }

    /// Drops from the largest queues. It frees much at once, as it has to sort every flow.
    fn make_room(&mut self, drops: &mut Drops) {
        let mut largest: Vec<_> = self.flows.values_mut().collect();
        largest.sort_unstable_by_key(|flow| std::cmp::Reverse(flow.cost));
        for flow in largest {
            let (before, goal) = (flow.cost, MAX_QUEUED_BYTES / 64 * 63);
            while flow.cost > before / 2 && self.cost - (before - flow.cost) > goal {
                flow.take();
                drops.count(Reason::QueueFull);
            }
            self.cost -= before - flow.cost;
        }
    }

    pub fn pop(&mut self, now: Instant, id: FlowId, drops: &mut Drops) -> Option<Bytes> {
        let flow = self.flows.get_mut(&id)?;
        let before = flow.cost;
        let packet = flow.next(now, drops);
        self.cost -= before - flow.cost;
        packet
    }

    /// Notes whether the flow's packet of this number is striped, and returns what it follows if so.
    pub fn chain(&mut self, id: FlowId, number: u32, is_striped: bool) -> Option<u16> {
        let last = &mut self.flows.get_mut(&id)?.last_striped;
        let back = std::mem::replace(last, is_striped.then_some(number))
            .map(|last| number.wrapping_sub(last));
        // The other end remembers no further back, and a packet that old has long arrived.
        is_striped.then(|| {
            back.filter(|back| (*back as usize) < DUPLICATE_WINDOW / 2)
                .unwrap_or(0) as u16
        })
    }

    pub fn expire(&mut self, now: Instant, drops: &mut Drops) {
        self.flows.retain(|_, flow| {
            let is_recent = now - flow.last_arrival <= STALE;
            if !is_recent {
                self.cost -= flow.cost;
                drops.add(Reason::Stale, flow.packets.len());
            } else if flow.packets.is_empty() {
                flow.packets.shrink_to(4);
            }
            is_recent
        });
    }
}
