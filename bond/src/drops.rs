//! The reasons for which a packet or a frame is dropped, and their counters.

use std::collections::BTreeMap;

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Reason { $($(#[$doc])* $variant,)* }

        const NAMES: &[&str] = &[$($name,)*];
    };
}

reasons! {
    QueueFull = "queue_full",
    /// CoDel dropped it, because its flow keeps a standing queue.
    QueueDelay = "queue_delay",
    /// It was queued for more than a second.
    Stale = "stale",
    SessionEnded = "session_ended",
    Duplicate = "duplicate",
    Incomplete = "incomplete",
    MalformedPacket = "malformed_packet",
    MalformedFrame = "malformed_frame",
    UnexpectedFrame = "unexpected_frame",
    ForbiddenDestination = "forbidden_destination",
    NoSuchHost = "no_such_host",
    NoSuchConnection = "no_such_connection",
    HandshakeLimit = "handshake_limit",
    HandshakeFailed = "handshake_failed",
    /// A TCP segment that belongs to no stream. It is answered with a reset.
    NoSuchStream = "no_such_stream",
    /// Its SYN is held until the hub has connected.
    StreamOpening = "stream_opening",
    DeviceError = "device_error",
    SocketError = "socket_error",
}

#[derive(Clone, Default)]
pub struct Drops([u64; NAMES.len()]);

impl Drops {
    pub fn count(&mut self, reason: Reason) {
        self.add(reason, 1);
    }

    pub fn add(&mut self, reason: Reason, packets: usize) {
        self.0[reason as usize] += packets as u64;
    }

    pub fn by_name(&self) -> BTreeMap<String, u64> {
        (NAMES.iter().map(|name| (*name).to_owned()))
            .zip(self.0)
            .collect()
    }
}
