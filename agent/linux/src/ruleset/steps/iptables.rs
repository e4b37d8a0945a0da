//! The matches and targets that iptables-nft wraps in an expression. Their settings are C structs.

use netlink_packet_core::DefaultNla;

use super::{KeyRange, Operand, Step, Subject, Test, UNTRACKED, Verdict, aligned};
use crate::attributes::{untyped, untyped_text};
use crate::ruleset::decode::number;

const NFTA_XT_NAME: u16 = 1;
const NFTA_XT_REVISION: u16 = 2;
const NFTA_XT_INFO: u16 = 3;

const XT_CONNTRACK_STATE: u16 = 1;
const XT_CONNTRACK_STATE_ALIAS: u16 = 1 << 13;
const XT_STATES_NAT: u16 = 0xc0;
const XT_STATE_UNTRACKED: u16 = 0x100;
const XT_CT_NOTRACK: u16 = 1;

const SOURCE_PORT: usize = 0;
const DESTINATION_PORT: usize = 2;
const TCP_FLAGS: usize = 13;

/// The matches that say the same of all of a flow's packets.
const OF_FLOW: &str = "addrtype cluster connlabel connlimit connmark devgroup helper iprange mac \
    mark osf owner physdev pkttype policy realm rpfilter set socket time";
/// Those that no plain TCP or UDP packet satisfies, unless they are inverted.
const OF_OTHER_PACKETS: &str = "ah dccp dst esp frag hbh icmp icmp6 ipcomp mh rt sctp tcpmss";

struct Info(Vec<u8>);

impl Info {
    fn byte(&self, at: usize) -> Option<u8> {
        self.0.get(at).copied()
    }

    fn short(&self, at: usize) -> Option<u16> {
        Some(u16::from_ne_bytes([self.byte(at)?, self.byte(at + 1)?]))
    }

    fn ports(&self, first_at: usize, last_at: usize) -> Option<KeyRange> {
        let (first, last) = (self.short(first_at)?, self.short(last_at)?);
        Some(KeyRange::new(&first.to_be_bytes(), &last.to_be_bytes()))
    }
}

/// `None` for settings that are cut short.
pub fn steps(kind: &str, attributes: &[DefaultNla]) -> Option<Vec<Step>> {
    let name = untyped_text(attributes, NFTA_XT_NAME)?;
    let revision = number(attributes, NFTA_XT_REVISION)?;
    let info = Info(untyped(attributes, NFTA_XT_INFO).unwrap_or_default());
    let is_among = |names: &str| names.split(' ').any(|known| known == name);
    let uses = format!("uses the iptables {kind} `{name}` on each packet");
    Some(match &*name {
        "comment" | "CHECKSUM" | "SET" | "SECMARK" | "CONNSECMARK" | "TCPMSS" | "TRACE" => vec![],
        "tcp" => [ports(&info, info.byte(11)?)?, tcp_flags(&info)?].concat(),
        "udp" => ports(&info, info.byte(8)?)?,
        "multiport" if revision == 1 => vec![several_ports(&info)?],
        "state" => vec![state(u32::from_ne_bytes(*info.0.first_chunk()?), false)],
        "conntrack" if revision >= 2 => conntrack(&info)?,
        "LOG" | "NFLOG" => vec![Step::Logs],
        "REJECT" => vec![Step::Verdict(Verdict::Drop)],
        "MARK" | "CONNMARK" | "CLASSIFY" => vec![Step::Classifies],
        "NOTRACK" => vec![Step::Untracks],
        "CT" => Vec::from_iter((info.short(0)? & XT_CT_NOTRACK != 0).then_some(Step::Untracks)),
        _ if is_among(OF_FLOW) => vec![Step::TestOfFlow],
        _ if is_among(OF_OTHER_PACKETS) => vec![Step::Verdict(Verdict::Continue)],
        _ if kind == "match" => vec![Step::TestOfPacket(uses)],
        _ => vec![Step::Acts(uses)],
    })
}

fn port_test(offset: usize, ranges: Vec<KeyRange>, is_inverted: bool) -> Step {
    let port = Operand::new(Subject::Transport(offset), 2);
    Test::of(port, ranges, is_inverted)
}

/// `struct xt_tcp` and `struct xt_udp` begin alike.
fn ports(info: &Info, inverted: u8) -> Option<Vec<Step>> {
    Some(vec![
        port_test(SOURCE_PORT, vec![info.ports(0, 2)?], inverted & 1 != 0),
        port_test(DESTINATION_PORT, vec![info.ports(4, 6)?], inverted & 2 != 0),
    ])
}

fn tcp_flags(info: &Info) -> Option<Vec<Step>> {
    let (option, mask, wanted) = (info.byte(8)?, info.byte(9)?, info.byte(10)?);
    let flags = Operand {
        mask: aligned(&[mask], 0xff),
        ..Operand::new(Subject::Transport(TCP_FLAGS), 1)
    };
    let range = KeyRange::new(&[wanted], &[wanted]);
    let mut steps = vec![Test::of(flags, vec![range], info.byte(11)? & 4 != 0)];
    steps.extend((option != 0).then(|| Step::TestOfPacket("examines TCP options".into())));
    Some(steps)
}

/// `struct xt_multiport_v1`: the side, the count, 15 ports, which of them begin a range, and `!`.
fn several_ports(info: &Info) -> Option<Step> {
    let offset = match info.byte(0)? {
        0 => SOURCE_PORT,
        1 => DESTINATION_PORT,
        _ => return Some(Step::TestOfFlow),
    };
    let (mut ranges, mut index) = (Vec::new(), 0);
    while index < usize::from(info.byte(1)?) {
        let last = index + usize::from(info.byte(32 + index)? != 0);
        ranges.push(info.ports(2 + 2 * index, 2 + 2 * last)?);
        index = last + 1;
    }
    Some(port_test(offset, ranges, info.byte(47)? != 0))
}

fn state(states: u32, is_inverted: bool) -> Step {
    let masked = Operand {
        mask: aligned(&states.to_ne_bytes(), 0xff),
        ..Operand::new(Subject::State, 4)
    };
    Test::of(masked, vec![KeyRange::new(&[0; 4], &[0; 4])], !is_inverted)
}

/// `struct xt_conntrack_mtinfo2` and its successor.
fn conntrack(info: &Info) -> Option<Vec<Step>> {
    let (asked, inverted, states) = (info.short(146)?, info.short(148)?, info.short(150)?);
    let asks_state = asked & XT_CONNTRACK_STATE != 0;
    let is_inverted = inverted & XT_CONNTRACK_STATE != 0;
    let untracked = UNTRACKED * u32::from(states & XT_STATE_UNTRACKED != 0);
    let plain = state(u32::from(states & 0xf) | untracked, is_inverted);
    // Every flow of ours counts as translated or not, whatever its state.
    let asks_nat = asks_state && states & XT_STATES_NAT != 0;
    let asks_more = asked & !(XT_CONNTRACK_STATE | XT_CONNTRACK_STATE_ALIAS) != 0;
    let mut steps = Vec::from_iter((asks_state && !asks_nat).then_some(plain));
    steps.extend((asks_nat || asks_more).then_some(Step::TestOfFlow));
    Some(steps)
}
