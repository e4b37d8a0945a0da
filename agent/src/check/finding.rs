//! One thing that `check` has to say.

use std::fmt;

use crate::report::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// `run` would fail, or the LAN would be offline.
    Error,
    /// Something will not do what its author meant.
    Warning,
    Note,
    Ok,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub severity: Severity,
    /// The problem, then its cure.
    pub text: String,
    /// Lines for the configuration file that belong to the cure.
    pub snippet: Vec<String>,
}

impl Severity {
    pub fn says(self, text: impl Into<String>) -> Finding {
        Finding {
            severity: self,
            text: text.into(),
            snippet: Vec::new(),
        }
    }
}

impl Finding {
    pub fn with(self, snippet: Vec<String>) -> Self {
        Self { snippet, ..self }
    }

    pub fn on_one_line(&self) -> String {
        let line = format!("{} {}", self.text, self.snippet.join(" "));
        printable(line.trim_end())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let label = format!("{}:", self.severity);
        writeln!(f, "{label:9}{}", printable(&self.text))?;
        (self.snippet.iter()).try_for_each(|line| writeln!(f, "{:11}{}", "", printable(line)))
    }
}

pub fn failure(error: &anyhow::Error) -> Finding {
    Severity::Error.says(format!("{error:#}"))
}
