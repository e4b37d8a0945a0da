//! A link's rate, RTT and buffer.

use std::time::Duration;

use synrace_lab::emulator::{Conditions, Direction};
use synrace_lab::{Link, Wan, ms};

/// An Internet link as a run begins. Rates are in Mbit/s.
#[derive(Clone, Copy)]
pub struct Line {
    pub down: u64,
    pub up: u64,
    pub rtt: Duration,
    /// How long a full queue takes to drain.
    pub buffer: Duration,
    pub jitter: Duration,
    /// The share of the packets that is lost, each way.
    pub loss: f64,
    pub cellular: bool,
    pub neighbour: bool,
}

impl Line {
    /// With the buffer of a consumer's modem.
    pub const fn new(rate: u64, rtt_ms: u64) -> Line {
        Line {
            down: rate,
            up: rate,
            rtt: ms(rtt_ms),
            buffer: ms(100),
            jitter: Duration::ZERO,
            loss: 0.0,
            cellular: false,
            neighbour: false,
        }
    }

    pub const fn with_neighbour(self) -> Line {
        Line {
            neighbour: true,
            ..self
        }
    }

    pub fn link(&self) -> Link {
        let link = if self.cellular {
            Link::tun(self.rtt)
        } else {
            Link::tap(self.rtt)
        };
        if self.neighbour {
            link.with_neighbour()
        } else {
            link
        }
    }

    pub fn shape(&self, wan: &Wan) {
        for (direction, rate) in [(Direction::Down, self.down), (Direction::Up, self.up)] {
            wan.change_one_way(direction, |conditions| {
                set_bottleneck(conditions, rate * 1_000_000, self.buffer);
                conditions.jitter = self.jitter;
                conditions.loss = self.loss;
            });
        }
    }

    /// The most that TCP can download, in bit/s: a full Ethernet frame holds 1,448 bytes of it.
    pub fn goodput(&self) -> f64 {
        self.down as f64 * 1e6 * 1448.0 / 1514.0
    }
}

pub fn set_bottleneck(conditions: &mut Conditions, bits_per_second: u64, buffer: Duration) {
    conditions.bits_per_second = Some(bits_per_second);
    conditions.queue_bytes = (bits_per_second as f64 / 8.0 * buffer.as_secs_f64()) as usize;
}
