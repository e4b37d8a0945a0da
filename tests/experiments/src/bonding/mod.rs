//! The experiments of the two papers on bonding. A study runs each contender in each of its cases.

mod boost;
mod htmt;
mod plot;
mod readings;
mod report;
mod study;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use synrace_testbed::{Testbed, trace_names};

use super::options::Options;
use super::pool::{self, Task};
use readings::{Reading, Readings};
use study::{Case, Job, Recorder, Study};

pub const STUDIES: [&Study; 3] = [&htmt::DOWNLOADS, &htmt::UPLOADS, &boost::STUDY];

impl Job {
    fn study(&self) -> Result<(&'static Study, &'static Case)> {
        let study = STUDIES.into_iter().find(|study| study.name == self.study);
        let found = study.and_then(|study| Some((study, study.cases.get(self.case)?)));
        found.with_context(|| format!("{} has no case {}", self.study, self.case))
    }
}

impl Task for Job {
    type Outcome = Vec<Reading>;
    const FLAG: &str = "--bonding-job";

    fn load(&self) -> Result<u32> {
        let load = self.study()?.1.load;
        // Without a tunnel's two ends a lab costs about half as much.
        Ok(if self.contender.has_hub() {
            load
        } else {
            load / 2
        })
    }

    fn label(&self) -> String {
        let case = self.study().map_or("", |(_, case)| case.name);
        format!(
            "{:<7} {case:<22} {:<12} seed {}",
            self.study, self.contender, self.seed
        )
    }

    fn summary(&self, outcome: &Vec<Reading>) -> String {
        let headline = outcome
            .first()
            .map(|first| format!("{} {:.2}", first.figure, first.value));
        format!(
            "{}; {}",
            headline.unwrap_or_default(),
            readings::machine_load(outcome)
        )
    }
}

pub fn perform(job: &Job) -> Result<()> {
    let (study, case) = job.study()?;
    let bed = Testbed::shaped(job.contender, case.lines, job.seed);
    println!();
    let mut recorder = Recorder::default();
    let ((), machine_load) = bed.measure(|| (case.script)(&bed, job, &mut recorder));
    recorder.record(&study::ON_FIRST_LINK, bed.link_percents()[0]);
    let readings = readings::of_run(
        job,
        case,
        recorder,
        machine_load,
        study.takes_traces.then(|| trace_names(&job.traces)),
    );
    println!("{}", serde_json::to_string(&readings)?);
    Ok(())
}

fn wanted(options: &Options) -> impl Iterator<Item = &'static Study> {
    STUDIES
        .into_iter()
        .filter(|study| options.wants(study.name))
}

/// Runs on recorded traces are kept beside those on generated ones.
fn file_stem(study: &Study, options: &Options) -> String {
    let is_recorded = study.takes_traces && !options.traces.is_empty();
    format!(
        "{}{}",
        study.name,
        if is_recorded { "-recorded" } else { "" }
    )
}

fn csv_path(study: &Study, options: &Options) -> PathBuf {
    options.output.join(file_stem(study, options) + ".csv")
}

pub fn jobs(options: &Options) -> Vec<Job> {
    let mut jobs = Vec::new();
    for (study, seed) in
        wanted(options).flat_map(|study| options.seeds().map(move |seed| (study, seed)))
    {
        for case in 0..study.cases.len() {
            let contenders = study.contenders.iter().filter(|one| options.runs(one));
            jobs.extend(contenders.map(|&contender| Job {
                study: study.name.into(),
                case,
                contender,
                seed,
                traces: options.traces.clone(),
            }));
        }
    }
    jobs
}

/// Returns how many runs failed.
pub fn measure(options: &Options, jobs: Vec<Job>) -> Result<usize> {
    let mut begun = Vec::new();
    for study in wanted(options) {
        let mut kept = Readings::load(&csv_path(study, options))?;
        kept.0.retain(|reading| !options.runs(reading.contender));
        let names = trace_names(&options.traces);
        ensure!(
            !study.takes_traces || kept.0.iter().all(|reading| reading.traces == names),
            "the saved runs of `{}` had other traces; give the same --trace flags, or leave out --only",
            study.name
        );
        begun.push((study, kept));
    }
    pool::run(jobs, options.budget, |job, outcome| {
        let (study, readings) = (begun.iter_mut().find(|(study, _)| study.name == job.study))
            .context("the job is of no study")?;
        readings.0.extend(outcome);
        readings.save(&csv_path(study, options))
    })
}

/// Returns the names of the files that it wrote.
pub fn write_reports(options: &Options) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for study in wanted(options) {
        let readings = Readings::load(&csv_path(study, options))?.comparable();
        if readings.0.is_empty() {
            continue;
        }
        let stem = file_stem(study, options);
        for plot in study.plots {
            let name = format!("{stem}-{}.svg", plot.name);
            plot::draw(study, plot, &readings, &options.output.join(&name))?;
            files.push(name);
        }
        let (name, tables) = (stem + ".md", report::markdown(study, &readings));
        println!("{tables}");
        fs::write(options.output.join(&name), tables)?;
        files.push(name);
    }
    Ok(files)
}
