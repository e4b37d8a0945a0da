//! Logs the faults that a daemon carries on after.

use std::time::Instant;

use anyhow::Result;
use synrace_core::log_limit::LogLimit;
use tracing::warn;

use crate::report::text::printable;

#[derive(Default)]
pub struct Faults(LogLimit);

impl Faults {
    pub fn warn(&mut self, outcome: Result<()>) {
        if let Some(text) = self.admit(outcome) {
            warn!("{text}");
        }
    }

    /// The line to log, unless there is no fault or it was logged lately.
    pub fn admit(&mut self, outcome: Result<()>) -> Option<String> {
        let text = printable(&format!("{:#}", outcome.err()?));
        self.0.admits(Instant::now(), &text).then_some(text)
    }
}
