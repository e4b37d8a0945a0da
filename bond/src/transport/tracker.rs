//! Tracks each frame of a subtunnel from its send queue until it is acknowledged or handed back.

use std::collections::VecDeque;
use std::mem;

use super::send_queue::SendQueue;
use crate::frame::Frame;

/// QUIC declares a packet lost once it is this far behind an acknowledged one (RFC 9002, 6.1.1).
const PACKET_THRESHOLD: u64 = 3;

/// A frame that the session may reinject on any subtunnel.
pub enum Unacked {
    Lost(Frame),
    /// Its link stalled, moved or closed. The frame may yet arrive, so the receiver drops copies.
    Unconfirmed(Frame),
}

#[derive(Clone, Copy, Default, derive_more::Add)]
pub struct Counters {
    pub sent_packets: u64,
    pub lost_packets: u64,
    pub sent_bytes: u64,
    pub delivered_bytes: u64,
    pub received_bytes: u64,
}

struct SentPacket {
    number: u64,
    bytes: usize,
    frames: Vec<Frame>,
    is_resolved: bool,
}

#[derive(Default)]
pub struct FrameTracker {
    queue: SendQueue,
    /// The datagram that QUIC holds, and its size. With only one, we know which packet takes it.
    staged: Option<(Vec<Frame>, usize)>,
    in_flight: VecDeque<SentPacket>,
    unacked: Vec<Unacked>,
    /// Whether a frame was pushed since the last [`Self::abandon_all`].
    has_new_frames: bool,
    greeting: Option<Frame>,
    pub greeting_has_arrived: bool,
    pub counters: Counters,
}

impl FrameTracker {
    /// Repeats `greeting` until it has arrived, or another takes its place.
    pub fn greet(&mut self, greeting: Frame) {
        if self.greeting.as_ref() != Some(&greeting) {
            self.queue.push(greeting.clone(), true);
            self.greeting = Some(greeting);
        }
    }

    pub fn push(&mut self, frame: Frame, is_urgent: bool) {
        self.has_new_frames |= !matches!(frame, Frame::Padding(0));
        self.queue.push(frame, is_urgent);
    }

    /// Hands back every frame that is not known to have arrived.
    pub fn abandon_all(&mut self) {
        if !mem::take(&mut self.has_new_frames) {
            return;
        }
        let in_flight = self.in_flight.iter_mut().map(|packet| &mut packet.frames);
        let staged = self.staged.iter_mut().map(|(frames, _)| frames);
        let mut frames: Vec<_> = (in_flight.chain(staged))
            .flat_map(|frames| frames.extract_if(.., |frame| !frame.is_greeting()))
            .collect();
        frames.extend(self.queue.take_all());
        self.mark_unacked(frames, Unacked::Unconfirmed);
    }

    pub fn take_unacked(&mut self) -> Vec<Unacked> {
        mem::take(&mut self.unacked)
    }

    fn mark_unacked(&mut self, frames: Vec<Frame>, why: fn(Frame) -> Unacked) {
        for frame in frames {
            match (&frame, &self.greeting) {
                (Frame::Padding(_), _) => {}
                (_, Some(latest)) if frame.is_greeting() => self.queue.push(latest.clone(), true),
                _ => self.unacked.push(why(frame)),
            }
        }
    }

    pub fn queued_bytes(&self) -> u64 {
        (self.queue.bytes() + self.staged_bytes().unwrap_or(0)) as u64
    }

    pub(super) fn staged_bytes(&self) -> Option<usize> {
        self.staged.as_ref().map(|(_, bytes)| *bytes)
    }

    pub(super) fn has_urgent(&self) -> bool {
        self.queue.has_urgent()
    }

    pub(super) fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// The next datagram, for QUIC to hold.
    pub(super) fn stage(&mut self, room: usize) -> Vec<u8> {
        let frames = self.queue.pack(room);
        let mut datagram = Vec::with_capacity(frames.iter().map(Frame::size).sum());
        frames.iter().for_each(|frame| frame.encode(&mut datagram));
        self.staged = Some((frames, datagram.len()));
        datagram
    }

    /// QUIC has dropped the staged datagram.
    pub(super) fn unstage(&mut self) {
        if let Some((frames, _)) = self.staged.take() {
            self.mark_unacked(frames, Unacked::Unconfirmed);
        }
    }

    /// The staged datagram has left, in a packet of this number and size.
    pub(super) fn on_packet_sent(&mut self, number: u64, bytes: usize) {
        if let Some((frames, _)) = self.staged.take() {
            self.in_flight.push_back(SentPacket {
                number,
                bytes,
                frames,
                is_resolved: false,
            });
            self.counters.sent_packets += 1;
            self.counters.sent_bytes += bytes as u64;
        }
    }

    /// Takes packet numbers with whether each arrived, and the largest that is acknowledged.
    pub(super) fn process_acks(&mut self, outcomes: Vec<(u64, bool)>, largest: Option<u64>) {
        for (number, has_arrived) in outcomes {
            let Ok(index) = (self.in_flight).binary_search_by_key(&number, |packet| packet.number)
            else {
                continue;
            };
            let packet = &mut self.in_flight[index];
            let frames = mem::take(&mut packet.frames);
            packet.is_resolved = true;
            if has_arrived {
                self.counters.delivered_bytes += packet.bytes as u64;
                self.greeting_has_arrived |= frames.iter().any(Frame::is_greeting);
            } else {
                self.counters.lost_packets += 1;
                self.mark_unacked(frames, Unacked::Lost);
            }
        }
        // After a NAT rebinding, QUIC reports nothing about the packets on the old path.
        let is_over = |packet: &mut SentPacket| {
            packet.is_resolved
                || largest.is_some_and(|last| packet.number + PACKET_THRESHOLD <= last)
        };
        while let Some(packet) = self.in_flight.pop_front_if(is_over) {
            self.mark_unacked(packet.frames, Unacked::Unconfirmed);
        }
    }
}
