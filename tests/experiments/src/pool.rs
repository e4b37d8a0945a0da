//! Makes runs side by side, as many as the budget allows, and shows progress.

use std::io::{self, BufRead, BufReader, IsTerminal};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// In Mbit/s. It leaves room for building the next lab.
const BUDGET_PER_CORE: u32 = 220;
/// Each agent takes its flow table's memory at once.
const MOST_LABS: usize = 32;

pub fn default_budget() -> u32 {
    BUDGET_PER_CORE * thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

/// A run for a process of its own, which prints an empty line once its lab stands, and the outcome
/// as JSON at the end.
pub trait Task: Serialize + Send + 'static {
    type Outcome: DeserializeOwned + Send;
    /// Hands the task to that process.
    const FLAG: &str;

    /// Roughly what its lab carries, in Mbit/s.
    fn load(&self) -> Result<u32>;
    fn label(&self) -> String;
    fn summary(&self, outcome: &Self::Outcome) -> String;
}

enum Event<T: Task> {
    Built,
    Ended {
        job: T,
        load: u32,
        outcome: Result<T::Outcome>,
    },
}

/// Hands each outcome to `keep` as it comes. A run that fails does not stop the others;
/// the result is their number.
pub fn run<T: Task>(
    jobs: Vec<T>,
    budget: u32,
    mut keep: impl FnMut(&T, T::Outcome) -> Result<()>,
) -> Result<usize> {
    let mut progress = Progress {
        began: Instant::now(),
        total: jobs.len(),
        ended: 0,
    };
    let with_load = |job: T| Ok((job.load()?, job));
    let mut waiting = jobs
        .into_iter()
        .map(with_load)
        .collect::<Result<Vec<_>>>()?;
    let (sender, events) = mpsc::channel();
    let (mut running, mut spent, mut building, mut failures) = (0, 0, false, 0);
    while progress.ended < progress.total {
        // One lab is built at a time, since that takes a whole core.
        let fits =
            |(load, _): &(u32, T)| running == 0 || (spent + load <= budget && running < MOST_LABS);
        if !building && let Some(next) = waiting.iter().position(fits) {
            let ((load, job), sender) = (waiting.remove(next), sender.clone());
            (running, spent, building) = (running + 1, spent + load, true);
            thread::spawn(move || {
                let outcome = supervise(&job, &sender);
                let _ = sender.send(Event::Ended { job, load, outcome });
            });
        }
        progress.show_status(running);
        match events.recv_timeout(Duration::from_secs(1)) {
            Ok(Event::Built) => building = false,
            Ok(Event::Ended { job, load, outcome }) => {
                (running, spent) = (running - 1, spent - load);
                progress.show_end(&job, &outcome);
                match outcome {
                    Ok(outcome) => keep(&job, outcome)?,
                    Err(_) => failures += 1,
                }
            }
            Err(_) => {}
        }
    }
    Ok(failures)
}

/// Tells of [`Event::Built`] exactly once, whatever becomes of the run.
fn supervise<T: Task>(job: &T, sender: &Sender<Event<T>>) -> Result<T::Outcome> {
    let start = || -> Result<_> {
        // This path outlives a rebuild of the program.
        let mut child = Command::new("/proc/self/exe")
            .args([T::FLAG, &serde_json::to_string(job)?])
            .stdout(Stdio::piped())
            .spawn()?;
        let mut output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        output.skip_until(b'\n')?;
        Ok((child, output))
    };
    let started = start();
    let _ = sender.send(Event::Built);
    let (mut child, output) = started?;
    let outcome = serde_json::from_reader(output);
    let status = child.wait()?;
    ensure!(status.success(), "its process ended with {status}");
    Ok(outcome?)
}

struct Progress {
    began: Instant,
    total: usize,
    ended: usize,
}

impl Progress {
    fn prefix(&self) -> String {
        let erase = if io::stderr().is_terminal() {
            "\r\x1b[K"
        } else {
            ""
        };
        let seconds = self.began.elapsed().as_secs();
        format!(
            "{erase}[{}:{:02} {:3}/{}]",
            seconds / 60,
            seconds % 60,
            self.ended,
            self.total
        )
    }

    fn show_status(&self, running: usize) {
        if io::stderr().is_terminal() {
            eprint!("{} {running} labs are running", self.prefix());
        }
    }

    fn show_end<T: Task>(&mut self, job: &T, outcome: &Result<T::Outcome>) {
        self.ended += 1;
        let result = match outcome {
            Ok(outcome) => job.summary(outcome),
            Err(error) => format!("failed: {error:#}"),
        };
        eprintln!("{} {}: {result}", self.prefix(), job.label());
    }
}
