//! A study's results, and their CSV file, which has a row for each number.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use synrace_testbed::{Carrier, MachineLoad};

use super::study::{Case, Figure, Job, Recorder};
use crate::figures::Spread;
use crate::results;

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

/// A figure that the run could not give is left out.
pub fn of_run(
    job: &Job,
    case: &Case,
    mut recorder: Recorder,
    machine_load: MachineLoad,
    traces: Option<String>,
) -> Vec<Reading> {
    recorder.values.extend([
        (CPU, machine_load.cpu_percent),
        (LATE_FRAMES, machine_load.late_frames_percent),
    ]);
    let reading = |(figure, value): (&str, f64)| Reading {
        case: case.name.into(),
        contender: job.contender,
        seed: job.seed,
        traces: traces.clone().unwrap_or_default(),
        figure: figure.into(),
        value: (value * 1e4).round() / 1e4,
    };
    let given = recorder
        .values
        .into_iter()
        .filter(|(_, value)| value.is_finite());
    given.map(reading).collect()
}

/// The worst among `readings`.
pub fn machine_load(readings: &[Reading]) -> MachineLoad {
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
