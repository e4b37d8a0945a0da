//! What the kernel says of a set, and the ranges that its elements stand for.

use std::collections::BTreeMap;

use itertools::Itertools;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{ExpressionAttribute, ListAttribute, SetAttribute};

use super::decode::Element;
use super::steps::KeyRange;
use crate::attributes::{attribute, untyped, untyped_text};

const NFTA_DYNSET_SET_NAME: u16 = 1;
const NFTA_DYNSET_EXPR: u16 = 7;
const NFTA_DYNSET_EXPRESSIONS: u16 = 10;

/// The expressions that an element may have, and that need every packet.
const METERS: [&str; 2] = ["limit", "quota"];

#[derive(Clone, Debug, Default)]
pub struct Set {
    pub key_length: usize,
    pub is_anonymous: bool,
    pub has_intervals: bool,
    /// Packets or timeouts change it, and the kernel announces neither.
    pub is_volatile: bool,
    pub has_meters: bool,
    pub object_type: Option<u32>,
}

pub fn is_meter(expression: &ExpressionAttribute) -> bool {
    matches!(expression, ExpressionAttribute::Name(name) if METERS.contains(&name.as_str()))
}

pub fn has_meter(list: &[ListAttribute<ExpressionAttribute>]) -> bool {
    (list.iter())
        .any(|item| matches!(item, ListAttribute::Element(parts) if parts.iter().any(is_meter)))
}

/// Whether an `add @set` or `update @set` statement goes through a limit or a quota.
pub fn updates_meter(attributes: &[DefaultNla], sets: &BTreeMap<String, Set>) -> bool {
    let set = untyped_text(attributes, NFTA_DYNSET_SET_NAME).and_then(|name| sets.get(&name));
    let nests = [NFTA_DYNSET_EXPR, NFTA_DYNSET_EXPRESSIONS].map(|kind| untyped(attributes, kind));
    let names_meter =
        |nest: &Vec<u8>| (METERS.iter()).any(|name| String::from_utf8_lossy(nest).contains(name));
    set.is_some_and(|set| set.has_meters) || nests.iter().flatten().any(names_meter)
}

impl Set {
    pub fn described_by(attributes: &[SetAttribute]) -> Self {
        let flags = attribute!(attributes, SetAttribute::Flags).map_or(0, |flags| flags.bits());
        let has = |wanted: i32| flags & wanted.cast_unsigned() != 0;
        Self {
            key_length: *attribute!(attributes, SetAttribute::KeyLen).unwrap_or(&0) as usize,
            is_anonymous: has(libc::NFT_SET_ANONYMOUS),
            has_intervals: has(libc::NFT_SET_INTERVAL),
            is_volatile: has(libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL),
            has_meters: attribute!(attributes, SetAttribute::Expression).is_some_and(is_meter)
                || attribute!(attributes, SetAttribute::ListExpressions)
                    .is_some_and(|list| has_meter(list)),
            object_type: attribute!(attributes, SetAttribute::ObjectType).copied(),
        }
    }

    pub fn ranges<'a>(
        &'a self,
        elements: &'a [Element],
    ) -> impl Iterator<Item = (KeyRange, &'a Element)> {
        let sorted =
            (elements.iter()).sorted_by_key(|element| (&element.key, !element.ends_interval));
        let with_next = sorted.map(Some).chain([None]).tuple_windows();
        with_next.filter_map(|(element, next)| {
            let element = element.filter(|element| !element.ends_interval)?;
            let (mut first, highest) = (element.key.clone(), vec![0xff; self.key_length]);
            let last = match (&element.last_key, next) {
                // The `*` element has no key.
                _ if first.is_empty() => {
                    first.resize(self.key_length, 0);
                    highest
                }
                (Some(last), _) => last.clone(),
                (None, _) if !self.has_intervals => first.clone(),
                (None, Some(next)) => predecessor(&next.key),
                (None, None) => highest,
            };
            Some((KeyRange { first, last }, element))
        })
    }
}

fn predecessor(key: &[u8]) -> Vec<u8> {
    let mut key = key.to_vec();
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}
