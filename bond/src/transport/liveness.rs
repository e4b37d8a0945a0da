//! Detects a stalled subtunnel by missing ACKs, since a dead link reports no loss, and times pings.

use std::time::{Duration, Instant};

/// A subtunnel has stalled after two round trips and this margin without an ACK.
const STALL_MARGIN: Duration = Duration::from_millis(50);

const KEEPALIVE: Duration = Duration::from_secs(1);
/// Rare because the link may be metered, but within a NAT's UDP timeout of 30 s.
const STANDBY_KEEPALIVE: Duration = Duration::from_secs(15);
const STALLED_PING: Duration = Duration::from_millis(200);
/// After a full window the SRTT includes the link's queue, so ping often to bring it down again.
const SRTT_RECOVERY: Duration = Duration::from_secs(2);
const RECOVERY_PING: Duration = Duration::from_millis(50);

pub struct Liveness {
    /// Since when we have been waiting for an ACK.
    waiting_since: Option<Instant>,
    last_sent: Instant,
    is_stalled: bool,
    pub is_standby: bool,
    /// When the window was last full.
    pub last_full: Option<Instant>,
}

impl Liveness {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            waiting_since: None,
            last_sent: now,
            is_stalled: false,
            is_standby: false,
            last_full: None,
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub fn silence(&self, now: Instant) -> Duration {
        (self.waiting_since).map_or(Duration::ZERO, |since| now - since)
    }

    pub(super) fn expect_ack(&mut self, now: Instant) {
        self.waiting_since.get_or_insert(now);
    }

    pub(super) fn on_sent(&mut self, now: Instant) {
        self.last_sent = now;
        self.expect_ack(now);
    }

    pub(super) fn on_ack(&mut self, now: Instant, expects_more: bool) {
        (self.is_stalled, self.waiting_since) = (false, expects_more.then_some(now));
    }

    pub(super) fn check(&mut self, now: Instant, srtt: Duration) {
        self.is_stalled |= self.stalls_at(srtt).is_some_and(|due| due <= now);
    }

    pub(super) fn stalls_at(&self, srtt: Duration) -> Option<Instant> {
        let since = self.waiting_since.filter(|_| !self.is_stalled)?;
        Some(since + 2 * srtt + STALL_MARGIN)
    }

    pub(super) fn pings_at(&self) -> Instant {
        let is_recovering = (self.last_full).is_some_and(|at| self.last_sent < at + SRTT_RECOVERY);
        self.last_sent
            + match (self.is_stalled, is_recovering, self.is_standby) {
                (true, ..) => STALLED_PING,
                (_, true, _) => RECOVERY_PING,
                (_, _, true) => STANDBY_KEEPALIVE,
                _ => KEEPALIVE,
            }
    }
}
