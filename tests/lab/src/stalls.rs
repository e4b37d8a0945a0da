//! Tests that race a timer of the kernel's or the agent's, which a stall of the machine can win.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::{Repeating, ms};

/// Mere load does not hold up a thread of the highest priority for so long.
const STALL: Duration = ms(150);
const TRIES: usize = 3;
const THIS_THREAD: Pid = Pid::from_raw(0);

/// Runs `test`, and again only if it failed in a run during which the machine stalled.
pub fn despite_stalls(test: impl Fn()) {
    retry_if_disturbed(test, |run| has_stall(run));
}

fn retry_if_disturbed(test: impl Fn(), is_disturbed: impl Fn(&mut dyn FnMut()) -> bool) {
    for _ in 1..TRIES {
        let mut outcome = Ok(());
        let was_disturbed = is_disturbed(&mut || outcome = catch_unwind(AssertUnwindSafe(&test)));
        match outcome {
            Ok(()) => return,
            Err(panic) if !was_disturbed => resume_unwind(panic),
            Err(_) => eprintln!("--- the machine stalled, so that run does not count ---"),
        }
    }
    test();
}

/// A hypervisor can stop one CPU alone, so each has its watcher.
fn has_stall(during: impl FnOnce()) -> bool {
    let has_stalled = Arc::new(AtomicBool::new(false));
    let allowed = sched_getaffinity(THIS_THREAD).expect("list the CPUs");
    let watchers: Vec<_> = (0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .map(|cpu| watch(cpu, Arc::clone(&has_stalled)))
        .collect();
    during();
    drop(watchers);
    has_stalled.load(Relaxed)
}

fn watch(cpu: usize, has_stalled: Arc<AtomicBool>) -> Repeating {
    let mut last_awake = None;
    Repeating::start(move |_| {
        let asleep_since = last_awake.unwrap_or_else(|| {
            favour_on(cpu);
            Instant::now()
        });
        sleep(ms(10));
        if *last_awake.insert(Instant::now()) - asleep_since > STALL {
            has_stalled.store(true, Relaxed);
        }
    })
}

fn favour_on(cpu: usize) {
    // SAFETY: takes no pointers. It favours this thread alone.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
    let mut only = CpuSet::new();
    (only.set(cpu))
        .and_then(|()| sched_setaffinity(THIS_THREAD, &only))
        .expect("keep to one CPU");
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_a_disturbed_failure_is_tried_again_and_not_for_ever() {
        for (failures, is_disturbed, expected) in [
            (0, true, (1, true)),
            (1, false, (1, false)),
            (1, true, (2, true)),
            (usize::MAX, true, (TRIES, false)),
        ] {
            let runs = Cell::new(0);
            let test = || assert!(runs.replace(runs.get() + 1) >= failures);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                retry_if_disturbed(test, |run| {
                    run();
                    is_disturbed
                });
            }));
            assert_eq!((runs.get(), outcome.is_ok()), expected);
        }
    }
}
