use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, Not};

use bytemuck::{Pod, Zeroable};

/// A set of links, each known by its slot. The datapath's `link_set` has the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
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
        slots
            .into_iter()
            .map(Self::of)
            .fold(Self::NONE, Self::bitor)
    }
}

impl BitAnd for LinkSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for LinkSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for LinkSet {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}

impl BitAndAssign for LinkSet {
    fn bitand_assign(&mut self, other: Self) {
        self.0 &= other.0;
    }
}

impl BitOrAssign for LinkSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
