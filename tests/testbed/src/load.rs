//! The machine's cores: how busy they are, and who gets them first.

use std::time::Instant;
use std::{fmt, fs};

use anyhow::{Context, Result};

/// Above whatever is building the next lab, and below the emulator.
const MEASURING_NICENESS: i32 = -10;

/// How the machine coped with a run.
#[derive(Clone, Copy)]
pub struct MachineLoad {
    /// Of the whole machine, other labs included.
    pub cpu_percent: f64,
    pub late_frames_percent: f64,
}

impl MachineLoad {
    /// Otherwise the machine has had a say in the run's figures.
    pub fn is_faithful(self) -> bool {
        self.cpu_percent <= 90.0 && self.late_frames_percent <= 2.0
    }
}

impl fmt::Display for MachineLoad {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (cpu, late) = (self.cpu_percent, self.late_frames_percent);
        let doubt = if self.is_faithful() {
            ""
        } else {
            " (unfaithful)"
        };
        write!(formatter, "CPU {cpu:.0}%, {late:.1}% of frames late{doubt}")
    }
}

pub struct CpuMeter {
    since: Instant,
    idle_seconds: f64,
}

impl CpuMeter {
    pub fn start() -> Result<CpuMeter> {
        Ok(CpuMeter {
            since: Instant::now(),
            idle_seconds: idle_seconds_per_core()?,
        })
    }

    /// The share of the whole machine that was not idle, from 0 to 1.
    pub fn busy_share(&self) -> Result<f64> {
        let idle = idle_seconds_per_core()? - self.idle_seconds;
        Ok((1.0 - idle / self.since.elapsed().as_secs_f64()).max(0.0))
    }
}

/// The kernel only samples work, and so misses short wake-ups. Most kernels time idleness exactly.
fn idle_seconds_per_core() -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let table = fs::read_to_string("/proc/stat")?;
    let mut rows = table.lines().filter(|row| row.starts_with("cpu"));
    let all = rows.next().context("/proc/stat lists no CPU")?;
    let idle_and_waiting = all.split_whitespace().skip(4).take(2);
    let ticks = idle_and_waiting
        .map(str::parse::<f64>)
        .sum::<Result<f64, _>>()?;
    Ok(ticks / TICKS_PER_SECOND / rows.count() as f64)
}

/// Favours the calling thread, the threads of `processes`, and all that they start from now on.
pub fn favour_measuring(processes: impl IntoIterator<Item = u32>) {
    let lists = processes
        .into_iter()
        .flat_map(|id| fs::read_dir(format!("/proc/{id}/task")));
    let ids = (lists.flatten()).filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for id in ids.chain([0]) {
        // SAFETY: takes no pointers. A refusal only costs precision.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, id, MEASURING_NICENESS) };
    }
}
