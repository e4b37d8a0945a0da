//! Packets as descriptions, which etherparse turns into bytes.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6Header};
use etherparse::{TcpHeader, UdpHeader};

use super::Mac;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

pub const ETHERNET: usize = 14;
const FIRST_FRAGMENT_BYTES: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Complaint {
    Unreachable,
    TooBig,
    TimeExceeded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Whole,
    First,
    Rest,
}

#[derive(Clone, Debug)]
pub enum Transport {
    Tcp {
        flags: u8,
        seq: u32,
        ack: u32,
    },
    Udp,
    UncheckedUdp,
    /// The asking side's port is the identifier.
    EchoRequest,
    EchoReply,
    Error(Complaint),
    Portless(IpNumber),
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub transport: Transport,
    tcp_options: Vec<u8>,
    payload: Vec<u8>,
    pub ttl: u8,
    /// Each is a word of IPv4 options, or an IPv6 extension header of this type.
    extensions: Vec<IpNumber>,
    part: Part,
}

pub fn udp(source: SocketAddr, destination: SocketAddr) -> Packet {
    Packet::new(source, destination, Transport::Udp).carrying(b"a datagram")
}

pub fn mss_option(mss: u16) -> Vec<u8> {
    [[2, 4], mss.to_be_bytes()].concat()
}

impl Packet {
    pub fn new(source: SocketAddr, destination: SocketAddr, transport: Transport) -> Self {
        Self {
            source,
            destination,
            transport,
            tcp_options: Vec::new(),
            payload: Vec::new(),
            ttl: 64,
            extensions: Vec::new(),
            part: Part::Whole,
        }
    }

    fn edited(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut copy = self.clone();
        edit(&mut copy);
        copy
    }

    pub fn from(&self, source: SocketAddr) -> Self {
        self.edited(|packet| packet.source = source)
    }

    pub fn to(&self, destination: SocketAddr) -> Self {
        self.edited(|packet| packet.destination = destination)
    }

    pub fn carrying(&self, payload: &[u8]) -> Self {
        self.edited(|packet| packet.payload = payload.to_vec())
    }

    pub fn with_options(&self, options: &[u8]) -> Self {
        self.edited(|packet| packet.tcp_options = options.to_vec())
    }

    pub fn with_ttl(&self, ttl: u8) -> Self {
        self.edited(|packet| packet.ttl = ttl)
    }

    pub fn forwarded(&self) -> Self {
        self.with_ttl(self.ttl - 1)
    }

    pub fn extended(&self, extensions: &[IpNumber]) -> Self {
        self.edited(|packet| packet.extensions = extensions.to_vec())
    }

    pub fn part(&self, part: Part) -> Self {
        self.edited(|packet| packet.part = part)
    }

    /// Adds to a segment's sequence and acknowledgement numbers.
    pub fn shifted(&self, by_seq: i32, by_ack: i32) -> Self {
        self.edited(|packet| {
            if let Transport::Tcp { seq, ack, .. } = &mut packet.transport {
                *seq = seq.wrapping_add_signed(by_seq);
                *ack = ack.wrapping_add_signed(by_ack);
            }
        })
    }

    /// The far end's answer to a datagram.
    pub fn reply(&self) -> Self {
        self.from(self.destination).to(self.source).edited(|reply| {
            if let Transport::EchoRequest = reply.transport {
                reply.transport = Transport::EchoReply;
            }
        })
    }

    /// The ICMP error that `reporter` sends about this packet, quoting at most `kept` bytes of
    /// what follows its IP headers.
    pub fn error(&self, reporter: SocketAddr, complaint: Complaint, kept: usize) -> Self {
        let bytes = self.bytes();
        let cut = self.transport_bytes().len().saturating_sub(kept);
        Self::new(reporter, self.source, Transport::Error(complaint))
            .carrying(&bytes[..bytes.len() - cut])
    }

    /// The same packet with a payload that makes its UDP checksum compute to zero.
    pub fn summing_to_zero(&self) -> Self {
        let checksum = self.carrying(&[0, 0]).transport_bytes()[6..8].to_vec();
        let tuned = self.carrying(&checksum);
        assert_eq!(tuned.transport_bytes()[6..8], [0xff, 0xff]);
        tuned
    }

    pub fn frame(&self, from: Mac, to: Mac) -> Vec<u8> {
        let ether_type = if self.source.is_ipv4() {
            [0x08, 0x00]
        } else {
            [0x86, 0xdd]
        };
        [&to[..], &from, &ether_type, &self.bytes()].concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let whole = self.transport_bytes();
        let (offset, body) = match self.part {
            Part::Whole => (0, &whole[..]),
            Part::First => (0, &whole[..FIRST_FRAGMENT_BYTES]),
            Part::Rest => (FIRST_FRAGMENT_BYTES, &whole[FIRST_FRAGMENT_BYTES..]),
        };
        let offset = IpFragOffset::try_new(offset as u16 / 8).unwrap();
        let mut bytes = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                self.ipv4(from.octets(), to.octets(), offset, body)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                self.ipv6(from.octets(), to.octets(), offset, body)
            }
            _ => panic!("{self:?} mixes families"),
        };
        bytes.extend(body);
        bytes
    }

    fn ipv4(&self, from: [u8; 4], to: [u8; 4], offset: IpFragOffset, body: &[u8]) -> Vec<u8> {
        let mut header = Ipv4Header::new(0, self.ttl, self.protocol(), from, to).unwrap();
        header.options = vec![1; 4 * self.extensions.len()][..].try_into().unwrap();
        header.set_payload_len(body.len()).unwrap();
        header.dont_fragment = false;
        header.more_fragments = self.part == Part::First;
        header.fragment_offset = offset;
        header.header_checksum = header.calc_header_checksum();
        header.to_bytes().to_vec()
    }

    fn ipv6(&self, from: [u8; 16], to: [u8; 16], offset: IpFragOffset, body: &[u8]) -> Vec<u8> {
        let mut next_header = self.protocol();
        let mut chain = Vec::new();
        if self.part != Part::Whole {
            // etherparse 0.19 puts this header's offset and flag in the wrong bits.
            let place = offset.value() << 3 | u16::from(self.part == Part::First);
            chain = [[next_header.0, 0], place.to_be_bytes(), [0, 0], [0, 7]].concat();
            next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
        }
        for &extension in self.extensions.iter().rev() {
            chain.splice(..0, [next_header.0, 0, 1, 4, 0, 0, 0, 0]);
            next_header = extension;
        }
        let header = Ipv6Header {
            payload_length: (chain.len() + body.len()) as u16,
            next_header,
            hop_limit: self.ttl,
            source: from,
            destination: to,
            ..Default::default()
        };
        [&header.to_bytes()[..], &chain].concat()
    }

    pub fn protocol(&self) -> IpNumber {
        match self.transport {
            Transport::Tcp { .. } => IpNumber::TCP,
            Transport::Udp | Transport::UncheckedUdp => IpNumber::UDP,
            Transport::Portless(protocol) => protocol,
            _ if self.source.is_ipv4() => IpNumber::ICMP,
            _ => IpNumber::IPV6_ICMP,
        }
    }

    pub fn checksum_offset(&self) -> Option<usize> {
        match self.transport {
            Transport::Tcp { .. } => Some(16),
            Transport::Udp => Some(6),
            Transport::UncheckedUdp | Transport::Portless(_) => None,
            _ => Some(2),
        }
    }

    pub fn transport_bytes(&self) -> Vec<u8> {
        let mut bytes = [&self.transport_header()[..], &self.payload].concat();
        if let Some(at) = self.checksum_offset() {
            let sum = self.pseudo_header_sum(bytes.len()).add_slice(&bytes);
            let checksum = match self.transport {
                Transport::Udp => sum.to_ones_complement_with_no_zero(),
                _ => sum.ones_complement(),
            };
            bytes[at..at + 2].copy_from_slice(&checksum.to_ne_bytes());
        }
        bytes
    }

    pub fn pseudo_header_sum(&self, length: usize) -> Sum16BitWords {
        let sum = Sum16BitWords::new();
        if self.protocol() == IpNumber::ICMP {
            return sum;
        }
        [self.source.ip(), self.destination.ip()]
            .iter()
            .fold(sum, |mut sum, address| match address {
                IpAddr::V4(v4) => sum.add_4bytes(v4.octets()),
                IpAddr::V6(v6) => sum.add_16bytes(v6.octets()),
            })
            .add_2bytes([0, self.protocol().0])
            .add_2bytes((length as u16).to_be_bytes())
    }

    fn transport_header(&self) -> Vec<u8> {
        let (source_port, destination_port) = (self.source.port(), self.destination.port());
        let icmp = |v4: [u8; 2], v6: [u8; 2], id: u16, rest: u16| {
            let kind = if self.source.is_ipv4() { v4 } else { v6 };
            [kind, [0, 0], id.to_be_bytes(), rest.to_be_bytes()].concat()
        };
        match self.transport {
            Transport::Tcp { flags, seq, ack } => {
                let mut header = TcpHeader::new(source_port, destination_port, seq, 0);
                header.acknowledgment_number = ack;
                [header.fin, header.syn, header.rst, header.ack] =
                    [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0);
                header.set_options_raw(&self.tcp_options).unwrap();
                header.to_bytes().to_vec()
            }
            Transport::Udp | Transport::UncheckedUdp => {
                let length = (UdpHeader::LEN + self.payload.len()) as u16;
                let header = UdpHeader {
                    source_port,
                    destination_port,
                    length,
                    checksum: 0,
                };
                header.to_bytes().to_vec()
            }
            Transport::EchoRequest => icmp([8, 0], [128, 0], source_port, 1),
            Transport::EchoReply => icmp([0, 0], [129, 0], destination_port, 1),
            Transport::Error(Complaint::Unreachable) => icmp([3, 1], [1, 3], 0, 0),
            Transport::Error(Complaint::TooBig) => icmp([3, 4], [2, 0], 0, 1280),
            Transport::Error(Complaint::TimeExceeded) => icmp([11, 0], [3, 0], 0, 0),
            Transport::Portless(_) => Vec::new(),
        }
    }
}

/// The packet's frame with the checksum that a sender leaves for its NIC to finish.
pub fn unfinished(packet: &Packet, mut frame: Vec<u8>) -> Vec<u8> {
    let length = packet.transport_bytes().len();
    let at = frame.len() - length + packet.checksum_offset().expect("a checksum");
    let seed = !packet.pseudo_header_sum(length).ones_complement();
    frame[at..at + 2].copy_from_slice(&seed.to_ne_bytes());
    frame
}
