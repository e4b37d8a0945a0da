//! Puts the packets of striped flows back in order.
//!
//! Each names the one before it in its flow, and waits only for that. So a gap holds up no other flow, and a
//! flow that has no gap needs no state.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::packet::Header;

/// The sender repeats a lost packet, and after a link's death that takes two of its round trips and more.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const MAX_HELD_BYTES: usize = 8 << 20;
/// The memory that a packet takes beyond its bytes, so that small ones are bounded too.
const PACKET_COST: usize = 192;
/// Bounds the deadlines of packets that have already left.
const MAX_DEADLINES: usize = 1 << 17;

type Packet = (Header, Vec<u8>);

#[derive(Default)]
pub struct Reorder {
    /// By number, each with the number that it waits for.
    held: HashMap<u32, (u32, Packet)>,
    /// The other way round.
    successors: HashMap<u32, u32>,
    deadlines: VecDeque<(Instant, u32)>,
    cost: usize,
    pub ready: VecDeque<Packet>,
}

impl Reorder {
    /// `previous` is its flow's packet before it, and whether that has arrived.
    pub fn add(
        &mut self,
        now: Instant,
        number: u32,
        previous: Option<(u32, bool)>,
        packet: Packet,
    ) {
        let awaited = previous
            .filter(|(previous, has_arrived)| !has_arrived || self.held.contains_key(previous));
        match awaited {
            // Only a dishonest peer uses a number twice.
            Some((previous, _))
                if !self.successors.contains_key(&previous) && !self.held.contains_key(&number) =>
            {
                self.cost += packet.1.len() + PACKET_COST;
                self.successors.insert(previous, number);
                self.held.insert(number, (previous, packet));
                self.deadlines.push_back((now + LONGEST_WAIT, number));
            }
            _ => {
                self.ready.push_back(packet);
                self.release_after(number);
            }
        }
        self.expire(now);
    }

    fn release_after(&mut self, mut number: u32) {
        while let Some(next) = self.successors.remove(&number)
            && let Some((_, packet)) = self.held.remove(&next)
        {
            self.cost -= packet.1.len() + PACKET_COST;
            self.ready.push_back(packet);
            number = next;
        }
    }

    /// Gives up on the gaps that are too old, or behind which too much is waiting. Returns when to do so again.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let (deadline, mut number) = *self.deadlines.front()?;
            let has_room = self.cost <= MAX_HELD_BYTES && self.deadlines.len() <= MAX_DEADLINES;
            if now < deadline && has_room && self.held.contains_key(&number) {
                return Some(deadline);
            }
            self.deadlines.pop_front();
            // The count ends a circle of numbers.
            let mut steps = 0..self.held.len();
            if self.held.contains_key(&number) {
                while let Some((previous, _)) =
                    self.held.get(&number).filter(|_| steps.next().is_some())
                {
                    number = *previous;
                }
                self.release_after(number);
            }
        }
    }

    pub fn packets(&self) -> usize {
        self.held.len() + self.ready.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::simulation::{CLIENT, SERVER, udp};

    /// Each is a number, the one before it, and whether that has arrived. Returns those that may leave.
    fn add(reorder: &mut Reorder, now: Instant, arrivals: &[(u16, u32, bool)]) -> Vec<u16> {
        for &(number, previous, has_arrived) in arrivals {
            let packet = udp((CLIENT, number), (SERVER, 1), &[0; 1000]);
            reorder.add(
                now,
                number.into(),
                Some((previous, has_arrived)),
                (Header::of(&packet).unwrap(), packet),
            );
        }
        reorder.expire(now);
        reorder
            .ready
            .drain(..)
            .map(|(header, _)| header.flow.ports.0)
            .collect()
    }

    #[test]
    fn a_gap_holds_only_its_own_flow_and_not_for_ever() {
        let (now, reorder) = (Instant::now(), &mut Reorder::default());
        assert_eq!(
            add(
                reorder,
                now,
                &[(7, 5, false), (5, 3, false), (4, 2, true), (9, 7, true)]
            ),
            [4]
        );
        assert_eq!(
            add(
                reorder,
                now,
                &[(3, 1, true), (13, 12, false), (12, 11, false)]
            ),
            [3, 5, 7, 9]
        );
        assert_eq!(add(reorder, now + LONGEST_WAIT, &[]), [12, 13]);
        assert_eq!(
            (reorder.packets(), reorder.cost, reorder.successors.len()),
            (0, 0, 0)
        );
    }

    #[test]
    fn what_waits_is_bounded_and_none_of_it_is_lost() {
        let (now, reorder) = (Instant::now(), &mut Reorder::default());
        let chain: Vec<_> = (2..10_000)
            .map(|number| (number, u32::from(number) - 1, number > 2))
            .collect();
        assert!(add(reorder, now, &chain).into_iter().eq(2..10_000));
        assert_eq!(
            add(reorder, now, &[(1, 2, false), (2, 1, true), (3, 1, true)]),
            [3, 2, 1][..1]
        );
        assert_eq!(add(reorder, now + LONGEST_WAIT, &[]).len(), 2);
    }
}
