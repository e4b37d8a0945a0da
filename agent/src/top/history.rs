//! What `top` has seen of the agent so far.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use anyhow::Result;

use crate::report::hosts::Hosts;
use crate::report::status::LinkStatus;
use crate::serve::protocol::Overview;

/// One a second: the last minute.
const SAMPLES: usize = 60;

#[derive(Default)]
pub struct History {
    /// The last answer and its time. It stays on the screen while the agent is away.
    pub latest: Option<(Instant, Box<Overview>)>,
    pub failure: Option<String>,
    pub hosts: Hosts,
    /// By link, oldest first.
    samples: BTreeMap<String, VecDeque<Sample>>,
}

#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub srtt_seconds: Option<f64>,
    /// Download and upload, since the sample before.
    pub bits_per_second: Option<[f64; 2]>,
    new_wins: u64,
}

impl Sample {
    fn of(link: &LinkStatus, before: Option<(&LinkStatus, f64)>) -> Self {
        // A new agent counts bytes from 0, which gives no rate.
        let rates = |(before, seconds): (&LinkStatus, f64)| {
            let down = link.download_bytes.checked_sub(before.download_bytes)?;
            let up = link.upload_bytes.checked_sub(before.upload_bytes)?;
            Some([down, up].map(|bytes| bytes as f64 * 8.0 / seconds))
        };
        Self {
            srtt_seconds: link.srtt_seconds.filter(|_| link.up),
            bits_per_second: before.and_then(rates),
            new_wins: before.map_or(0, |(before, _)| link.wins.saturating_sub(before.wins)),
        }
    }
}

impl History {
    pub fn record(&mut self, now: Instant, answer: Result<Box<Overview>>) {
        let was_away = self.failure.take().is_some();
        match answer {
            Ok(overview) => {
                let before = self.latest.take().filter(|_| !was_away);
                let mut old = std::mem::take(&mut self.samples);
                for link in &overview.status.links {
                    let name = &link.port.interface;
                    let before = before.as_ref().and_then(|(then, before)| {
                        let same = (before.status.links.iter()).find(|l| l.port.interface == *name);
                        Some((same?, (now - *then).as_secs_f64()))
                    });
                    let mut samples = old.remove(name).unwrap_or_default();
                    append(&mut samples, Sample::of(link, before));
                    self.samples.insert(name.clone(), samples);
                }
                self.latest = Some((now, overview));
            }
            Err(error) => {
                self.failure = Some(error.to_string());
                (self.samples.values_mut()).for_each(|samples| append(samples, Sample::default()));
            }
        }
    }

    pub fn samples(&self, link: &str) -> impl DoubleEndedIterator<Item = &Sample> {
        self.samples.get(link).into_iter().flatten()
    }

    /// Of the last minute's races.
    pub fn share_of_wins(&self, link: &str) -> Option<f64> {
        let all: u64 = self.samples.values().flatten().map(|s| s.new_wins).sum();
        let own: u64 = self.samples(link).map(|sample| sample.new_wins).sum();
        (all > 0).then(|| own as f64 / all as f64)
    }
}

fn append(samples: &mut VecDeque<Sample>, sample: Sample) {
    if samples.len() == SAMPLES {
        samples.pop_front();
    }
    samples.push_back(sample);
}
