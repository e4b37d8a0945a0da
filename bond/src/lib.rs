//! Bonding: one encrypted subtunnel per link between a router and a hub.
//!
//! Everything outside `io` takes the time as an argument and touches no socket, so it runs the same
//! in simulated time. Each `tick` does what is due and says when to call it next.
//!
//! 1. `router` or `hub` sets up the subtunnels, and keeps a `peer` for the other end.
//! 2. A packet waits in its flow's `queue`, in that peer's `session`.
//! 3. `schedule` picks a `member` link for it.
//! 4. `transport` sends it as a `frame` in a QUIC datagram, and `reassembly` and `reorder` restore it.
//!
//! In proxy mode, `proxy` terminates the LAN's TCP connections, whose bytes travel as `streams`.
//! `forwards` lets callers in through the hub, and `failover` chooses among several hubs.

mod bucket;
mod class;
mod drops;
mod failover;
mod forwards;
mod frame;
mod hub;
mod io;
mod keys;
mod member;
mod packet;
mod peer;
mod proxy;
mod queue;
mod reassembly;
mod reorder;
mod report;
mod router;
mod schedule;
mod session;
mod settings;
mod streams;
#[cfg(test)]
mod tests;
mod trains;
mod transport;

pub use class::Class;
pub use frame::check_datagram;
pub use hub::{HubPolicy, PeerPolicy, forward_address};
pub use io::{Device, Hub, Listeners, Router, TERMINATOR_COMMAND, make_terminator, measure};
pub use keys::{NotAKey, PrivateKey, PublicKey};
pub use report::*;
pub use schedule::Scheduler;
pub use settings::*;
pub use trains::LONGEST_MEASUREMENT;
