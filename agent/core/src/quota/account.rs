//! One link's count for the month.
//!
//! A clock that has jumped ahead looks just like a router that was off for a while. So the count of
//! a month that seems over is only set aside, and is taken up again if the clock comes back.

use std::mem;
use std::time::Duration;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};

use super::calendar::{Month, Tick, Trust};
use super::meter::Meter;

/// After this much running time a reset day has passed, whatever the clock says.
const OVER_A_MONTH: Duration = Duration::from_secs(32 * 86_400);
const MAX_SET_ASIDE: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    bytes: u64,
    /// The month that `bytes` began in. It stays when the clock goes back.
    month: Option<Month>,
    /// The last date that was believed.
    today: Option<NaiveDate>,
    reset_day: u8,
    running_time: Duration,
    /// The part of `bytes` that came while the clock showed a later month, not yet believed.
    undecided: u64,
    set_aside: Vec<(Month, u64)>,
    pub meter: Meter,
    /// Its link has no quota at present, so the meter is not being read.
    #[serde(default)]
    pub is_paused: bool,
}

impl Account {
    pub fn used(&self) -> u64 {
        let returned_to = (self.set_aside.iter()).find(|(month, _)| Some(*month) == self.current());
        (self.bytes).saturating_add(returned_to.map_or(0, |(_, bytes)| *bytes))
    }

    pub fn resets_on(&self) -> Option<NaiveDate> {
        Some(self.current()?.next(self.reset_day).0)
    }

    fn current(&self) -> Option<Month> {
        Some(Month::of(self.today?, self.reset_day))
    }

    pub fn count(&mut self, bytes: u64, tick: Tick, reset_day: u8) {
        self.running_time = self.running_time.saturating_add(tick.elapsed);
        if self.running_time > OVER_A_MONTH {
            self.restart(0, None, reset_day);
        } else if reset_day != self.reset_day {
            self.restart(self.used(), self.today, reset_day);
        }
        self.bytes = self.bytes.saturating_add(bytes);
        let Some(date) = tick.date else { return };
        let shown = Month::of(date, reset_day);
        let current = self.current().unwrap_or(shown);
        self.month.get_or_insert(shown);
        let is_new = shown > current && Some(shown) != self.month;
        self.undecided = match is_new {
            true => self.undecided.saturating_add(bytes),
            false => 0,
        };
        let is_believed = match tick.trust {
            Trust::Steady => true,
            Trust::Untried => shown == current || shown == current.next(reset_day),
            Trust::Jumped => shown == current,
        };
        if is_believed {
            self.today = Some(date);
            if is_new {
                self.turn_to(shown);
            }
        }
    }

    fn restart(&mut self, bytes: u64, today: Option<NaiveDate>, reset_day: u8) {
        *self = Self {
            bytes,
            month: today.map(|today| Month::of(today, reset_day)),
            today,
            reset_day,
            meter: self.meter,
            ..Self::default()
        };
    }

    fn turn_to(&mut self, month: Month) {
        let carried = mem::take(&mut self.undecided);
        let known = self.set_aside.iter().position(|(other, _)| *other == month);
        let resumed = known.map_or(0, |index| self.set_aside.remove(index).1);
        let ended = mem::replace(&mut self.bytes, resumed.saturating_add(carried));
        if let Some(old) = self.month.replace(month) {
            self.set_aside
                .insert(0, (old, ended.saturating_sub(carried)));
            self.set_aside.truncate(MAX_SET_ASIDE);
        }
        self.running_time = Duration::ZERO;
    }
}
