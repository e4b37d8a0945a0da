//! What is said on the control socket: one line of JSON in, one out. After an upgrade, the new commands
//! talk to the old agent until it is restarted.

use serde::{Deserialize, Serialize};

use crate::report::explanation::{Explanation, Question};
use crate::report::flows::Filter;
use crate::report::history::History;
use crate::report::hub::HubStatus;
use crate::report::races::RaceReport;
use crate::report::status::Status;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Status,
    #[serde(rename = "glance")]
    Overview,
    Explain(Question),
    History,
    Kill(Filter),
    Reload,
    Drain(String),
    Undrain(String),
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Status(Box<Status>),
    HubStatus(Box<HubStatus>),
    #[serde(rename = "glance")]
    Overview(Box<Overview>),
    Explanation(Box<Explanation>),
    History(Box<History>),
    Killed(u64),
    Done,
    /// A reload has worked, and these look like mistakes.
    Warnings(Vec<String>),
    Failed(String),
}

/// What `top` shows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub status: Status,
    /// The newest first.
    pub races: Vec<RaceReport>,
}
