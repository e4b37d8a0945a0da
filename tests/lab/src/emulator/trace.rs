//! Capacity traces in Mahimahi's format: each line is a time in milliseconds at which the link
//! can deliver 1,500 bytes. A trace repeats when it ends.

use std::str::FromStr;
use std::time::Duration;

const CHANCE_BYTES: u64 = 1500;

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// In order, and the last is above 0.
    milliseconds: Vec<u64>,
}

impl Trace {
    pub fn new(milliseconds: Vec<u64>) -> Result<Trace, String> {
        if !milliseconds.is_sorted() || milliseconds.last().is_none_or(|&last| last == 0) {
            return Err("a trace's times must be in order and end above 0".into());
        }
        Ok(Trace { milliseconds })
    }

    fn period(&self) -> u64 {
        self.milliseconds[self.milliseconds.len() - 1]
    }

    /// Chances to deliver are numbered from 0, through all repetitions.
    fn time_of(&self, chance: u64) -> Duration {
        let count = self.milliseconds.len() as u64;
        let within = self.milliseconds[(chance % count) as usize];
        Duration::from_millis(chance / count * self.period() + within)
    }

    fn chances_before(&self, time: Duration) -> u64 {
        let Some(last) = (time.as_nanos().div_ceil(1_000_000) as u64).checked_sub(1) else {
            return 0;
        };
        let within = (self.milliseconds).partition_point(|&at| at <= last % self.period());
        last / self.period() * self.milliseconds.len() as u64 + within as u64
    }
}

impl FromStr for Trace {
    type Err = String;

    fn from_str(text: &str) -> Result<Trace, String> {
        let time = |(line, number): (&str, usize)| {
            (line.trim().parse::<u32>().map(u64::from))
                .map_err(|_| format!("line {number} is not a time in milliseconds"))
        };
        Trace::new(text.lines().zip(1..).map(time).collect::<Result<_, _>>()?)
    }
}

/// A trace being played. Frames may share a chance or span several; an unused one is lost.
pub(super) struct Playback {
    trace: Trace,
    began: Duration,
    skipped: Duration,
    /// How far into the trace's capacity the last frame reached.
    spent_bytes: u64,
}

impl Playback {
    pub fn new(trace: Trace, began: Duration, skipped: Duration) -> Playback {
        Playback {
            spent_bytes: trace.chances_before(skipped) * CHANCE_BYTES,
            trace,
            began,
            skipped,
        }
    }

    /// When the frame at the head of the queue leaves.
    pub fn departure(&self, arrival: Duration, bytes: usize) -> Duration {
        let last_byte = self.reach(arrival, bytes.max(1)) - 1;
        self.began + self.trace.time_of(last_byte / CHANCE_BYTES) - self.skipped
    }

    pub fn spend(&mut self, arrival: Duration, bytes: usize) {
        self.spent_bytes = self.reach(arrival, bytes);
    }

    fn reach(&self, arrival: Duration, bytes: usize) -> u64 {
        let position = arrival.saturating_sub(self.began) + self.skipped;
        let missed_bytes = self.trace.chances_before(position) * CHANCE_BYTES;
        self.spent_bytes.max(missed_bytes) + bytes as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn departures(skipped_ms: u64, frames: &[(u64, usize)]) -> Vec<u128> {
        let (trace, ms) = ("2\n2\n7\n10\n".parse().unwrap(), Duration::from_millis);
        let mut playback = Playback::new(trace, ms(100), ms(skipped_ms));
        let send = |&(arrival, bytes): &(u64, usize)| {
            let departure = playback.departure(ms(arrival), bytes);
            playback.spend(ms(arrival), bytes);
            departure.as_millis()
        };
        frames.iter().map(send).collect()
    }

    #[test]
    fn a_backlog_takes_every_chance_and_the_trace_repeats() {
        assert_eq!(
            departures(0, &[(100, 1500); 6]),
            [102, 102, 107, 110, 112, 112]
        );
    }

    #[test]
    fn frames_share_and_span_chances_but_cannot_save_them_up() {
        let frames = [(103, 700), (103, 700), (103, 700), (111, 100), (120, 1)];
        assert_eq!(departures(0, &frames), [107, 107, 110, 112, 120]);
    }

    #[test]
    fn playback_can_begin_anywhere() {
        assert_eq!(departures(25, &[(90, 1500); 3]), [102, 105, 107]);
    }

    #[test]
    fn a_trace_that_cannot_be_played_is_refused() {
        for text in ["", "0\n", "5\n4\n", "1\nfast\n", "-1\n"] {
            assert!(text.parse::<Trace>().is_err(), "{text:?}");
        }
    }
}
