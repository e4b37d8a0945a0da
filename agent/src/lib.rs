//! The `synrace` program. ARCHITECTURE.md is its map.

mod bond_links;
mod check;
mod cli;
mod config;
mod control;
mod datapath;
mod exemptions;
mod flows;
mod folders;
mod hub;
mod install;
mod log;
mod manuals;
mod measure;
mod preflight;
mod quota_file;
mod race;
mod report;
mod serve;
mod state_file;
mod top;

pub use cli::main;
