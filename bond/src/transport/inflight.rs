//! Limits the bytes in flight against bufferbloat, so that packets wait in our fair queues instead.
//!
//! CUBIC alone fills a modem's buffer, which can hold seconds. So we use only as much of its window
//! as the link delivers in a round trip and a little more. This never sends more than CUBIC allows.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The queueing delay that is allowed: the larger of this time and this share of the base RTT.
const MIN_QUEUE: Duration = Duration::from_millis(30);
const QUEUE_SHARE: f64 = 0.75;
const SAMPLES: usize = 6;
const MIN_SAMPLE_TIME: Duration = Duration::from_millis(25);

/// The base RTT is the minimum over two epochs. In time it includes a queue that other traffic
/// keeps, so that traffic cannot starve us. We drain our own queue once an epoch to keep it out.
const EPOCH_ROUND_TRIPS: u32 = 40;
const SHORTEST_EPOCH: Duration = Duration::from_secs(3);
const LONGEST_EPOCH: Duration = Duration::from_secs(10);
const DRAIN_GAIN: f64 = 0.6;

/// Whatever the delay, we may use a quarter of CUBIC's window.
const MIN_WINDOW_DIVISOR: u64 = 4;
const MIN_BYTES: u64 = 12_000;

#[derive(Default)]
pub struct InflightLimit {
    /// Samples of the delivery rate, in bytes a second.
    rates: VecDeque<f64>,
    /// When the current sample began, and how much had been delivered by then.
    sample: Option<(Instant, u64)>,
    epoch_start: Option<Instant>,
    /// Of this epoch and of the one before.
    min_rtts: [Duration; 2],
    has_seen_queue: bool,
    is_draining: bool,
}

impl InflightLimit {
    fn base(&self) -> Duration {
        self.min_rtts[0].min(self.min_rtts[1])
    }

    fn queue(&self) -> Duration {
        self.base().mul_f64(QUEUE_SHARE).max(MIN_QUEUE)
    }

    fn rate(&self) -> f64 {
        self.rates.iter().copied().fold(0.0, f64::max)
    }

    /// Call this for each batch of ACKs. `last_full` is when the window last limited sending.
    pub fn on_ack(
        &mut self,
        now: Instant,
        rtt: Duration,
        delivered: u64,
        last_full: Option<Instant>,
    ) {
        let epoch =
            (self.base().saturating_mul(EPOCH_ROUND_TRIPS)).clamp(SHORTEST_EPOCH, LONGEST_EPOCH);
        match self.epoch_start {
            Some(start) if now < start + epoch => self.min_rtts[0] = self.min_rtts[0].min(rtt),
            start => {
                self.min_rtts = [rtt, start.map_or(rtt, |_| self.min_rtts[0])];
                self.epoch_start = Some(now);
            }
        }
        self.has_seen_queue |= rtt > self.base() + self.queue();
        self.is_draining = (self.epoch_start).is_some_and(|start| now < start + rtt)
            && rtt > self.base() + self.queue() / 8;

        let (start, before) = *self.sample.get_or_insert((now, delivered));
        if now - start >= self.base().max(MIN_SAMPLE_TIME) {
            let rate = (delivered - before) as f64 / (now - start).as_secs_f64();
            // An application-limited sample counts only if it raises the estimate.
            if last_full.is_some_and(|at| at >= start) || rate > self.rate() {
                self.rates.truncate(SAMPLES - 1);
                self.rates.push_front(rate);
            }
            self.sample = Some((now, delivered));
        }
    }

    fn delivered_in(&self, time: Duration) -> u64 {
        ((self.rate() * time.as_secs_f64()) as u64).max(MIN_BYTES)
    }

    /// `None` until a queue has formed, so that slow start is as quick as ever.
    fn target(&self) -> Option<u64> {
        (self.has_seen_queue).then(|| self.delivered_in(self.base() + self.queue()))
    }

    /// How much of CUBIC's `window` may be in flight.
    pub fn usable(&self, window: u64) -> u64 {
        window.min(match self.target() {
            None => window,
            Some(_) if self.is_draining => {
                self.delivered_in(self.base().mul_f64(DRAIN_GAIN).max(MIN_QUEUE / 8))
            }
            Some(target) => target.max(window / MIN_WINDOW_DIVISOR),
        })
    }

    /// CUBIC's window need not grow past this.
    pub fn window_cap(&self) -> Option<u64> {
        self.target().map(|target| target + target / 8)
    }
}
