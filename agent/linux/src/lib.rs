//! The kernel's interfaces, as synrace uses them. Nothing here knows of races or of the configuration.

mod attributes;
mod cake;
pub mod clock;
pub mod conntrack;
pub mod counters;
pub mod cure;
mod default_routes;
pub mod driver;
pub mod files;
pub mod netlink;
pub mod network;
mod next_hops;
pub mod nftables;
pub mod packet_socket;
mod route_filter;
pub mod route_lookup;
pub mod ruleset;
pub mod sysctls;
pub mod tc_filters;
pub mod tun;
pub mod tunnels;
pub mod watch;
mod xdp_features;
