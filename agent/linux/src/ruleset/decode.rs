//! A rule is a small program that loads fields into registers and compares them. This follows it
//! far enough to tell which interfaces and which traffic it is about.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::{Bound, Range};

use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute,
    Lookup, Meta, MetaKey, Operator, Payload, Register, RuleAttribute, VerdictAttribute,
};
use synrace_net::Family;

use super::effects::{self, NFTA_CT_DREG, NFTA_EXTHDR_SREG, NFTA_XT_NAME};
use super::model::{self, Action, Entry, InterfaceTest, Rule};
use crate::attributes::{attribute, untyped, untyped_text};

const NFTA_NAT_TYPE: u16 = 1;
const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const FIB_BY_SOURCE_AND_IIF: u32 = 1 | 8;
const FIB_BY_DESTINATION: u32 = 2;
const FIB_BY_MARK: u32 = 4;
const NFTA_OBJREF_IMM_TYPE: u16 = 1;
const NFT_OBJECT_CT_HELPER: u32 = 3;
const XT_CT_HELPER_AT: usize = 12;
const XT_RPFILTER_VALID_MARK: u8 = 2;
const NFTA_FIB_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const CT_STATE_NEW: u32 = 8;
const CT_STATUS_DNAT: u32 = 0x20;
const NFTA_XT_REVISION: u16 = 2;
const NFTA_XT_INFO: u16 = 3;
const XT_RPFILTER_LOOSE: u8 = 1;
const XT_ADDRTYPE_LOCAL: u16 = 4;
const XT_ADDRTYPE_INVERT_DEST: u32 = 2;

#[derive(Clone, Debug)]
pub struct Element {
    pub key: Vec<u8>,
    /// In a concatenation of ranges.
    pub last_key: Option<Vec<u8>>,
    /// Its key is the first beyond the interval that the element before it starts.
    pub ends_interval: bool,
    pub value: Option<DataAttribute>,
    pub has_meter: bool,
}

impl Element {
    pub fn verdict(&self) -> &[VerdictAttribute] {
        match &self.value {
            Some(DataAttribute::Verdict(verdict)) => verdict,
            _ => &[],
        }
    }

    fn jump(&self) -> Option<String> {
        attribute!(self.verdict(), VerdictAttribute::Chain).cloned()
    }

    fn drops(&self) -> bool {
        attribute!(self.verdict(), VerdictAttribute::Code)
            .is_some_and(|code| u32::from(*code).cast_signed() == libc::NF_DROP)
    }
}

/// What a register holds.
#[derive(Clone)]
enum Field {
    Interface { is_exit: bool, by_name: bool },
    Family,
    Protocol,
    Port,
    Address { is_source: bool, bits: u32 },
    Constant(Vec<u8>),
    DestinationType,
    Conntrack { key: i32, mask: u32 },
}

struct Decoder<'a> {
    rule: Rule,
    /// By byte offset, as the 16-byte and the 4-byte registers overlap.
    registers: BTreeMap<usize, Field>,
    has_verdict: bool,
    elements_of: &'a mut dyn FnMut(&str) -> Vec<Element>,
}

pub fn rule(
    attributes: &[RuleAttribute],
    family: Option<Family>,
    elements_of: &mut dyn FnMut(&str) -> Vec<Element>,
) -> Rule {
    let mut decoder = Decoder {
        rule: Rule::default(),
        registers: BTreeMap::new(),
        has_verdict: false,
        elements_of,
    };
    decoder.rule.handle = *attribute!(attributes, RuleAttribute::Handle).unwrap_or(&0);
    decoder.rule.traffic.family = family;
    for item in attribute!(attributes, RuleAttribute::Expressions).map_or(&[][..], |list| list) {
        if let ListAttribute::Element(parts) = item
            && let Some(name) = attribute!(parts, ExpressionAttribute::Name)
        {
            decoder.step(name, attribute!(parts, ExpressionAttribute::Data));
        }
    }
    decoder.rule.has_side_effects |= !decoder.has_verdict && decoder.rule.action == Action::Other;
    decoder.rule
}

pub fn offset_of(register: Register) -> usize {
    match u32::from(register) as usize {
        wide @ 0..=4 => wide * 16,
        narrow => narrow.saturating_sub(4) * 4,
    }
}

pub fn number(attributes: &[DefaultNla], kind: u16) -> Option<u32> {
    let bytes = untyped(attributes, kind)?.try_into().ok()?;
    Some(u32::from_be_bytes(bytes))
}

fn host_number(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_ne_bytes(bytes.try_into().ok()?))
}

/// Bytes that are missing at the end are 0.
fn address(family: Family, bytes: &[u8]) -> IpAddr {
    let byte = |index| bytes.get(index).copied().unwrap_or(0);
    match family {
        Family::V4 => std::array::from_fn::<_, 4, _>(byte).into(),
        Family::V6 => std::array::from_fn::<_, 16, _>(byte).into(),
    }
}

impl Decoder<'_> {
    fn step(&mut self, name: &str, data: Option<&Expressions>) {
        self.rule.has_side_effects |= effects::has_any(name, data);
        let exits = self.rule.exits.len();
        let is_in_signature = match data {
            _ if ["counter", "log"].contains(&name) => false,
            Some(Expressions::Meta(meta)) => !self.load_meta(meta),
            Some(Expressions::Lookup(lookup)) => self.look_up(lookup).is_none(),
            Some(Expressions::Other { attributes, .. }) => self.other(name, attributes),
            None => self.other(name, &[]),
            Some(expression) => {
                match expression {
                    Expressions::Payload(payload) => self.load_payload(payload),
                    Expressions::Bitwise(bitwise) => self.mask(bitwise),
                    Expressions::Immediate(immediate) => self.immediate(immediate),
                    Expressions::Cmp(cmp) => {
                        self.rule.traffic.is_narrower |= self.compare(cmp).is_none();
                        None
                    }
                    _ => None,
                };
                self.rule.exits.len() == exits
            }
        };
        if is_in_signature {
            self.rule.signature += &format!("{name} {data:?};");
        }
    }

    fn store(&mut self, register: Register, length: usize, field: Option<Field>) {
        let start = offset_of(register);
        (self.registers).retain(|at, _| !(start..start + length).contains(at));
        self.registers.extend(field.map(|field| (start, field)));
    }

    /// Returns whether it loads the exit.
    fn load_meta(&mut self, meta: &[Meta]) -> bool {
        let interface = |is_exit, by_name| Some(Field::Interface { is_exit, by_name });
        let field = match attribute!(meta, Meta::Key) {
            Some(MetaKey::Oifname) => interface(true, true),
            Some(MetaKey::Oif) => interface(true, false),
            Some(MetaKey::Iifname) => interface(false, true),
            Some(MetaKey::Iif) => interface(false, false),
            Some(MetaKey::Nfproto) => Some(Field::Family),
            Some(MetaKey::L4Proto) => Some(Field::Protocol),
            _ => None,
        };
        let is_exit = matches!(field, Some(Field::Interface { is_exit: true, .. }));
        let is_name = matches!(field, Some(Field::Interface { by_name: true, .. }));
        if let Some(register) = attribute!(meta, Meta::DestinationRegister) {
            self.store(*register, if is_name { libc::IFNAMSIZ } else { 4 }, field);
        }
        is_exit
    }

    fn load_payload(&mut self, payload: &[Payload]) -> Option<()> {
        const IP: i32 = libc::NFT_PAYLOAD_NETWORK_HEADER;
        const TRANSPORT: i32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        let length = *attribute!(payload, Payload::Len)?;
        let bits = length.saturating_mul(8);
        let field = match (
            attribute!(payload, Payload::Base)?.cast_signed(),
            self.rule.traffic.family,
            *attribute!(payload, Payload::Offset)?,
            length,
        ) {
            (IP, Some(Family::V4), 9, 1) | (IP, Some(Family::V6), 6, 1) => Some(Field::Protocol),
            (IP, Some(Family::V4), offset @ (12 | 16), ..=4)
            | (IP, Some(Family::V6), offset @ (8 | 24), ..=16) => {
                let is_source = offset <= 12;
                Some(Field::Address { is_source, bits })
            }
            (TRANSPORT, _, 2, 2) => Some(Field::Port),
            _ => None,
        };
        let register = attribute!(payload, Payload::DestinationRegister)?;
        self.store(*register, length as usize, field);
        Some(())
    }

    fn mask(&mut self, bitwise: &[Bitwise]) -> Option<()> {
        let source = offset_of(*attribute!(bitwise, Bitwise::SourceRegister)?);
        let mask = attribute!(bitwise, Bitwise::Mask);
        let field = match (self.registers.get(&source), mask) {
            (Some(&Field::Address { is_source, .. }), Some(DataAttribute::Value(mask))) => {
                let bits = mask.iter().map(|byte| byte.count_ones()).sum();
                Some(Field::Address { is_source, bits })
            }
            (Some(&Field::Conntrack { key, .. }), Some(DataAttribute::Value(mask))) => {
                host_number(mask).map(|mask| Field::Conntrack { key, mask })
            }
            _ => None,
        };
        let register = attribute!(bitwise, Bitwise::DestinationRegister)?;
        self.store(*register, 4, field);
        Some(())
    }

    fn immediate(&mut self, immediate: &[Immediate]) -> Option<()> {
        match attribute!(immediate, Immediate::Data)? {
            DataAttribute::Value(bytes) => {
                let register = attribute!(immediate, Immediate::DestinationRegister)?;
                self.store(*register, bytes.len(), Some(Field::Constant(bytes.clone())));
            }
            DataAttribute::Verdict(verdict) => {
                self.has_verdict = true;
                (self.rule.jumps).extend(attribute!(verdict, VerdictAttribute::Chain).cloned());
                match u32::from(*attribute!(verdict, VerdictAttribute::Code)?).cast_signed() {
                    libc::NF_ACCEPT => self.rule.action = Action::Accept,
                    libc::NF_DROP => self.rule.action = Action::Refuse,
                    _ => {}
                }
            }
            _ => {}
        }
        Some(())
    }

    /// `None` for a condition that the model has no place for.
    fn compare(&mut self, cmp: &[Cmp]) -> Option<()> {
        let register = offset_of(*attribute!(cmp, Cmp::SourceRegister)?);
        let DataAttribute::Value(bytes) = attribute!(cmp, Cmp::Data)? else {
            return None;
        };
        let traffic = &mut self.rule.traffic;
        match (self.registers.get(&register)?, attribute!(cmp, Cmp::Op)?) {
            (
                &Field::Interface { is_exit, by_name },
                op @ (Operator::Equal | Operator::NotEqual),
            ) => {
                let test = InterfaceTest {
                    by_name,
                    is_inverted: *op == Operator::NotEqual,
                    entries: vec![Entry::exactly(bytes)],
                };
                self.add_test(is_exit, test);
            }
            (Field::Family, Operator::Equal) => {
                let is_ipv4 = i32::from(*bytes.first()?) == libc::NFPROTO_IPV4;
                traffic.family = Some(if is_ipv4 { Family::V4 } else { Family::V6 });
            }
            (Field::Protocol, Operator::Equal) => traffic.protocol = Some(*bytes.first()?),
            (Field::Port, Operator::Equal) => {
                traffic.port = Some(u16::from_be_bytes(*bytes.first_chunk()?));
            }
            (&Field::Address { is_source, bits }, Operator::Equal) => {
                let net =
                    IpNet::new(address(traffic.family?, bytes), bits.try_into().ok()?).ok()?;
                match is_source {
                    true => traffic.source = Some(net),
                    false => traffic.destination = Some(net),
                }
            }
            (Field::DestinationType, Operator::Equal) => {
                self.rule.is_for_router |= host_number(bytes)? == u32::from(libc::RTN_LOCAL);
                return None;
            }
            (Field::DestinationType, Operator::NotEqual) => {
                self.rule.is_for_others |= host_number(bytes)? == u32::from(libc::RTN_LOCAL);
                return None;
            }
            (&Field::Conntrack { key, mask }, Operator::NotEqual) if host_number(bytes)? == 0 => {
                self.rule.is_for_new |= (key, mask) == (libc::NFT_CT_STATE, CT_STATE_NEW);
                self.rule.is_for_router |= (key, mask) == (libc::NFT_CT_STATUS, CT_STATUS_DNAT);
                return None;
            }
            _ => return None,
        }
        Some(())
    }

    fn add_test(&mut self, is_exit: bool, test: InterfaceTest) {
        match is_exit {
            true => self.rule.exits.push(test),
            false => self.rule.entrances.push(test),
        }
    }

    /// `None` for a set that is known by its name alone.
    fn look_up(&mut self, lookup: &[Lookup]) -> Option<()> {
        let set = attribute!(lookup, Lookup::Set)?;
        let start = offset_of(*attribute!(lookup, Lookup::SourceRegister)?);
        let is_inverted = attribute!(lookup, Lookup::Flags)
            .is_some_and(|flags| flags & libc::NFT_LOOKUP_F_INV as u32 != 0);
        let destination = attribute!(lookup, Lookup::DestinationRegister);
        self.rule.is_for_others |=
            is_inverted && matches!(self.registers.get(&start), Some(Field::DestinationType));
        let interfaces: Vec<_> = (self.registers.split_off(&start).into_iter())
            .filter_map(|(at, field)| match field {
                Field::Interface { is_exit, by_name } => Some((at - start, is_exit, by_name)),
                _ => None,
            })
            .collect();
        // A named set of addresses may be a block list with millions of them.
        if interfaces.is_empty()
            && !set.starts_with("__")
            && destination != Some(&Register::Verdict)
        {
            self.rule.traffic.is_narrower = true;
            return None;
        }
        let mut elements = (self.elements_of)(set);
        elements.sort_by(|a, b| (&a.key, !a.ends_interval).cmp(&(&b.key, !b.ends_interval)));
        for element in &elements {
            self.rule.jumps.extend(element.jump());
            self.rule.has_side_effects |= element.drops();
        }
        self.has_verdict |= destination == Some(&Register::Verdict);
        let key_length = elements.last().map(|element| element.key.len());
        let (exits, mut is_whole_key) = (self.rule.exits.len(), false);
        for (at, is_exit, by_name) in interfaces {
            let field = at..at + if by_name { libc::IFNAMSIZ } else { 4 };
            if key_length.is_none_or(|length| field.end <= length) {
                is_whole_key |= key_length == Some(field.len());
                let entries = entries(&elements, &field);
                let test = InterfaceTest {
                    by_name,
                    is_inverted,
                    entries,
                };
                self.add_test(is_exit, test);
            }
        }
        self.rule.traffic.is_narrower |= !is_whole_key;
        if self.rule.exits.len() == exits {
            self.rule.signature += &format!("{is_inverted} {elements:?};");
        }
        Some(())
    }

    /// Returns whether it belongs in the signature.
    fn other(&mut self, name: &str, attributes: &[DefaultNla]) -> bool {
        let number = |kind| number(attributes, kind);
        let mut loaded = None;
        match name {
            "masq" => self.rule.action = Action::Masquerade,
            "reject" => self.rule.action = Action::Refuse,
            "exthdr" if number(NFTA_EXTHDR_SREG).is_some() => self.rule.action = Action::ClampMss,
            "nat" if number(NFTA_NAT_TYPE) == Some(libc::NFT_NAT_SNAT as u32) => {
                let register = number(NFTA_NAT_REG_ADDR_MIN).map(|n| offset_of(n.into()));
                let to = match register.and_then(|at| self.registers.get(&at)) {
                    Some(Field::Constant(ip)) if ip.len() == 4 => Some(address(Family::V4, ip)),
                    Some(Field::Constant(ip)) => Some(address(Family::V6, ip)),
                    _ => None,
                };
                self.rule.action = Action::Snat(to);
            }
            "fib" => {
                let flags = number(NFTA_FIB_FLAGS).unwrap_or(0);
                self.rule.checks_reverse_path |= flags & FIB_BY_SOURCE_AND_IIF
                    == FIB_BY_SOURCE_AND_IIF
                    && number(NFTA_FIB_RESULT) != Some(NFT_FIB_RESULT_ADDRTYPE);
                if flags & FIB_BY_MARK != 0 {
                    self.rule.reverse_lookup = model::Lookup::ByMark;
                }
                if flags & FIB_BY_DESTINATION != 0
                    && number(NFTA_FIB_RESULT) == Some(NFT_FIB_RESULT_ADDRTYPE)
                {
                    loaded = number(NFTA_FIB_DREG).zip(Some(Field::DestinationType));
                }
            }
            "ct" => {
                let field = number(NFTA_CT_KEY).map(|key| Field::Conntrack {
                    key: key.cast_signed(),
                    mask: u32::MAX,
                });
                loaded = number(NFTA_CT_DREG).zip(field);
            }
            // A map of objects does not say of which type they are.
            "objref" => {
                self.rule.assigns_helper |=
                    number(NFTA_OBJREF_IMM_TYPE).is_none_or(|kind| kind == NFT_OBJECT_CT_HELPER);
            }
            "match" | "target" => return self.iptables_extension(name, attributes),
            "limit" | "range" | "quota" => self.rule.traffic.is_narrower = true,
            _ => {}
        }
        // It may have loaded something that we do not follow.
        self.registers.clear();
        (self.registers)
            .extend(loaded.map(|(register, field)| (offset_of(register.into()), field)));
        true
    }

    /// Returns whether it belongs in the signature.
    fn iptables_extension(&mut self, kind: &str, attributes: &[DefaultNla]) -> bool {
        let info = untyped(attributes, NFTA_XT_INFO).unwrap_or_default();
        match &*untyped_text(attributes, NFTA_XT_NAME).unwrap_or_default() {
            "comment" | "LOG" => return false,
            "MASQUERADE" => self.rule.action = Action::Masquerade,
            "REJECT" => self.rule.action = Action::Refuse,
            "TCPMSS" => self.rule.action = Action::ClampMss,
            "NETMAP" => self.rule.action = Action::Snat(None),
            "SNAT" => {
                // The address follows the flags, and in revision 0 a count as well.
                let is_first = number(attributes, NFTA_XT_REVISION) == Some(0);
                let bytes = info.get(if is_first { 8 } else { 4 }..);
                let to = self.rule.traffic.family.zip(bytes);
                self.rule.action = Action::Snat(to.map(|(family, bytes)| address(family, bytes)));
            }
            "rpfilter" => {
                let is_strict = info.first().is_some_and(|f| f & XT_RPFILTER_LOOSE == 0);
                self.rule.checks_reverse_path |= is_strict;
                if info
                    .first()
                    .is_some_and(|f| f & XT_RPFILTER_VALID_MARK != 0)
                {
                    self.rule.reverse_lookup = model::Lookup::ByMark;
                } else if self.rule.traffic.family == Some(Family::V6) {
                    self.rule.reverse_lookup = model::Lookup::ByEntrance;
                }
            }
            "CT" => self.rule.assigns_helper |= info.get(XT_CT_HELPER_AT).is_some_and(|c| *c != 0),
            "addrtype" => {
                // The source's types come first, and the flags that invert a test last.
                let types = [[0; 2], XT_ADDRTYPE_LOCAL.to_ne_bytes()];
                let flags = info
                    .strip_prefix(types.as_flattened())
                    .and_then(|rest| host_number(rest.get(..4)?));
                self.rule.is_for_router |= flags == Some(0);
                self.rule.is_for_others |= flags == Some(XT_ADDRTYPE_INVERT_DEST);
                self.rule.traffic.is_narrower = true;
            }
            _ => self.rule.traffic.is_narrower |= kind == "match",
        }
        true
    }
}

/// What sorted elements say about one field of their key.
fn entries(elements: &[Element], field: &Range<usize>) -> Vec<Entry> {
    let part = |key: &[u8]| key.get(field.clone()).map(<[u8]>::to_vec);
    let others = |key: &[u8]| Some([key.get(..field.start)?, key.get(field.end..)?].concat());
    let entry = |(index, element): (usize, &Element)| {
        let last_key = element.last_key.as_ref().unwrap_or(&element.key);
        let end = match elements.get(index + 1) {
            Some(next) if next.ends_interval => Bound::Excluded(part(&next.key)?),
            _ => Bound::Included(part(last_key)?),
        };
        let rest = (others(&element.key)?, others(last_key)?, &element.value);
        let is_plain = rest.0.is_empty() && rest.2.is_none();
        Some(Entry {
            first: part(&element.key)?,
            end,
            jump: element.jump(),
            rest: if is_plain {
                String::new()
            } else {
                format!("{rest:?}")
            },
        })
    };
    let starts = (elements.iter().enumerate()).filter(|(_, element)| !element.ends_interval);
    starts.filter_map(entry).collect()
}
