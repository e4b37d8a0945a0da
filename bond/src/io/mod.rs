//! Runs the protocol on real sockets and devices, in threads of its own.

mod client;
mod connector;
mod device;
mod hub;
mod measure;
mod namespace;
mod relay;
mod router;
mod shard;
mod terminator;
mod udp;
mod upstream;
mod worker;

pub use device::Device;
pub use hub::Hub;
pub use measure::measure;
pub use namespace::{TERMINATOR_COMMAND, make_terminator};
pub use router::{Listeners, Router};
