//! The traffic class that a rule gives its flows.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Class {
    pub priority: bool,
    pub replicate: bool,
}

impl Class {
    pub const ALL: [Self; 4] = [
        Self::from_bits(0),
        Self::from_bits(1),
        Self::from_bits(2),
        Self::from_bits(3),
    ];

    pub(crate) const fn from_bits(bits: u8) -> Self {
        Self {
            priority: bits & 1 != 0,
            replicate: bits & 2 != 0,
        }
    }

    /// Its index in [`Class::ALL`], which is also its code in frames.
    pub fn index(self) -> usize {
        usize::from(self.priority) | usize::from(self.replicate) << 1
    }
}
