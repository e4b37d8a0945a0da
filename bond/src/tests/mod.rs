//! The protocol in seeded, simulated time: real QUIC and TLS over simulated links.

mod admission;
mod applications;
mod boost;
mod bufferbloat;
mod failures;
mod fuzz;
mod limits;
mod network;
mod packets;
mod schedulers;
pub mod simulation;
mod streams;
