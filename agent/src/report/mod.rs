//! What the commands print, and the metrics.

pub mod bond;
pub mod exemption;
pub mod explanation;
pub mod flows;
pub mod history;
pub mod hosts;
pub mod hub;
pub mod link_choice;
pub mod metrics;
pub mod races;
pub mod status;
pub mod text;
