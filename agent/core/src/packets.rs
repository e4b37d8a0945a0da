//! The packets that the agent makes.

use std::net::{IpAddr, SocketAddr};

use etherparse::TransportSlice::{Tcp, Udp};
use etherparse::{IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket};
use synrace_common::{
    Family, Flow, FlowKey, PROBE_ID, PROBE_ISN, PROBE_PORT, PROBE_PORTS, Port, Probe, ProbeKind,
};

use crate::config::Protocol;

const TTL: u8 = 64;
const TCP_CHECKSUM_AT: usize = 16;
const UDP_CHECKSUM_AT: usize = 6;

fn ip(from: IpAddr, to: IpAddr) -> Option<PacketBuilderStep<IpHeaders>> {
    Some(match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), TTL),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), TTL),
        _ => return None,
    })
}

pub fn write_reset(
    out: &mut Vec<u8>,
    from: SocketAddr,
    to: SocketAddr,
    sequence: u32,
) -> Option<()> {
    let segment = ip(from.ip(), to.ip())?.tcp(from.port(), to.port(), sequence, 0);
    segment.rst().write(out, &[]).ok()
}

/// The start of a frame that the port takes as its own. On the way out, the kernel readdresses it.
fn ethernet_header(port: &Port, to: IpAddr) -> Vec<u8> {
    let ether_type = Family::of(to).ether_type().to_be_bytes();
    [&port.mac[..], &port.mac, &ether_type].concat()
}

pub fn probe(port: &Port, from: IpAddr, probe: Probe) -> Option<Vec<u8>> {
    let (to, sequence) = (probe.target, probe.sequence);
    let (mut frame, ip) = (ethernet_header(port, to), ip(from, to)?);
    let payload = b"synrace link check";
    match probe.kind {
        ProbeKind::Ping if to.is_ipv4() => {
            (ip.icmpv4_echo_request(PROBE_ID, sequence)).write(&mut frame, payload)
        }
        ProbeKind::Ping => (ip.icmpv6_echo_request(PROBE_ID, sequence)).write(&mut frame, payload),
        ProbeKind::Syn(port) => {
            let syn = ip.tcp(PROBE_ID, port, PROBE_ISN + u32::from(sequence), u16::MAX);
            syn.syn().write(&mut frame, &[])
        }
        ProbeKind::Datagram => {
            (ip.udp(PROBE_ID, PROBE_PORT + sequence % PROBE_PORTS)).write(&mut frame, payload)
        }
    }
    .ok()?;
    Some(frame)
}

/// A flow's first packet, to ask the datapath what would become of it.
pub fn first_packet(
    protocol: Protocol,
    from: SocketAddr,
    to: SocketAddr,
    dscp: u8,
) -> Option<Vec<u8>> {
    let mut frame = ethernet_header(&Port::default(), to.ip());
    let (ip_at, ip) = (frame.len(), ip(from.ip(), to.ip())?);
    let (source, destination) = (from.port(), to.port());
    match Protocol::of(protocol.number(Family::of(to.ip()))) {
        Protocol::Other(number) => ip.write(&mut frame, number.into(), &[0; 8]),
        Protocol::Tcp => (ip.tcp(source, destination, 0, 0).syn()).write(&mut frame, &[]),
        Protocol::Udp => ip.udp(source, destination).write(&mut frame, &[]),
        Protocol::Icmp if to.is_ipv4() => ip.icmpv4_echo_request(0, 0).write(&mut frame, &[]),
        Protocol::Icmp => ip.icmpv6_echo_request(0, 0).write(&mut frame, &[]),
    }
    .ok()?;
    // Nothing that reads this packet checks IPv4's header checksum.
    let bits = (u16::from(dscp & 0x3f) << if to.is_ipv4() { 2 } else { 6 }).to_be_bytes();
    frame[ip_at] |= bits[0];
    frame[ip_at + 1] |= bits[1];
    Some(frame)
}

/// A keepalive in the server's name. A client accepts an RST only with the exact sequence number,
/// which we do not keep; its answer to this has it, and the datapath turns that into the RST.
pub fn keepalive(port: &Port, key: &FlowKey, flow: &Flow) -> Option<Vec<u8>> {
    let (server, client) = (key.remote(), flow.client());
    let mut frame = ethernet_header(port, client.ip());
    let old = flow.client_ack.wrapping_sub(1);
    let segment = ip(server.ip(), client.ip())?.tcp(server.port(), client.port(), old, u16::MAX);
    segment.ack(flow.client_seq).write(&mut frame, &[]).ok()?;
    Some(frame)
}

/// A virtual sender may have left a TCP checksum unfinished, which a replayed frame cannot say.
pub fn finish_checksum(frame: &mut [u8]) {
    if let Some((at, checksum)) = transport_checksum(frame) {
        frame[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// Where the checksum is, and what it should be.
fn transport_checksum(frame: &[u8]) -> Option<(usize, u16)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let transport = packet.transport?;
    let (header, field) = match &transport {
        Tcp(tcp) => (tcp.slice(), TCP_CHECKSUM_AT),
        Udp(udp) => (udp.slice(), UDP_CHECKSUM_AT),
        _ => return None,
    };
    let at = header.as_ptr().addr() - frame.as_ptr().addr() + field;
    let checksum = match (transport, packet.net?) {
        (Tcp(tcp), NetSlice::Ipv4(ip)) => {
            tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination())
        }
        (Tcp(tcp), NetSlice::Ipv6(ip)) => {
            tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
        }
        (Udp(udp), NetSlice::Ipv4(ip)) => udp
            .to_header()
            .calc_checksum_ipv4(&ip.header().to_header(), udp.payload()),
        (Udp(udp), NetSlice::Ipv6(ip)) => udp
            .to_header()
            .calc_checksum_ipv6(&ip.header().to_header(), udp.payload()),
        _ => return None,
    };
    Some((at, checksum.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spoiled_checksum_is_made_whole() {
        let mut whole = [[0; 12].as_slice(), &[8, 0]].concat();
        let (from, to) = ("192.0.2.1:80".parse(), "192.0.2.2:4000".parse());
        write_reset(&mut whole, from.unwrap(), to.unwrap(), u32::MAX).unwrap();
        let mut frame = whole.clone();
        frame[14 + 20 + TCP_CHECKSUM_AT] ^= 0x55;
        finish_checksum(&mut frame);
        assert_eq!(frame, whole);
    }
}
