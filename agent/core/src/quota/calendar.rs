//! Billing months, and how far the wall clock can be believed.

use std::time::{Duration, Instant};

use chrono::{Datelike, Months, NaiveDate, NaiveDateTime};

/// A clock that shows another year has not been set.
const PLAUSIBLE_YEARS: std::ops::Range<i32> = 2025..2200;
/// Time for NTP to correct a clock, and for a wrong one to be put right.
pub const SETTLING: Duration = Duration::from_secs(600);
const LEAST_JUMP: Duration = Duration::from_secs(60);

/// A billing month, known by its first day.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, serde::Serialize, serde::Deserialize)]
pub struct Month(pub NaiveDate);

impl Month {
    pub fn of(date: NaiveDate, reset_day: u8) -> Self {
        let this = reset_near(date, reset_day);
        if this <= date {
            return Self(this);
        }
        let earlier = date.checked_sub_months(Months::new(1));
        Self(reset_near(earlier.unwrap_or(date), reset_day))
    }

    pub fn next(self, reset_day: u8) -> Self {
        let later = self.0.checked_add_months(Months::new(1));
        Self(reset_near(later.unwrap_or(self.0), reset_day))
    }
}

/// The reset in the calendar month of `date`.
fn reset_near(date: NaiveDate, reset_day: u8) -> NaiveDate {
    let day = reset_day.min(date.num_days_in_month());
    date.with_day(day.into()).unwrap_or(date)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trust {
    /// It has jumped lately.
    Jumped,
    /// It has not been watched for long.
    Untried,
    Steady,
}

#[derive(Clone, Copy, Debug)]
pub struct Tick {
    /// `None` while the clock is not set.
    pub date: Option<NaiveDate>,
    pub trust: Trust,
    /// Since the last tick, by the monotonic clock.
    pub elapsed: Duration,
}

/// Compares the wall clock with the monotonic one.
#[derive(Default)]
pub struct Calendar {
    last: Option<(Instant, NaiveDateTime)>,
    steady_for: Duration,
    has_jumped: bool,
}

impl Calendar {
    pub fn tick(&mut self, now: Instant, local: NaiveDateTime) -> Tick {
        let (then, local_then) = self.last.replace((now, local)).unwrap_or((now, local));
        let elapsed = now.saturating_duration_since(then);
        let jump = (local - local_then).as_seconds_f64() - elapsed.as_secs_f64();
        self.steady_for += elapsed;
        if jump.abs() >= LEAST_JUMP.as_secs_f64() {
            (self.steady_for, self.has_jumped) = (Duration::ZERO, true);
        }
        Tick {
            date: Some(local.date()).filter(|date| PLAUSIBLE_YEARS.contains(&date.year())),
            trust: match () {
                () if self.steady_for >= SETTLING => Trust::Steady,
                () if self.has_jumped => Trust::Jumped,
                () => Trust::Untried,
            },
            elapsed,
        }
    }
}
