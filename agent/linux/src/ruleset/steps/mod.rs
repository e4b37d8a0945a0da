//! A rule as the steps that a packet takes through it, exact enough to tell which packets get how far.

mod iptables;
mod nftables;

use std::net::IpAddr;

pub use nftables::{CONTENT, decode};

/// The bits of `ct state`.
pub const INVALID: u32 = 1;
pub const ESTABLISHED: u32 = 2;
pub const NEW: u32 = 8;
pub const UNTRACKED: u32 = 64;

#[derive(Clone, Debug)]
pub enum Step {
    /// It loads part of the packet.
    Reads(Operand),
    /// The rule ends here unless this holds.
    Test(Test),
    /// A test whose outcome we cannot tell, but which is the same for all of a flow's packets.
    TestOfFlow,
    /// A test whose outcome differs among a flow's packets. The text completes "the rule ...".
    TestOfPacket(String),
    /// It does something with each packet.
    Acts(String),
    Logs,
    /// It sets the mark or the priority, which only a qdisc would miss.
    Classifies,
    Untracks,
    Verdict(Verdict),
    /// The tests exclude each other.
    VerdictMap(Vec<(Test, Verdict)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Continue,
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

#[derive(Clone, Debug)]
pub struct Test {
    /// Each with its offset in the key. What lies between them is unknown.
    pub operands: Vec<(usize, Operand)>,
    pub keys: Keys,
    pub is_inverted: bool,
}

#[derive(Clone, Debug)]
pub enum Keys {
    Listed(Vec<KeyRange>),
    /// A named set, which may be a block list too large to read without need.
    Set(String),
}

/// In a concatenation, each field has its own range.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyRange {
    pub first: Vec<u8>,
    pub last: Vec<u8>,
}

/// Its numbers are the register's bytes, from the top of a `u128` down.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub subject: Subject,
    pub length: usize,
    pub mask: u128,
    pub xor: u128,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// These two have an offset into their header.
    Network(usize),
    Transport(usize),
    Family,
    EtherType,
    Protocol,
    Interface {
        is_exit: bool,
        by_name: bool,
    },
    State,
    Direction,
    /// As conntrack has it for the flow's outbound packets.
    Original(End),
    /// The same in every plain forwarded packet.
    Fixed(u128),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Source,
    Destination,
    SourcePort,
    DestinationPort,
}

impl End {
    pub fn reversed(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
            Self::SourcePort => Self::DestinationPort,
            Self::DestinationPort => Self::SourcePort,
        }
    }
}

/// The first 16 bytes as a number, with `padding` for those that are missing.
pub fn aligned(bytes: &[u8], padding: u8) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|at| *bytes.get(at).unwrap_or(&padding)))
}

impl Operand {
    pub fn new(subject: Subject, length: usize) -> Self {
        Self {
            subject,
            length,
            mask: u128::MAX,
            xor: 0,
        }
    }
}

impl KeyRange {
    pub fn new(first: &[u8], last: &[u8]) -> Self {
        Self {
            first: first.to_vec(),
            last: last.to_vec(),
        }
    }
}

impl Test {
    /// `None` unless it tests the destination address alone. A named set may hold any.
    pub(super) fn admits_destination(&self, address: IpAddr) -> Option<bool> {
        let (at, value) = match address {
            IpAddr::V4(address) => (16, aligned(&address.octets(), 0)),
            IpAddr::V6(address) => (24, address.to_bits()),
        };
        let [(0, operand)] = self.operands[..] else {
            return None;
        };
        (operand.subject == Subject::Network(at)).then(|| match &self.keys {
            Keys::Set(_) => true,
            Keys::Listed(keys) => {
                let value = value & operand.mask ^ operand.xor;
                let holds = |key: &KeyRange| {
                    (aligned(&key.first, 0)..=aligned(&key.last, 0xff)).contains(&value)
                };
                keys.iter().any(holds) != self.is_inverted
            }
        })
    }
}

impl Step {
    /// Whether it is a test of `ct state` that a packet in this state fails.
    pub(super) fn stops(&self, state: u32) -> bool {
        let Self::Test(Test {
            operands,
            keys: Keys::Listed(ranges),
            is_inverted,
        }) = self
        else {
            return false;
        };
        let [
            (
                0,
                Operand {
                    subject: Subject::State,
                    mask,
                    xor,
                    ..
                },
            ),
        ] = operands[..]
        else {
            return false;
        };
        let value = aligned(&state.to_ne_bytes(), 0) & mask ^ xor;
        let holds = |range: &KeyRange| {
            (aligned(&range.first, 0)..=aligned(&range.last, 0xff)).contains(&value)
        };
        ranges.iter().any(holds) == *is_inverted
    }
}

impl Test {
    fn of(operand: Operand, ranges: Vec<KeyRange>, is_inverted: bool) -> Step {
        Step::Test(Self {
            operands: vec![(0, operand)],
            keys: Keys::Listed(ranges),
            is_inverted,
        })
    }
}
