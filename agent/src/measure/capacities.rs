//! What `measure` has found. The field names are public.

use std::fmt;

use serde::Serialize;
use synrace_bond::{Estimate, Measurement};

use crate::report::text::{bit_rate, printable};

pub const DIRECTIONS: [&str; 2] = ["download", "upload"];

#[derive(Serialize)]
pub struct Capacities {
    pub seconds: u32,
    links: Vec<LinkCapacity>,
}

#[derive(Serialize)]
struct LinkCapacity {
    interface: String,
    download: Capacity,
    upload: Capacity,
    /// Why the figures are missing, or cover only a part of the time.
    problem: Option<String>,
}

/// The 10th, 50th and 90th percentiles, since a single train can be far off.
#[derive(Serialize)]
pub struct Capacity {
    low_bits_per_second: Option<f64>,
    median_bits_per_second: Option<f64>,
    high_bits_per_second: Option<f64>,
    pub estimates: Vec<Estimate>,
}

impl Capacity {
    fn of(estimates: Vec<Estimate>) -> Self {
        let mut rates: Vec<_> = estimates.iter().map(|one| one.bits_per_second).collect();
        rates.sort_by(f64::total_cmp);
        let percentile = |percent: usize| rates.get(rates.len() * percent / 100).copied();
        Self {
            low_bits_per_second: percentile(10),
            median_bits_per_second: percentile(50),
            high_bits_per_second: percentile(90),
            estimates,
        }
    }
}

impl Capacities {
    pub fn of(seconds: u32, measured: Vec<Measurement>) -> Self {
        let links = measured.into_iter().map(|measurement| LinkCapacity {
            problem: measurement.problem.or_else(|| {
                (measurement.download.is_empty() || measurement.upload.is_empty())
                    .then(|| "no train could be timed".into())
            }),
            interface: measurement.link,
            download: Capacity::of(measurement.download),
            upload: Capacity::of(measurement.upload),
        });
        let links = links.collect();
        Self { seconds, links }
    }

    pub fn first_problem(&self) -> Option<(&str, &str)> {
        (self.links.iter())
            .find_map(|link| Some((link.interface.as_str(), link.problem.as_deref()?)))
    }

    /// By link and direction.
    pub fn rows(&self) -> impl Iterator<Item = (&str, &str, &Capacity)> {
        self.links.iter().flat_map(|link| {
            (DIRECTIONS.into_iter().zip([&link.download, &link.upload]))
                .map(|(direction, capacity)| (link.interface.as_str(), direction, capacity))
        })
    }
}

impl fmt::Display for Capacities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |[link, direction, median, low, high, trains]: [&str; 6]| {
            writeln!(
                f,
                "{link:<15} {direction:<9} {median:>13} {low:>13} {high:>13} {trains:>7}"
            )
        };
        row(["LINK", "DIRECTION", "MEDIAN", "10%", "90%", "TRAINS"])?;
        let rate = |bits: Option<f64>| bits.map_or("-".into(), bit_rate);
        for (link, direction, capacity) in self.rows() {
            row([
                &printable(link),
                direction,
                &rate(capacity.median_bits_per_second),
                &rate(capacity.low_bits_per_second),
                &rate(capacity.high_bits_per_second),
                &capacity.estimates.len().to_string(),
            ])?;
        }
        Ok(())
    }
}
