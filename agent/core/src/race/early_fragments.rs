//! Inbound fragments that overtook their datagram's first, the only one that says whose they are.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use synrace_common::Datagram;

/// At most 2 KiB each. The oldest gives way, so a flood harms only while it lasts.
const MAX_HELD: usize = 256;

/// Far longer than any reordering, and too short for a sender to use the ID again.
const MAX_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct EarlyFragments(VecDeque<Held>);

struct Held {
    datagram: Datagram,
    since: Instant,
    frame: Vec<u8>,
}

impl EarlyFragments {
    pub fn hold(&mut self, now: Instant, datagram: Datagram, frame: &[u8]) {
        if self.0.len() == MAX_HELD {
            self.0.pop_front();
        }
        self.0.push_back(Held {
            datagram,
            since: now,
            frame: frame.to_vec(),
        });
    }

    /// Takes the frames that were waiting for this first fragment.
    pub fn release(&mut self, now: Instant, datagram: Datagram) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        self.0.retain(|held| now - held.since <= MAX_WAIT);
        self.0.retain_mut(|held| {
            if held.datagram == datagram {
                frames.push(std::mem::take(&mut held.frame));
            }
            held.datagram != datagram
        });
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn datagram(id: usize) -> Datagram {
        Datagram {
            id: id as u32,
            ..Datagram::default()
        }
    }

    #[test]
    fn a_first_fragment_releases_its_own_recent_ones_once() {
        let (mut early, now) = (EarlyFragments::default(), Instant::now());
        for (id, frame) in [(1, b"a"), (2, b"b"), (1, b"c")] {
            early.hold(now, datagram(id), frame);
        }
        assert_eq!(early.release(now, datagram(1)), [b"a", b"c"]);
        assert!(early.release(now, datagram(1)).is_empty());
        assert!(early.release(now + MAX_WAIT * 2, datagram(2)).is_empty());
    }

    #[test]
    fn the_oldest_gives_way() {
        let (mut early, now) = (EarlyFragments::default(), Instant::now());
        (0..=MAX_HELD).for_each(|id| early.hold(now, datagram(id), b"a"));
        assert!(early.release(now, datagram(0)).is_empty());
        assert_eq!(early.release(now, datagram(1)), [b"a"]);
    }
}
