//! What is known of the hosts that the LAN has lately talked to.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use smart_default::SmartDefault;
use synrace_common::{Address, MAX_LINKS};

use super::estimate::Estimate;
use super::transfers::slow_start_rounds;

const MAX_DESTINATIONS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// Sizes have a long tail, so their mean needs this many flows.
const SIZE_MEMORY: u32 = 12;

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
    /// What its latest flow received, if that was next to nothing.
    pub empty_bytes: Option<u16>,
    /// Flows in a row that received far more than they did on a link under suspicion.
    pub better_flows: u8,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub bytes: [f64; 2],
    /// The round trips that a flow takes on a link of any speed.
    pub rounds: f64,
    flows: u32,
}

#[derive(Default)]
pub struct Destination {
    pub paths: [Path; MAX_LINKS],
    pub size: Option<Size>,
    pub flows_since_trial: u32,
    /// When it last sent next to nothing over two links, which is then no link's fault.
    pub empty_everywhere_at: Option<Instant>,
}

#[derive(SmartDefault)]
pub struct Destinations {
    #[default(LruCache::new(MAX_DESTINATIONS))]
    known: LruCache<Address, Box<Destination>>,
    /// The mean over all hosts, for a new one. It starts large, so that even the first burst is spread.
    #[default(Size::of([1e6, 0.0]))]
    size: Size,
}

impl Path {
    /// Returns whether the handshake stood in a queue.
    pub fn time(&mut self, rtt: Duration) -> bool {
        let least = self.min_rtt.unwrap_or(rtt).min(rtt);
        (self.rtt, self.min_rtt) = (Some(rtt), Some(least));
        rtt - least > (least / 4).max(Duration::from_millis(10))
    }
}

impl Size {
    fn of(bytes: [f64; 2]) -> Self {
        Self {
            bytes,
            // The handshake and the request come first.
            rounds: 2.0 + slow_start_rounds(bytes[0].max(bytes[1])),
            flows: 0,
        }
    }

    fn learn(&mut self, bytes: [u64; 2]) {
        let new = Self::of(bytes.map(|bytes| bytes as f64));
        self.flows = (self.flows + 1).min(SIZE_MEMORY);
        let blend = |mean: f64, new: f64| mean + (new - mean) / f64::from(self.flows);
        self.bytes = [0, 1].map(|direction| blend(self.bytes[direction], new.bytes[direction]));
        self.rounds = blend(self.rounds, new.rounds);
    }
}

impl Destinations {
    pub fn of(&mut self, host: Address) -> &mut Destination {
        self.known.get_or_insert_mut(host, Box::default)
    }

    pub fn peek(&self, host: Address) -> Option<&Destination> {
        self.known.peek(&host).map(Box::as_ref)
    }

    pub fn size(&self, host: Address) -> Size {
        let own = self.peek(host).and_then(|known| known.size);
        own.unwrap_or(self.size)
    }

    pub fn expected_bytes(&self, host: Address) -> [f64; 2] {
        self.size(host).bytes
    }

    pub fn learn_size(&mut self, host: Address, bytes: [u64; 2]) {
        self.size.learn(bytes);
        let own = self.of(host).size.get_or_insert(Size::of([0.0; 2]));
        own.learn(bytes);
    }

    pub fn forget(&mut self, slot: usize) {
        (self.known.iter_mut()).for_each(|(_, known)| known.paths[slot] = Path::default());
    }
}
