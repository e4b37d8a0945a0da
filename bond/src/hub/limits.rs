//! What one peer may take of a hub: flows, each of which costs a conntrack entry, and the rate of its uploads.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::policy::PeerPolicy;
use crate::bucket::Bucket;
use crate::packet::{FIN, FlowKey, Header, RST, SYN, TCP};

/// These follow conntrack, which in a full table gives up closed and unanswered connections early.
const BRIEF: Duration = Duration::from_secs(30);
const LASTING: Duration = Duration::from_secs(120);
const ESTABLISHED: Duration = Duration::from_secs(7440);
const CLOSED: Duration = Duration::from_secs(10);
/// A datagram flow that is this old counts as lasting.
const YOUTH: Duration = Duration::from_secs(2);
const SWEEP: Duration = Duration::from_secs(1);
/// Acknowledgements are smaller, and dropping them would slow the peer's downloads.
const SMALL_PACKET: usize = 200;

struct Flow {
    began: Instant,
    expires: Instant,
    is_answered: bool,
    is_closing: bool,
}

#[derive(Default)]
pub struct Limits {
    max_flows: usize,
    /// The peer's own, and those of callers to its forwards, who must not use up its room.
    flows: [HashMap<FlowKey, Flow>; 2],
    swept: Option<Instant>,
    intake: Option<Bucket>,
}

impl Flow {
    fn note(&mut self, now: Instant, header: &Header, packet: &[u8]) {
        let ends = header
            .tcp_flags(packet)
            .is_some_and(|flags| flags & (FIN | RST) != 0);
        if self.is_closing && header.is_syn(packet) {
            (self.is_closing, self.is_answered) = (false, false);
        }
        self.is_closing |= ends;
        self.expires = now
            + match header.flow.protocol {
                TCP if self.is_closing => CLOSED,
                TCP if self.is_answered => ESTABLISHED,
                _ if self.is_answered && now > self.began + YOUTH => LASTING,
                _ => BRIEF,
            };
    }
}

fn table_of(outbound: &FlowKey) -> usize {
    outbound.source.is_unspecified().into()
}

impl Limits {
    pub fn follow(&mut self, now: Instant, terms: &PeerPolicy) {
        self.max_flows = terms.max_flows;
        Bucket::follow(&mut self.intake, now, terms.bytes_per_second);
    }

    /// For a packet that QUIC has yet to acknowledge, so the peer's congestion control sees a refusal as a loss.
    pub fn takes_bytes(&mut self, now: Instant, bytes: usize) -> bool {
        self.intake.as_mut().is_none_or(|bucket| {
            let overdraft = if bytes < SMALL_PACKET {
                bucket.burst()
            } else {
                0.0
            };
            let fits = bucket.available(now) + overdraft >= bytes as f64;
            bucket.take(if fits { bytes as u64 } else { 0 });
            fits
        })
    }

    fn sweep(&mut self, now: Instant) {
        if self.swept.is_none_or(|at| now >= at + SWEEP) {
            self.swept = Some(now);
            self.flows
                .iter_mut()
                .for_each(|flows| flows.retain(|_, flow| now < flow.expires));
        }
    }

    /// For another flow of the peer's own, beside its proxied connections.
    pub fn has_room(&mut self, now: Instant, streams: usize) -> bool {
        self.sweep(now);
        self.flows[0].len() + streams < self.max_flows
    }

    /// For a packet from the peer.
    pub fn takes_packet(
        &mut self,
        now: Instant,
        header: &Header,
        packet: &[u8],
        streams: usize,
    ) -> bool {
        let Some(key) = header.tracked_flow(packet) else {
            return true;
        };
        let table = table_of(&key);
        if let Some(flow) = self.flows[table].get_mut(&key) {
            flow.note(now, header, packet);
            return true;
        }
        let has_room = [
            self.has_room(now, streams),
            self.flows[1].len() < self.max_flows,
        ][table];
        // Anyone can send a SYN, so a caller counts only once the host has accepted its connection.
        let is_unaccepted = key.source.is_unspecified()
            && (header.tcp_flags(packet)).is_some_and(|flags| flags & (SYN | RST) != 0);
        if has_room && !is_unaccepted {
            let flow = Flow {
                began: now,
                expires: now,
                is_answered: false,
                is_closing: false,
            };
            self.flows[table]
                .entry(key)
                .or_insert(flow)
                .note(now, header, packet);
        }
        has_room
    }

    pub fn on_reply(&mut self, now: Instant, header: &Header, packet: &[u8]) {
        if let Some(key) = header.tracked_flow(packet).map(|flow| flow.reversed())
            && let Some(flow) = self.flows[table_of(&key)].get_mut(&key)
        {
            flow.is_answered = true;
            flow.note(now, header, packet);
        }
    }
}
