//! A study's results, and their CSV file, which has a row for each number.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use synrace_testbed::{Carrier, MachineLoad, quantile};

use super::Job;
use super::study::{Case, Distribution, Figure};
use crate::figures::Spread;
use crate::results;

const QUANTILES: u32 = 50;
const CPU: &str = "cpu_percent";
const LATE_FRAMES: &str = "late_frames_percent";

#[derive(Serialize, Deserialize)]
pub struct Reading {
    pub case: String,
    pub contender: Carrier,
    pub seed: u64,
    /// The names of the recorded traces, if any were given.
    pub traces: String,
    pub figure: String,
    pub value: f64,
}

impl Reading {
    fn run(&self) -> (&str, Carrier, u64) {
        (&self.case, self.contender, self.seed)
    }
}

/// Takes down one run's numbers.
pub struct Sheet<'a> {
    job: &'a Job,
    case: &'a Case,
    values: Vec<(&'static str, f64)>,
}

impl<'a> Sheet<'a> {
    pub fn new(job: &'a Job, case: &'a Case) -> Sheet<'a> {
        Sheet {
            job,
            case,
            values: Vec::new(),
        }
    }

    pub fn note(&mut self, figure: &Figure, value: f64) {
        self.values.push((figure.key, value));
    }

    pub fn note_all(&mut self, distribution: &Distribution, values: &[f64]) {
        let shares = (0..QUANTILES).map(|rank| (f64::from(rank) + 0.5) / f64::from(QUANTILES));
        (self.values).extend(shares.map(|share| (distribution.key, quantile(values, share))));
    }

    /// A figure that the run could not give is left out.
    pub fn finish(mut self, strain: MachineLoad, traces: Option<String>) -> Vec<Reading> {
        self.values.extend([
            (CPU, strain.cpu_percent),
            (LATE_FRAMES, strain.late_frames_percent),
        ]);
        let reading = |(figure, value): (&str, f64)| Reading {
            case: self.case.name.into(),
            contender: self.job.contender,
            seed: self.job.seed,
            traces: traces.clone().unwrap_or_default(),
            figure: figure.into(),
            value: (value * 1e4).round() / 1e4,
        };
        let given = self
            .values
            .into_iter()
            .filter(|(_, value)| value.is_finite());
        given.map(reading).collect()
    }
}

/// The worst among `readings`.
pub fn strain(readings: &[Reading]) -> MachineLoad {
    let worst = |key| {
        let found = readings.iter().filter(|reading| reading.figure == key);
        found.map(|reading| reading.value).fold(0.0, f64::max)
    };
    MachineLoad {
        cpu_percent: worst(CPU),
        late_frames_percent: worst(LATE_FRAMES),
    }
}

/// Those of one run stand together.
pub struct Readings(pub Vec<Reading>);

impl Readings {
    /// Empty if nothing was saved.
    pub fn load(path: &Path) -> Result<Readings> {
        results::read(path).map(Readings)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        results::write(path, &self.0)
    }

    pub fn runs(&self) -> impl Iterator<Item = &[Reading]> {
        self.0.chunk_by(|one, next| one.run() == next.run())
    }

    /// In each case only the seeds that every contender has run, since a seed sets the conditions.
    pub fn comparable(mut self) -> Readings {
        let owned = |one: &Reading| (one.case.clone(), one.seed, one.contender);
        let made: BTreeSet<_> = self.runs().map(|run| owned(&run[0])).collect();
        let contenders = self.contenders();
        self.0.retain(|one| {
            (contenders.iter()).all(|&other| made.contains(&(one.case.clone(), one.seed, other)))
        });
        self
    }

    pub fn contenders(&self) -> BTreeSet<Carrier> {
        self.0.iter().map(|reading| reading.contender).collect()
    }

    /// Of all seeds.
    pub fn values(&self, case: &Case, contender: Carrier, key: &str) -> Vec<f64> {
        let matches = |one: &&Reading| {
            one.contender == contender && one.figure == key && one.case == case.name
        };
        self.0.iter().filter(matches).map(|one| one.value).collect()
    }

    pub fn spread(&self, case: &Case, contender: Carrier, figure: &Figure) -> Option<Spread> {
        Spread::of(&self.values(case, contender, figure.key))
    }
}
