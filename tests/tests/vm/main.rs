//! The release binary on other kernels, and on kinds of link that need their modules.
//! `cargo xtask vm` runs these in its guests.

mod bond;
mod cake;
mod linux_6_1;
mod linux_6_12;
mod netfilter;
mod pppoe;
mod restarts;
#[path = "../e2e/real_routers/policy/reverse_path.rs"]
mod reverse_path;
#[path = "../e2e/snapshot.rs"]
mod snapshot;
mod stacked_links;
mod support;
mod vlans;
mod wireguard;
