//! The last day of each link, for the status page. It is kept in memory only.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::status::{LinkStatus, Status};

/// In seconds.
pub const HOUR_STEP: i64 = 10;
const DAY_STEP: i64 = 300;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const MOST_CHANGES: usize = 500;

/// All times are seconds since 1970, and all lists have the oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    now: i64,
    hour: VecDeque<Sample>,
    day: VecDeque<Sample>,
    changes: VecDeque<Change>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sample {
    at: i64,
    links: BTreeMap<String, Reading>,
}

/// As in `status`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reading {
    download_bytes: u64,
    upload_bytes: u64,
    wins: u64,
    srtt_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Change {
    at: i64,
    link: String,
    condition: String,
    reasons: Vec<String>,
}

impl History {
    pub fn record(&mut self, now: i64, status: &Status) {
        let reading = |link: &LinkStatus| Reading {
            download_bytes: link.download_bytes,
            upload_bytes: link.upload_bytes,
            wins: link.wins,
            srtt_seconds: link.srtt_seconds.filter(|_| link.up),
        };
        self.now = now;
        for (samples, step, span) in [
            (&mut self.hour, HOUR_STEP, HOUR),
            (&mut self.day, DAY_STEP, DAY),
        ] {
            // The clock may have been set back.
            samples.retain(|sample| (now - span..=now).contains(&sample.at));
            if samples.back().is_none_or(|last| now - last.at >= step) {
                let links = status
                    .links
                    .iter()
                    .map(|link| (link.port.interface.clone(), reading(link)));
                samples.push_back(Sample {
                    at: now,
                    links: links.collect(),
                });
            }
        }
        for link in &status.links {
            let (name, condition, reasons) =
                (&link.port.interface, link.condition(), link.troubles());
            let latest = self.changes.iter().rfind(|change| change.link == *name);
            if latest.is_none_or(|latest| {
                (latest.condition.as_str(), &latest.reasons) != (condition, &reasons)
            }) {
                self.changes.push_back(Change {
                    at: now,
                    link: name.clone(),
                    condition: condition.into(),
                    reasons,
                });
            }
        }
        self.changes
            .drain(..self.changes.len().saturating_sub(MOST_CHANGES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::status::tests::status;

    #[test]
    fn it_keeps_an_hour_and_a_day_of_samples_and_only_the_changes() {
        let (mut history, mut status) = (History::default(), status(2));
        for now in (0..2 * DAY).step_by(5) {
            status.links[0].draining = (1000..2000).contains(&now);
            history.record(now, &status);
        }
        assert_eq!((history.hour.len(), history.day.len()), (360, 288));
        let changes: Vec<_> = history
            .changes
            .iter()
            .map(|one| (one.at, &*one.condition))
            .collect();
        assert_eq!(
            changes,
            [(0, "up"), (0, "up"), (1000, "draining"), (2000, "up")]
        );
    }
}
