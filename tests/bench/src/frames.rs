//! Numbered flows, and the frames that their two ends send. Every contender gets the same bytes.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, TcpOptionElement};
use synrace_lab::Family;
use synrace_lab::addresses::{self, Subnet};

use crate::topology::{LAN_HOSTS, Port};

/// This many consecutive flows have different client ports.
pub const CLIENT_PORTS: u32 = 60_000;
const FIRST_CLIENT_PORT: u32 = 2_000;
const SERVERS: u32 = 200;
const HTTPS_PORT: u16 = 443;
const DNS_PORT: u16 = 53;
const WINDOW: u16 = 65_535;

/// Fills an IPv4 frame up to Ethernet's minimum.
const PAYLOAD: &[u8] = &[0; 6];

const SYN_OPTIONS: &[TcpOptionElement] = &[
    TcpOptionElement::MaximumSegmentSize(1440),
    TcpOptionElement::SelectiveAcknowledgementPermitted,
    TcpOptionElement::WindowScale(7),
];

/// The flags and counts of a recursive query, and of an answer with one record.
const QUERY_HEADER: &[u8] = &[0x01, 0x00, 0, 1, 0, 0, 0, 0, 0, 0];
const ANSWER_HEADER: &[u8] = &[0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
const QUESTION: &[u8] = b"\x07example\x03com\0\0\x01\0\x01";
const ADDRESS_RECORD: &[u8] = &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 192, 0, 2, 1];

/// A frame, and the router's port that receives it.
pub struct Frame {
    pub port: Port,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sender {
    Client,
    /// The server, on the flow's link.
    Server,
    /// The server on the other link, where it answers the second copy of a race.
    Loser,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Message {
    /// The server's has the ACK flag too.
    Syn,
    Ack,
    Data,
    Fin,
    Reset,
    /// The client's query, or the server's answer.
    Dns,
}

/// One frame of a flow.
pub type Step = (Sender, Message);

/// Who talks to whom, and which link answers first.
#[derive(Clone, Copy, PartialEq)]
pub enum Crowd {
    /// One host, with one server for each [`CLIENT_PORTS`] flows, on the first link.
    OneHost,
    /// Every host with every server, on the first link.
    OneLink,
    /// The same, but half of the servers are nearer by the second link.
    LinkByServer,
    /// The same, but a server's answers come first on either link in turn.
    LinksInTurn,
}

impl Crowd {
    /// The flows with these numbers, in an order that is random but the same in every run.
    pub fn flows(self, family: Family, numbers: Range<u32>, seed: u64) -> Vec<Flow> {
        let mut flows: Vec<_> = numbers.map(|number| self.flow(family, number)).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut flows);
        flows
    }

    /// A port always belongs to the same host, and meets another server on each lap. So no NAT
    /// has to change a port, which the scripted servers could not follow.
    fn flow(self, family: Family, number: u32) -> Flow {
        let hosts = u32::from(LAN_HOSTS);
        let (lap, place) = (number / CLIENT_PORTS, number % CLIENT_PORTS);
        let (host, server) = match self {
            Crowd::OneHost => (0, lap % SERVERS),
            _ => (place % hosts, (place / hosts + lap) % SERVERS),
        };
        let link = match self {
            Crowd::OneHost | Crowd::OneLink => 0,
            Crowd::LinkByServer => server % 2,
            Crowd::LinksInTurn => (server + number / (hosts * SERVERS)) % 2,
        };
        Flow {
            family,
            host: 1 + host as u8,
            server: 1 + server as u8,
            link: [Port::Wan1, Port::Wan2][link as usize],
            client_port: (FIRST_CLIENT_PORT + place) as u16,
            client_isn: number.wrapping_mul(0x9e37_79b9) >> 1,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Flow {
    family: Family,
    host: u8,
    server: u8,
    pub link: Port,
    /// On the LAN and on the links.
    pub client_port: u16,
    client_isn: u32,
}

/// How far the client and the server have got in their sequence numbers since their SYNs.
type Progress = [u32; 2];

/// The `steps` of each flow, with `abreast` flows taking each step together. Data always starts
/// with the flow's first bytes, so it is in the window however often a script is played.
pub fn script(flows: &[Flow], steps: &[Step], abreast: usize) -> Vec<Frame> {
    let mut frames = Vec::with_capacity(flows.len() * steps.len());
    // This follows a reply. A client that never acknowledged one would make synrace doubt the link.
    let has_had_reply = steps == [(Sender::Client, Message::Data)];
    for flows in flows.chunks(abreast) {
        let mut progress = [0, u32::from(has_had_reply) * PAYLOAD.len() as u32];
        for &step @ (sender, message) in steps {
            frames.extend(flows.iter().map(|flow| flow.frame(step, progress)));
            progress[usize::from(sender != Sender::Client)] += match message {
                Message::Data => PAYLOAD.len() as u32,
                Message::Fin => 1,
                _ => 0,
            };
        }
    }
    frames
}

impl Flow {
    fn frame(self, step @ (sender, message): Step, progress: Progress) -> Frame {
        let port = match (sender, self.link) {
            (Sender::Client, _) => Port::Lan,
            (Sender::Server, link) => link,
            (Sender::Loser, Port::Wan1) => Port::Wan2,
            (Sender::Loser, _) => Port::Wan1,
        };
        let client = match port {
            Port::Lan => addresses::client(self.family, self.host),
            link => link.router_address(self.family),
        };
        let server = Subnet::SERVER.host(self.family, self.server);
        let ethernet = PacketBuilder::ethernet2(port.tester_mac(), port.router_mac());
        let ip = match sender.own_first([client, server]) {
            [IpAddr::V4(from), IpAddr::V4(to)] => ethernet.ipv4(from.octets(), to.octets(), 64),
            [IpAddr::V6(from), IpAddr::V6(to)] => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("a flow has one family"),
        };
        let bytes = match message {
            Message::Dns => self.datagram(ip, sender),
            _ => self.segment(ip, step, progress),
        };
        Frame { port, bytes }
    }

    fn segment(self, ip: PacketBuilderStep<IpHeaders>, step: Step, progress: Progress) -> Vec<u8> {
        let (sender, message) = step;
        let [from, to] = sender.own_first([self.client_port, HTTPS_PORT]);
        let [isn, peer_isn] = sender.own_first([self.client_isn, self.client_isn ^ 0x5555_5555]);
        let [sent, received] = sender.own_first(progress);
        let sequence = isn + u32::from(message != Message::Syn) + sent;
        let mut tcp = ip.tcp(from, to, sequence, WINDOW);
        if message != Message::Reset && step != (Sender::Client, Message::Syn) {
            tcp = tcp.ack(peer_isn + 1 + received);
        }
        let (tcp, payload): (_, &[u8]) = match message {
            Message::Syn => (tcp.syn().options(SYN_OPTIONS).expect("they fit"), &[]),
            Message::Data => (tcp, PAYLOAD),
            Message::Fin => (tcp.fin(), &[]),
            Message::Reset => (tcp.rst(), &[]),
            _ => (tcp, &[]),
        };
        let mut bytes = Vec::with_capacity(tcp.size(payload.len()));
        tcp.write(&mut bytes, payload).expect("build a frame");
        bytes
    }

    fn datagram(self, ip: PacketBuilderStep<IpHeaders>, sender: Sender) -> Vec<u8> {
        let [from, to] = sender.own_first([self.client_port, DNS_PORT]);
        let id = (self.client_isn as u16).to_be_bytes();
        let payload = match sender {
            Sender::Client => [&id, QUERY_HEADER, QUESTION].concat(),
            _ => [&id, ANSWER_HEADER, QUESTION, ADDRESS_RECORD].concat(),
        };
        let udp = ip.udp(from, to);
        let mut bytes = Vec::with_capacity(udp.size(payload.len()));
        udp.write(&mut bytes, &payload).expect("build a frame");
        bytes
    }
}

impl Sender {
    fn own_first<T>(self, [clients, servers]: [T; 2]) -> [T; 2] {
        match self {
            Sender::Client => [clients, servers],
            _ => [servers, clients],
        }
    }
}
