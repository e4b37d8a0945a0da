//! The TCP segments of numbered flows. Every contender gets the same bytes.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::{PacketBuilder, TcpOptionElement};
use synrace_lab::Family;
use synrace_lab::addresses::Subnet;

use crate::topology::Port;

/// This many consecutive flows have different client ports, and one server.
pub const CLIENT_PORTS: u32 = 60_000;
const FIRST_CLIENT_PORT: u32 = 2_000;
const SERVER_PORT: u16 = 443;
const WINDOW: u16 = 65_535;

/// Fills an IPv4 frame up to Ethernet's minimum.
const PAYLOAD: &[u8] = &[0; 6];

const SYN_OPTIONS: &[TcpOptionElement] = &[
    TcpOptionElement::MaximumSegmentSize(1440),
    TcpOptionElement::SelectiveAcknowledgementPermitted,
    TcpOptionElement::WindowScale(7),
];

/// A frame, and the router's port that receives it.
pub struct Frame {
    pub port: Port,
    pub bytes: Vec<u8>,
}

/// Segments that arrive by the LAN are the client's, the others the server's.
#[derive(Clone, Copy, PartialEq)]
pub enum Segment {
    Syn,
    SynAck(Port),
    Ack,
    /// Always the flow's first bytes, so that it is in the window however often it is sent.
    Data(Port),
    Reset,
}

#[derive(Clone, Copy)]
pub struct Flow {
    family: Family,
    number: u32,
}

/// The flows with these numbers, in an order that is random but the same in every run.
pub fn shuffled(family: Family, numbers: Range<u32>, seed: u64) -> Vec<Flow> {
    let mut flows: Vec<_> = numbers.map(|number| Flow { family, number }).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut flows);
    flows
}

/// One `segment` of each flow.
pub fn each(flows: &[Flow], segment: Segment) -> Vec<Frame> {
    flows.iter().map(|flow| flow.frame(segment)).collect()
}

impl Flow {
    /// Both NATs keep a port that is free, so this is the port on the links too.
    pub fn client_port(self) -> u16 {
        (FIRST_CLIENT_PORT + self.number % CLIENT_PORTS) as u16
    }

    fn frame(self, segment: Segment) -> Frame {
        let port = match segment {
            Segment::SynAck(port) | Segment::Data(port) => port,
            Segment::Syn | Segment::Ack | Segment::Reset => Port::Lan,
        };
        let server_number = u8::try_from(1 + self.number / CLIENT_PORTS).expect("enough servers");
        let client_isn = self.number.wrapping_mul(0x9e37_79b9) >> 1;
        let client = (
            port.client_address(self.family),
            self.client_port(),
            client_isn,
        );
        let server = (
            Subnet::SERVER.host(self.family, server_number),
            SERVER_PORT,
            client_isn ^ 0x5555_5555,
        );
        let ((from, from_port, isn), (to, to_port, peer_isn)) = match port {
            Port::Lan => (client, server),
            _ => (server, client),
        };

        let ethernet = PacketBuilder::ethernet2(port.tester_mac(), port.router_mac());
        let ip = match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("a flow has one family"),
        };
        let opens = matches!(segment, Segment::Syn | Segment::SynAck(_));
        let mut tcp = ip.tcp(from_port, to_port, isn + u32::from(!opens), WINDOW);
        if opens {
            tcp = tcp.syn().options(SYN_OPTIONS).expect("the options fit");
        }
        tcp = match segment {
            Segment::Syn => tcp,
            Segment::Reset => tcp.rst(),
            _ => tcp.ack(peer_isn + 1),
        };
        let payload = match segment {
            Segment::Data(_) => PAYLOAD,
            _ => &[],
        };
        let mut bytes = Vec::with_capacity(tcp.size(payload.len()));
        tcp.write(&mut bytes, payload).expect("build a frame");
        Frame { port, bytes }
    }
}
