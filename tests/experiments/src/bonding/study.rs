//! What a study consists of.

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use synrace_testbed::{Carrier, Line, Testbed, quantile};

const QUANTILES: u32 = 50;

pub struct Study {
    pub name: &'static str,
    pub title: &'static str,
    pub contenders: &'static [Carrier],
    pub cases: &'static [Case],
    /// The columns of each case's table.
    pub figures: &'static [Figure],
    pub plots: &'static [Plot],
    pub takes_traces: bool,
}

pub struct Case {
    pub name: &'static str,
    pub lines: &'static [Line],
    /// What one lab costs, as the Mbit/s of plain traffic that would cost as much.
    pub load: u32,
    pub script: Script,
}

pub type Script = fn(&Testbed, &Job, &mut Recorder);

/// Names one run of a study.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub study: String,
    pub case: usize,
    pub contender: Carrier,
    pub seed: u64,
    pub traces: Vec<PathBuf>,
}

/// Takes down one run's numbers.
#[derive(Default)]
pub struct Recorder {
    /// By the keys of their figures.
    pub values: Vec<(&'static str, f64)>,
}

impl Recorder {
    pub fn record(&mut self, figure: &Figure, value: f64) {
        self.values.push((figure.key, value));
    }

    pub fn record_all(&mut self, distribution: &Distribution, values: &[f64]) {
        let shares = (0..QUANTILES).map(|rank| (f64::from(rank) + 0.5) / f64::from(QUANTILES));
        (self.values).extend(shares.map(|share| (distribution.key, quantile(values, share))));
    }
}

/// One number for each run.
pub struct Figure {
    /// In the CSV file.
    pub key: &'static str,
    pub name: &'static str,
    pub decimals: usize,
}

pub const fn figure(key: &'static str, name: &'static str, decimals: usize) -> Figure {
    Figure {
        key,
        name,
        decimals,
    }
}

pub const ON_FIRST_LINK: Figure = figure("wan1_percent", "On wan1, %", 0);
pub const RESENT: Figure = figure("resent_percent", "Sent again, %", 1);

/// Many numbers for each run, of which evenly spaced quantiles are kept.
pub struct Distribution {
    pub key: &'static str,
    pub name: &'static str,
    /// Of a logarithmic axis. Values beyond it are drawn at its ends.
    pub range: Range<f64>,
}

/// For each case a bar chart, and perhaps a distribution beside it.
pub struct Plot {
    pub name: &'static str,
    pub title: &'static str,
    pub bars: Figure,
    pub distribution: Option<Distribution>,
}

impl Plot {
    pub const fn of(name: &'static str, title: &'static str, bars: Figure) -> Plot {
        Plot {
            name,
            title,
            bars,
            distribution: None,
        }
    }

    pub const fn with(self, distribution: Distribution) -> Plot {
        Plot {
            distribution: Some(distribution),
            ..self
        }
    }
}
