//! Lets replies on every link pass the firewall's strict reverse-path checks. Such a check looks up
//! the route to a packet's source, and wants it to lead out where the packet came in.
//!
//! - A lookup that takes the mark, as firewalld's does, is led to a table for the packet's link.
//! - An IPv4 lookup passes for any next hop of its route, so it gets a route with all the links.
//! - ip6tables names the link in its lookup, and so is treated like a socket bound to it.
//!
//! An IPv6 `fib` lookup without the mark has nothing that tells the links apart, and cannot be helped.

mod checks;
mod marks;
pub mod tables;

pub use checks::{Check, Checks, Spread, lookup_at, passes_on_links, strict_checks};
pub use marks::chains;

/// A table of its own, so that a kernel without `fib` for `inet` still gets our NAT chain.
pub const NAME: &str = "synrace_reverse_path";
