//! Compares ways to choose a link and ways to bond links, with the real binary and real TCP.
//! `docs/experiments.md` gives the method.

mod bonding;
mod chart;
mod contender;
mod figures;
mod plot;
mod pool;
mod report;
mod results;
mod run;
mod scenario;
mod scenarios;
mod stage;
mod traffic;
mod verdict;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};
use synrace_testbed::{Carrier, Recording, trace_names};

use contender::Contender;
use results::{Results, Run};
use run::Job;
use scenario::Scenario;

const PUBLISHED: &str = "docs/plots";
const TABLES: &str = "results.md";

/// Runs the scenarios, writes CSV, plots and tables, and judges `adaptive` by its targets
#[derive(Parser)]
#[command(bin_name = "cargo xtask experiment")]
struct Options {
    /// The scenarios to run; all by default
    #[arg(value_parser = scenario_names())]
    names: Vec<String>,
    /// How often each contender runs, with one seed after another
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// The seed of the first repeat
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Run only these contenders, and keep the others' saved results
    #[arg(long, value_delimiter = ',', value_name = "CONTENDERS", value_parser = contender_names())]
    only: Vec<String>,
    /// Run nothing, and report on the saved results
    #[arg(long, conflicts_with = "only")]
    saved: bool,
    /// Where results are kept
    #[arg(long, default_value = "target/experiments", value_name = "FOLDER")]
    output: PathBuf,
    /// A link's download trace for `traces` and `boost`, given twice; a .up file beside it serves uploads
    #[arg(long = "trace", value_name = "FILE")]
    traces: Vec<PathBuf>,
    /// The Mbit/s that the labs running side by side may add up to; 1 runs one lab at a time
    #[arg(long, default_value_t = pool::default_budget())]
    budget: u32,
    /// Also copy the plots and tables to docs/plots/
    #[arg(long)]
    publish: bool,
    /// Makes this process one run of the pool
    #[arg(long, hide = true)]
    job: Option<String>,
    #[arg(long, hide = true)]
    bonding_job: Option<String>,
}

fn scenario_names() -> PossibleValuesParser {
    let value = |scenario: &Scenario| PossibleValue::new(scenario.name).help(scenario.title);
    let studies = bonding::STUDIES.map(|study| PossibleValue::new(study.name).help(study.title));
    PossibleValuesParser::new(scenarios::ALL.map(value).into_iter().chain(studies))
}

fn contender_names() -> PossibleValuesParser {
    let racing = Contender::value_variants().iter().map(ToString::to_string);
    let bonding = Carrier::value_variants().iter().map(ToString::to_string);
    let names: BTreeSet<_> = racing.chain(bonding).collect();
    PossibleValuesParser::new(names.into_iter().map(|name| &*name.leak()))
}

impl Options {
    fn wants(&self, scenario: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| name == scenario)
    }

    /// The saved results of the other contenders stay.
    fn runs(&self, contender: impl Display) -> bool {
        self.only.is_empty() || self.only.contains(&contender.to_string())
    }

    fn seeds(&self) -> impl Iterator<Item = u64> {
        (u64::from(self.seed)..).take(self.repeats.into())
    }

    fn jobs(&self) -> Vec<Job> {
        let mut jobs = Vec::new();
        for seed in self.seeds() {
            for scenario in scenarios::ALL
                .into_iter()
                .filter(|one| self.wants(one.name))
            {
                let contenders = scenario
                    .contenders()
                    .into_iter()
                    .filter(|one| self.runs(one));
                jobs.extend(contenders.map(|contender| Job {
                    scenario: scenario.name.into(),
                    contender,
                    seed,
                    traces: if scenario.takes_traces {
                        self.traces.clone()
                    } else {
                        Vec::new()
                    },
                }));
            }
        }
        jobs
    }
}

fn main() -> ExitCode {
    match perform(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("experiment: {error:#}");
            ExitCode::FAILURE
        }
    }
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
        let (racing, bonding) = (options.jobs(), bonding::jobs(options));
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
