//! The package on a whole Debian system in QEMU, which stands in for the lab's router or hub.
//! `cargo xtask vm --deployed` and `--arm64` run these.

mod arm64;
mod bond;
mod boot;
mod firewalls;
mod guest;
mod networkd;
mod site;
mod upgrade;
