//! The configuration's model, and every decision of the agent. Nothing here touches a socket, a map
//! or a clock: each part takes the time and an input, and returns what to do.

// For the race thread.
pub mod grades;
pub mod health;
pub mod helpers;
pub mod learning;
pub mod monitor;
pub mod race;
pub mod trust;

// For the control thread.
pub mod expiry;
pub mod fast_path;
pub mod lease;
pub mod quota;
pub mod routes;
pub mod rules;
pub mod site;
pub mod sources;
pub mod sweep;
pub mod tables;

// For both.
pub mod aliases;
pub mod config;
pub mod links;
pub mod log_limit;
pub mod names;
pub mod packets;
pub mod rtt;
pub mod selection;
pub mod selectors;
pub mod snapshot;
