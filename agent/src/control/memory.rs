//! Keeps what `adaptive` has learned in a file, for the next agent. Losing it costs only a few slow flows.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use synrace_core::learning::Memory;

use crate::race::RaceThread;
use crate::state_file;

/// The pause doubles, so that an early crash loses little and a router's flash is spared.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Contents {
    saved_at: SystemTime,
    adaptive: Memory,
}

pub struct MemoryFile {
    path: PathBuf,
    pause: Duration,
    pub due: Instant,
}

impl MemoryFile {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            pause: FIRST_PAUSE,
            due: Instant::now() + FIRST_PAUSE,
        }
    }

    pub fn restore(&self, race: &RaceThread) -> Result<()> {
        let cannot = || {
            format!(
                "cannot read {}, so adaptive learns afresh",
                self.path.display()
            )
        };
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            read => read.with_context(cannot)?,
        };
        let contents: Contents = serde_json::from_slice(&bytes).with_context(cannot)?;
        // A router without a battery boots in the past.
        let age = contents.saved_at.elapsed().unwrap_or_default();
        race.restore(contents.adaptive, age)
    }

    pub fn save(&mut self, race: &RaceThread) -> Result<()> {
        self.due = Instant::now() + self.pause;
        let adaptive = race.memory()?;
        if adaptive.is_empty() {
            return Ok(());
        }
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        let saved_at = SystemTime::now();
        state_file::replace(
            &self.path,
            &serde_json::to_vec(&Contents { saved_at, adaptive })?,
        )
        .with_context(|| {
            format!(
                "cannot save what adaptive has learned in {}",
                self.path.display()
            )
        })
    }
}
