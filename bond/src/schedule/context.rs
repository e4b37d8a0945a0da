//! What every scheduler sees of a session's flows and subtunnels, and the trait that it implements.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;

use crate::class::Class;

/// A flow that has been silent for this long is forgotten.
pub const IDLE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FlowId {
    /// Tunnelled packets, by the hash of their addresses and ports.
    Packets(u64),
    Stream(u64),
}

/// Seeded, so that a simulation repeats and yet a sender cannot plan collisions.
pub type FlowMap<T> = HashMap<FlowId, T, FixedState>;

/// A working subtunnel, as a scheduler sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// The member link's ID. Unlike an index, it stays the same while other paths come and go.
    pub id: usize,
    pub srtt: Duration,
    pub min_rtt: Duration,
    /// A slot is one full packet. It and the next three fields are in bytes.
    pub slot: u64,
    pub window: u64,
    pub in_flight: u64,
    pub queued: u64,
    /// The total that has been acknowledged.
    pub delivered_bytes: u64,
    /// When the window was last full.
    pub last_full: Option<Instant>,
}

impl Path {
    pub fn free_slots(&self) -> u64 {
        self.window.saturating_sub(self.in_flight + self.queued) / self.slot.max(1)
    }

    /// In bytes a second, while its window is full.
    pub fn rate(&self) -> f64 {
        self.window as f64 / self.srtt.as_secs_f64()
    }

    pub fn htmt_weight(&self) -> f64 {
        (self.free_slots().max(1) as f64).ln() / self.srtt.as_secs_f64()
    }
}

/// The flows and paths that a scheduler works on. Paths are named by their index.
pub trait Context {
    fn paths(&self) -> &[Path];
    /// How many slots the flow could fill.
    fn backlog(&self, flow: FlowId) -> usize;
    /// Moves the flow's next packet to a path, and any replicas to the others. Returns its size.
    fn send(&mut self, flow: FlowId, class: Class, path: usize, is_striped: bool) -> usize;
    /// Whether the session may spread one flow's packets over the paths.
    fn can_stripe(&self) -> bool;
    /// Fills a slot with padding, to probe the path's capacity.
    fn pad(&mut self, path: usize);
}

pub trait Schedule {
    /// The flow has something new to send.
    fn wake(&mut self, now: Instant, flow: FlowId, class: Class);
    /// Sends what can go now. Returns when to run again, if no acknowledgement is needed first.
    fn run(&mut self, now: Instant, context: &mut dyn Context) -> Option<Instant>;
}
