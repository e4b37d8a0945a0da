//! Reassembles packets from their fragments, and drops duplicates.

use std::num::NonZeroUsize;

use lru::LruCache;
use rangemap::RangeSet;
use smart_default::SmartDefault;

use crate::drops::{Drops, Reason};
use crate::frame::Fragment;

/// A duplicate is recognised if fewer packets than this have arrived since the original.
pub const DUPLICATE_WINDOW: usize = 1 << 14;
const MAX_UNFINISHED: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// More fragments than an honest peer cuts a packet into.
const MAX_GAPS: usize = 32;

struct Unfinished {
    bytes: Vec<u8>,
    present: RangeSet<usize>,
}

#[derive(SmartDefault)]
pub struct Reassembly {
    /// The latest finished packet number, indexed by that number modulo the window.
    finished: Vec<u32>,
    #[default(LruCache::sparse(MAX_UNFINISHED))]
    unfinished: LruCache<u32, Unfinished>,
}

impl Reassembly {
    pub fn add(&mut self, fragment: Fragment, drops: &mut Drops) -> Option<Vec<u8>> {
        // Allocated on first use, as a hub may have many peers that never connect.
        self.finished.resize(DUPLICATE_WINDOW, 0);
        let (number, index) = (fragment.packet, fragment.packet as usize % DUPLICATE_WINDOW);
        if self.finished[index] == number {
            drops.count(Reason::Duplicate);
            return None;
        }
        let packet = match fragment.is_whole() {
            true => fragment.bytes.to_vec(),
            false => self.complete(fragment, drops)?,
        };
        self.finished[index] = number;
        self.unfinished.pop(&number);
        Some(packet)
    }

    pub fn has_finished(&self, number: u32) -> bool {
        self.finished.get(number as usize % DUPLICATE_WINDOW) == Some(&number)
    }

    fn complete(&mut self, fragment: Fragment, drops: &mut Drops) -> Option<Vec<u8>> {
        let length = usize::from(fragment.packet_length);
        if !self.unfinished.contains(&fragment.packet) {
            let empty = Unfinished {
                bytes: vec![0; length],
                present: RangeSet::new(),
            };
            if self.unfinished.push(fragment.packet, empty).is_some() {
                drops.count(Reason::Incomplete);
            }
        }
        let Unfinished { bytes, present } = self.unfinished.get_mut(&fragment.packet)?;
        if bytes.len() != length || present.len() > MAX_GAPS {
            drops.count(Reason::MalformedFrame);
            return None;
        }
        let range =
            usize::from(fragment.offset)..usize::from(fragment.offset) + fragment.bytes.len();
        bytes[range.clone()].copy_from_slice(&fragment.bytes);
        present.insert(range);
        (present.first() == Some(&(0..length))).then(|| std::mem::take(bytes))
    }
}
