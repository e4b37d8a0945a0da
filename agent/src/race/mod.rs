//! The race thread. It reads the datapath's events, replays held frames, sends resets and probes,
//! judges the links, and beats the heartbeat.
//!
//! It never blocks, so it uses no netlink, no file and not even the log. What needs those goes to the
//! control thread as a `Notice`.

mod handle;
mod heartbeat;
mod maps;
mod messages;
mod notices;
mod sender;
mod worker;

pub use handle::{Commands, RaceThread};
pub use messages::{Command, Notice, Report};
