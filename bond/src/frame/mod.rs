//! The frames inside the QUIC datagrams, as docs/bond-internals.md specifies them. A later release
//! may add kinds, and fields at the end of a frame that has no payload, but may change nothing.

mod fields;
mod stream;

use std::net::IpAddr;

use bytes::{Buf, BufMut, Bytes};

use crate::class::Class;
use crate::packet::FlowKey;
use crate::schedule::Scheduler;
use crate::settings::{DEVICE_MTU, Families, Mode};
pub use fields::Malformed;
use fields::*;
pub use stream::{CHUNK_OVERHEAD, Message, Refusal};

pub const PACKET_OVERHEAD: usize = HEADER + 4;
const FRAGMENT_OVERHEAD: usize = PACKET_OVERHEAD + 4;
/// A smaller fragment is not worth its header.
const MIN_FRAGMENT: usize = 64;
/// This many addresses fit the smallest datagram.
pub const HOSTS_PER_FRAME: usize = 64;

const PADDING: u8 = 0;
const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const PACKET: u8 = 3;
const FRAGMENT: u8 = 4;
const HOST: u8 = 5;
const FLOW_CLASS: u8 = 6;
const MEASURE: u8 = 7;
const TRAIN: u8 = 8;
const TRAIN_REPORT: u8 = 9;

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// Elicits an ACK, and carries this many zero bytes.
    Padding(u16),
    Hello(Hello),
    Welcome(Welcome),
    Packet(Fragment),
    /// LAN hosts whose NAT mappings a restarted hub should restore, so that replies reach them.
    Hosts(Vec<IpAddr>),
    /// The class for the hub to give a flow's packets.
    FlowClass(FlowKey, Class),
    Stream(u64, Message),
    /// Sent in place of a hello: asks for packet trains for this many milliseconds.
    Measure(u32),
    /// One packet of a train: the train's number, and the bytes of padding.
    Train(u32, u16),
    TrainReport(TrainReport),
    /// From a later release.
    Unknown,
}

/// The router's first frame on a subtunnel, and again when the rank changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    pub session: u64,
    pub mode: Mode,
    pub scheduler: Scheduler,
    pub rank: u8,
    pub link: String,
}

/// The hub's answer, and again when the families change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Welcome {
    pub session: u64,
    pub families: Families,
}

/// An IP packet, or a part of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Fragment {
    pub packet: u32,
    pub packet_length: u16,
    pub offset: u16,
    pub bytes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrainReport {
    /// Since the measurement began.
    pub at_ms: u32,
    pub bits_per_second: u64,
}

impl Fragment {
    /// `bytes` are at most [`DEVICE_MTU`].
    pub fn whole(packet: u32, bytes: Bytes) -> Self {
        Self {
            packet,
            packet_length: bytes.len() as u16,
            offset: 0,
            bytes,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.bytes.len() == usize::from(self.packet_length)
    }
}

impl Frame {
    pub fn is_greeting(&self) -> bool {
        matches!(self, Self::Hello(_) | Self::Welcome(_) | Self::Measure(_))
    }

    /// Whether it is sent again after a loss. Packets are left to their own protocols.
    pub fn is_reliable(&self) -> bool {
        !matches!(
            self,
            Self::Padding(_) | Self::Packet(_) | Self::Train(..) | Self::Unknown
        )
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Padding(length) => HEADER + usize::from(*length),
            Self::Packet(fragment) if fragment.is_whole() => PACKET_OVERHEAD + fragment.bytes.len(),
            Self::Packet(fragment) => FRAGMENT_OVERHEAD + fragment.bytes.len(),
            Self::Stream(_, Message::Chunk { bytes, .. }) => CHUNK_OVERHEAD + bytes.len(),
            _ => {
                let mut encoded = Vec::with_capacity(32);
                self.encode(&mut encoded);
                encoded.len()
            }
        }
    }

    /// Fills a datagram.
    pub fn padding(room: usize) -> Self {
        Self::Padding(room.saturating_sub(HEADER) as u16)
    }

    /// Takes a frame of `room` bytes off the front of this larger one, if that can be done.
    pub fn split_to(&mut self, room: usize) -> Option<Self> {
        match self {
            Self::Packet(fragment) if room >= FRAGMENT_OVERHEAD + MIN_FRAGMENT => {
                let front = Fragment {
                    bytes: fragment.bytes.split_to(room - FRAGMENT_OVERHEAD),
                    ..*fragment
                };
                fragment.offset += front.bytes.len() as u16;
                Some(Self::Packet(front))
            }
            Self::Stream(stream, Message::Chunk { offset, bytes })
                if room >= CHUNK_OVERHEAD + MIN_FRAGMENT =>
            {
                let front = Message::Chunk {
                    offset: *offset,
                    bytes: bytes.split_to(room - CHUNK_OVERHEAD),
                };
                *offset += (room - CHUNK_OVERHEAD) as u64;
                Some(Self::Stream(*stream, front))
            }
            Self::Padding(length) | Self::Train(_, length) if room > HEADER => {
                *length = 0;
                Some(Self::padding(room))
            }
            _ => None,
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_bytes(0, HEADER);
        out[start] = self.encode_body(out);
        let length = (out.len() - start - HEADER) as u16;
        out[start + 1..start + HEADER].copy_from_slice(&length.to_be_bytes());
    }

    /// Returns the kind.
    fn encode_body(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Unknown => PADDING,
            Self::Padding(length) => {
                out.put_bytes(0, usize::from(*length));
                PADDING
            }
            Self::Hello(hello) => {
                out.put_u64(hello.session);
                out.put_slice(&[hello.mode as u8, hello.scheduler as u8, hello.rank]);
                out.put_u8(hello.link.len() as u8);
                out.put_slice(hello.link.as_bytes());
                HELLO
            }
            Self::Welcome(Welcome { session, families }) => {
                out.put_u64(*session);
                out.put_u8(u8::from(families.ipv4) | u8::from(families.ipv6) << 1);
                WELCOME
            }
            Self::Packet(fragment) if fragment.is_whole() => {
                out.put_u32(fragment.packet);
                out.put_slice(&fragment.bytes);
                PACKET
            }
            Self::Packet(fragment) => {
                out.put_u32(fragment.packet);
                out.put_u16(fragment.packet_length);
                out.put_u16(fragment.offset);
                out.put_slice(&fragment.bytes);
                FRAGMENT
            }
            Self::Hosts(hosts) => {
                hosts.iter().for_each(|host| put_address(out, *host));
                HOST
            }
            Self::FlowClass(flow, class) => {
                put_endpoint(out, flow.source());
                put_endpoint(out, flow.destination());
                out.put_slice(&[flow.protocol, class.index() as u8]);
                FLOW_CLASS
            }
            Self::Stream(stream, message) => {
                out.put_uint(*stream, U48);
                message.encode(out)
            }
            Self::Measure(milliseconds) => {
                out.put_u32(*milliseconds);
                MEASURE
            }
            Self::Train(number, padding) => {
                out.put_u32(*number);
                out.put_bytes(0, usize::from(*padding));
                TRAIN
            }
            Self::TrainReport(report) => {
                out.put_u32(report.at_ms);
                out.put_u64(report.bits_per_second);
                TRAIN_REPORT
            }
        }
    }

    /// Takes the next frame off `datagram`.
    pub fn decode(datagram: &mut Bytes) -> Result<Self, Malformed> {
        let (kind, length) = (datagram.try_get_u8()?, datagram.try_get_u16()?);
        let body = &mut take(datagram, length.into())?;
        Ok(match kind {
            PADDING => Self::Padding(length),
            HELLO => Self::Hello(Hello {
                session: body.try_get_u64()?,
                mode: get_variant(body)?,
                scheduler: get_variant(body)?,
                rank: body.try_get_u8()?,
                link: get_link(body)?,
            }),
            WELCOME => {
                let (session, bits) = (body.try_get_u64()?, body.try_get_u8()?);
                let (ipv4, ipv6) = (bits & 1 != 0, bits & 2 != 0);
                let families = Families { ipv4, ipv6 };
                Self::Welcome(Welcome { session, families })
            }
            PACKET | FRAGMENT => Self::Packet(get_fragment(body, kind == PACKET)?),
            HOST => {
                let hosts = std::iter::from_fn(|| body.has_remaining().then(|| get_address(body)));
                Self::Hosts(hosts.collect::<Result<_, _>>()?)
            }
            FLOW_CLASS => {
                let (source, destination) = (get_endpoint(body)?, get_endpoint(body)?);
                let flow = FlowKey::new(body.try_get_u8()?, source, destination);
                Self::FlowClass(flow, Class::from_bits(body.try_get_u8()?))
            }
            MEASURE => Self::Measure(body.try_get_u32()?),
            TRAIN => Self::Train(body.try_get_u32()?, body.len() as u16),
            TRAIN_REPORT => Self::TrainReport(TrainReport {
                at_ms: body.try_get_u32()?,
                bits_per_second: body.try_get_u64()?,
            }),
            stream::OPEN..=stream::CREDIT => {
                Self::Stream(body.try_get_uint(U48)?, Message::decode(kind, body)?)
            }
            _ => Self::Unknown,
        })
    }
}

fn get_fragment(body: &mut Bytes, is_whole: bool) -> Result<Fragment, Malformed> {
    let packet = body.try_get_u32()?;
    let (packet_length, offset) = match is_whole {
        true => (body.len() as u16, 0),
        false => (body.try_get_u16()?, body.try_get_u16()?),
    };
    let fits = usize::from(offset) + body.len() <= usize::from(packet_length);
    if body.is_empty() || !fits || u32::from(packet_length) > DEVICE_MTU {
        return Err(Malformed);
    }
    Ok(Fragment {
        packet,
        packet_length,
        offset,
        bytes: std::mem::take(body),
    })
}
