//! Reads the flows out of the datapath: for `flows` and `hosts`, and for the log.

pub mod hosts;
pub mod log;
mod table;

pub use table::FlowTable;
