//! Byte streams that belong to the session, and so outlive any subtunnel.
//!
//! A stream has no retransmission of its own. A subtunnel keeps each chunk until it is
//! acknowledged, and otherwise hands it back to the session, like any other frame.

pub mod credit;
mod recv_buffer;
mod stream;

use std::collections::HashMap;
use std::net::SocketAddr;

use bytes::{Bytes, BytesMut};
use foldhash::fast::FixedState;
use rangemap::RangeSet;

use crate::class::Class;
use crate::frame::{Frame, Message, Refusal};
use crate::report::ProxyReport;
use crate::settings::MAX_STREAMS;
use recv_buffer::RecvBuffer;
pub use stream::Socket;
use stream::{MAX_GAPS, READ_AHEAD, SendState, Stream, Usage};

/// About what a slot holds.
const CHUNK: usize = 1400;
/// About 5 s. Then reset, since a client that is blocked writing to a closed server never reads.
const MAX_LINGER_TICKS: u8 = 20;

/// What the owner of the sockets has to act on.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// On a hub: connect to the server.
    Connect(u64, SocketAddr),
    /// On a router: the hub has reached the server.
    Opened(u64),
    Refused(u64, Refusal),
    /// It needs to be pumped.
    Ready(u64),
    /// Every stream is gone, and numbers start again.
    SessionEnded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PumpStatus {
    Open,
    /// Both directions have ended cleanly. Only now may the socket be closed without a reset.
    Finished,
    Broken,
}

#[derive(Default)]
pub struct Streams {
    streams: HashMap<u64, Stream, FixedState>,
    usage: Usage,
    next_number: u64,
    /// On a hub, the numbers that have been used, so that a late copy of a frame opens nothing.
    used: RangeSet<u64>,
    pub events: Vec<Event>,
    pub control: Vec<Frame>,
    /// Streams that have new data, for the scheduler.
    pub woken: Vec<(u64, Class)>,
    pub counters: ProxyReport,
}

impl Streams {
    pub fn new(hasher: FixedState) -> Self {
        Self {
            streams: HashMap::with_hasher(hasher),
            ..Self::default()
        }
    }

    /// Takes over from the streams of a session that has ended.
    pub fn take_over(&mut self, ended: Self) {
        self.counters = ended.counters;
        self.counters.streams_reset += ended.streams.len() as u64;
        self.events.push(Event::SessionEnded);
    }

    /// Every change goes through here, which keeps the sums right and ends a stream that is done.
    fn change<T>(&mut self, number: u64, change: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        let stream = self.streams.get_mut(&number)?;
        let before = stream.usage();
        let outcome = change(stream);
        self.usage = self.usage - before + stream.usage();
        let mut send_control = |message| self.control.push(Frame::Stream(number, message));
        match stream.sending {
            _ if !stream.unsent.is_empty() => {}
            SendState::Resetting => {
                send_control(Message::Reset {
                    length: stream.sent,
                    is_whole: stream.has_finished,
                });
                self.remove(number);
                return Some(outcome);
            }
            SendState::Finishing => {
                send_control(Message::Finish(stream.sent));
                (stream.sending, stream.has_finished) = (SendState::Finished, true);
            }
            SendState::Open | SendState::Finished => {}
        }
        Some(outcome)
    }

    fn remove(&mut self, number: u64) {
        if let Some(stream) = self.streams.remove(&number) {
            self.usage = self.usage - stream.usage();
        }
    }

    fn mark_ready(&mut self, number: u64) {
        if let Some(stream) = self.streams.get_mut(&number)
            && !std::mem::replace(&mut stream.is_marked_ready, true)
        {
            self.events.push(Event::Ready(number));
        }
    }

    fn send_control(&mut self, number: u64, message: Message) {
        self.control.push(Frame::Stream(number, message));
    }

    /// Opens a stream, on a router. Returns `None` if there are too many.
    pub fn open(&mut self, destination: SocketAddr, class: Class) -> Option<u64> {
        if self.streams.len() >= MAX_STREAMS {
            self.counters.streams_refused += 1;
            return None;
        }
        let number = self.next_number;
        self.next_number += 1;
        let stream = Stream {
            class,
            is_opening: true,
            ..Stream::default()
        };
        self.streams.insert(number, stream);
        self.send_control(number, Message::Open { destination, class });
        Some(number)
    }

    /// Whether the number is new. A router that skips numbers without end gets no more streams.
    fn use_number(&mut self, number: u64) -> bool {
        let is_new = !self.used.contains(&number) && self.used.len() < MAX_GAPS;
        if is_new {
            self.used.insert(number..number + 1);
        }
        is_new
    }

    /// On a hub, handles a router's request to open a stream.
    pub fn admit(&mut self, number: u64, destination: SocketAddr, class: Class, is_allowed: bool) {
        if !self.use_number(number) {
            return;
        }
        if !is_allowed || self.streams.len() >= MAX_STREAMS {
            return self.refuse(number, Refusal::Refused);
        }
        let stream = Stream {
            class,
            ..Stream::default()
        };
        self.streams.insert(number, stream);
        self.events.push(Event::Connect(number, destination));
    }

    pub fn confirm(&mut self, number: u64) {
        self.counters.streams_opened += 1;
        self.send_control(number, Message::Opened);
    }

    pub fn refuse(&mut self, number: u64, refusal: Refusal) {
        self.counters.streams_refused += 1;
        self.remove(number);
        self.send_control(number, Message::Refused(refusal));
    }

    /// What was read from the socket before still goes out first.
    pub fn reset(&mut self, number: u64) {
        let is_new = self.change(number, |stream| {
            (stream.inbound, stream.is_opening) = (RecvBuffer::default(), false);
            std::mem::replace(&mut stream.sending, SendState::Resetting) != SendState::Resetting
        });
        self.counters.streams_reset += u64::from(is_new == Some(true));
        self.events.push(Event::Ready(number));
    }

    /// Whether the stream is gone or was reset. The hub asks while it is still connecting.
    pub fn is_over(&self, number: u64) -> bool {
        (self.streams.get(&number)).is_none_or(|stream| stream.was_reset)
    }

    /// Fails, and resets the stream, if the message breaks the protocol.
    pub fn take(&mut self, number: u64, message: Message) -> Option<()> {
        let stream = self.streams.get_mut(&number);
        let Some(stream) = stream.filter(|stream| stream.sending != SendState::Resetting) else {
            // A reset may overtake the request to open.
            if number >= self.next_number {
                self.use_number(number);
            }
            return Some(());
        };
        // The server's first bytes may overtake `Opened`, so any frame but `Refused` implies it.
        if std::mem::take(&mut stream.is_opening) {
            if let Message::Refused(refusal) = message {
                self.counters.streams_refused += 1;
                self.events.push(Event::Refused(number, refusal));
                self.remove(number);
                return Some(());
            }
            self.counters.streams_opened += 1;
            self.events.push(Event::Opened(number));
        }
        let taken = self.change(number, |stream| stream.take(message)).flatten();
        self.mark_ready(number);
        if taken.is_none() || self.usage.is_excessive() {
            self.reset(number);
            return None;
        }
        Some(())
    }

    /// Moves bytes between a stream and its TCP socket, as far as both allow.
    pub fn pump(
        &mut self,
        number: u64,
        socket: &mut impl Socket,
        scratch: &mut Vec<u8>,
    ) -> PumpStatus {
        let stream = self.streams.get(&number);
        let Some(stream) = stream.filter(|stream| stream.sending != SendState::Resetting) else {
            return PumpStatus::Broken;
        };
        scratch.resize(READ_AHEAD, 0);
        let (room, was_idle) = (stream.room(&self.usage), stream.unsent.is_empty());
        let moved = self.change(number, |stream| {
            stream.is_marked_ready = false;
            // Reading comes first: after a failed write, a read could no longer tell of the reset.
            (stream.fill_from(socket, &mut scratch[..room]))
                .and_then(|()| stream.drain_into(socket))
        });
        let Some(stream) = self.streams.get_mut(&number) else {
            return PumpStatus::Broken;
        };
        if was_idle && !stream.unsent.is_empty() {
            self.woken.push((number, stream.class));
        }
        let is_all_consumed = stream.sending == SendState::Finished && stream.outstanding() == 0;
        if matches!(moved, Some(Err(_))) || stream.linger_ticks.is_some() && is_all_consumed {
            self.reset(number);
            return PumpStatus::Broken;
        }
        let inbound = &stream.inbound;
        if stream.was_reset && inbound.has_all() {
            self.counters.streams_reset += 1;
            self.remove(number);
            return PumpStatus::Broken;
        }
        let unreported = inbound.consumed - inbound.reported;
        if stream.is_shut
            || unreported >= credit::update_threshold(inbound.consumed, self.usage.inbound_charge)
        {
            stream.report_credit(number, &mut self.control);
        }
        if stream.is_shut && is_all_consumed {
            self.remove(number);
            return PumpStatus::Finished;
        }
        PumpStatus::Open
    }

    /// Whether the reader has had the byte at `offset`, as when a replica has arrived.
    pub fn is_consumed(&self, number: u64, offset: u64) -> bool {
        (self.streams.get(&number)).is_some_and(|stream| offset < stream.consumed)
    }

    pub fn count(&self) -> usize {
        self.streams.len()
    }

    pub fn backlog(&self, number: u64) -> usize {
        (self.streams.get(&number)).map_or(0, |stream| stream.unsent.len().div_ceil(CHUNK))
    }

    pub fn next_chunk(&mut self, number: u64, most: usize) -> Option<Frame> {
        let low_water = Stream::read_ahead(&self.usage) / 2;
        let (offset, bytes, is_low) = self.change(number, |stream| {
            // A copy, so that one chunk in flight does not keep a whole read in memory.
            let length = most.min(stream.unsent.len());
            let bytes = Bytes::copy_from_slice(&stream.unsent.split_to(length));
            if stream.unsent.is_empty() {
                stream.unsent = BytesMut::new();
            }
            stream.sent += length as u64;
            let is_low = stream.unsent.len() <= low_water;
            (stream.sent - length as u64, bytes, is_low)
        })?;
        if is_low {
            self.mark_ready(number);
        }
        self.counters.stream_sent_bytes += bytes.len() as u64;
        (!bytes.is_empty()).then_some(Frame::Stream(number, Message::Chunk { offset, bytes }))
    }

    /// Runs four times a second.
    pub fn housekeeping(&mut self) {
        let mut abandoned = Vec::new();
        for (number, stream) in &mut self.streams {
            stream.linger_ticks = stream.linger_ticks.map(|count| count.saturating_add(1));
            abandoned.extend((stream.linger_ticks == Some(MAX_LINGER_TICKS)).then_some(*number));
            stream.report_credit(*number, &mut self.control);
            stream.inbound.shrink();
        }
        abandoned.into_iter().for_each(|number| self.reset(number));
    }

    pub fn report(&self) -> ProxyReport {
        let inbound = || self.streams.values().map(|stream| &stream.inbound);
        ProxyReport {
            streams: self.streams.len() as u64,
            buffered_bytes: self.usage.unsent as u64 + inbound().map(RecvBuffer::held).sum::<u64>(),
            reorder_bytes: inbound().map(RecvBuffer::reordered_bytes).sum(),
            ..self.counters
        }
    }
}
