//! Measures a link's capacity by how far it spreads a train of packets that left back to back.

use std::time::{Duration, Instant};

use crate::frame::{Frame, TrainReport};
use crate::report::Estimate;
use crate::transport::{Subtunnel, UdpSink, Unacked};

pub const LONGEST_MEASUREMENT: Duration = Duration::from_secs(4 * 3600);
/// A train every period comes to about 2 Mbit/s.
const PERIOD: Duration = Duration::from_millis(100);
const TRAIN_PACKETS: u16 = 20;
/// Fits the smallest datagram.
const PADDING: u16 = 1120;
/// The time left for the last trains and their reports to arrive.
const LINGER: Duration = Duration::from_millis(1500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);

/// The train that is coming in.
struct Incoming {
    number: u32,
    at: Instant,
    first: Duration,
    last: Duration,
    /// Excludes the first packet, whose arrival starts the clock.
    bytes: u64,
    packets: u16,
}

pub struct Trains {
    pub subtunnel: Subtunnel,
    length: Duration,
    is_hub: bool,
    start: Option<Instant>,
    next_train: u32,
    incoming: Option<Incoming>,
    /// Only a router fills in these three.
    pub inbound: Vec<Estimate>,
    pub outbound: Vec<Estimate>,
    pub problem: Option<String>,
}

impl From<TrainReport> for Estimate {
    fn from(report: TrainReport) -> Self {
        Self {
            at_seconds: f64::from(report.at_ms) / 1000.0,
            bits_per_second: report.bits_per_second as f64,
        }
    }
}

impl Trains {
    pub fn ask(mut subtunnel: Subtunnel, length: Duration) -> Self {
        let length = length.min(LONGEST_MEASUREMENT);
        let request = Frame::Measure(length.as_millis() as u32);
        subtunnel.tracker.greet(request);
        Self::new(subtunnel, length)
    }

    pub fn answer(now: Instant, subtunnel: Subtunnel, milliseconds: u32) -> Self {
        let length = Duration::from_millis(milliseconds.into()).min(LONGEST_MEASUREMENT);
        let mut trains = Self::new(subtunnel, length);
        trains.is_hub = true;
        trains.begin(now);
        trains
    }

    fn new(subtunnel: Subtunnel, length: Duration) -> Self {
        Self {
            subtunnel,
            length,
            is_hub: false,
            start: None,
            next_train: 0,
            incoming: None,
            inbound: Vec::new(),
            outbound: Vec::new(),
            problem: None,
        }
    }

    fn begin(&mut self, now: Instant) {
        self.subtunnel.lift_congestion_control();
        self.start.get_or_insert(now);
    }

    /// Call this after each UDP packet, with its size and its kernel timestamp.
    pub fn read(&mut self, now: Instant, bytes: usize, timestamp: Option<Duration>) {
        while let Some(frame) = self.subtunnel.next_frame() {
            self.begin(now);
            match (frame, timestamp) {
                (Ok(Frame::Train(number, _)), Some(timestamp)) => {
                    self.on_train_packet(now, number, bytes, timestamp)
                }
                (Ok(Frame::TrainReport(report)), _)
                    if !self.is_hub && self.outbound.len() < 1 << 20 =>
                {
                    self.outbound.push(report.into());
                }
                _ => {}
            }
        }
    }

    fn on_train_packet(&mut self, now: Instant, number: u32, bytes: usize, timestamp: Duration) {
        let is_ipv4 = self.subtunnel.remote().is_some_and(|other| other.is_ipv4());
        match &mut self.incoming {
            Some(train) if train.number > number => {}
            Some(train) if train.number == number => {
                train.bytes += bytes as u64 + if is_ipv4 { 28 } else { 48 };
                (train.last, train.packets) = (timestamp, train.packets + 1);
                if train.packets == TRAIN_PACKETS {
                    self.finish_train();
                }
            }
            _ => {
                self.finish_train();
                self.incoming = Some(Incoming {
                    number,
                    at: now,
                    first: timestamp,
                    last: timestamp,
                    bytes: 0,
                    packets: 1,
                });
            }
        }
    }

    /// A train whose packets all have one timestamp gives no estimate.
    fn finish_train(&mut self) -> Option<()> {
        let train = self.incoming.take().filter(|one| one.last > one.first)?;
        let seconds = (train.last - train.first).as_secs_f64();
        let report = TrainReport {
            at_ms: (train.at - self.start?).as_millis() as u32,
            bits_per_second: (train.bytes as f64 * 8.0 / seconds) as u64,
        };
        let (_, queued) = self.subtunnel.unacked_bytes();
        match self.is_hub {
            // Bounded even if the router sends far more trains than it should.
            true if queued > 1 << 20 => {}
            true => (self.subtunnel.tracker).push(Frame::TrainReport(report), true),
            false => self.inbound.push(report.into()),
        }
        Some(())
    }

    /// The two directions alternate, so that ACKs do not get between a train's packets.
    fn next_departure(&self, start: Instant) -> Instant {
        start + PERIOD * self.next_train + if self.is_hub { PERIOD / 4 } else { PERIOD / 2 }
    }

    /// Returns when to call it again, or `None` once the measurement is over.
    pub fn tick(&mut self, now: Instant, udp: &mut dyn UdpSink) -> Option<Instant> {
        self.subtunnel.advance(now);
        for Unacked::Lost(frame) | Unacked::Unconfirmed(frame) in
            self.subtunnel.tracker.take_unacked()
        {
            if frame.is_reliable() {
                self.subtunnel.tracker.push(frame, true);
            }
        }
        let end = (self.start).map_or(self.subtunnel.created + CONNECT_TIMEOUT, |at| {
            at + self.length + LINGER
        });
        let is_silent = self.start.is_none() && now >= end
            || self.subtunnel.liveness.silence(now) > LONGEST_OUTAGE;
        let silence = is_silent.then_some("the hub does not answer");
        let is_complete = self.start.is_some_and(|start| now >= start + self.length);
        let failure = self.subtunnel.close_reason().or(silence);
        if failure.is_some() || now >= end {
            self.problem = failure.filter(|_| !is_complete).map(str::to_owned);
            self.finish_train();
            self.outbound
                .sort_by(|a, b| a.at_seconds.total_cmp(&b.at_seconds));
            self.outbound.dedup_by_key(|estimate| estimate.at_seconds);
            self.subtunnel.close(now, "the measurement is over", udp);
            return None;
        }
        let start = self.start.filter(|_| !is_complete);
        if let Some(start) = start.filter(|start| now >= self.next_departure(*start)) {
            // A link that is slower than the trains would otherwise queue them without end.
            let (in_flight, queued) = self.subtunnel.unacked_bytes();
            let trains_per_rtt = self.subtunnel.min_rtt().div_duration_f64(PERIOD) as u64;
            if in_flight + queued < (trains_per_rtt + 3) * u64::from(TRAIN_PACKETS * PADDING) {
                // Each is a byte longer than the last, so that GSO and GRO leave them apart.
                for index in 0..TRAIN_PACKETS {
                    let frame = Frame::Train(self.next_train, PADDING + index);
                    self.subtunnel.tracker.push(frame, false);
                }
            }
            while self.next_departure(start) <= now {
                self.next_train += 1;
            }
        }
        self.subtunnel.transmit(now, udp);
        let departure = start.map(|start| self.next_departure(start));
        Some((departure.into_iter().chain(self.subtunnel.due())).fold(end, Instant::min))
    }
}
