//! Measures stalls: times when the machine runs nothing, as when its hypervisor stops it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::repeating::Repeating;
use crate::wait::ms;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The longest that a thread of the highest priority went without running during `work`.
/// A hypervisor can stop one CPU alone, so each has its watcher.
pub(crate) fn longest_stall(work: impl FnOnce()) -> Duration {
    let longest_ms = Arc::new(AtomicU64::new(0));
    let allowed = sched_getaffinity(THIS_THREAD).expect("list the CPUs");
    let watchers: Vec<_> = (0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .map(|cpu| watch(cpu, Arc::clone(&longest_ms)))
        .collect();
    work();
    drop(watchers);
    ms(longest_ms.load(Relaxed))
}

fn watch(cpu: usize, longest_ms: Arc<AtomicU64>) -> Repeating {
    let mut last_awake = None;
    Repeating::start(move |_| {
        let asleep_since = last_awake.unwrap_or_else(|| {
            favour_on(cpu);
            Instant::now()
        });
        sleep(ms(10));
        let away = *last_awake.insert(Instant::now()) - asleep_since;
        longest_ms.fetch_max(away.as_millis() as u64, Relaxed);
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
