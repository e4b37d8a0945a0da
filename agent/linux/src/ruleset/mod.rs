//! Reads the nftables ruleset, reduced to what bears on interfaces and on flows. iptables-nft keeps its rules
//! there too.

mod changes;
mod decode;
mod effects;
mod established;
mod from_bytes;
mod legacy;
mod model;
mod read;
mod sets;
mod steps;

pub use changes::outdates;
pub use established::{Demand, Flows, Passages};
pub use from_bytes::from_bytes;
pub use legacy::legacy_tables;
pub use model::*;
pub use read::{Demands, demands, read};
