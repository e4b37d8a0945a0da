//! Flow control: how many bytes a stream may have sent that its reader has not yet read.
//!
//! The receiver reports only what has been read, and the sender derives its limit by these rules.
//! An idle stream therefore holds no credit. Each stream gets a fraction of what is left, so
//! stalled readers never use up the session's credit. The bounds are part of the protocol.

use derive_more::{Add, Sub};

/// Every stream gets this much, whatever the others hold.
pub const MIN_CREDIT: u64 = 4 << 10;
/// Any stream may have up to this much from the initial pool, which counts no more of each stream.
const INITIAL_CREDIT: u64 = 128 << 10;
const INITIAL_POOL: u64 = 32 << 20;
/// A stream may use the main pool once its reader has read more than socket buffers absorb.
const ACTIVE_READER_BYTES: u64 = 512 << 10;
pub const STREAM_CREDIT: u64 = 4 << 20;
const MAIN_POOL: u64 = 64 << 20;
const MAIN_SHARES: u64 = 8;

/// The most that all streams together hold above their minimum.
pub const SESSION_CREDIT: u64 = INITIAL_POOL + MAIN_POOL;

/// What one stream or several hold above their minimum.
#[derive(Clone, Copy, Default, Add, Sub)]
pub struct Charge {
    pub bytes: u64,
    initial_bytes: u64,
    large_streams: u64,
}

impl Charge {
    pub fn of(held: u64) -> Self {
        Self {
            bytes: held.saturating_sub(MIN_CREDIT),
            initial_bytes: held.min(INITIAL_CREDIT).saturating_sub(MIN_CREDIT),
            large_streams: (held > INITIAL_CREDIT).into(),
        }
    }
}

pub fn limit(consumed: u64, others: Charge) -> u64 {
    let initial =
        INITIAL_POOL.saturating_sub(others.initial_bytes) / (INITIAL_POOL / INITIAL_CREDIT);
    // With a fixed fraction, a few dozen paused downloads would leave next to nothing.
    let main = MAIN_POOL.saturating_sub(others.bytes) / (MAIN_SHARES + others.large_streams);
    let most = match consumed < ACTIVE_READER_BYTES {
        true => initial,
        false => initial.max(main),
    };
    most.clamp(MIN_CREDIT, STREAM_CREDIT)
}

/// How many bytes must be read before a credit frame is sent at once. This must stay below the
/// sender's limit. Housekeeping reports smaller amounts.
pub fn update_threshold(consumed: u64, all: Charge) -> u64 {
    (limit(consumed, all) / 16).clamp(MIN_CREDIT / 2, 32 << 10)
}
