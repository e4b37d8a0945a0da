//! The frames that concern one stream. Each starts with the stream's number.

use std::net::SocketAddr;

use bytes::{Buf, BufMut, Bytes};

use super::fields::{HEADER, Malformed, U48, get_endpoint, get_variant, put_endpoint};
use crate::class::Class;

pub const CHUNK_OVERHEAD: usize = HEADER + 2 * U48;

pub const OPEN: u8 = 16;
const OPENED: u8 = 17;
const REFUSED: u8 = 18;
const CHUNK: u8 = 19;
const FINISH: u8 = 20;
const RESET: u8 = 21;
pub const CREDIT: u8 = 22;

/// A variant's position is its code in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub enum Refusal {
    Refused,
    Unreachable,
    TimedOut,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Open {
        destination: SocketAddr,
        class: Class,
    },
    Opened,
    Refused(Refusal),
    Chunk {
        offset: u64,
        bytes: Bytes,
    },
    /// This direction ends after this many bytes, like a FIN.
    Finish(u64),
    /// Aborts both directions. This one ends after `length` bytes.
    Reset {
        length: u64,
        /// A `Finish` came first, so the reader is to see a clean end before the reset.
        is_whole: bool,
    },
    /// Flow control: the total bytes that the receiver's application has read.
    Credit(u64),
}

impl Message {
    /// Returns the kind.
    pub(super) fn encode(&self, out: &mut Vec<u8>) -> u8 {
        let mut count = |kind, count: &u64| {
            out.put_uint(*count, U48);
            kind
        };
        match self {
            Self::Finish(length) => count(FINISH, length),
            Self::Credit(consumed) => count(CREDIT, consumed),
            Self::Opened => OPENED,
            Self::Reset { length, is_whole } => {
                out.put_uint(*length, U48);
                out.put_u8((*is_whole).into());
                RESET
            }
            Self::Open { destination, class } => {
                put_endpoint(out, *destination);
                out.put_u8(class.index() as u8);
                OPEN
            }
            Self::Refused(refusal) => {
                out.put_u8(*refusal as u8);
                REFUSED
            }
            Self::Chunk { offset, bytes } => {
                out.put_uint(*offset, U48);
                out.put_slice(bytes);
                CHUNK
            }
        }
    }

    pub(super) fn decode(kind: u8, body: &mut Bytes) -> Result<Self, Malformed> {
        Ok(match kind {
            OPEN => Self::Open {
                destination: get_endpoint(body)?,
                class: Class::from_bits(body.try_get_u8()?),
            },
            OPENED => Self::Opened,
            // A later release may know more reasons.
            REFUSED => Self::Refused(get_variant(body).unwrap_or(Refusal::Refused)),
            CHUNK => {
                let (offset, bytes) = (body.try_get_uint(U48)?, std::mem::take(body));
                if (offset + bytes.len() as u64) >> (8 * U48) != 0 {
                    return Err(Malformed);
                }
                Self::Chunk { offset, bytes }
            }
            FINISH => Self::Finish(body.try_get_uint(U48)?),
            RESET => Self::Reset {
                length: body.try_get_uint(U48)?,
                is_whole: body.try_get_u8()? != 0,
            },
            _ => Self::Credit(body.try_get_uint(U48)?),
        })
    }
}
