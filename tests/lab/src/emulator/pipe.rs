//! One direction of a link: a drop-tail queue, a bottleneck, then a stretch of wire.
//! Times are offsets from any fixed moment; nothing here reads a clock.

use std::collections::VecDeque;
use std::time::Duration;

use super::trace::{Playback, Trace};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conditions {
    /// One way.
    pub delay: Duration,
    /// Up to this much is added to the delay, uniformly. Packets keep their order.
    pub jitter: Duration,
    /// Counts whole frames. `None` is unlimited.
    pub bits_per_second: Option<u64>,
    /// What may wait for the bottleneck, the packet being sent included.
    pub queue_bytes: usize,
    /// The probability of losing a packet, from 0 to 1.
    pub loss: f64,
    /// Nothing passes, not even ARP, while the carrier stays up.
    pub cut: bool,
}

impl Default for Conditions {
    fn default() -> Conditions {
        Conditions {
            delay: Duration::ZERO,
            jitter: Duration::ZERO,
            bits_per_second: None,
            queue_bytes: 256 * 1024,
            loss: 0.0,
            cut: false,
        }
    }
}

struct Timed<F> {
    at: Duration,
    frame: F,
}

pub struct Pipe<F = Vec<u8>> {
    conditions: Conditions,
    /// Takes the place of the rate.
    playback: Option<Playback>,
    random: fastrand::Rng,
    /// Stamped with their arrival. Departures are worked out late, so a new rate applies to them.
    queue: VecDeque<Timed<F>>,
    queued_bytes: usize,
    bottleneck_free_at: Duration,
    /// Stamped with their delivery.
    wire: VecDeque<Timed<F>>,
}

impl<F: AsRef<[u8]>> Pipe<F> {
    pub fn new(conditions: Conditions, seed: u64) -> Pipe<F> {
        Pipe {
            conditions,
            playback: None,
            random: fastrand::Rng::with_seed(seed),
            queue: VecDeque::new(),
            queued_bytes: 0,
            bottleneck_free_at: Duration::ZERO,
            wire: VecDeque::new(),
        }
    }

    pub fn conditions(&self) -> Conditions {
        self.conditions
    }

    /// Plays `trace` from `now` on, beginning `skipped` into it.
    pub fn follow(&mut self, now: Duration, trace: Trace, skipped: Duration) {
        self.drain_queue(now);
        self.playback = Some(Playback::new(trace, now, skipped));
    }

    pub fn change(&mut self, now: Duration, edit: impl FnOnce(&mut Conditions)) {
        self.drain_queue(now);
        let old_rate = self.conditions.bits_per_second;
        edit(&mut self.conditions);
        assert_ne!(
            self.conditions.bits_per_second,
            Some(0),
            "use `cut` to stop a link"
        );
        if self.conditions.bits_per_second != old_rate {
            // A faster rate must not be credited for time that has passed.
            self.bottleneck_free_at = now;
        }
        if self.conditions.cut {
            self.queue.clear();
            self.queued_bytes = 0;
            self.wire.clear();
        }
    }

    pub fn offer(&mut self, now: Duration, frame: F) {
        self.drain_queue(now);
        let bytes = frame.as_ref().len();
        let lost = self.random.f64() < self.conditions.loss;
        let overflows = self.queued_bytes + bytes > self.conditions.queue_bytes;
        if !(self.conditions.cut || lost || overflows) {
            self.queued_bytes += bytes;
            self.queue.push_back(Timed { at: now, frame });
        }
    }

    /// The next moment at which a frame moves: a delivery, or a departure that will lead to one.
    pub fn next_event(&mut self, now: Duration) -> Option<Duration> {
        self.drain_queue(now);
        self.wire
            .front()
            .map(|head| head.at)
            .or_else(|| self.next_departure())
    }

    pub fn take_due(&mut self, now: Duration) -> Option<F> {
        self.drain_queue(now);
        self.wire
            .pop_front_if(|head| head.at <= now)
            .map(|head| head.frame)
    }

    fn next_departure(&self) -> Option<Duration> {
        let head = self.queue.front()?;
        let bytes = head.frame.as_ref().len();
        if let Some(playback) = &self.playback {
            return Some(playback.departure(head.at, bytes));
        }
        let sending = self
            .conditions
            .bits_per_second
            .map_or(Duration::ZERO, |rate| {
                Duration::from_nanos(bytes as u64 * 8 * 1_000_000_000 / rate)
            });
        Some(head.at.max(self.bottleneck_free_at) + sending)
    }

    fn drain_queue(&mut self, now: Duration) {
        while let Some(departure) = self.next_departure().filter(|&at| at <= now)
            && let Some(Timed { at, frame }) = self.queue.pop_front()
        {
            let bytes = frame.as_ref().len();
            self.queued_bytes -= bytes;
            if let Some(playback) = &mut self.playback {
                playback.spend(at, bytes);
            }
            self.bottleneck_free_at = departure;
            let jitter = self.conditions.jitter.mul_f64(self.random.f64());
            self.wire.push_back(Timed {
                at: departure + self.conditions.delay + jitter,
                frame,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ms;

    /// At this rate a frame of 1,000 bytes takes a millisecond.
    const RATE: Option<u64> = Some(8_000_000);

    fn loaded(conditions: Conditions, seed: u64, frames: u8) -> Pipe {
        let mut pipe = Pipe::new(conditions, seed);
        (0..frames).for_each(|tag| pipe.offer(ms(0), vec![tag; 1000]));
        pipe
    }

    /// Jumps from event to event, and lists each delivery's time and tag.
    fn deliveries(pipe: &mut Pipe, mut now: Duration) -> Vec<(Duration, u8)> {
        let mut delivered = Vec::new();
        while let Some(next) = pipe.next_event(now) {
            now = now.max(next);
            delivered.extend(pipe.take_due(now).map(|frame| (now, frame[0])));
        }
        delivered
    }

    #[test]
    fn a_frame_is_held_for_the_delay() {
        let mut pipe = loaded(
            Conditions {
                delay: ms(40),
                ..Conditions::default()
            },
            0,
            1,
        );
        assert_eq!(pipe.take_due(ms(39)), None);
        assert_eq!(deliveries(&mut pipe, ms(39)), [(ms(40), 0)]);
    }

    #[test]
    fn the_rate_spaces_frames_and_a_full_queue_drops_the_newest() {
        let conditions = Conditions {
            delay: ms(10),
            bits_per_second: RATE,
            queue_bytes: 3000,
            ..Conditions::default()
        };
        let mut pipe = loaded(conditions, 0, 5);
        assert_eq!(
            deliveries(&mut pipe, ms(0)),
            [(ms(11), 0), (ms(12), 1), (ms(13), 2)]
        );
    }

    #[test]
    fn idle_time_earns_no_burst() {
        let mut pipe = loaded(
            Conditions {
                bits_per_second: RATE,
                ..Conditions::default()
            },
            0,
            0,
        );
        (0..2).for_each(|tag| pipe.offer(ms(100), vec![tag; 1000]));
        assert_eq!(deliveries(&mut pipe, ms(100)), [(ms(101), 0), (ms(102), 1)]);
    }

    #[test]
    fn a_new_rate_applies_to_frames_already_queued() {
        let mut pipe = loaded(
            Conditions {
                bits_per_second: RATE,
                ..Conditions::default()
            },
            0,
            3,
        );
        pipe.change(ms(1), |conditions| {
            conditions.bits_per_second = Some(800_000)
        });
        assert_eq!(
            deliveries(&mut pipe, ms(1)),
            [(ms(1), 0), (ms(11), 1), (ms(21), 2)]
        );
    }

    #[test]
    fn jitter_stays_in_bounds_and_keeps_order() {
        let conditions = Conditions {
            delay: ms(10),
            jitter: ms(5),
            ..Conditions::default()
        };
        let delivered = deliveries(&mut loaded(conditions, 1, 100), ms(0));
        assert!(delivered.iter().map(|&(_, tag)| tag).eq(0..100));
        assert!(
            delivered
                .iter()
                .all(|(at, _)| (ms(10)..=ms(15)).contains(at))
        );
        assert!(delivered[99].0 > ms(14));
    }

    #[test]
    fn loss_follows_the_probability_and_the_seed() {
        let conditions = Conditions {
            loss: 0.25,
            ..Conditions::default()
        };
        let survivors = |seed| deliveries(&mut loaded(conditions, seed, 200), ms(0));
        assert!((130..170).contains(&survivors(1).len()));
        assert_eq!(survivors(1), survivors(1));
        assert_ne!(survivors(1), survivors(2));
    }

    #[test]
    fn a_cut_loses_frames_in_flight_and_new_ones_until_mended() {
        let mut pipe = loaded(
            Conditions {
                delay: ms(10),
                ..Conditions::default()
            },
            0,
            1,
        );
        pipe.change(ms(1), |conditions| conditions.cut = true);
        pipe.offer(ms(2), vec![1]);
        pipe.change(ms(3), |conditions| conditions.cut = false);
        pipe.offer(ms(4), vec![2]);
        assert_eq!(deliveries(&mut pipe, ms(4)), [(ms(14), 2)]);
    }
}
