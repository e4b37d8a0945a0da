//! What ordinary routers have and clean namespaces lack: firewalls, odd networks, and other daemons.

mod deploy;
mod network;
mod policy;
mod ruleset;
mod start;
mod wire;
