//! Runs a test again if a stall of the machine made it miss a deadline, and for no other reason.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;
use std::{env, thread};

use nix::sys::prctl;

use crate::deadline::MissedDeadline;
use crate::stalls::longest_stall;
use crate::wait::ms;

/// Mere load does not hold up a thread of the highest priority for so long.
const STALL: Duration = ms(150);
const ATTEMPTS: usize = 3;

/// Runs `test`. If its only failure is a missed deadline, and the machine stalled meanwhile, it
/// runs again, twice at most. `cargo xtask` lists each retry after the tests.
pub fn retry_missed_deadline(test: impl Fn()) {
    retry(test, |attempt| longest_stall(attempt), report);
}

fn retry(
    test: impl Fn(),
    measure_stall: impl Fn(&mut dyn FnMut()) -> Duration,
    mut report: impl FnMut(&str),
) {
    for number in 1..=ATTEMPTS {
        let mut outcome = Ok(());
        let stall = measure_stall(&mut || outcome = attempt(&test));
        let Err(missed) = outcome else { return };
        assert!(
            stall >= STALL,
            "missed a deadline, and the machine had not stalled: {missed}"
        );
        assert!(
            number < ATTEMPTS,
            "missed a deadline in each of {ATTEMPTS} attempts: {missed}"
        );
        let thread = thread::current();
        let name = thread.name().unwrap_or("a test");
        report(&format!(
            "retried: {name} missed {missed}, and the machine had stalled for {stall:.0?}\n"
        ));
    }
}

/// Panics on any failure but a missed deadline.
fn attempt(test: impl Fn()) -> Result<(), MissedDeadline> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            record_failure();
            print(panic);
        }));
    });

    // A thread inherits the name that the kernel has for its parent. That tells this attempt's
    // threads from those of the tests that run beside it.
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let name = CString::new(format!("attempt {}", COUNT.fetch_add(1, Relaxed)));
    let name = name.expect("the name has no NUL");
    prctl::set_name(&name).expect("name the thread");

    let outcome = catch_unwind(AssertUnwindSafe(test)).map_err(|panic| {
        *(panic.downcast::<MissedDeadline>()).unwrap_or_else(|other| resume_unwind(other))
    });
    let has_failed = failed_threads().contains(&name);
    assert!(!has_failed, "another thread or a drop failed; see above");
    outcome
}

/// Fails the test from a `drop`, where a second panic would abort the process.
#[track_caller]
pub(crate) fn fail_in_drop(message: &str) {
    assert!(thread::panicking(), "{message}");
    eprintln!("{message}");
    record_failure();
}

fn record_failure() {
    failed_threads().extend(prctl::get_name());
}

fn failed_threads() -> MutexGuard<'static, BTreeSet<CString>> {
    static NAMES: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Not with `eprint!`, whose output the harness hides once the test has passed.
fn report(line: &str) {
    let written = match env::var_os("SYNRACE_RETRY_LOG") {
        Some(path) => (File::options().append(true).open(path))
            .and_then(|mut log| log.write_all(line.as_bytes())),
        None => io::stderr().write_all(line.as_bytes()),
    };
    written.expect("report a retry");
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::Barrier;

    use super::*;
    use crate::deadline::{assert_in_time, within};
    use crate::repeating::Repeating;

    /// Runs `test` with the number of its attempt. Returns whether it passed, how often it ran,
    /// and what was reported.
    fn run(stall: Duration, test: impl Fn(usize)) -> (bool, usize, Vec<String>) {
        let (attempts, mut reports) = (Cell::new(0), Vec::new());
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            retry(
                || test(attempts.replace(attempts.get() + 1)),
                |attempt| {
                    attempt();
                    stall
                },
                |line| reports.push(line.to_owned()),
            );
        }));
        (outcome.is_ok(), attempts.get(), reports)
    }

    #[track_caller]
    fn assert_fails_at_once(stall: Duration, test: impl Fn(usize)) {
        assert_eq!(run(stall, test), (false, 1, Vec::new()));
    }

    fn miss_once(attempt: usize) {
        assert_in_time(attempt > 0, "the last bus");
    }

    #[test]
    fn a_test_that_passes_runs_once() {
        assert_eq!(run(STALL, |_| ()), (true, 1, Vec::new()));
    }

    #[test]
    fn a_retry_is_reported_with_its_test_and_deadline() {
        let (passed, attempts, reports) = run(ms(200), miss_once);
        assert_eq!((passed, attempts, reports.len()), (true, 2, 1));
        let start = "retried: retry::tests::a_retry_is_reported_with_its_test_and_deadline \
            missed the last bus (tests/lab/src/retry.rs:";
        assert!(reports[0].starts_with(start), "{reports:?}");
        assert!(reports[0].ends_with("stalled for 200ms\n"), "{reports:?}");
    }

    #[test]
    fn retries_come_to_an_end() {
        let (passed, attempts, reports) = run(STALL, |_| within(ms(0), "no time", || ()));
        assert_eq!((passed, attempts, reports.len()), (false, 3, 2));
    }

    #[test]
    fn without_a_stall_a_missed_deadline_is_final() {
        assert_fails_at_once(STALL - ms(1), miss_once);
    }

    #[test]
    fn no_stall_excuses_another_failure() {
        assert_fails_at_once(STALL, |attempt| assert!(attempt > 0, "missed a deadline"));
    }

    #[test]
    fn a_missed_deadline_does_not_hide_the_failure_of_another_thread() {
        assert_fails_at_once(STALL, |attempt| {
            thread::scope(|scope| {
                scope.spawn(|| assert!(attempt > 0));
                miss_once(attempt);
            });
        });
        assert_fails_at_once(STALL, |attempt| {
            let (started, has_started) = std::sync::mpsc::channel();
            let _traffic = Repeating::start(move |_| {
                let _ = started.send(());
                assert!(attempt > 0);
            });
            has_started.recv().unwrap();
            miss_once(attempt);
        });
    }

    #[test]
    fn a_failure_that_nobody_passes_on_fails_the_test() {
        assert_fails_at_once(STALL, |_| drop(thread::spawn(|| panic!()).join()));
    }

    #[test]
    fn a_missed_deadline_does_not_hide_a_check_at_drop() {
        struct Leak;
        impl Drop for Leak {
            fn drop(&mut self) {
                fail_in_drop("a leak");
            }
        }
        assert_fails_at_once(STALL, |attempt| {
            let _leak = (attempt == 0).then(|| Leak);
            miss_once(attempt);
        });
    }

    #[test]
    fn the_failure_of_another_test_does_not_prevent_a_retry() {
        let barrier = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                assert_fails_at_once(STALL, |_| panic!());
                barrier.wait();
            });
            let (passed, ..) = run(STALL, |attempt| {
                if attempt == 0 {
                    barrier.wait();
                    barrier.wait();
                }
                miss_once(attempt);
            });
            assert!(passed);
        });
    }
}
