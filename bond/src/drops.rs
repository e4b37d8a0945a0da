//! The reasons for which a packet or a frame is dropped, and their counters.

use std::collections::BTreeMap;

use strum::{EnumCount, VariantNames};

/// In snake case, the names are the metrics' labels.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    QueueFull,
    /// CoDel dropped it, because its flow keeps a standing queue.
    QueueDelay,
    /// It was queued for more than a second.
    Stale,
    SessionEnded,
    Duplicate,
    Incomplete,
    MalformedPacket,
    MalformedFrame,
    UnexpectedFrame,
    ForbiddenDestination,
    NoSuchHost,
    NoSuchConnection,
    HandshakeLimit,
    HandshakeFailed,
    /// A TCP segment that belongs to no stream. It is answered with a reset.
    NoSuchStream,
    /// Its SYN is held until the hub has connected.
    StreamOpening,
    DeviceError,
    SocketError,
    NotForwarded,
    FlowLimit,
    RateLimit,
    /// Its peer already had too many packets waiting for a thread of the hub.
    PeerBacklog,
}

#[derive(Clone, Default)]
pub struct Drops([u64; Reason::COUNT]);

impl Drops {
    pub fn count(&mut self, reason: Reason) {
        self.add(reason, 1);
    }

    pub fn add(&mut self, reason: Reason, packets: usize) {
        self.0[reason as usize] += packets as u64;
    }

    pub fn by_name(&self) -> BTreeMap<String, u64> {
        let names = Reason::VARIANTS.iter().map(|name| (*name).to_owned());
        names.zip(self.0).collect()
    }
}
