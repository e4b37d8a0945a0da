//! Turns what the rules match into the trie that `ebpf/bpf/choice/rules.h` searches.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use synrace_net::Family;

use crate::generated::{Address, MAX_RULES, MatchField, MatchKey, RuleSet};

const VALUE_BYTES: usize = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mark {
    pub value: u32,
    pub mask: u32,
}

/// What one rule matches. `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub sources: Option<Vec<IpNet>>,
    pub destinations: Option<Vec<IpNet>>,
    /// It matches all but those sources, and all but those destinations. That keeps a negated file small.
    pub is_negated: [bool; 2],
    pub protocols: Option<Vec<u8>>,
    pub source_ports: Option<Vec<RangeInclusive<u16>>>,
    pub ports: Option<Vec<RangeInclusive<u16>>>,
    pub dscps: Option<Vec<u8>>,
    /// By ifindex; `lo`'s stands for the router's own traffic.
    pub lans: Option<Vec<RangeInclusive<u32>>>,
    pub macs: Option<Vec<RangeInclusive<u64>>>,
    pub mark: Option<Mark>,
}

/// In this order, a prefix comes right before those inside it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    value: [u8; VALUE_BYTES],
    bits: u32,
}

impl Prefix {
    fn new(bytes: &[u8], bits: u32) -> Self {
        let mut value = [0; VALUE_BYTES];
        value[..bytes.len()].copy_from_slice(bytes);
        Self { value, bits }
    }

    fn of_byte(byte: u8) -> Self {
        Self::new(&[byte], 8)
    }

    fn of_net(net: IpNet) -> Self {
        let family = [Family::of(net.addr()) as u8, 0];
        let bytes = [&family[..], &Address::from(net.network()).octets].concat();
        let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
        Self::new(&bytes, 16 + 128 - host_bits)
    }

    /// For a field of so many bytes.
    fn of_range<T: Copy + Into<u128>>(range: &RangeInclusive<T>, bytes: usize) -> Vec<Self> {
        let prefix = |(first, host_bits): (u128, u32)| {
            Self::new(
                &first.to_be_bytes()[16 - bytes..],
                8 * bytes as u32 - host_bits,
            )
        };
        aligned_blocks((*range.start()).into()..=(*range.end()).into())
            .map(prefix)
            .collect()
    }

    fn contains(&self, other: &Self) -> bool {
        let bit = |prefix: &Self, at: u32| prefix.value[at as usize / 8] >> (7 - at % 8) & 1;
        self.bits <= other.bits && (0..self.bits).all(|at| bit(self, at) == bit(other, at))
    }
}

impl Pattern {
    /// The values that it accepts, by `MatchField`.
    fn fields(&self) -> [Option<Vec<Prefix>>; FIELDS] {
        let mark_byte = |byte: usize| {
            let mark = self.mark?;
            let [value, mask] = [mark.value, mark.mask].map(|word| word.to_le_bytes()[byte]);
            let fitting = (0..=u8::MAX).filter(|byte| byte & mask == value);
            (mask != 0).then(|| fitting.map(Prefix::of_byte).collect())
        };
        [
            each(&self.sources, |net| [Prefix::of_net(*net)]),
            each(&self.destinations, |net| [Prefix::of_net(*net)]),
            each(&self.protocols, |number| [Prefix::of_byte(*number)]),
            each(&self.ports, |ports| Prefix::of_range(ports, 2)),
            each(&self.dscps, |dscp| [Prefix::of_byte(*dscp)]),
            each(&self.lans, |ifindexes| Prefix::of_range(ifindexes, 4)),
            mark_byte(0),
            mark_byte(1),
            mark_byte(2),
            mark_byte(3),
            each(&self.source_ports, |ports| Prefix::of_range(ports, 2)),
            each(&self.macs, |macs| Prefix::of_range(macs, 6)),
        ]
    }
}

/// Splits a range into prefixes, each as its first value and its number of host bits.
pub fn aligned_blocks(range: RangeInclusive<u128>) -> impl Iterator<Item = (u128, u32)> {
    let (first, last) = range.into_inner();
    let block = move |first: u128| {
        let room = (last.checked_sub(first)?.checked_add(1)).map_or(128, u128::ilog2);
        Some((first, first.trailing_zeros().min(room)))
    };
    std::iter::successors(block(first), move |(first, bits)| {
        block(first.checked_add(1u128.checked_shl(*bits)?)?)
    })
}

fn each<T, P>(values: &Option<Vec<T>>, prefixes: impl Fn(&T) -> P) -> Option<Vec<Prefix>>
where
    P: IntoIterator<Item = Prefix>,
{
    Some(values.as_ref()?.iter().flat_map(prefixes).collect())
}

const FIELDS: usize = MatchField::MATCH_FIELDS.0 as usize;

#[derive(Default)]
pub struct Matches {
    /// By field, the rules that name each prefix.
    named: [BTreeMap<Prefix, RuleSet>; FIELDS],
    /// By field, the rules that match all but what they name.
    negated: [RuleSet; FIELDS],
    fields: u32,
}

impl Matches {
    /// Takes the first `MAX_RULES`.
    pub fn of<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        let mut matches = Self::default();
        for (rule, pattern) in (0..MAX_RULES).zip(patterns) {
            for (field, (sets, prefixes)) in
                matches.named.iter_mut().zip(pattern.fields()).enumerate()
            {
                matches.fields |= u32::from(prefixes.is_some()) << field;
                let is_negated = pattern.is_negated.get(field) == Some(&true);
                matches.negated[field].words[rule / 64] |= u64::from(is_negated) << (rule % 64);
                // Or a value that no rule names would find nothing in the trie, and rule nothing out.
                sets.entry(Prefix::default()).or_default();
                for prefix in prefixes.unwrap_or_else(|| vec![Prefix::default()]) {
                    sets.entry(prefix).or_default().words[rule / 64] |= 1 << (rule % 64);
                }
            }
        }
        matches
    }

    /// How many entries it has.
    pub fn size(&self) -> usize {
        self.named.iter().map(BTreeMap::len).sum()
    }

    /// Those that any rule asks about, as a bit mask.
    pub fn fields(&self) -> u32 {
        self.fields
    }

    /// The trie finds only the longest prefix, so each also gets the rules of those around it.
    pub fn entries(&self, book: u8) -> impl Iterator<Item = (MatchKey, RuleSet)> {
        (0..).zip(&self.named).flat_map(move |(field, sets)| {
            let mut around: Vec<(Prefix, RuleSet)> = Vec::new();
            sets.iter().map(move |(prefix, own)| {
                around.retain(|(outer, _)| outer.contains(prefix));
                let mut set = around.last().map(|(_, set)| *set).unwrap_or_default();
                (set.words.iter_mut().zip(own.words)).for_each(|(word, own)| *word |= own);
                around.push((*prefix, set));
                let negated = self.negated[usize::from(field)].words;
                (set.words.iter_mut().zip(negated)).for_each(|(word, negated)| *word ^= negated);
                let key = MatchKey {
                    length: 16 + prefix.bits,
                    book,
                    field,
                    value: prefix.value,
                };
                (key, set)
            })
        })
    }
}
