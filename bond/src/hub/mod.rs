//! The hub's end. The `gate` admits subtunnels from pinned routers, and passes each packet to the `shard` that has
//! its peer. Each of those can have a thread of its own.

pub mod acceptor;
mod gate;
mod limits;
pub mod nat;
mod policy;
mod rate_limit;
mod shard;

pub use gate::Gate;
pub use nat::forward_address;
pub use policy::{HubPolicy, PeerPolicy};
pub use shard::{Errand, Shard};
