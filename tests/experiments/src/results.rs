//! A scenario's results, and their two CSV files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use synrace_testbed::MachineLoad;

use super::contender::Contender;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub contender: Contender,
    pub seed: u64,
    pub round: u32,
    pub client: u8,
    pub destination: u8,
    pub upload: bool,
    pub bytes: u64,
    /// As the server saw it; unknown if the server's answer never came.
    pub link: Option<u8>,
    /// Since the run began. The other times count from here.
    pub start_seconds: f64,
    pub connect_seconds: Option<f64>,
    pub half_seconds: Option<f64>,
    pub seconds: f64,
    pub complete: bool,
}

/// How the machine coped with one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub contender: Contender,
    pub seed: u64,
    /// The names of the recorded traces, if any were given.
    pub traces: String,
    pub seconds: f64,
    /// Of the whole machine, other labs included.
    pub cpu_percent: f64,
    pub frames: u64,
    pub late_frames_percent: f64,
    pub mean_lateness_ms: f64,
    pub worst_lateness_ms: f64,
}

impl Run {
    pub fn machine_load(&self) -> MachineLoad {
        MachineLoad {
            cpu_percent: self.cpu_percent,
            late_frames_percent: self.late_frames_percent,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub run: Run,
    pub transfers: Vec<Transfer>,
}

#[derive(Default)]
pub struct Results {
    pub runs: Vec<Run>,
    pub transfers: Vec<Transfer>,
}

impl Results {
    /// Empty if nothing was saved.
    pub fn load(folder: &Path, scenario: &str) -> Result<Results> {
        let [transfers, runs] = paths(folder, scenario);
        Ok(Results {
            runs: read(&runs)?,
            transfers: read(&transfers)?,
        })
    }

    pub fn save(&self, folder: &Path, scenario: &str) -> Result<()> {
        let [transfers, runs] = paths(folder, scenario);
        write(&transfers, &self.transfers)?;
        write(&runs, &self.runs)
    }

    pub fn add(&mut self, Outcome { run, transfers }: Outcome) {
        self.runs.push(run);
        self.runs.sort_by_key(|run| (run.contender, run.seed));
        self.transfers.extend(transfers);
        self.transfers
            .sort_by_key(|one| (one.contender, one.seed, one.round));
    }

    pub fn retain(&mut self, stays: impl Fn(&Run) -> bool) {
        self.runs.retain(stays);
        let kept: BTreeSet<_> = self
            .runs
            .iter()
            .map(|run| (run.contender, run.seed))
            .collect();
        self.transfers
            .retain(|one| kept.contains(&(one.contender, one.seed)));
    }

    /// Only the seeds that every contender has run, since a seed sets the conditions.
    pub fn comparable(mut self) -> Results {
        let contenders = self.contenders().len();
        let mut seeds = self.seeds();
        seeds.retain(|&seed| self.runs.iter().filter(|run| run.seed == seed).count() == contenders);
        self.retain(|run| seeds.contains(&run.seed));
        self
    }

    pub fn contenders(&self) -> BTreeSet<Contender> {
        self.runs.iter().map(|run| run.contender).collect()
    }

    pub fn seeds(&self) -> BTreeSet<u64> {
        self.runs.iter().map(|run| run.seed).collect()
    }

    pub fn of(&self, contender: Contender) -> impl Iterator<Item = &Transfer> {
        self.transfers
            .iter()
            .filter(move |one| one.contender == contender)
    }
}

fn paths(folder: &Path, scenario: &str) -> [PathBuf; 2] {
    ["csv", "runs.csv"].map(|ending| folder.join(format!("{scenario}.{ending}")))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    csv::Reader::from_path(path)
        .and_then(|reader| reader.into_deserialize().collect())
        .with_context(|| {
            format!(
                "cannot read {}; delete it and run its scenario",
                path.display()
            )
        })
}

pub fn write<T: Serialize>(path: &Path, rows: &[T]) -> Result<()> {
    let mut writer =
        csv::Writer::from_path(path).with_context(|| format!("cannot write {}", path.display()))?;
    rows.iter().try_for_each(|row| writer.serialize(row))?;
    Ok(writer.flush()?)
}
