//! Frames that have been given to a subtunnel, and how they are packed into datagrams.

use std::collections::VecDeque;

use crate::frame::Frame;

#[derive(Default)]
pub struct SendQueue {
    frames: VecDeque<Frame>,
    /// How many at the front have jumped the queue.
    urgent: usize,
    bytes: usize,
}

impl SendQueue {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_urgent(&self) -> bool {
        self.urgent > 0
    }

    pub fn push(&mut self, frame: Frame, is_urgent: bool) {
        self.bytes += frame.size();
        if is_urgent {
            self.frames.insert(self.urgent, frame);
            self.urgent += 1;
        } else {
            self.frames.push_back(frame);
        }
    }

    /// Takes what fits one datagram. A frame is split only if no datagram could hold it.
    pub fn pack(&mut self, room: usize) -> Vec<Frame> {
        let (mut packed, mut left) = (Vec::with_capacity(1), room);
        while let Some(next) = self.frames.front_mut() {
            let size = next.size();
            if size > left {
                if size > room
                    && let Some(part) = next.split_to(left)
                {
                    self.bytes = self.bytes - size + next.size();
                    packed.push(part);
                }
                break;
            }
            packed.extend(self.frames.pop_front());
            self.urgent = self.urgent.saturating_sub(1);
            self.bytes -= size;
            left -= size;
        }
        packed
    }

    pub fn take_all(&mut self) -> VecDeque<Frame> {
        std::mem::take(self).frames
    }
}
