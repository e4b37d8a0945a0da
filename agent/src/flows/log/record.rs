//! What the log says of a flow. The field names are public.

use std::sync::atomic::AtomicU64;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Serialize, Serializer};

use crate::report::flows::Row;

#[derive(Serialize)]
pub struct Record {
    #[serde(serialize_with = "in_milliseconds")]
    pub start: DateTime<Utc>,
    #[serde(serialize_with = "in_milliseconds")]
    pub end: DateTime<Utc>,
    #[serde(flatten)]
    pub row: Row,
    #[serde(skip)]
    pub protocol_number: u8,
    #[serde(skip)]
    pub ifindex: u32,
}

impl Record {
    pub fn is_last(&self) -> bool {
        self.row.state == "closed"
    }
}

fn in_milliseconds<S: Serializer>(time: &DateTime<Utc>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&time.to_rfc3339_opts(SecondsFormat::Millis, true))
}

#[derive(Default)]
pub struct Tally {
    pub records: AtomicU64,
    pub lost_by_file: AtomicU64,
    pub lost_by_ipfix: AtomicU64,
}
