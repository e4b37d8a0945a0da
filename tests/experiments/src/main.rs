//! Compares ways to choose a link and ways to bond links, with the real binary and real TCP.
//! `docs/experiments.md` gives the method.

mod bonding;
mod chart;
mod contender;
mod driver;
mod figures;
mod job;
mod options;
mod plot;
mod pool;
mod report;
mod results;
mod run;
mod scenario;
mod scenarios;
mod traffic;
mod verdict;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{CommandFactory, FromArgMatches};
use synrace_testbed::{Recording, trace_names};

use job::Job;
use options::Options;
use results::{Results, Run};
use scenario::Scenario;

const PUBLISHED: &str = "docs/plots";
const TABLES: &str = "results.md";

fn main() -> ExitCode {
    let command = Options::command().mut_arg("names", |names| names.value_parser(scenario_names()));
    let options =
        Options::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    match perform(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("experiment: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn scenario_names() -> PossibleValuesParser {
    let value = |scenario: &Scenario| PossibleValue::new(scenario.name).help(scenario.title);
    let studies = bonding::STUDIES.map(|study| PossibleValue::new(study.name).help(study.title));
    PossibleValuesParser::new(scenarios::ALL.map(value).into_iter().chain(studies))
}

/// A missed target is a result; only a run that could not be made is an error.
fn perform(options: &Options) -> Result<()> {
    if let Some(job) = &options.job {
        return run::perform(&serde_json::from_str(job)?);
    }
    if let Some(job) = &options.bonding_job {
        return bonding::perform(&serde_json::from_str(job)?);
    }
    ensure!(
        matches!(options.traces.len(), 0 | 2),
        "give --trace twice, once for each link"
    );
    for path in &options.traces {
        Recording::read(path)?;
    }
    let folder = &options.output;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut failures = 0;
    if !options.saved {
        let (racing, bonding) = (jobs(options), bonding::jobs(options));
        ensure!(
            racing.len() + bonding.len() > 0,
            "those scenarios have no such contender; leave out --only"
        );
        failures = measure(options, racing)? + bonding::measure(options, bonding)?;
    }
    let mut files = bonding::write_reports(options)?;
    if scenarios::ALL.iter().any(|one| options.wants(one.name)) {
        write_reports(options)?;
        files.extend(scenarios::ALL.map(|scenario| format!("{}.svg", scenario.name)));
        files.push(TABLES.into());
    }
    hand_over(folder)?;
    if options.publish {
        publish(folder, &files)?;
    }
    println!("CSV, plots and tables are in {}", folder.display());
    ensure!(
        failures == 0,
        "{failures} runs failed; their messages are above"
    );
    Ok(())
}

fn jobs(options: &Options) -> Vec<Job> {
    let mut jobs = Vec::new();
    for seed in options.seeds() {
        for scenario in scenarios::ALL
            .into_iter()
            .filter(|one| options.wants(one.name))
        {
            let contenders = scenario
                .contenders()
                .into_iter()
                .filter(|one| options.runs(one));
            jobs.extend(contenders.map(|contender| Job {
                scenario: scenario.name.into(),
                contender,
                seed,
                traces: if scenario.takes_traces {
                    options.traces.clone()
                } else {
                    Vec::new()
                },
            }));
        }
    }
    jobs
}

/// Returns how many runs failed.
fn measure(options: &Options, jobs: Vec<Job>) -> Result<usize> {
    let stays = |run: &Run| !options.runs(run.contender);
    for job in &jobs {
        let saved = Results::load(&options.output, &job.scenario)?.runs;
        let comparable = |run: &Run| !stays(run) || run.traces == trace_names(&job.traces);
        ensure!(
            saved.iter().all(comparable),
            "the saved runs of `{}` had other traces; give the same --trace flags, or leave out --only",
            job.scenario
        );
    }
    let mut begun = Vec::new();
    pool::run(jobs, options.budget, |job, outcome| {
        let mut results = Results::load(&options.output, &job.scenario)?;
        if !begun.contains(&job.scenario) {
            begun.push(job.scenario.clone());
            results.retain(stays);
        }
        results.add(outcome);
        results.save(&options.output, &job.scenario)
    })
}

/// The file covers every scenario with saved results, and the terminal those asked for.
fn write_reports(options: &Options) -> Result<()> {
    let (mut all, mut asked_for) = (report::Report::new(), report::Report::new());
    for scenario in scenarios::ALL {
        let results = Results::load(&options.output, scenario.name)?;
        let any_saved = !results.runs.is_empty();
        let results = results.comparable();
        if results.runs.is_empty() {
            if any_saved {
                eprintln!(
                    "{}: no seed has been run by every contender; run it again without --only",
                    scenario.name
                );
            }
            continue;
        }
        plot::draw(
            scenario,
            &results,
            &options.output.join(format!("{}.svg", scenario.name)),
        )?;
        all.add(scenario, &results);
        if options.wants(scenario.name) {
            asked_for.add(scenario, &results);
        }
    }
    println!("{}", asked_for.markdown());
    Ok(fs::write(options.output.join(TABLES), all.markdown())?)
}

fn publish(folder: &Path, files: &[String]) -> Result<()> {
    let published = Path::new(PUBLISHED);
    fs::create_dir_all(published)?;
    for name in files {
        // Not `fs::copy`, which would empty a file copied onto itself.
        if let Ok(content) = fs::read(folder.join(name)) {
            fs::write(published.join(name), content)?;
        }
    }
    hand_over(published)
}

/// The lab runs as root, but what it writes is for whoever owns the checkout.
fn hand_over(folder: &Path) -> Result<()> {
    let (checkout, folder) = (fs::metadata(".")?, folder.canonicalize()?);
    let give = |path: &Path| chown(path, Some(checkout.uid()), Some(checkout.gid()));
    if folder.starts_with(std::env::current_dir()?) {
        give(&folder)?;
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                give(&entry.path())?;
            }
        }
    }
    Ok(())
}
