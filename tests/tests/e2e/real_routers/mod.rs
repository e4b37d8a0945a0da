//! What ordinary routers have and clean namespaces lack: firewalls, odd networks, and other daemons.

mod network;
mod policy;
mod ruleset;
mod start;
mod wire;
