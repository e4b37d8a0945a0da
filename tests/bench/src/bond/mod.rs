//! The bond's rows.

mod bulk;
pub mod busy;
pub mod crowd;
mod echo;
pub mod proxy;
pub mod speed;
pub mod streams;
pub mod stripe;
pub mod tunnel;
pub mod video;
