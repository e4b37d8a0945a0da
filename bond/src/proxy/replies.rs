//! Packets that the router sends to a client on a server's behalf.

use std::net::IpAddr;

use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep, icmpv4, icmpv6,
};

use crate::packet::{ACK, FlowKey, Header, RST};

const HOPS: u8 = 64;
/// The IP header and enough of TCP's.
const QUOTED_BYTES: usize = 128;

fn to_client(flow: &FlowKey) -> Option<PacketBuilderStep<IpHeaders>> {
    Some(match (flow.destination, flow.source) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOPS),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
        _ => return None,
    })
}

/// The RST with which a closed port answers a segment (RFC 9293).
pub fn reset(header: &Header, segment: &[u8]) -> Option<Vec<u8>> {
    let flags = header.tcp_flags(segment).filter(|flags| flags & RST == 0)?;
    let (sequence, acknowledged) = header.tcp_numbers(segment)?;
    let (client, server) = header.flow.ports;
    let (start, mut packet) = (to_client(&header.flow)?, Vec::new());
    let builder = match flags & ACK {
        0 => (start.tcp(server, client, 0, 0)).ack(sequence.wrapping_add(1)),
        _ => start.tcp(server, client, acknowledged, 0),
    };
    builder.rst().write(&mut packet, &[]).ok()?;
    Some(packet)
}

pub fn unreachable(header: &Header, syn: &[u8]) -> Option<Vec<u8>> {
    let (start, mut packet) = (to_client(&header.flow)?, Vec::new());
    let quoted = &syn[..syn.len().min(QUOTED_BYTES)];
    let written = if header.flow.source.is_ipv4() {
        let kind = Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Host);
        start.icmpv4(kind).write(&mut packet, quoted)
    } else {
        let kind = Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Address);
        start.icmpv6(kind).write(&mut packet, quoted)
    };
    written.ok().map(|()| packet)
}

/// Elicits a challenge ACK (RFC 5961) from an idle client, which reveals the sequence number to
/// reset it with. Conntrack lets a stray SYN-ACK through.
pub fn stray_syn_ack(flow: &FlowKey) -> Option<Vec<u8>> {
    let builder = to_client(flow)?.tcp(flow.ports.1, flow.ports.0, 0, 0);
    let mut packet = Vec::new();
    builder.syn().ack(0).write(&mut packet, &[]).ok()?;
    Some(packet)
}
