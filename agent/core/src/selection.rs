//! The flows that a rule matches, as sets that can be compared.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;
use synrace_common::{Address, Family, MAX_RULES, Mark, aligned_blocks};
use synrace_net::{TCP, UDP};

type Range = RangeInclusive<u128>;
type Set = RangeInclusiveSet<u128>;

/// IPv4 lies inside IPv6, as in the datapath.
const IPV4: Range = 0xffff << 32..=(1 << 48) - 1;
const ANY_MARK: Mark = Mark { value: 0, mask: 0 };

#[derive(Clone, Copy)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    /// These two are 0 for a protocol without ports.
    Port,
    SourcePort,
    Dscp,
    /// It is 0 if it is not known.
    Mac,
}

/// By field.
const LARGEST: [u128; 7] = [u128::MAX, u128::MAX, 255, 65_535, 65_535, 63, (1 << 48) - 1];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    sets: [Set; LARGEST.len()],
    /// Those that it matches, or else those that it does not.
    lans: Result<BTreeSet<String>, BTreeSet<String>>,
    marks: Vec<Mark>,
}

/// Every flow.
impl Default for Selection {
    fn default() -> Self {
        Self {
            sets: LARGEST.map(|largest| [0..=largest].into()),
            lans: Err(BTreeSet::new()),
            marks: vec![ANY_MARK],
        }
    }
}

fn number_of(address: IpAddr) -> u128 {
    u128::from_be_bytes(Address::from(address).octets)
}

pub fn addresses_in(net: &IpNet) -> Vec<Range> {
    let all = number_of(net.network())..=number_of(net.broadcast());
    match net {
        IpNet::V4(_) => vec![all],
        IpNet::V6(_) => Set::from([IPV4]).gaps(&all).collect(),
    }
}

fn prefixes_of(set: Set) -> impl Iterator<Item = IpNet> {
    let ipv4: Vec<_> = set.intersection(&Set::from([IPV4])).collect();
    // A prefix of IPv6 never matches IPv4, so it need not be split around that.
    let mut ipv6 = set;
    match ipv6.contains(&(IPV4.start() - 1)) && ipv6.contains(&(IPV4.end() + 1)) {
        true => ipv6.insert(IPV4),
        false => ipv6.remove(IPV4),
    }
    let net = |(first, host_bits): (u128, u32)| {
        let address = Ipv6Addr::from(first).to_canonical();
        let length = IpNet::from(address).max_prefix_len() - host_bits as u8;
        IpNet::new(address, length).ok()
    };
    (ipv4.into_iter().chain(ipv6).flat_map(aligned_blocks)).filter_map(net)
}

fn meet(a: Mark, b: Mark) -> bool {
    (a.value ^ b.value) & a.mask & b.mask == 0
}

/// Splits each mark by the bits in which it may differ from `unwanted`.
fn without(marks: Vec<Mark>, unwanted: Mark) -> Vec<Mark> {
    let mut left = Vec::new();
    for mut mark in marks {
        if !meet(mark, unwanted) {
            left.push(mark);
            continue;
        }
        let open = unwanted.mask & !mark.mask;
        for bit in (0..32)
            .rev()
            .map(|place| 1 << place)
            .filter(|bit| open & bit != 0)
        {
            mark.mask |= bit;
            left.push(Mark {
                value: mark.value | !unwanted.value & bit,
                ..mark
            });
            mark.value |= unwanted.value & bit;
        }
    }
    // So many are refused anyway.
    left.truncate(MAX_RULES);
    left
}

impl Selection {
    /// Keeps the `wanted` values, or all, less the `unwanted`.
    pub fn narrow<T, R: IntoIterator<Item = Range>>(
        &mut self,
        field: Field,
        wanted: &Option<Vec<T>>,
        unwanted: &[T],
        ranges: impl Fn(&T) -> R,
    ) {
        let set = &mut self.sets[field as usize];
        if let Some(wanted) = wanted {
            *set = wanted.iter().flat_map(&ranges).collect();
        }
        (unwanted.iter().flat_map(ranges)).for_each(|range| set.remove(range));
    }

    pub fn with(mut self, field: Field, value: Option<impl Into<u128>>) -> Self {
        self.narrow(
            field,
            &value.map(|value| vec![value.into()]),
            &[],
            |value| [*value..=*value],
        );
        self
    }

    pub fn within(mut self, field: Field, nets: Option<Vec<IpNet>>) -> Self {
        self.narrow(field, &nets, &[], addresses_in);
        self
    }

    pub fn set_lans(&mut self, wanted: Option<&[String]>, unwanted: &[String]) {
        let unwanted = unwanted.iter().cloned().collect();
        self.lans = match wanted {
            Some(wanted) => Ok(&wanted.iter().cloned().collect::<BTreeSet<_>>() - &unwanted),
            None => Err(unwanted),
        };
    }

    pub fn set_marks(&mut self, wanted: Option<Vec<Mark>>, unwanted: &[Mark]) {
        self.marks = unwanted
            .iter()
            .copied()
            .fold(wanted.unwrap_or(vec![ANY_MARK]), without);
    }

    /// `None` if it matches any value.
    pub fn ranges(&self, field: Field) -> Option<impl Iterator<Item = &Range>> {
        let set = &self.sets[field as usize];
        (set.first() != Some(&(0..=LARGEST[field as usize]))).then(|| set.iter())
    }

    pub fn asks_about(&self, field: Field) -> bool {
        self.ranges(field).is_some()
    }

    pub fn bytes(&self, field: Field) -> Option<Vec<u8>> {
        Some(
            self.ranges(field)?
                .cloned()
                .flatten()
                .map(|value| value as u8)
                .collect(),
        )
    }

    pub fn ports(&self, field: Field) -> Option<Vec<RangeInclusive<u16>>> {
        Some(
            (self
                .ranges(field)?
                .map(|range| *range.start() as u16..=*range.end() as u16))
            .collect(),
        )
    }

    pub fn prefixes(&self, field: Field) -> Option<impl Iterator<Item = IpNet> + use<>> {
        self.asks_about(field)
            .then(|| prefixes_of(self.sets[field as usize].clone()))
    }

    /// Those that it matches, or, with `true`, those that it does not, whichever are fewer.
    pub fn fewest_prefixes(
        &self,
        field: Field,
    ) -> (Option<impl Iterator<Item = IpNet> + use<>>, bool) {
        let own = &self.sets[field as usize];
        let rest: Set = own.gaps(&(0..=u128::MAX)).collect();
        let mut own_prefixes = prefixes_of(own.clone());
        let is_negated = self.asks_about(field)
            && prefixes_of(rest.clone()).all(|_| own_prefixes.next().is_some())
            && own_prefixes.next().is_some();
        let set = if is_negated { rest } else { own.clone() };
        (self.asks_about(field).then(|| prefixes_of(set)), is_negated)
    }

    pub fn range_count(&self) -> usize {
        self.sets.iter().map(Set::len).sum()
    }

    /// It matches any one of them.
    pub fn marks(&self) -> impl ExactSizeIterator<Item = Option<Mark>> + Clone {
        self.marks
            .iter()
            .map(|mark| Some(*mark).filter(|mark| mark.mask != 0))
    }

    pub fn lans(&self) -> Result<&BTreeSet<String>, &BTreeSet<String>> {
        self.lans.as_ref()
    }

    pub fn is_empty(&self) -> bool {
        self.sets.iter().any(Set::is_empty)
            || self.marks.is_empty()
            || self.lans().is_ok_and(BTreeSet::is_empty)
    }

    /// Those that both its sources and its destinations have.
    pub fn families(&self) -> Vec<Family> {
        let has = |set: &Set, family| match family {
            Family::V4 => set.overlaps(&IPV4),
            Family::V6 => (set.first().into_iter().chain(set.last()))
                .any(|range| range.start() < IPV4.start() || range.end() > IPV4.end()),
        };
        let is_in_both = |family: &Family| self.sets[..2].iter().all(|set| has(set, *family));
        Family::ALL.into_iter().filter(is_in_both).collect()
    }

    /// It has one source at most in each family.
    pub fn is_for_one_host(&self) -> bool {
        let sources = &self.sets[Field::Source as usize];
        let count = |is_ipv4| {
            sources
                .iter()
                .filter(|range| IPV4.contains(range.start()) == is_ipv4)
                .count()
        };
        sources.iter().all(|range| range.start() == range.end())
            && count(true) <= 1
            && count(false) <= 1
    }

    /// Whether some packet matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let lans = match (self.lans(), other.lans()) {
            (Ok(own), Ok(theirs)) => !own.is_disjoint(theirs),
            (Ok(some), Err(but)) | (Err(but), Ok(some)) => !some.is_subset(but),
            (Err(_), Err(_)) => true,
        };
        let share = |(a, b): (&Set, &Set)| {
            let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
            few.iter().any(|range| many.overlaps(range))
        };
        lans && self.sets.iter().zip(&other.sets).all(share)
            && (self.marks.iter()).any(|own| other.marks.iter().any(|theirs| meet(*own, *theirs)))
            && self
                .families()
                .iter()
                .any(|family| other.families().contains(family))
    }

    /// The same flows, with what one field implies for another spelled out.
    pub fn tightened(&self) -> Self {
        let mut tight = self.clone();
        let families = self.families();
        for set in &mut tight.sets[..2] {
            if !families.contains(&Family::V4) {
                set.remove(IPV4);
            }
            if !families.contains(&Family::V6) {
                *set = set.intersection(&[IPV4].into()).collect();
            }
        }
        if [Field::Port, Field::SourcePort]
            .iter()
            .any(|field| !self.sets[*field as usize].contains(&0))
        {
            let with_ports = [TCP, UDP]
                .map(|number| number.into()..=number.into())
                .into();
            let protocols = &mut tight.sets[Field::Protocol as usize];
            *protocols = protocols.intersection(&with_ports).collect();
        }
        tight
    }

    /// Takes away the flows that `earlier` matches, if what is left can be told by one field. Returns whether it
    /// has changed.
    pub fn subtract(&mut self, earlier: &Self) -> bool {
        if !earlier.covers_lans_and_marks(self) || !earlier.overlaps(self) {
            return false;
        }
        let holds = |field: &usize| {
            self.sets[*field].iter().all(|range| {
                (earlier.sets[*field].get(range.start()))
                    .is_some_and(|outer| outer.end() >= range.end())
            })
        };
        match Vec::from_iter((0..LARGEST.len()).filter(|field| !holds(field)))[..] {
            [] => self.sets[0].clear(),
            // A country's prefixes would make a thousand later rules slow to read.
            [field] if earlier.sets[field].len() <= MAX_RULES => {
                (earlier.sets[field].iter())
                    .for_each(|range| self.sets[field].remove(range.clone()));
            }
            _ => return false,
        }
        true
    }

    /// Whether every packet that matches `other` matches this.
    pub fn covers(&self, other: &Self) -> bool {
        let mut left = other.tightened();
        left.subtract(self);
        left.is_empty()
    }

    fn covers_lans_and_marks(&self, other: &Self) -> bool {
        let lans = match (self.lans(), other.lans()) {
            (Ok(own), Ok(theirs)) => theirs.is_subset(own),
            (Err(but), Ok(theirs)) => theirs.is_disjoint(but),
            (Err(but), Err(theirs)) => but.is_subset(theirs),
            (Ok(_), Err(_)) => false,
        };
        lans && (self
            .marks
            .iter()
            .copied()
            .fold(other.marks.clone(), without))
        .is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Rule;

    #[test]
    fn sets_are_compared_in_every_field() {
        for (first, second, overlaps, covers) in [
            ("", "port = 1", true, true),
            (
                "port = ['1-5', '6-9']",
                "port = '4-7'\nprotocol = 'TCP'",
                true,
                true,
            ),
            (
                "destination = '0.0.0.0/0'",
                "source = '192.0.2.1'",
                true,
                true,
            ),
            ("protocol = ['tcp', 'udp']", "port = 443", true, true),
            ("not_port = 5", "port = '4-7'", true, false),
            ("source = '::/0'", "source = '192.0.2.1'", false, false),
            (
                "source = '192.0.2.1'",
                "destination = '2001:db8::/32'",
                false,
                false,
            ),
            (
                "not_source = '192.0.2.0/25'",
                "source = ['192.0.2.128', '::1']",
                true,
                true,
            ),
            ("fwmark = ['0/1', '1/1']", "", true, true),
            (
                "not_fwmark = '0x100/0xff00'",
                "fwmark = 0x101",
                false,
                false,
            ),
            ("not_fwmark = [1, 2]", "fwmark = '4/4'", true, true),
            ("not_lan = 'a'", "lan = ['a', 'b']", true, false),
            ("protocol = 'icmp'", "protocol = 58", true, true),
            ("not_protocol = 'GRE'", "protocol = 47", false, false),
        ] {
            let [a, b] = [first, second].map(|keys| Rule::of(keys).selection);
            assert_eq!(
                (a.overlaps(&b), a.covers(&b)),
                (overlaps, covers),
                "{first}"
            );
        }
    }

    #[test]
    fn a_negated_list_takes_no_more_prefixes_than_it_has() {
        let own = Rule::of("not_source = ['192.0.2.1', '2001:db8::/48']").selection;
        let (prefixes, is_negated) = own.fewest_prefixes(Field::Source);
        let prefixes = Vec::from_iter(prefixes.unwrap().map(|net| net.to_string()));
        assert_eq!(
            (prefixes.join(" "), is_negated),
            ("192.0.2.1/32 2001:db8::/48".into(), true)
        );
    }

    #[test]
    fn a_negation_takes_few_prefixes_and_keeps_the_other_family() {
        let prefixes = |keys| {
            let all = Rule::of(keys).selection.prefixes(Field::Source).unwrap();
            all.map(|net| net.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(
            prefixes("not_source = '64.0.0.0/2'"),
            ["0.0.0.0/2", "128.0.0.0/1", "::/0"]
        );
        assert_eq!(prefixes("not_source = '8000::/1'"), ["0.0.0.0/0", "::/1"]);
        assert_eq!(
            prefixes("source = ['10.0.0.0/9', '10.128.0.0/9']"),
            ["10.0.0.0/8"]
        );
    }
}
