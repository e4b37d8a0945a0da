//! The memory and the CPU time that a running synrace takes.

use std::collections::BTreeSet;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use serde_json::Value;
use synrace_lab::{Agent, ms, wait_until};

use crate::rig::Rig;

/// An agent that uses more of a core than this is at work.
const RESTING_SHARE: f64 = 0.02;

/// Far more than a heartbeat takes in a second, and far less than a walk through a full table.
const SWEEPING_SHARE: f64 = 0.01;
const LONGEST_SWEEP_CYCLE: Duration = Duration::from_secs(240);

/// User and system time of all its threads, with the softirqs that they ran.
pub fn cpu_time(agent: &Agent) -> Duration {
    clock_getcpuclockid(Pid::from_raw(agent.process_id() as i32))
        .and_then(clock_gettime)
        .expect("read the agent's clock")
        .into()
}

/// User and system time of all the commands that have ended so far.
pub fn commands_cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).expect("read the commands' usage");
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}

/// The share of a core that the agent uses in the next `period`.
pub fn cpu_share(agent: &Agent, period: Duration) -> f64 {
    let before = cpu_time(agent);
    sleep(period);
    (cpu_time(agent) - before).div_duration_f64(period)
}

/// Waits until the agent has worked off what it had queued.
pub fn await_rest(agent: &Agent) {
    wait_until("the agent to rest", || {
        cpu_share(agent, ms(50)) < RESTING_SHARE
    });
}

/// The share of a core that a new agent uses from the end of its first walk through a full table
/// to the end of its second. A fixed period could fall between two walks, and hide them.
pub fn cpu_share_over_sweep_cycle(agent: &Agent) -> f64 {
    await_rest(agent);
    let (started, before) = (Instant::now(), cpu_time(agent));
    while cpu_share(agent, ms(1000)) < SWEEPING_SHARE {
        if started.elapsed() > LONGEST_SWEEP_CYCLE {
            // An upper bound: it has the first walk in it, and the start as well.
            return cpu_time(agent).div_duration_f64(started.elapsed());
        }
    }
    await_rest(agent);
    (cpu_time(agent) - before).div_duration_f64(started.elapsed())
}

pub fn resident_bytes(agent: &Agent) -> u64 {
    memory_line(agent.process_id(), "VmRSS")
}

pub fn peak_resident_bytes(process: u32) -> u64 {
    memory_line(process, "VmHWM")
}

fn memory_line(process: u32, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status"));
    1024 * number_after(name, &status.expect("read the agent's status")).expect("a size in kB")
}

/// The size of all objects in use in the kernel's slab caches, on the whole machine.
pub fn kernel_object_bytes() -> u64 {
    let caches = fs::read_to_string("/proc/slabinfo").expect("read the slab caches");
    let bytes = |line: &str| {
        let column = |index| line.split_whitespace().nth(index)?.parse::<u64>().ok();
        Some(column(1)? * column(3)?)
    };
    caches.lines().filter_map(bytes).sum()
}

/// The name and locked bytes of every map that the agent holds, or that its programs use.
pub fn maps(rig: &Rig) -> Vec<(String, u64)> {
    let show = |kind: &str, id: u64| -> Value {
        let listing = rig
            .router
            .run(&format!("bpftool --json {kind} show id {id}"));
        serde_json::from_str(&listing).expect("bpftool prints JSON")
    };
    let mut ids = BTreeSet::new();
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", rig.agent().process_id()));
    for descriptor in descriptors.expect("list the agent's files").flatten() {
        let facts = fs::read_to_string(descriptor.path()).unwrap_or_default();
        ids.extend(number_after("map_id", &facts));
        if let Some(id) = number_after("prog_id", &facts) {
            let program = show("prog", id);
            let used = program["map_ids"].as_array().into_iter().flatten();
            ids.extend(used.filter_map(Value::as_u64));
        }
    }
    let describe = |id| {
        let map = show("map", id);
        let name = map["name"].as_str().unwrap_or_default().to_owned();
        (name, map["bytes_memlock"].as_u64().expect("a map's size"))
    };
    ids.into_iter().map(describe).collect()
}

/// Reads a line of the form `name: 123`, as `/proc` has them.
fn number_after(name: &str, text: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(name)?.strip_prefix(':')?;
        rest.split_whitespace().next()?.parse().ok()
    })
}
