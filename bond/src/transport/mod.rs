//! One QUIC connection per link. It carries frames in datagrams, and reports which were lost.

mod congestion;
mod endpoint;
mod inflight;
mod liveness;
mod send_queue;
mod subtunnel;
mod tls;
mod tracker;
mod udp;

pub use endpoint::{Client, Server};
pub use subtunnel::Subtunnel;
pub use tracker::{Counters, Unacked};
pub use udp::{UdpPacket, UdpSink};
