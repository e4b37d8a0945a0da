//! A stream's receive buffer. Bytes may arrive in any order, and more than once.

use std::collections::VecDeque;

use rangemap::RangeSet;

use super::credit::{Charge, limit};

#[derive(Default)]
pub struct RecvBuffer {
    /// From `consumed` on. Gaps hold zeroes.
    buffer: VecDeque<u8>,
    pub consumed: u64,
    /// The end of what has come without a gap.
    in_order: u64,
    /// What has come beyond it.
    early: RangeSet<u64>,
    pub reported: u64,
    /// Known once the other end has finished or reset the stream.
    pub length: Option<u64>,
}

impl RecvBuffer {
    pub fn held(&self) -> u64 {
        self.buffer.len() as u64
    }

    pub fn gaps(&self) -> usize {
        self.early.len()
    }

    pub fn reordered_bytes(&self) -> u64 {
        self.early.iter().map(|range| range.end - range.start).sum()
    }

    /// Fails if the chunk is past the stream's end or its credit.
    pub fn insert(&mut self, offset: u64, bytes: &[u8]) -> Option<()> {
        let end = offset + bytes.len() as u64;
        let credit = self.consumed + limit(self.consumed, Charge::default());
        if end > self.length.unwrap_or(u64::MAX).min(credit) {
            return None;
        }
        let start = offset.max(self.in_order);
        if start >= end {
            return Some(());
        }
        let bytes = &bytes[(start - offset) as usize..];
        let place = (start - self.consumed) as usize;
        if place >= self.buffer.len() {
            self.buffer.resize(place, 0);
            self.buffer.extend(bytes);
        } else {
            self.buffer
                .resize(self.buffer.len().max(place + bytes.len()), 0);
            (self.buffer.range_mut(place..).zip(bytes)).for_each(|(old, new)| *old = *new);
        }
        if start == self.in_order && self.early.is_empty() {
            self.in_order = end;
            return Some(());
        }
        self.early.insert(start..end);
        if let Some(first) = self.early.first()
            && first.start == self.in_order
        {
            self.in_order = first.end;
            self.early.remove(first.clone());
        }
        Some(())
    }

    /// Fails if that contradicts what is known.
    pub fn set_length(&mut self, length: u64) -> Option<()> {
        let is_possible = length >= self.consumed + self.held();
        (is_possible && *self.length.get_or_insert(length) == length).then_some(())
    }

    pub fn has_all(&self) -> bool {
        self.length == Some(self.in_order)
    }

    /// Some or all of what the reader may have now.
    pub fn readable(&self) -> &[u8] {
        let front = self.buffer.as_slices().0;
        &front[..front.len().min((self.in_order - self.consumed) as usize)]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.buffer.drain(..bytes);
        self.consumed += bytes as u64;
    }

    /// A ring buffer touches all of its memory in time, so give back unused capacity.
    pub fn shrink(&mut self) {
        if self.buffer.capacity() > self.buffer.len() / 4 * 5 {
            self.buffer.shrink_to_fit();
        }
    }
}
