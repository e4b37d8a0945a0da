//! Holds a refusal until the other links have had their time. It is then replayed, and the datapath
//! delivers it unless another link has won meanwhile.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use synrace_common::REFUSAL_WAIT_FACTOR;

/// A refusal beyond these is not replayed; the client's next SYN brings it back.
const MAX_HELD: usize = 2048;

/// The earliest first: when it is due, its link, and its frame.
#[derive(Default)]
pub struct Refusals(VecDeque<(Instant, usize, Vec<u8>)>);

impl Refusals {
    pub fn hold(&mut self, now: Instant, wait: Duration, link: usize, frame: &[u8]) {
        if !frame.is_empty() && self.0.len() < MAX_HELD {
            let place = self.0.partition_point(|(due, ..)| *due <= now + wait);
            self.0.insert(place, (now + wait, link, frame.to_vec()));
        }
    }

    /// A resolver may refuse every query on some link, which must leave room for TCP.
    pub fn hold_datagram(&mut self, now: Instant, wait: Duration, link: usize, frame: &[u8]) {
        if self.0.len() < MAX_HELD / 2 {
            self.hold(now, wait * REFUSAL_WAIT_FACTOR, link, frame);
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.0.front().map(|(due, ..)| *due)
    }

    pub fn next_due(&mut self, now: Instant) -> Option<(usize, Vec<u8>)> {
        let (_, link, frame) = self.0.pop_front_if(|(due, ..)| *due <= now)?;
        Some((link, frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_datagrams_neither_crowds_out_nor_delays_a_connections_refusal() {
        let (mut refusals, now, wait) =
            (Refusals::default(), Instant::now(), Duration::from_secs(1));
        (0..MAX_HELD).for_each(|_| refusals.hold_datagram(now, wait, 0, b"dns"));
        refusals.hold(now, wait, 1, b"rst");
        assert_eq!(refusals.next_due(now), None);
        assert_eq!(refusals.next_due(now + wait), Some((1, b"rst".into())));
        assert_eq!(refusals.due(), Some(now + wait * REFUSAL_WAIT_FACTOR));
    }
}
