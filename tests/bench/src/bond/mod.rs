//! The bond's rows.

mod bulk;
pub mod proxy;
pub mod speed;
pub mod streams;
pub mod tunnel;
pub mod video;
