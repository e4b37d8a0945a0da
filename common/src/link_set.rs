use std::ops::Not;

use bytemuck::{Pod, Zeroable};
use derive_more::{BitAnd, BitAndAssign, BitOr, BitOrAssign};

/// A set of links, each known by its slot. The datapath's `link_set` has the same bits.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Pod,
    Zeroable,
    BitAnd,
    BitAndAssign,
    BitOr,
    BitOrAssign,
)]
#[repr(transparent)]
pub struct LinkSet(pub u8);

impl LinkSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);

    pub fn of(slot: usize) -> Self {
        Self(1 << slot)
    }

    pub fn contains(self, slot: usize) -> bool {
        self.intersects(Self::of(slot))
    }

    pub fn intersects(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn has_several(self) -> bool {
        self.0.count_ones() > 1
    }

    pub fn set(&mut self, slot: usize, is_in: bool) {
        self.0 = self.0 & !(1 << slot) | u8::from(is_in) << slot;
    }

    pub fn slots(self) -> impl Iterator<Item = usize> + Clone {
        (0..u8::BITS as usize).filter(move |slot| self.contains(*slot))
    }

    pub fn filter(self, test: impl Fn(usize) -> bool) -> Self {
        self.slots().filter(|slot| test(*slot)).collect()
    }
}

impl FromIterator<usize> for LinkSet {
    fn from_iter<Slots: IntoIterator<Item = usize>>(slots: Slots) -> Self {
        Self(slots.into_iter().fold(0, |bits, slot| bits | 1 << slot))
    }
}

impl Not for LinkSet {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}
