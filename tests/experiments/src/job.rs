//! Names one run of a scenario.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::contender::Contender;

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub scenario: String,
    pub contender: Contender,
    pub seed: u64,
    pub traces: Vec<PathBuf>,
}
