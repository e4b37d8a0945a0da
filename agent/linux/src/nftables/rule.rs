//! Builds an nftables rule out of the kernel's expressions.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, Meta,
    MetaKey, Operator, Payload, Register, RuleAttribute, RuleMessage, Verdict, VerdictAttribute,
};
use synrace_net::Family;

const REGISTER: u32 = libc::NFT_REG_1 as u32;
const NFTA_RT_DREG: u16 = 1;
const NFTA_RT_KEY: u16 = 2;
const NFT_RT_NEXTHOP4: u32 = 1;
const NFT_RT_NEXTHOP6: u32 = 2;
const NFTA_NAT_TYPE: u16 = 1;
const NFTA_NAT_FAMILY: u16 = 2;
const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
const NFTA_MASQ_FLAGS: u16 = 1;
const NFTA_MASQ_REG_PROTO_MIN: u16 = 2;
const NFTA_MASQ_REG_PROTO_MAX: u16 = 3;
const NF_NAT_RANGE_PROTO_SPECIFIED: u32 = 2;
const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const IPS_DST_NAT: u32 = 1 << 5;
const IPS_HELPER: u32 = 1 << 13;
const NFTA_FIB_DREG: u16 = 1;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFT_FIB_RESULT_OIFNAME: u32 = 2;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const FIB_BY_DESTINATION: u32 = 2;
const FIB_BY_SOURCE_AND_MARK: u32 = 1 | 4;
pub(super) const NFTA_COUNTER_PACKETS: u16 = 2;
pub(super) const USER_DATA_COMMENT: u8 = 0;

/// Conntrack's states, as `ct state` tests them.
pub const ESTABLISHED: u32 = 1 << 1;
pub const RELATED: u32 = 1 << 2;
pub const NEW: u32 = 1 << 3;

/// Built as it is read: its conditions, and then what it does.
#[derive(Clone, Default, PartialEq)]
pub struct Rule {
    steps: Vec<(&'static str, Expressions)>,
    /// What it counts its drops as.
    pub(super) reason: Option<&'static str>,
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

fn protocol(family: Family) -> u8 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4 as u8,
        Family::V6 => libc::NFPROTO_IPV6 as u8,
    }
}

/// Where the source address is in the IP header. The destination follows it.
fn source_place(family: Family) -> (u32, u32) {
    match family {
        Family::V4 => (12, 4),
        Family::V6 => (8, 16),
    }
}

/// Conditions.
impl Rule {
    pub fn family(self, family: Family) -> Self {
        (self.load_meta(MetaKey::Nfproto)).compare(Operator::Equal, vec![protocol(family)])
    }

    pub fn protocol(self, number: u8) -> Self {
        (self.load_meta(MetaKey::L4Proto)).compare(Operator::Equal, vec![number])
    }

    pub fn entering_by(self, interface: &str) -> Self {
        self.load_meta(MetaKey::Iifname).named(interface)
    }

    pub fn leaving_by(self, interface: &str) -> Self {
        self.load_meta(MetaKey::Oifname).named(interface)
    }

    pub fn source(self, net: IpNet) -> Self {
        let family = Family::of(net.addr());
        let (offset, length) = source_place(family);
        self.family(family).load_header(offset, length).within(net)
    }

    pub fn destination(self, net: IpNet) -> Self {
        let family = Family::of(net.addr());
        let (offset, length) = source_place(family);
        (self.family(family).load_header(offset + length, length)).within(net)
    }

    pub fn next_hop(self, hop: IpAddr) -> Self {
        let key = match hop {
            IpAddr::V4(_) => NFT_RT_NEXTHOP4,
            IpAddr::V6(_) => NFT_RT_NEXTHOP6,
        };
        self.family(Family::of(hop))
            .untyped("rt", &[(NFTA_RT_DREG, REGISTER), (NFTA_RT_KEY, key)])
            .compare(Operator::Equal, octets(hop))
    }

    pub fn in_states(self, states: u32) -> Self {
        self.conntrack_has_any(libc::NFT_CT_STATE, states)
    }

    /// `ct helper` would not do: it matches only the connections that a helper has expected.
    pub fn with_helper(self) -> Self {
        self.conntrack_has_any(libc::NFT_CT_STATUS, IPS_HELPER)
    }

    pub fn after_dnat(self) -> Self {
        self.conntrack_has_any(libc::NFT_CT_STATUS, IPS_DST_NAT)
    }

    pub fn for_this_host(self) -> Self {
        let lookup = [
            (NFTA_FIB_DREG, REGISTER),
            (NFTA_FIB_RESULT, NFT_FIB_RESULT_ADDRTYPE),
            (NFTA_FIB_FLAGS, FIB_BY_DESTINATION),
        ];
        (self.untyped("fib", &lookup)).compare(
            Operator::Equal,
            u32::from(libc::RTN_LOCAL).to_ne_bytes().into(),
        )
    }

    pub fn sent_by_this_host(self) -> Self {
        (self.load_meta(MetaKey::Iif)).compare(Operator::Equal, vec![0; 4])
    }

    pub fn to_ports(self, ports: &RangeInclusive<u16>) -> Self {
        self.with_ports_at(2, ports)
    }

    pub fn with_source_ports(self, ports: &RangeInclusive<u16>) -> Self {
        self.with_ports_at(0, ports)
    }

    fn with_ports_at(self, offset: u32, ports: &RangeInclusive<u16>) -> Self {
        self.load_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, 2)
            .compare(
                Operator::GreatherThanEqual,
                ports.start().to_be_bytes().into(),
            )
            .compare(Operator::LessThanEqual, ports.end().to_be_bytes().into())
    }

    /// Only after [`Rule::family`].
    pub fn dscp(self, family: Family, dscp: u8) -> Self {
        let bytes = |bits: u8| match family {
            Family::V4 => vec![bits << 2],
            Family::V6 => (u16::from(bits) << 6).to_be_bytes().into(),
        };
        let loaded = match family {
            Family::V4 => self.load_header(1, 1),
            Family::V6 => self.load_header(0, 2),
        };
        (loaded.mask(bytes(0x3f))).compare(Operator::Equal, bytes(dscp))
    }

    pub fn marked(self, value: u32, mask: u32) -> Self {
        (self.load_meta(MetaKey::Mark))
            .mask(mask.to_ne_bytes().into())
            .compare(Operator::Equal, value.to_ne_bytes().into())
    }

    /// The route to its source, for a packet with its mark, leads out by `interface`.
    pub fn way_back_by(self, interface: &str) -> Self {
        let lookup = [
            (NFTA_FIB_DREG, REGISTER),
            (NFTA_FIB_RESULT, NFT_FIB_RESULT_OIFNAME),
            (NFTA_FIB_FLAGS, FIB_BY_SOURCE_AND_MARK),
        ];
        self.untyped("fib", &lookup).named(interface)
    }

    /// Turns the last test for equality or inequality into the other.
    pub fn negated(mut self) -> Self {
        if let Some((_, Expressions::Cmp(comparison))) = self.steps.last_mut() {
            for part in comparison {
                match part {
                    Cmp::Op(op @ Operator::Equal) => *op = Operator::NotEqual,
                    Cmp::Op(op @ Operator::NotEqual) => *op = Operator::Equal,
                    _ => {}
                }
            }
        }
        self
    }
}

/// Actions.
impl Rule {
    /// Two rules that let only replies and errors pass, out of the packets that `traffic` matches.
    pub fn only_replies(traffic: impl Fn() -> Self) -> [Self; 2] {
        [
            traffic().in_states(ESTABLISHED | RELATED).accept(),
            traffic().drop("not_a_reply"),
        ]
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT)
    }

    /// Counts what it drops, and has `reason` as its comment.
    pub fn drop(mut self, reason: &'static str) -> Self {
        self.reason = Some(reason);
        self.untyped("counter", &[]).verdict(libc::NF_DROP)
    }

    pub fn masquerade(self) -> Self {
        self.untyped("masq", &[])
    }

    pub fn masquerade_to(self, ports: &RangeInclusive<u16>) -> Self {
        let port = |number: &u16| DataAttribute::Value(number.to_be_bytes().into());
        let bounds = [
            (NFTA_MASQ_FLAGS, NF_NAT_RANGE_PROTO_SPECIFIED),
            (NFTA_MASQ_REG_PROTO_MIN, REGISTER),
            (NFTA_MASQ_REG_PROTO_MAX, Register::Reg2.into()),
        ];
        self.store(Register::Reg1, port(ports.start()))
            .store(Register::Reg2, port(ports.end()))
            .untyped("masq", &bounds)
    }

    pub fn snat_to_own_source(self, family: Family) -> Self {
        let (offset, length) = source_place(family);
        self.load_header(offset, length)
            .nat(libc::NFT_NAT_SNAT, family)
    }

    pub fn snat_to(self, address: IpAddr) -> Self {
        self.nat_to(libc::NFT_NAT_SNAT, address)
    }

    pub fn dnat_to(self, address: IpAddr) -> Self {
        self.nat_to(libc::NFT_NAT_DNAT, address)
    }

    fn nat_to(self, kind: i32, address: IpAddr) -> Self {
        (self.store(Register::Reg1, DataAttribute::Value(octets(address))))
            .nat(kind, Family::of(address))
    }

    /// Changes only the bits in `mask`.
    pub fn set_mark(self, value: u32, mask: u32) -> Self {
        let store = vec![
            Meta::Key(MetaKey::Mark),
            Meta::SourceRegister(Register::Reg1),
        ];
        self.load_meta(MetaKey::Mark)
            .mask_and_flip((!mask).to_ne_bytes().into(), value.to_ne_bytes().into())
            .then("meta", Expressions::Meta(store))
    }

    /// To the address that was loaded last.
    fn nat(self, kind: i32, family: Family) -> Self {
        let translation = [
            (NFTA_NAT_TYPE, kind.cast_unsigned()),
            (NFTA_NAT_FAMILY, protocol(family).into()),
            (NFTA_NAT_REG_ADDR_MIN, REGISTER),
        ];
        self.untyped("nat", &translation)
    }
}

/// The kernel's expressions. Each load overwrites the one before.
impl Rule {
    fn then(mut self, name: &'static str, expression: Expressions) -> Self {
        self.steps.push((name, expression));
        self
    }

    fn load_meta(self, key: MetaKey) -> Self {
        let load = vec![Meta::DestinationRegister(Register::Reg1), Meta::Key(key)];
        self.then("meta", Expressions::Meta(load))
    }

    fn load_header(self, offset: u32, length: u32) -> Self {
        self.load_payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
    }

    fn load_payload(self, base: i32, offset: u32, length: u32) -> Self {
        let load = vec![
            Payload::DestinationRegister(Register::Reg1),
            Payload::Base(base.cast_unsigned()),
            Payload::Offset(offset),
            Payload::Len(length),
        ];
        self.then("payload", Expressions::Payload(load))
    }

    fn conntrack_has_any(self, key: i32, bits: u32) -> Self {
        let load = [(NFTA_CT_DREG, REGISTER), (NFTA_CT_KEY, key.cast_unsigned())];
        (self.untyped("ct", &load))
            .mask(bits.to_ne_bytes().into())
            .compare(Operator::NotEqual, vec![0; 4])
    }

    fn mask(self, mask: Vec<u8>) -> Self {
        let none = vec![0; mask.len()];
        self.mask_and_flip(mask, none)
    }

    fn mask_and_flip(self, mask: Vec<u8>, flipped: Vec<u8>) -> Self {
        let bitwise = vec![
            Bitwise::SourceRegister(Register::Reg1),
            Bitwise::DestinationRegister(Register::Reg1),
            Bitwise::Length(mask.len() as u32),
            Bitwise::Xor(DataAttribute::Value(flipped)),
            Bitwise::Mask(DataAttribute::Value(mask)),
        ];
        self.then("bitwise", Expressions::Bitwise(bitwise))
    }

    fn compare(self, operator: Operator, value: Vec<u8>) -> Self {
        let comparison = vec![
            Cmp::SourceRegister(Register::Reg1),
            Cmp::Op(operator),
            Cmp::Data(DataAttribute::Value(value)),
        ];
        self.then("cmp", Expressions::Cmp(comparison))
    }

    fn named(self, interface: &str) -> Self {
        let mut name = interface.as_bytes().to_vec();
        name.resize(libc::IFNAMSIZ, 0);
        self.compare(Operator::Equal, name)
    }

    fn within(self, net: IpNet) -> Self {
        (self.mask(octets(net.netmask()))).compare(Operator::Equal, octets(net.network()))
    }

    fn verdict(self, code: i32) -> Self {
        let code = VerdictAttribute::Code(Verdict::Other(code.cast_unsigned()));
        self.store(Register::Verdict, DataAttribute::Verdict(vec![code]))
    }

    fn store(self, register: Register, data: DataAttribute) -> Self {
        let immediate = vec![
            Immediate::DestinationRegister(register),
            Immediate::Data(data),
        ];
        self.then("immediate", Expressions::Immediate(immediate))
    }

    /// An expression for which the crate has no type.
    fn untyped(self, name: &'static str, numbers: &[(u16, u32)]) -> Self {
        let attributes = (numbers.iter())
            .map(|(key, number)| DefaultNla::new(*key, number.to_be_bytes().to_vec()))
            .collect();
        let expression = Expressions::Other {
            expression_type: name.into(),
            attributes,
        };
        self.then(name, expression)
    }

    /// Its counter, if it has one, starts at `packets`.
    pub(super) fn message(&self, table: &str, chain: &str, packets: u64) -> RuleMessage {
        let steps = self.steps.iter().cloned().map(|(name, mut data)| {
            if let ("counter", Expressions::Other { attributes, .. }) = (name, &mut data) {
                let start = packets.to_be_bytes().into();
                attributes.push(DefaultNla::new(NFTA_COUNTER_PACKETS, start));
            }
            let name = ExpressionAttribute::Name(name.into());
            ListAttribute::Element(vec![name, ExpressionAttribute::Data(data)])
        });
        let mut attributes = vec![
            RuleAttribute::Table(table.into()),
            RuleAttribute::Chain(chain.into()),
            RuleAttribute::Expressions(steps.collect()),
        ];
        attributes.extend(self.reason.map(|text| {
            let head = [USER_DATA_COMMENT, text.len() as u8 + 1];
            RuleAttribute::UserData([&head, text.as_bytes(), &[0]].concat())
        }));
        RuleMessage { attributes }
    }
}
