//! What is known of the hosts that the LAN has lately talked to.

use std::num::NonZeroUsize;
use std::time::Duration;

use lru::LruCache;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use synrace_common::{Address, LinkSet, MAX_LINKS, Plan};

use super::estimate::Estimate;
use super::load::{DOWN, UP};
use super::transfers::{INITIAL_WINDOW, slow_start_rounds};

const MAX_DESTINATIONS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// Sizes have a long tail, so their mean needs this many flows.
const SIZE_MEMORY: u32 = 12;

/// A flow weighs in by its size to minus this power. At 0 the plan would suit the mean, and one large
/// file would send a host's many small ones the long way.
const SMALL_FLOWS_FIRST: f64 = 0.3;

/// The way to one host over one link.
#[derive(Clone, Copy, Default)]
pub struct Path {
    /// Of the latest handshake.
    pub rtt: Option<Duration>,
    min_rtt: Option<Duration>,
    /// By direction, each with the RTT that it was measured at.
    pub speeds: [Option<(Estimate, Duration)>; 2],
    /// Flows to this host that have been placed since the latest sample.
    pub flows_since: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// The mean.
    pub bytes: [f64; 2],
    /// The means of each flow's weight, and of that times its bytes and its round trips.
    weight: f64,
    weighted_bytes: [f64; 2],
    weighted_rounds: f64,
    flows: u32,
}

#[derive(Default)]
pub struct Destination {
    pub paths: [Path; MAX_LINKS],
    pub size: Option<Size>,
    pub flows_since_trial: u32,
    /// The link that is to get its next flow, so that something is learned of that.
    pub trial: LinkSet,
    /// What the datapath has.
    pub told: Plan,
}

#[derive(SmartDefault)]
pub struct Destinations {
    #[default(LruCache::new(MAX_DESTINATIONS))]
    known: LruCache<Address, Box<Destination>>,
    /// The mean over all hosts, for a new one. It starts large, so that even the first burst is spread.
    #[default(Size::of([1e6, 0.0]))]
    pub usual_size: Size,
}

impl Path {
    pub fn least_rtt(&self) -> Option<Duration> {
        self.min_rtt
    }

    /// Returns whether the handshake stood in a queue.
    pub fn time(&mut self, rtt: Duration) -> bool {
        let least = self.min_rtt.unwrap_or(rtt).min(rtt);
        (self.rtt, self.min_rtt) = (Some(rtt), Some(least));
        rtt - least > (least / 4).max(Duration::from_millis(10))
    }
}

impl Size {
    fn of(bytes: [f64; 2]) -> Self {
        // The handshake and the request come first.
        let rounds = 2.0 + slow_start_rounds(bytes[0].max(bytes[1]));
        let weight = (bytes[0] + bytes[1] + INITIAL_WINDOW).powf(-SMALL_FLOWS_FIRST);
        Self {
            bytes,
            weight,
            weighted_bytes: bytes.map(|bytes| bytes * weight),
            weighted_rounds: rounds * weight,
            flows: 0,
        }
    }

    fn learn(&mut self, bytes: [u64; 2]) {
        let new = Self::of(bytes.map(|bytes| bytes as f64));
        self.flows = self.flows.saturating_add(1).min(SIZE_MEMORY);
        let blend = |mean: &mut f64, new: f64| *mean += (new - *mean) / f64::from(self.flows);
        for direction in [DOWN, UP] {
            blend(&mut self.bytes[direction], new.bytes[direction]);
            blend(
                &mut self.weighted_bytes[direction],
                new.weighted_bytes[direction],
            );
        }
        blend(&mut self.weight, new.weight);
        blend(&mut self.weighted_rounds, new.weighted_rounds);
    }

    /// The bytes to plan for, and the round trips that they take on a link of any speed.
    pub fn typical(&self) -> ([f64; 2], f64) {
        let bytes = self.weighted_bytes.map(|bytes| bytes / self.weight);
        (bytes, self.weighted_rounds / self.weight)
    }
}

impl Destinations {
    pub fn of(&mut self, host: Address) -> &mut Destination {
        self.known.get_or_insert_mut(host, Box::default)
    }

    pub fn peek(&self, host: Address) -> Option<&Destination> {
        self.known.peek(&host).map(Box::as_ref)
    }

    /// The latest first.
    pub fn latest(&self) -> impl Iterator<Item = (&Address, &Destination)> {
        self.known.iter().map(|(host, known)| (host, &**known))
    }

    pub fn expected_bytes(&self, host: Address) -> [f64; 2] {
        let own = self.peek(host).and_then(|known| known.size);
        own.unwrap_or(self.usual_size).bytes
    }

    pub fn learn_size(&mut self, host: Address, bytes: [u64; 2]) {
        self.usual_size.learn(bytes);
        let own = self.of(host).size.get_or_insert(Size::of([0.0; 2]));
        own.learn(bytes);
    }

    pub fn forget(&mut self, slot: usize) {
        (self.known.iter_mut()).for_each(|(_, known)| known.paths[slot] = Path::default());
    }
}
