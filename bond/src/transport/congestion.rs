//! Wraps CUBIC to observe ACKs and losses, which QUIC reports only to its congestion controller.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use noq_proto::RttEstimator;
use noq_proto::congestion::{Controller, ControllerFactory, ControllerMetrics, CubicConfig};

/// Bounds what a peer can make us keep by acknowledging too eagerly.
const MAX_WINDOW: u64 = 16 << 20;

#[derive(Debug, Default)]
pub struct CongestionState {
    pub last_sent: u64,
    pub in_flight: u64,
    /// The packets acknowledged (true) or lost (false) since the subtunnel last read this.
    pub outcomes: Vec<(u64, bool)>,
    /// The largest acknowledged packet number, if an ACK has arrived since then.
    pub acknowledged: Option<u64>,
    pub min_rtt: Duration,
    /// The lowest RTT sample since then.
    pub fresh_rtt: Option<Duration>,
    /// The last packet that was sent into a full window.
    pub full_until: u64,
    /// The window stops growing here, because the in-flight limit would not use more.
    pub window_cap: Option<u64>,
    /// Turns congestion control off for packet trains, whose rate is low and fixed.
    pub is_unlimited: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Observer(Arc<Mutex<CongestionState>>);

impl Observer {
    pub fn state(&self) -> MutexGuard<'_, CongestionState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ControllerFactory for Observer {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(ObservedCubic {
            cubic: Arc::new(CubicConfig::default()).build(now, mtu),
            observer: Observer::clone(&self),
        })
    }
}

#[derive(Debug)]
struct ObservedCubic {
    cubic: Box<dyn Controller>,
    observer: Observer,
}

// Most methods have silent defaults, so clippy must tell when one is not forwarded.
#[deny(clippy::missing_trait_methods)]
impl Controller for ObservedCubic {
    fn on_sent(&mut self, now: Instant, bytes: u64, largest: u64) {
        self.cubic.on_sent(now, bytes, largest);
    }

    fn on_packet_sent(&mut self, now: Instant, bytes: u16, number: u64) {
        let mut state = self.observer.state();
        state.last_sent = number;
        state.in_flight += u64::from(bytes);
        self.cubic.on_packet_sent(now, bytes, number);
    }

    fn on_cwnd_limited(&mut self) {
        self.cubic.on_cwnd_limited();
    }

    /// We never queue more than fits, so QUIC's app-limited flag is always set. Use our own.
    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        number: u64,
        _: bool,
        rtt: &RttEstimator,
    ) {
        let mut state = self.observer.state();
        state.outcomes.push((number, true));
        state.min_rtt = rtt.min();
        state.fresh_rtt = Some(state.fresh_rtt.unwrap_or(Duration::MAX).min(now - sent));
        let window_cap = state.window_cap.unwrap_or(u64::MAX).min(MAX_WINDOW);
        let is_limited = number > state.full_until || self.cubic.window() >= window_cap;
        (self.cubic).on_ack(now, sent, bytes, number, is_limited, rtt);
    }

    /// Adopt QUIC's count, since some packets, such as probes, leave flight without a callback.
    fn on_end_acks(&mut self, now: Instant, in_flight: u64, is_idle: bool, largest: Option<u64>) {
        let mut state = self.observer.state();
        state.in_flight = in_flight;
        state.acknowledged = largest;
        self.cubic.on_end_acks(now, in_flight, is_idle, largest);
    }

    fn on_congestion_event(
        &mut self,
        now: Instant,
        sent: Instant,
        is_persistent: bool,
        is_ecn: bool,
        bytes: u64,
        largest: u64,
    ) {
        (self.cubic).on_congestion_event(now, sent, is_persistent, is_ecn, bytes, largest);
    }

    fn on_packet_lost(&mut self, bytes: u16, number: u64, now: Instant) {
        let mut state = self.observer.state();
        state.outcomes.push((number, false));
        state.in_flight = state.in_flight.saturating_sub(bytes.into());
        self.cubic.on_packet_lost(bytes, number, now);
    }

    fn on_spurious_congestion_event(&mut self) {
        self.cubic.on_spurious_congestion_event();
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn on_ack_frequency_update(&mut self, threshold: u64, delay: Duration) {
        self.cubic.on_ack_frequency_update(threshold, delay);
    }

    fn window(&self) -> u64 {
        match self.observer.state().is_unlimited {
            true => MAX_WINDOW,
            false => self.cubic.window(),
        }
    }

    fn metrics(&self) -> ControllerMetrics {
        let mut metrics = self.cubic.metrics();
        if self.observer.state().is_unlimited {
            metrics.pacing_rate = Some(u32::MAX.into());
        }
        metrics
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self {
            cubic: self.cubic.clone_box(),
            observer: self.observer.clone(),
        })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
