//! Assertions about time. They fail with a type of their own, so that
//! [`retry_missed_deadline`](crate::retry_missed_deadline) can tell them from every other failure.

use std::fmt::{self, Display};
use std::panic::{Location, resume_unwind};
use std::time::{Duration, Instant};

pub(crate) struct MissedDeadline {
    deadline: String,
    place: &'static Location<'static>,
}

impl Display for MissedDeadline {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({})", self.deadline, self.place)
    }
}

/// Asserts that something happened before `deadline`. Use it only where lateness alone can make
/// `was_in_time` false.
#[track_caller]
pub fn assert_in_time(was_in_time: bool, deadline: impl Display) {
    if !was_in_time {
        let missed = MissedDeadline {
            deadline: deadline.to_string(),
            place: Location::caller(),
        };
        eprintln!("missed a deadline: {missed}");
        // Unlike `panic!`, this skips the panic hook, which records the failures that are final.
        resume_unwind(Box::new(missed));
    }
}

/// Runs `work`, whose result is only worth checking if it ends within `limit`.
#[track_caller]
pub fn within<T>(limit: Duration, deadline: &str, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    let taken = started.elapsed();
    assert_in_time(
        taken < limit,
        format_args!("{deadline}: {taken:.0?} where {limit:?} are allowed"),
    );
    result
}
