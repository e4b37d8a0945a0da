//! A member link of a bond. It has one subtunnel at a time, and keeps the counters of earlier ones.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tracing::info;

use crate::frame::PACKET_OVERHEAD;
use crate::report::{SubtunnelReport, SubtunnelState};
use crate::schedule::Path;
use crate::transport::{Counters, Subtunnel, UdpSink, Unacked};

const RATE_PERIOD: Duration = Duration::from_secs(1);
const LOSS_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Member {
    pub id: usize,
    pub link: String,
    pub rank: u8,
    pub subtunnel: Option<Subtunnel>,
    /// The hello and the welcome have arrived, so both ends know the subtunnel's session.
    pub is_established: bool,
    pub reason: Option<String>,
    earlier: Counters,
    history: VecDeque<(Instant, Counters)>,
}

impl Member {
    pub fn new(id: usize, link: String, rank: u8) -> Self {
        Self {
            id,
            link,
            rank,
            ..Self::default()
        }
    }

    pub fn is_working(&self) -> bool {
        self.is_established
            && (self.subtunnel.as_ref()).is_some_and(|one| !one.liveness.is_stalled())
    }

    pub fn establish(&mut self) {
        if !std::mem::replace(&mut self.is_established, true) {
            let remote = self.subtunnel.as_ref().and_then(Subtunnel::remote);
            let remote = remote.map(|remote| remote.to_string()).unwrap_or_default();
            info!("the subtunnel on {:?} with {remote} is up", self.link);
            self.reason = None;
        }
    }

    pub fn close(&mut self, now: Instant, reason: &str, udp: &mut dyn UdpSink) -> Vec<Unacked> {
        self.earlier = self.counters();
        let Some(mut subtunnel) = self.subtunnel.take() else {
            return Vec::new();
        };
        subtunnel.close(now, reason, udp);
        self.fail(reason);
        subtunnel.tracker.take_unacked()
    }

    /// An attempt that fails like the last one is not logged again.
    pub fn fail(&mut self, reason: &str) {
        if self.reason.as_deref() != Some(reason) {
            info!("the subtunnel on {:?} is down: {reason}", self.link);
        }
        (self.is_established, self.reason) = (false, Some(reason.into()));
    }

    fn counters(&self) -> Counters {
        let current = self.subtunnel.as_ref().map(|one| one.tracker.counters);
        self.earlier + current.unwrap_or_default()
    }

    pub fn path(&self) -> Option<Path> {
        let subtunnel = self.subtunnel.as_ref().filter(|_| self.is_established)?;
        let (in_flight, queued) = subtunnel.unacked_bytes();
        Some(Path {
            id: self.id,
            srtt: subtunnel.srtt(),
            min_rtt: subtunnel.min_rtt(),
            slot: subtunnel.slot_bytes(),
            window: subtunnel.window(),
            in_flight,
            queued,
            delivered_bytes: self.counters().delivered_bytes,
            last_full: subtunnel.liveness.last_full,
        })
    }

    pub fn record(&mut self, now: Instant) {
        let is_old = |(at, _): &mut (Instant, Counters)| now - *at > LOSS_PERIOD;
        while self.history.pop_front_if(is_old).is_some() {}
        self.history.push_back((now, self.counters()));
    }

    /// The last record from `period` ago or earlier, and its age in seconds.
    fn counters_before(&self, now: Instant, period: Duration) -> (f64, Counters) {
        let found = self.history.iter().rfind(|(at, _)| now - *at >= period);
        let oldest = self.history.front().copied().unwrap_or((now, self.earlier));
        let (at, counters) = found.copied().unwrap_or(oldest);
        ((now - at).max(period).as_secs_f64(), counters)
    }

    /// `rank_in_use` is the best rank of a working subtunnel.
    pub fn report(&self, now: Instant, rank_in_use: Option<u8>) -> SubtunnelReport {
        let (counters, path) = (self.counters(), self.path());
        let (seconds, recent) = self.counters_before(now, RATE_PERIOD);
        let (_, earlier) = self.counters_before(now, LOSS_PERIOD);
        let recently_lost = (counters.lost_packets - earlier.lost_packets) as f64;
        let recently_sent = (counters.sent_packets - earlier.sent_packets).max(1) as f64;
        let usable = path.filter(|_| self.is_working());
        let rate = |bytes: u64| bytes as f64 * 8.0 / seconds;
        SubtunnelReport {
            link: self.link.clone(),
            state: match (&self.subtunnel, self.is_established, self.is_working()) {
                (None, ..) => SubtunnelState::Down,
                (_, false, _) => SubtunnelState::Connecting,
                (_, _, false) => SubtunnelState::Stalled,
                _ if Some(self.rank) == rank_in_use => SubtunnelState::Up,
                _ => SubtunnelState::Standby,
            },
            reason: self.reason.clone(),
            remote: self.subtunnel.as_ref().and_then(Subtunnel::remote),
            srtt_seconds: path.map(|path| path.srtt.as_secs_f64()),
            window_bytes: path.map_or(0, |path| path.window),
            free_slots: usable.map_or(0, |path| path.free_slots()),
            htmt_weight: usable.map_or(0.0, |path| path.htmt_weight()),
            mtu: (self.subtunnel.as_ref().filter(|_| self.is_established))
                .map_or(0, |subtunnel| (subtunnel.room() - PACKET_OVERHEAD) as u32),
            sent_packets: counters.sent_packets,
            lost_packets: counters.lost_packets,
            loss: (recently_lost / recently_sent).min(1.0),
            sent_bytes: counters.sent_bytes,
            received_bytes: counters.received_bytes,
            send_bits_per_second: rate(counters.sent_bytes - recent.sent_bytes),
            receive_bits_per_second: rate(counters.received_bytes - recent.received_bytes),
        }
    }
}
