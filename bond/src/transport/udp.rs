//! How UDP packets enter and leave the protocol code, which has no sockets of its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use noq_proto::{DatagramEvent, EcnCodepoint, Endpoint, FourTuple, Transmit};

/// Where UDP packets go: to real sockets, or to a simulated network.
pub trait UdpSink {
    fn send(&mut self, socket: usize, transmit: &Transmit, packet: &[u8]);
    /// Until this is called, packets may be held back to leave as one GSO batch.
    fn flush(&mut self) {}
}

/// A hub's connections are on several threads, and all have one endpoint.
#[derive(Clone)]
pub struct SharedEndpoint(Arc<Mutex<Endpoint>>);

impl SharedEndpoint {
    pub fn new(endpoint: Endpoint) -> Self {
        Self(Arc::new(Mutex::new(endpoint)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Endpoint> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A UDP packet that has come in.
pub struct UdpPacket {
    pub path: FourTuple,
    pub ecn: Option<EcnCodepoint>,
    pub bytes: BytesMut,
    /// The kernel's receive timestamp. It is set only during a measurement.
    pub timestamp: Option<Duration>,
}

impl UdpPacket {
    pub fn feed(
        self,
        now: Instant,
        endpoint: &SharedEndpoint,
        response: &mut Vec<u8>,
    ) -> Option<DatagramEvent> {
        endpoint
            .lock()
            .handle(now, self.path, self.ecn, self.bytes, response)
    }
}
