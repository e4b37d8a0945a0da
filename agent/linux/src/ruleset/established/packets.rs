//! A class of established packets, and what a rule's test makes of it.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use rangemap::RangeInclusiveSet;
use synrace_net::{Family, Interface, TCP};

use crate::ruleset::steps::{End, KeyRange, Operand, Subject, Test, aligned};

const ACK: u8 = 0x10;
const FIN_SYN_RST: u8 = 0x07;
const DONT_FRAGMENT: u8 = 0x40;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;

pub type Values = RangeInclusiveSet<u128>;

/// The addresses and ports that flows may have, by `End` as their outbound packets have them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope(pub [Values; 4]);

/// Unfragmented packets without IP options, which neither open nor close a connection.
#[derive(Clone, Copy)]
pub struct Packets<'a> {
    pub family: Family,
    pub protocol: u8,
    /// They come in on a link.
    pub is_reply: bool,
    /// Conntrack has seen the flow's inbound packets first.
    pub is_opened_outside: bool,
    pub state: u32,
    pub entrance: &'a Interface,
    /// `None` before routing.
    pub exit: Option<&'a Interface>,
}

/// What is known of an operand.
pub enum Known {
    /// Each of a flow's packets has one of these.
    OneOf(Vec<u128>),
    End(End),
    SameInFlow,
    Varies,
}

/// The packets that may pass the tests so far.
#[derive(Clone)]
pub struct Passing<'a> {
    pub scope: Cow<'a, Scope>,
    /// All packets in the scope do.
    pub is_exact: bool,
    /// Some of a flow's packets may pass and others not.
    pub varies: bool,
}

fn everything() -> Values {
    [0..=u128::MAX].into()
}

fn without(values: &Values, others: &Values) -> Values {
    let mut rest = values.clone();
    others.iter().for_each(|range| rest.remove(range.clone()));
    rest
}

impl Default for Scope {
    fn default() -> Self {
        Self(std::array::from_fn(|_| everything()))
    }
}

impl Scope {
    /// At least what lies outside `part`. `None` if nothing does.
    pub fn without(mut self, part: &Self) -> Option<Self> {
        let mut differing = (0..4).filter(|end| self.0[*end] != part.0[*end]);
        if let (end, None) = (differing.next()?, differing.next()) {
            self.0[end] = without(&self.0[end], &part.0[end]);
        }
        Some(self)
    }

    /// At least what lies in either.
    pub fn join(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        first.into_iter().chain(second).reduce(|mut first, second| {
            (first.0.iter_mut().zip(second.0)).for_each(|(values, more)| values.extend(more));
            first
        })
    }
}

impl Packets<'_> {
    pub fn know(&self, operand: &Operand) -> Known {
        use Subject::{Network, Transport};
        let one = |bytes: &[u8]| Known::OneOf(vec![aligned(bytes, 0)]);
        let end = |end: End| Known::End(if self.is_reply { end.reversed() } else { end });
        let is_ipv4 = self.family == Family::V4;
        let (addresses, size) = if is_ipv4 { (12, 4) } else { (8, 16) };
        match (operand.subject, operand.length) {
            (Network(0), 1) if is_ipv4 => one(&[IPV4_WITHOUT_OPTIONS]),
            (Network(6), ..=2) if is_ipv4 => Known::OneOf(vec![0, aligned(&[DONT_FRAGMENT], 0)]),
            (Network(at), 1) if at == [6, 9][usize::from(is_ipv4)] => one(&[self.protocol]),
            (Network(at), length) if at == addresses && length <= size => end(End::Source),
            (Network(at), length) if at == addresses + size && length <= size => {
                end(End::Destination)
            }
            (Network(at), length) if at >= addresses && at + length <= addresses + 2 * size => {
                Known::SameInFlow
            }
            (Transport(0), ..=2) => end(End::SourcePort),
            (Transport(2), ..=2) => end(End::DestinationPort),
            (Transport(at), length) if at + length <= 4 => Known::SameInFlow,
            (Transport(13), 1) if self.protocol == TCP => {
                let flags = (0..=u8::MAX).filter(|flags| flags & (ACK | FIN_SYN_RST) == ACK);
                Known::OneOf(flags.map(|flags| aligned(&[flags], 0)).collect())
            }
            (Network(_) | Transport(_), _) => Known::Varies,
            (Subject::Family, _) if is_ipv4 => one(&[libc::NFPROTO_IPV4 as u8]),
            (Subject::Family, _) => one(&[libc::NFPROTO_IPV6 as u8]),
            (Subject::EtherType, _) if is_ipv4 => one(&(libc::ETH_P_IP as u16).to_be_bytes()),
            (Subject::EtherType, _) => one(&(libc::ETH_P_IPV6 as u16).to_be_bytes()),
            (Subject::Protocol, _) => one(&[self.protocol]),
            (Subject::State, _) => one(&self.state.to_ne_bytes()),
            (Subject::Direction, _) => one(&[(self.is_reply != self.is_opened_outside).into()]),
            (Subject::Original(end), length) if [2, size].contains(&length) => {
                Known::End(if self.is_opened_outside {
                    end.reversed()
                } else {
                    end
                })
            }
            (Subject::Original(_), _) => Known::OneOf(Vec::new()),
            (Subject::Fixed(value), _) => Known::OneOf(vec![value]),
            (Subject::Interface { is_exit, by_name }, _) => {
                match if is_exit {
                    self.exit
                } else {
                    Some(self.entrance)
                } {
                    None => one(&[]),
                    Some(interface) if by_name => one(interface.name.as_bytes()),
                    Some(interface) => one(&interface.index.to_ne_bytes()),
                }
            }
        }
    }

    /// Those of `passing` that may pass a test against `keys` too.
    pub fn test<'a>(
        &self,
        test: &Test,
        keys: &[KeyRange],
        mut passing: Passing<'a>,
    ) -> Option<Passing<'a>> {
        let fields: Vec<_> = (test.operands.iter())
            .map(|(at, operand)| (*at, operand, self.know(operand)))
            .collect();
        let known_bytes = fields
            .iter()
            .map(|field| field.1.length.next_multiple_of(4));
        let known_bytes: usize = known_bytes.sum();
        let mut ends: [Option<Values>; 4] = Default::default();
        let (mut may_match, mut is_exact, mut has_steady_key) = (false, true, false);
        'keys: for key in keys {
            let (mut ranges, mut is_steady) = (Vec::new(), true);
            let mut is_known = key.first.len() <= known_bytes;
            for (at, operand, known) in &fields {
                let range = field_range(key, *at, operand.length);
                match known {
                    Known::OneOf(values) => {
                        let fits =
                            |value: &u128| range.contains(&(value & operand.mask ^ operand.xor));
                        if !values.iter().any(fits) {
                            continue 'keys;
                        }
                        is_steady &= values.iter().all(fits);
                    }
                    _ if range.is_empty() => continue 'keys,
                    Known::End(end) if is_prefix(operand) => {
                        let host_bits = u128::MAX.unbounded_shr(operand.mask.leading_ones());
                        ranges.push((*end, *range.start()..=range.end() | host_bits));
                    }
                    _ => is_known = false,
                }
            }
            may_match = true;
            has_steady_key |= is_steady;
            is_exact &= is_known && is_steady && (ranges.len() <= 1 || keys.len() == 1);
            for (end, range) in ranges {
                ends[end as usize].get_or_insert_default().insert(range);
            }
        }
        if !may_match {
            return test.is_inverted.then_some(passing);
        }
        if test.is_inverted {
            match ends.iter().flatten().count() {
                0 if is_exact => return None,
                1 if is_exact => ends = ends.map(|values| Some(without(&everything(), &values?))),
                _ => (ends, is_exact) = Default::default(),
            }
        }
        passing.is_exact &= is_exact;
        passing.varies |= !has_steady_key;
        for (end, values) in ends.into_iter().enumerate() {
            if let Some(values) = values {
                let common: Values = passing.scope.0[end].intersection(&values).collect();
                passing.scope.to_mut().0[end] = Some(common).filter(|set| !set.is_empty())?;
            }
        }
        Some(passing)
    }
}

/// A key may be shorter than its field, which is how `wan*` is compared.
fn field_range(key: &KeyRange, at: usize, length: usize) -> RangeInclusive<u128> {
    let part = |bytes: &[u8], padding| {
        let rest = bytes.get(at..).unwrap_or_default();
        aligned(&rest[..length.min(rest.len())], padding)
    };
    part(&key.first, 0)..=part(&key.last, 0xff)
}

/// Whether its mask keeps only the first bits, as that of a subnet does.
fn is_prefix(operand: &Operand) -> bool {
    let padding = u128::MAX.unbounded_shr(8 * operand.length.min(16) as u32);
    let mask = operand.mask & !padding;
    operand.xor == 0 && mask.leading_ones() == mask.count_ones()
}
