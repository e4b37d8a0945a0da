//! One stream's state, and how its bytes move to and from its TCP socket.

use std::io::{self, ErrorKind};

use bytes::BytesMut;
use derive_more::{Add, Sub};

use super::credit::{self, Charge, SESSION_CREDIT};
use super::recv_buffer::RecvBuffer;
use crate::class::Class;
use crate::frame::{Frame, Message};

/// How far a stream reads ahead. The short limit applies once all streams hold `ALL_READ_AHEAD`.
pub const READ_AHEAD: usize = 64 << 10;
const SHORT_READ_AHEAD: usize = 3 << 10;
const ALL_READ_AHEAD: usize = 4 << 20;
/// More gaps than loss and links of different speed can cause.
pub const MAX_GAPS: usize = 1 << 17;

/// A socket that never blocks.
pub trait Socket: io::Read + io::Write {
    fn finish_writing(&mut self) -> io::Result<()>;
    /// The socket's error, which must be noticed even while there is no credit to read. An RST that
    /// follows the other side's FIN is `BrokenPipe`.
    fn failure(&self) -> Option<ErrorKind>;
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum SendState {
    #[default]
    Open,
    /// This state and the next last until the unsent bytes have left.
    Finishing,
    Resetting,
    Finished,
}

#[derive(Default)]
pub struct Stream {
    pub class: Class,
    /// On a router, until the hub has connected.
    pub is_opening: bool,
    pub is_marked_ready: bool,
    pub unsent: BytesMut,
    pub sent: u64,
    /// The bytes that the reader at the other end has read.
    pub consumed: u64,
    pub sending: SendState,
    pub inbound: RecvBuffer,
    /// The other end has finished cleanly, whatever has followed.
    pub is_whole: bool,
    pub is_shut: bool,
    pub has_finished: bool,
    pub was_reset: bool,
    /// Set once the application has sent its FIN and closed its socket. What it wrote still goes
    /// out. Counts the rounds of housekeeping since the other end last read any of that.
    pub linger_ticks: Option<u8>,
}

/// The buffer usage of one stream, or of all together.
#[derive(Clone, Copy, Default, Add, Sub)]
pub struct Usage {
    pub unsent: usize,
    outbound_charge: Charge,
    pub inbound_charge: Charge,
    gaps: usize,
}

impl Stream {
    pub fn outstanding(&self) -> u64 {
        self.sent + self.unsent.len() as u64 - self.consumed
    }

    pub fn usage(&self) -> Usage {
        Usage {
            unsent: self.unsent.len(),
            outbound_charge: Charge::of(self.outstanding()),
            inbound_charge: Charge::of(self.inbound.held()),
            gaps: self.inbound.gaps(),
        }
    }

    pub fn read_ahead(all: &Usage) -> usize {
        match all.unsent < ALL_READ_AHEAD {
            true => READ_AHEAD,
            false => SHORT_READ_AHEAD,
        }
    }

    /// How many bytes it may read from its socket. `all` includes its own usage.
    pub fn room(&self, all: &Usage) -> usize {
        if self.sending != SendState::Open || self.was_reset {
            return 0;
        }
        let others = all.outbound_charge - Charge::of(self.outstanding());
        let credit = credit::limit(self.consumed, others).saturating_sub(self.outstanding());
        (Self::read_ahead(all).saturating_sub(self.unsent.len())).min(credit as usize)
    }

    pub fn take(&mut self, message: Message) -> Option<()> {
        match message {
            Message::Chunk { offset, bytes } => self.inbound.insert(offset, &bytes)?,
            Message::Finish(length) => {
                self.inbound.set_length(length)?;
                self.is_whole = true;
            }
            Message::Reset { length, is_whole } => {
                self.is_whole |= is_whole;
                self.inbound.set_length(length)?;
                (self.unsent, self.was_reset) = (BytesMut::new(), true);
            }
            Message::Credit(consumed) if consumed <= self.sent => {
                self.consumed = self.consumed.max(consumed);
                self.linger_ticks = self.linger_ticks.and(Some(0));
            }
            Message::Opened => {}
            _ => return None,
        }
        Some(())
    }

    pub fn report_credit(&mut self, number: u64, control: &mut Vec<Frame>) {
        if self.inbound.consumed > self.inbound.reported {
            self.inbound.reported = self.inbound.consumed;
            let credit = Message::Credit(self.inbound.consumed);
            control.push(Frame::Stream(number, credit));
        }
    }

    pub fn drain_into(&mut self, socket: &mut impl Socket) -> io::Result<()> {
        let outcome = match socket.failure() {
            _ if self.linger_ticks.is_some() => return Ok(()),
            Some(kind) => Err(kind.into()),
            None => self.write_to(socket),
        };
        if !(outcome.as_ref()).is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return outcome;
        }
        self.linger_ticks = Some(0);
        Ok(())
    }

    fn write_to(&mut self, socket: &mut impl Socket) -> io::Result<()> {
        while !self.inbound.readable().is_empty()
            && let Some(written @ 1..) = attempt(socket.write(self.inbound.readable()))?
        {
            self.inbound.consume(written);
        }
        let is_at_end = self.inbound.length == Some(self.inbound.consumed);
        if is_at_end && self.is_whole && !std::mem::replace(&mut self.is_shut, true) {
            socket.finish_writing()?;
        }
        Ok(())
    }

    pub fn fill_from(&mut self, socket: &mut impl Socket, mut room: &mut [u8]) -> io::Result<()> {
        while !room.is_empty()
            && let Some(read) = attempt(socket.read(room))?
        {
            if read == 0 {
                // Once its error has been taken, a reset socket reads as EOF.
                if let None | Some(ErrorKind::BrokenPipe) = socket.failure() {
                    self.sending = SendState::Finishing;
                }
                break;
            }
            self.unsent.extend_from_slice(&room[..read]);
            room = &mut room[read..];
        }
        Ok(())
    }
}

impl Usage {
    /// The margin is for streams that the sender has reset and we have not yet.
    pub fn is_excessive(&self) -> bool {
        self.inbound_charge.bytes > SESSION_CREDIT / 4 * 5 || self.gaps > MAX_GAPS
    }
}

/// `None` if it would block.
fn attempt(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
