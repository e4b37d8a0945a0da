//! A router bonded to a real hub.

mod backups;
pub mod forwards;
mod hub;
mod hub_check;
mod injector;
mod limits;
mod links;
mod measure;
mod proxy;
mod restarts;
mod shares;
pub mod sites;
mod steering;
mod stranger;
mod strangers;
mod traffic;
