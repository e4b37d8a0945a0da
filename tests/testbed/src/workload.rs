//! What the clients download: many short flows, some that come and go, a few long ones.

use std::ops::Range;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct Burst {
    /// Since the run began.
    pub due: Duration,
    pub bytes: u32,
}

/// The bursts of one connection, which is opened when the first is due.
pub type Connection = Vec<Burst>;

struct FlowClass {
    per_second: f64,
    bursts: usize,
    /// Every doubling within the range is equally likely.
    kilobytes: Range<f64>,
}

/// Together about 1.7 Mbit/s, so that five times as much and the video fill two LTE links.
const FLOW_CLASSES: [FlowClass; 3] = [
    FlowClass {
        per_second: 4.0,
        bursts: 1,
        kilobytes: 1.0..50.0,
    },
    FlowClass {
        per_second: 1.0,
        bursts: 5,
        kilobytes: 2.0..60.0,
    },
    FlowClass {
        per_second: 0.125,
        bursts: 1,
        kilobytes: 300.0..1200.0,
    },
];
const PAUSE_SECONDS: Range<f64> = 1.0..5.0;

/// In the order of opening. As in the paper, a `multiple` repeats each connection at the same moment.
pub fn connections(seed: u64, length: Duration, multiple: usize) -> Vec<Connection> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut within = |range: &Range<f64>| range.start + random.f64() * (range.end - range.start);
    let (seconds, mut connections) = (length.as_secs_f64(), Vec::new());
    for class in &FLOW_CLASSES {
        let logarithms = class.kilobytes.start.ln()..class.kilobytes.end.ln();
        for _ in 0..(class.per_second * seconds).round() as usize {
            let (mut due, mut connection) = (within(&(0.0..seconds)), Connection::new());
            while connection.len() < class.bursts && due < seconds {
                connection.push(Burst {
                    due: Duration::from_secs_f64(due),
                    bytes: (1e3 * within(&logarithms).exp()) as u32,
                });
                due += within(&PAUSE_SECONDS);
            }
            connections.extend(std::iter::repeat_n(connection, multiple));
        }
    }
    connections.sort_by_key(|connection| connection[0].due);
    connections
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_load_is_as_documented_and_follows_the_seed() {
        let hour = Duration::from_secs(3600);
        for (multiple, expected) in [(1, 1.6..1.8), (5, 8.0..9.0)] {
            let bursts = connections(1, hour, multiple).concat();
            let bytes: f64 = bursts.iter().map(|burst| f64::from(burst.bytes)).sum();
            assert!(expected.contains(&(bytes * 8e-6 / 3600.0)), "{bytes}");
        }
        assert_eq!(connections(1, hour / 60, 1), connections(1, hour / 60, 1));
        assert_ne!(connections(1, hour / 60, 1), connections(2, hour / 60, 1));
    }
}
