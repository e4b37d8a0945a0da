//! Turns readings of an interface's counters, which may start again at any time, into amounts.

use serde::{Deserialize, Serialize};
use synrace_net::{Reading, Readings};

/// The last reading. The default is that of an interface that has yet to be created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter(Reading);

impl Meter {
    /// One that leaves out all that has passed so far.
    pub fn starting_at(readings: &Readings) -> Self {
        let first = readings.deleted.first().copied().or(readings.current);
        Self(first.unwrap_or_default())
    }

    /// Returns the bytes that have passed since the last call.
    pub fn advance(&mut self, readings: &Readings) -> [u64; 2] {
        let mut passed = [0_u64; 2];
        let deleted = readings.deleted.iter().map(|reading| (reading, true));
        for (reading, is_deleted) in deleted.chain(readings.current.iter().map(|r| (r, false))) {
            if reading.ifindex != self.0.ifindex {
                (self.0.ifindex, self.0.bytes) = (reading.ifindex, [0; 2]);
            }
            for ((last, now), passed) in self.0.bytes.iter_mut().zip(reading.bytes).zip(&mut passed)
            {
                // Some drivers clear their counters when they are reset, and some as they go.
                if now < *last && !is_deleted {
                    *last = 0;
                }
                *passed = passed.saturating_add(now.saturating_sub(*last));
                *last = now.max(*last);
            }
        }
        passed
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn at(ifindex: u32, bytes: [u64; 2]) -> Readings {
        Readings {
            deleted: Vec::new(),
            current: Some(Reading { ifindex, bytes }),
        }
    }

    #[test]
    fn counters_that_start_again_lose_nothing_that_was_seen() {
        let mut meter = Meter::starting_at(&at(5, [1000, 100]));
        assert_eq!(meter.advance(&at(5, [1500, 110])), [500, 10]);
        assert_eq!(meter.advance(&Readings::default()), [0, 0]);
        assert_eq!(meter.advance(&at(6, [2000, 7])), [2000, 7]);
        assert_eq!(meter.advance(&at(6, [30, 9])), [30, 2]);
    }

    #[test]
    fn deleted_interfaces_are_counted_to_their_end() {
        let mut meter = Meter::starting_at(&at(5, [1000, 100]));
        let deleted = [at(5, [1200, 40]), at(6, [30, 3])];
        let readings = Readings {
            deleted: deleted.iter().filter_map(|gone| gone.current).collect(),
            ..at(7, [4, 4])
        };
        assert_eq!(meter.advance(&readings), [234, 7]);
    }
}
