//! Parses and rewrites IP packets, which may come from a peer and be malformed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

pub const TCP: u8 = 6;
const ICMP: u8 = 1;
const UDP: u8 = 17;
const DCCP: u8 = 33;
const ICMPV6: u8 = 58;
const SCTP: u8 = 132;
const UDP_LITE: u8 = 136;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
const TCP_HEADER: usize = 20;
const ICMP_HEADER: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Source,
    Destination,
}

impl End {
    fn opposite(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// Zero for fragments, so that those of one packet stay together.
    pub ports: (u16, u16),
}

impl FlowKey {
    pub fn new(protocol: u8, source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            source: source.ip(),
            destination: destination.ip(),
            protocol,
            ports: (source.port(), destination.port()),
        }
    }

    pub fn source(&self) -> SocketAddr {
        (self.source, self.ports.0).into()
    }

    pub fn destination(&self) -> SocketAddr {
        (self.destination, self.ports.1).into()
    }

    pub fn reversed(&self) -> Self {
        Self::new(self.protocol, self.destination(), self.source())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub flow: FlowKey,
    /// Where the transport header starts. Later fragments have none.
    transport: Option<usize>,
}

fn bytes_at<const N: usize>(packet: &[u8], at: usize) -> Option<[u8; N]> {
    packet.get(at..)?.first_chunk().copied()
}

fn word(packet: &[u8], at: usize) -> Option<u16> {
    bytes_at(packet, at).map(u16::from_be_bytes)
}

impl Header {
    /// The packet may be cut short, as it is inside an ICMP error.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let (source, destination): (IpAddr, IpAddr);
        let (mut protocol, mut at, mut offset, mut has_more) = (0, 40, 0, false);
        match packet.first()? {
            first @ 0x45..=0x4f => {
                source = Ipv4Addr::from(bytes_at(packet, 12)?).into();
                destination = Ipv4Addr::from(bytes_at(packet, 16)?).into();
                (protocol, at) = (packet[9], usize::from(first & 0xf) * 4);
                let fragment = word(packet, 6)?;
                (offset, has_more) = (fragment & 0x1fff, fragment & 0x2000 != 0);
            }
            0x60..=0x6f => {
                source = Ipv6Addr::from(bytes_at::<16>(packet, 8)?).into();
                destination = Ipv6Addr::from(bytes_at::<16>(packet, 24)?).into();
                protocol += packet[6];
                while offset == 0
                    && let HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS = protocol
                {
                    let [next, length] = bytes_at(packet, at)?;
                    if protocol == FRAGMENT {
                        let fragment = word(packet, at + 2)?;
                        (offset, has_more) = (fragment >> 3, fragment & 1 != 0);
                    } else {
                        at += usize::from(length) * 8;
                    }
                    (protocol, at) = (next, at + 8);
                }
            }
            _ => return None,
        }
        let ports = match protocol {
            TCP | UDP | DCCP | SCTP | UDP_LITE if offset == 0 && !has_more => {
                (word(packet, at)?, word(packet, at + 2)?)
            }
            _ => (0, 0),
        };
        Some(Self {
            flow: FlowKey {
                source,
                destination,
                protocol,
                ports,
            },
            transport: (offset == 0).then_some(at),
        })
    }

    pub fn address(&self, end: End) -> IpAddr {
        match end {
            End::Source => self.flow.source,
            End::Destination => self.flow.destination,
        }
    }

    fn is_ipv4(&self) -> bool {
        self.flow.source.is_ipv4()
    }

    pub fn tcp_flags(&self, packet: &[u8]) -> Option<u8> {
        let at = self.transport.filter(|_| self.flow.protocol == TCP)?;
        bytes_at::<TCP_HEADER>(packet, at).map(|header| header[13])
    }

    pub fn is_syn(&self, packet: &[u8]) -> bool {
        self.tcp_flags(packet)
            .is_some_and(|flags| flags & (SYN | ACK | RST) == SYN)
    }

    /// Where the checksum is that covers the addresses and ports, if there is one.
    fn transport_checksum(&self, packet: &[u8]) -> Option<usize> {
        let at = self.transport?;
        match self.flow.protocol {
            TCP => Some(at + 16),
            UDP => Some(at + 6).filter(|at| word(packet, *at) != Some(0)),
            DCCP | UDP_LITE => Some(at + 6),
            ICMPV6 if !self.is_ipv4() => Some(at + 2),
            _ => None,
        }
    }

    /// Overwrites bytes that the transport checksum covers.
    fn overwrite(&self, packet: &mut [u8], at: usize, new: &[u8]) {
        let (range, checksum) = (at..at + new.len(), self.transport_checksum(packet));
        let before = sum(packet, &range);
        packet[range.clone()].copy_from_slice(new);
        if let Some(checksum) = checksum {
            update_checksum(packet, checksum, before, sum(packet, &range));
            let is_datagram = matches!(self.flow.protocol, UDP | UDP_LITE);
            if is_datagram && word(packet, checksum) == Some(0) {
                packet[checksum..checksum + 2].fill(0xff);
            }
        }
    }

    /// Does nothing if `new` is of the other family.
    pub fn set_address(&self, packet: &mut [u8], end: End, new: IpAddr) {
        let is_destination = usize::from(end == End::Destination);
        match (new, self.is_ipv4()) {
            (IpAddr::V4(new), true) => {
                let before = sum(packet, &(12..20));
                self.overwrite(packet, 12 + 4 * is_destination, &new.octets());
                update_checksum(packet, 10, before, sum(packet, &(12..20)));
            }
            (IpAddr::V6(new), false) => {
                self.overwrite(packet, 8 + 16 * is_destination, &new.octets());
            }
            _ => {}
        }
    }

    /// Where the packet starts that an ICMP error quotes.
    fn quoted_offset(&self, packet: &[u8]) -> Option<usize> {
        let at = self.transport?;
        let is_error = matches!(
            (self.is_ipv4(), self.flow.protocol, packet.get(at)?),
            (true, ICMP, 3 | 11 | 12) | (false, ICMPV6, 1..=4)
        );
        is_error.then_some(at + ICMP_HEADER)
    }

    /// Replaces the address at one end, and the opposite one in a packet that this one quotes.
    pub fn translate(
        &self,
        packet: &mut [u8],
        end: End,
        mut replacement: impl FnMut(IpAddr) -> Option<IpAddr>,
    ) -> Option<()> {
        self.set_address(packet, end, replacement(self.address(end))?);
        if self.quoted_offset(packet).is_none() {
            return Some(());
        }
        let opposite = end.opposite();
        let new = replacement(self.quoted(packet)?.address(opposite))?;
        self.rewrite_quoted(packet, |quoted, bytes| {
            quoted.set_address(bytes, opposite, new)
        })
    }

    /// The header of the packet that an ICMP error is about.
    pub fn quoted(&self, packet: &[u8]) -> Option<Self> {
        Self::of(packet.get(self.quoted_offset(packet)?..)?)
    }

    pub fn rewrite_quoted(
        &self,
        packet: &mut [u8],
        change: impl FnOnce(Self, &mut [u8]),
    ) -> Option<()> {
        let (quoted, start) = (self.quoted(packet)?, self.quoted_offset(packet)?);
        let range = start..packet.len();
        let before = sum(packet, &range);
        change(quoted, &mut packet[start..]);
        update_checksum(packet, start - ICMP_HEADER + 2, before, sum(packet, &range));
        Some(())
    }

    /// The flow that it belongs to, with the ports even of a first fragment. An ICMP error counts as a packet of
    /// the flow that it answers. A later fragment does not say.
    pub fn subject(&self, packet: &[u8]) -> Option<FlowKey> {
        let at = self.transport?;
        match (self.quoted(packet), self.flow.protocol) {
            (Some(quoted), _) => Some(quoted.flow.reversed()),
            (None, TCP | UDP) => Some(FlowKey {
                ports: (word(packet, at)?, word(packet, at + 2)?),
                ..self.flow
            }),
            (None, _) => Some(self.flow),
        }
    }

    /// Its [`Header::subject`] as conntrack has it, with a ping's identifier for both ports. A later fragment or
    /// an error makes no entry there.
    pub fn tracked_flow(&self, packet: &[u8]) -> Option<FlowKey> {
        let mut flow = (self.subject(packet)).filter(|_| self.quoted_offset(packet).is_none())?;
        if matches!(flow.protocol, ICMP | ICMPV6) {
            let identifier = word(packet, self.transport? + 4)?;
            flow.ports = (identifier, identifier);
        }
        Some(flow)
    }

    /// Replaces the address and the port at one end of its [`Header::subject`].
    pub fn redirect(&self, packet: &mut [u8], end: End, new: SocketAddr) -> Option<()> {
        self.set_endpoint(packet, end, new);
        match self.quoted_offset(packet) {
            Some(_) => self.rewrite_quoted(packet, |quoted, bytes| {
                quoted.set_endpoint(bytes, end.opposite(), new)
            }),
            None => Some(()),
        }
    }

    fn set_endpoint(&self, packet: &mut [u8], end: End, new: SocketAddr) {
        self.set_address(packet, end, new.ip());
        let at = self
            .transport
            .map(|at| at + 2 * usize::from(end == End::Destination));
        if let Some(at) =
            at.filter(|at| matches!(self.flow.protocol, TCP | UDP) && at + 2 <= packet.len())
        {
            self.overwrite(packet, at, &new.port().to_be_bytes());
        }
    }

    /// Moves a packet that has ports to another flow of its family.
    pub fn set_flow(&self, packet: &mut [u8], new: &FlowKey) {
        self.set_address(packet, End::Source, new.source);
        self.set_address(packet, End::Destination, new.destination);
        if let Some(at) = self.transport.filter(|_| self.flow.ports != (0, 0)) {
            let ports = [new.ports.0, new.ports.1].map(u16::to_be_bytes);
            self.overwrite(packet, at, ports.as_flattened());
        }
    }

    pub fn has_tcp_payload(&self, packet: &[u8]) -> bool {
        let end_of_header = |at| Some(at + usize::from(packet.get(at + 12)? >> 4) * 4);
        (self.transport.and_then(end_of_header)).is_some_and(|end: usize| end < packet.len())
    }

    /// The sequence and acknowledgement numbers.
    pub fn tcp_numbers(&self, packet: &[u8]) -> Option<(u32, u32)> {
        let number = |at| bytes_at(packet, self.transport? + at).map(u32::from_be_bytes);
        Some((number(4)?, number(8)?))
    }

    /// Lowers a SYN's MSS, so that the segments which answer it fit `mtu`.
    pub fn clamp_mss(&self, packet: &mut [u8], mtu: usize) -> Option<()> {
        self.tcp_flags(packet).filter(|flags| flags & SYN != 0)?;
        let start = self.transport?;
        let end = start + usize::from(packet[start + 12] >> 4) * 4;
        let largest = mtu.checked_sub(TCP_HEADER + if self.is_ipv4() { 20 } else { 40 })? as u16;
        let mut at = start + TCP_HEADER;
        while at + 4 <= end {
            at += match bytes_at(packet, at)? {
                [2, 4, high, low] => {
                    let mss = u16::from_be_bytes([high, low]).min(largest);
                    self.overwrite(packet, at + 2, &mss.to_be_bytes());
                    4
                }
                [1, ..] => 1,
                [kind, length, ..] if kind > 1 && length > 1 => usize::from(length),
                _ => break,
            };
        }
        Some(())
    }
}

/// The one's complement sum. Every header starts at an even offset.
fn sum(packet: &[u8], range: &Range<usize>) -> u16 {
    let shifted = |at: usize| u64::from(packet[at]) << if at.is_multiple_of(2) { 8 } else { 0 };
    fold(range.clone().map(shifted).sum())
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// RFC 1624. A quoted packet may end before its checksum.
fn update_checksum(packet: &mut [u8], at: usize, before: u16, after: u16) {
    if let Some(old) = word(packet, at) {
        let new = !fold([!old, !before, after].map(u64::from).iter().sum());
        packet[at..at + 2].copy_from_slice(&new.to_be_bytes());
    }
}
