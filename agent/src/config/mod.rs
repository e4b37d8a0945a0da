//! Reads the configuration's files, and lays the flags over them. The model is in `synrace-core`.

pub mod bond;
mod file;
pub mod hub;
pub mod key_file;
mod router;
pub mod sandbox;
pub mod web;

pub use router::Options;
