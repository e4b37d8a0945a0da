//! Turns nftables expressions into steps. One that is unknown is taken to need every packet.

use std::collections::BTreeMap;

use itertools::Itertools;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute,
    Lookup, Meta, MetaKey, Operator, Payload, Register, RuleAttribute, VerdictAttribute,
};

use super::{End, KeyRange, Keys, Operand, Step, Subject, Test, Verdict, aligned, iptables};
use crate::attributes::{attribute, untyped, untyped_text};
use crate::ruleset::decode::{Element, number, offset_of};
use crate::ruleset::sets::{self, Set};

const NFTA_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_CT_DIRECTION: u16 = 3;
const NFTA_FIB_RESULT: u16 = 2;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFTA_RANGE_SREG: u16 = 1;
const NFTA_RANGE_OP: u16 = 2;
const NFTA_RANGE_FROM_DATA: u16 = 3;
const NFTA_RANGE_TO_DATA: u16 = 4;
const NFTA_EXTHDR_TYPE: u16 = 2;
const NFTA_EXTHDR_FLAGS: u16 = 5;
const NFTA_EXTHDR_OP: u16 = 6;
const NFTA_EXTHDR_SREG: u16 = 7;
const NFT_EXTHDR_OP_TCPOPT: u32 = 1;
const NFTA_OBJREF_IMM_TYPE: u16 = 1;
const NFTA_OBJREF_SET_NAME: u16 = 4;
const NFT_OBJECT_QUOTA: u32 = 2;
const NFT_OBJECT_LIMIT: u32 = 4;
/// MSS, window scale and SACK permitted.
const OPTIONS_OF_SYN: [u8; 3] = [2, 3, 4];

const LIMIT: &str = "has a rate limit";
const QUOTA: &str = "has a quota";
pub const CONTENT: &str = "examines each packet's content";

struct Decoder<'a> {
    steps: Vec<Step>,
    /// By byte offset.
    registers: BTreeMap<usize, Operand>,
    sets: &'a BTreeMap<String, Set>,
    elements_of: &'a mut dyn FnMut(&str) -> Vec<Element>,
}

pub fn decode(
    attributes: &[RuleAttribute],
    sets: &BTreeMap<String, Set>,
    elements_of: &mut dyn FnMut(&str) -> Vec<Element>,
) -> Vec<Step> {
    let mut decoder = Decoder {
        steps: Vec::new(),
        registers: BTreeMap::new(),
        sets,
        elements_of,
    };
    for item in attribute!(attributes, RuleAttribute::Expressions).map_or(&[][..], |list| list) {
        if let ListAttribute::Element(parts) = item
            && let Some(name) = attribute!(parts, ExpressionAttribute::Name)
            && (decoder.follow(name, attribute!(parts, ExpressionAttribute::Data))).is_none()
        {
            let unknown = format!("uses `{name}`, which synrace cannot judge");
            decoder.steps.push(Step::Acts(unknown));
        }
    }
    decoder.steps
}

fn verdict(attributes: &[VerdictAttribute]) -> Option<Verdict> {
    let chain = || attribute!(attributes, VerdictAttribute::Chain).cloned();
    let code = u32::from(*attribute!(attributes, VerdictAttribute::Code)?);
    Some(match code.cast_signed() {
        libc::NF_ACCEPT => Verdict::Accept,
        libc::NF_DROP => Verdict::Drop,
        libc::NFT_CONTINUE | libc::NFT_BREAK => Verdict::Continue,
        libc::NFT_RETURN => Verdict::Return,
        libc::NFT_JUMP => Verdict::Jump(chain()?),
        libc::NFT_GOTO => Verdict::Goto(chain()?),
        _ => return None,
    })
}

fn value(data: Option<&DataAttribute>) -> Option<&[u8]> {
    match data? {
        DataAttribute::Value(bytes) => Some(bytes),
        _ => None,
    }
}

/// Each returns `None` for what it does not understand.
impl Decoder<'_> {
    fn follow(&mut self, name: &str, data: Option<&Expressions>) -> Option<()> {
        match data {
            Some(Expressions::Meta(meta)) => self.meta(meta),
            Some(Expressions::Payload(payload)) => self.payload(payload),
            Some(Expressions::Bitwise(bitwise)) => self.bitwise(bitwise),
            Some(Expressions::Cmp(cmp)) => self.compare(cmp),
            Some(Expressions::Lookup(lookup)) => self.look_up(lookup),
            Some(Expressions::Immediate(immediate)) => {
                match attribute!(immediate, Immediate::Data)? {
                    DataAttribute::Verdict(code) => self.add(Step::Verdict(verdict(code)?)),
                    _ => self.load(
                        *attribute!(immediate, Immediate::DestinationRegister)?,
                        None,
                    ),
                }
            }
            Some(Expressions::Other { attributes, .. }) => self.other(name, attributes),
            _ => self.other(name, &[]),
        }
    }

    fn add(&mut self, step: Step) -> Option<()> {
        self.steps.push(step);
        Some(())
    }

    fn depend_on_packet(&mut self, why: &str) -> Option<()> {
        self.add(Step::TestOfPacket(why.into()))
    }

    /// `None` stands for a value that is unknown.
    fn load(&mut self, register: Register, operand: Option<Operand>) -> Option<()> {
        let start = offset_of(register);
        // The fields of a key are loaded from left to right, so what lies beyond is left over.
        self.registers.split_off(&start);
        (self.registers).extend(operand.map(|operand| (start, operand)));
        Some(())
    }

    fn test(&mut self, register: Register, range: KeyRange, is_inverted: bool) -> Option<()> {
        self.add(match self.registers.get(&offset_of(register)) {
            Some(operand) => Test::of(*operand, vec![range], is_inverted),
            None => Step::TestOfFlow,
        })
    }

    fn meta(&mut self, meta: &[Meta]) -> Option<()> {
        let key = attribute!(meta, Meta::Key)?;
        let Some(register) = attribute!(meta, Meta::DestinationRegister) else {
            let classifies = matches!(key, MetaKey::Mark | MetaKey::Priority);
            self.steps.extend(classifies.then_some(Step::Classifies));
            return Some(());
        };
        let interface = |is_exit, by_name| Subject::Interface { is_exit, by_name };
        let known = match key {
            MetaKey::Iif => Some((interface(false, false), 4)),
            MetaKey::Oif => Some((interface(true, false), 4)),
            MetaKey::Iifname => Some((interface(false, true), libc::IFNAMSIZ)),
            MetaKey::Oifname => Some((interface(true, true), libc::IFNAMSIZ)),
            MetaKey::Nfproto => Some((Subject::Family, 1)),
            MetaKey::EtherTypeProtocol => Some((Subject::EtherType, 2)),
            MetaKey::L4Proto => Some((Subject::Protocol, 1)),
            MetaKey::PacketType => Some((Subject::Fixed(libc::PACKET_HOST.into()), 1)),
            MetaKey::Length => self
                .depend_on_packet("tests each packet's length")
                .and(None),
            MetaKey::PseudoRandom => self.depend_on_packet("picks packets at random").and(None),
            _ => None,
        };
        let operand = known.map(|(subject, length)| Operand::new(subject, length));
        self.load(*register, operand)
    }

    fn payload(&mut self, payload: &[Payload]) -> Option<()> {
        let Some(register) = attribute!(payload, Payload::DestinationRegister) else {
            return self.add(Step::Acts("rewrites each packet".into()));
        };
        let offset = *attribute!(payload, Payload::Offset)? as usize;
        let length = *attribute!(payload, Payload::Len)? as usize;
        let subject = match attribute!(payload, Payload::Base)?.cast_signed() {
            libc::NFT_PAYLOAD_LL_HEADER if (offset, length) == (12, 2) => Some(Subject::EtherType),
            libc::NFT_PAYLOAD_LL_HEADER => None,
            libc::NFT_PAYLOAD_NETWORK_HEADER => Some(Subject::Network(offset)),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => Some(Subject::Transport(offset)),
            _ => self.depend_on_packet(CONTENT).and(None),
        };
        let operand = subject.map(|subject| Operand::new(subject, length));
        self.steps.extend(operand.map(Step::Reads));
        self.load(*register, operand)
    }

    fn bitwise(&mut self, bitwise: &[Bitwise]) -> Option<()> {
        let source = offset_of(*attribute!(bitwise, Bitwise::SourceRegister)?);
        let masked = self.registers.get(&source).and_then(|operand| {
            let mask = aligned(value(attribute!(bitwise, Bitwise::Mask))?, 0xff);
            let xor = aligned(value(attribute!(bitwise, Bitwise::Xor))?, 0);
            Some(Operand {
                mask: operand.mask & mask,
                xor: operand.xor & mask ^ xor,
                ..*operand
            })
        });
        self.load(*attribute!(bitwise, Bitwise::DestinationRegister)?, masked)
    }

    fn compare(&mut self, cmp: &[Cmp]) -> Option<()> {
        let bytes = value(attribute!(cmp, Cmp::Data))?;
        let (least, most) = (vec![0; bytes.len()], vec![0xff; bytes.len()]);
        let (first, last, is_inverted) = match attribute!(cmp, Cmp::Op)? {
            Operator::Equal => (bytes, bytes, false),
            Operator::NotEqual => (bytes, bytes, true),
            Operator::LessThanEqual => (&least[..], bytes, false),
            Operator::GreaterThan => (&least[..], bytes, true),
            Operator::GreatherThanEqual => (bytes, &most[..], false),
            Operator::LessThan => (bytes, &most[..], true),
            _ => return None,
        };
        let register = attribute!(cmp, Cmp::SourceRegister)?;
        self.test(*register, KeyRange::new(first, last), is_inverted)
    }

    fn look_up(&mut self, lookup: &[Lookup]) -> Option<()> {
        let name = attribute!(lookup, Lookup::Set)?;
        let set = self.sets.get(name)?;
        let start = offset_of(*attribute!(lookup, Lookup::SourceRegister)?);
        let key = self.registers.range(start..start + set.key_length);
        let operands = key.map(|(at, field)| (at - start, *field)).collect_vec();
        let destination = attribute!(lookup, Lookup::DestinationRegister);
        let has_verdicts = destination == Some(&Register::Verdict);
        let is_interface = |field: &Operand| matches!(field.subject, Subject::Interface { .. });
        let is_small = set.is_anonymous || operands.iter().any(|(_, field)| is_interface(field));
        let elements = (has_verdicts || is_small).then(|| (self.elements_of)(name));
        let test = |keys| Test {
            operands: operands.clone(),
            keys,
            is_inverted: attribute!(lookup, Lookup::Flags)
                .is_some_and(|flags| flags & libc::NFT_LOOKUP_F_INV as u32 != 0),
        };
        if set.has_meters || elements.iter().flatten().any(|element| element.has_meter) {
            self.depend_on_packet(LIMIT);
        }
        let Some(elements) = elements.filter(|_| has_verdicts || !set.is_volatile) else {
            self.add(Step::Test(test(Keys::Set(name.clone()))));
            return destination.map_or(Some(()), |register| self.load(*register, None));
        };
        let ranges = set.ranges(&elements);
        if !has_verdicts {
            let keys = Keys::Listed(ranges.map(|(range, _)| range).collect());
            self.add(Step::Test(test(keys)));
            return destination.map_or(Some(()), |register| self.load(*register, None));
        }
        if elements.iter().any(|element| element.key.is_empty()) {
            // The `*` element overlaps all others.
            self.add(Step::TestOfFlow);
        }
        let by_verdict = ranges.map(|(range, element)| Some((verdict(element.verdict())?, range)));
        let by_verdict = by_verdict.collect::<Option<Vec<_>>>()?;
        let cases = (by_verdict.into_iter().into_group_map().into_iter())
            .map(|(verdict, ranges)| (test(Keys::Listed(ranges)), verdict));
        // Its elements come and go unannounced.
        self.steps
            .extend(set.is_volatile.then_some(Step::TestOfFlow));
        self.add(Step::VerdictMap(cases.collect()))
    }

    fn conntrack(&mut self, attributes: &[DefaultNla]) -> Option<()> {
        let Some(register) = number(attributes, NFTA_DREG) else {
            return Some(());
        };
        let is_reply = untyped(attributes, NFTA_CT_DIRECTION).is_some_and(|way| way != [0]);
        let original = |end: End| Subject::Original(if is_reply { end.reversed() } else { end });
        let known = match number(attributes, NFTA_CT_KEY)?.cast_signed() {
            libc::NFT_CT_STATE => Some((Subject::State, 4)),
            libc::NFT_CT_DIRECTION => Some((Subject::Direction, 1)),
            libc::NFT_CT_L3PROTOCOL => Some((Subject::Family, 1)),
            libc::NFT_CT_PROTOCOL => Some((Subject::Protocol, 1)),
            libc::NFT_CT_SRC_IP => Some((original(End::Source), 4)),
            libc::NFT_CT_DST_IP => Some((original(End::Destination), 4)),
            libc::NFT_CT_SRC_IP6 => Some((original(End::Source), 16)),
            libc::NFT_CT_DST_IP6 => Some((original(End::Destination), 16)),
            libc::NFT_CT_PROTO_SRC => Some((original(End::SourcePort), 2)),
            libc::NFT_CT_PROTO_DST => Some((original(End::DestinationPort), 2)),
            libc::NFT_CT_PKTS | libc::NFT_CT_BYTES | libc::NFT_CT_AVGPKT => {
                (self.depend_on_packet("tests what a connection has carried")).and(None)
            }
            _ => None,
        };
        let operand = known.map(|(subject, length)| Operand::new(subject, length));
        self.load(register.into(), operand)
    }

    /// A plain packet has no IP option, no extension header, and no TCP option of a SYN.
    fn option(&mut self, attributes: &[DefaultNla]) -> Option<()> {
        let kind = *untyped(attributes, NFTA_EXTHDR_TYPE)?.first()?;
        if number(attributes, NFTA_EXTHDR_OP) == Some(NFT_EXTHDR_OP_TCPOPT)
            && !OPTIONS_OF_SYN.contains(&kind)
        {
            self.registers.clear();
            return self.depend_on_packet("examines or rewrites TCP options");
        }
        let absent = Operand::new(Subject::Fixed(0), 1);
        match number(attributes, NFTA_DREG) {
            Some(register) if number(attributes, NFTA_EXTHDR_FLAGS).is_some_and(|f| f != 0) => {
                self.load(register.into(), Some(absent))
            }
            None if number(attributes, NFTA_EXTHDR_SREG).is_none() => Some(()),
            _ => self.add(Step::Verdict(Verdict::Continue)),
        }
    }

    fn other(&mut self, name: &str, attributes: &[DefaultNla]) -> Option<()> {
        let number = |kind| number(attributes, kind);
        match name {
            "ct" => self.conntrack(attributes),
            "exthdr" => self.option(attributes),
            "match" | "target" => {
                self.steps.extend(iptables::steps(name, attributes)?);
                Some(())
            }
            "range" => {
                // Each bound is nested in one more attribute.
                let [first, last] = [NFTA_RANGE_FROM_DATA, NFTA_RANGE_TO_DATA].map(|kind| {
                    let nest = untyped(attributes, kind)?;
                    let length = u16::from_ne_bytes(*nest.first_chunk()?);
                    nest.get(4..length.into()).map(<[u8]>::to_vec)
                });
                let range = KeyRange::new(&first?, &last?);
                let is_inverted = number(NFTA_RANGE_OP)? != 0;
                self.test(number(NFTA_RANGE_SREG)?.into(), range, is_inverted)
            }
            "fib" => {
                let unicast = aligned(&u32::from(libc::RTN_UNICAST).to_ne_bytes(), 0);
                let is_type = number(NFTA_FIB_RESULT) == Some(NFT_FIB_RESULT_ADDRTYPE);
                let operand = is_type.then(|| Operand::new(Subject::Fixed(unicast), 4));
                self.load(number(NFTA_DREG)?.into(), operand)
            }
            "objref" => {
                let of_map = || {
                    self.sets
                        .get(&untyped_text(attributes, NFTA_OBJREF_SET_NAME)?)
                };
                match number(NFTA_OBJREF_IMM_TYPE).or_else(|| of_map()?.object_type)? {
                    NFT_OBJECT_LIMIT => self.depend_on_packet(LIMIT),
                    NFT_OBJECT_QUOTA => self.depend_on_packet(QUOTA),
                    _ => self.add(Step::TestOfFlow),
                }
            }
            "dynset" => match sets::updates_meter(attributes, self.sets) {
                true => self.depend_on_packet("has a rate limit or a quota for each key"),
                false => self.add(Step::TestOfFlow),
            },
            "limit" => self.depend_on_packet(LIMIT),
            "quota" => self.depend_on_packet(QUOTA),
            "numgen" | "inner" => {
                self.registers.clear();
                self.depend_on_packet(&format!("uses `{name}` on each packet"))
            }
            "queue" => self.add(Step::Acts("sends packets to a queue".into())),
            "log" => self.add(Step::Logs),
            "dup" | "fwd" | "tproxy" => {
                self.add(Step::Acts(format!("uses `{name}` on each packet")))
            }
            "reject" => self.add(Step::Verdict(Verdict::Drop)),
            "notrack" => self.add(Step::Untracks),
            "counter" | "last" => Some(()),
            "byteorder" | "connlimit" | "flow_offload" | "hash" | "osf" | "rt" | "socket"
            | "synproxy" | "tunnel" | "xfrm" => {
                self.registers.clear();
                self.add(Step::TestOfFlow)
            }
            _ => None,
        }
    }
}
