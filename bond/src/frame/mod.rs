//! The frames inside the QUIC datagrams, as docs/bond-internals.md specifies them. A later release
//! may add kinds, and fields at the end of a frame that has no payload, but may change nothing.

mod check;
mod fields;
mod stream;

use std::net::IpAddr;
use std::ops::RangeInclusive;

use bytes::{Buf, BufMut, Bytes};

use crate::class::Class;
use crate::packet::FlowKey;
use crate::schedule::Scheduler;
use crate::settings::{DEVICE_MTU, Families, Mode};
pub use check::check_datagram;
pub use fields::Malformed;
use fields::*;
pub use stream::{CHUNK_OVERHEAD, Message, Refusal};

pub const PACKET_OVERHEAD: usize = HEADER + 4;
const FRAGMENT_OVERHEAD: usize = PACKET_OVERHEAD + 4;
/// On top of either.
pub const STRIPE_OVERHEAD: usize = 2;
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
const STRIPED_PACKET: u8 = 10;
const STRIPED_FRAGMENT: u8 = 11;

/// The bits of what a hello asks for, and a welcome offers.
const STRIPES: u8 = 1;
const FORWARDS: u8 = 2;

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
    pub wants_forwards: bool,
}

/// The hub's answer, and again when any of it changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Welcome {
    pub session: u64,
    pub families: Families,
    pub offer: Offer,
}

/// What a hub can do beyond the first release.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub stripes: bool,
    /// The ports that this router may have forwarded, unless the hub knows nothing of forwards.
    pub ports: Option<Vec<RangeInclusive<u16>>>,
}

/// An IP packet, or a part of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Fragment {
    pub packet: u32,
    pub packet_length: u16,
    pub offset: u16,
    /// In a striped flow, how many numbers back its previous packet is, or 0 for its first.
    pub follows: Option<u16>,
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
            follows: None,
            bytes,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.bytes.len() == usize::from(self.packet_length)
    }

    fn stripe_overhead(&self) -> usize {
        self.follows.map_or(0, |_| STRIPE_OVERHEAD)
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

    /// It is sent again too, while it is fresh, since the rest of its flow is waiting for it.
    pub fn is_striped(&self) -> bool {
        matches!(self, Self::Packet(fragment) if fragment.follows.is_some())
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Padding(length) => HEADER + usize::from(*length),
            Self::Packet(fragment) => {
                let overhead = if fragment.is_whole() {
                    PACKET_OVERHEAD
                } else {
                    FRAGMENT_OVERHEAD
                };
                overhead + fragment.stripe_overhead() + fragment.bytes.len()
            }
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
                let length = room - FRAGMENT_OVERHEAD - fragment.stripe_overhead();
                let front = Fragment {
                    bytes: fragment.bytes.split_to(length),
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
                // A hub that cannot stripe reads this as a plain request for `htmt`.
                let stripes = hello.scheduler == Scheduler::Stripe;
                let scheduler = if stripes {
                    Scheduler::Htmt
                } else {
                    hello.scheduler
                };
                out.put_slice(&[hello.mode as u8, scheduler as u8, hello.rank]);
                out.put_u8(hello.link.len() as u8);
                out.put_slice(hello.link.as_bytes());
                out.extend(feature_bits(stripes, hello.wants_forwards));
                HELLO
            }
            Self::Welcome(Welcome {
                session,
                families,
                offer,
            }) => {
                out.put_u64(*session);
                out.put_u8(u8::from(families.ipv4) | u8::from(families.ipv6) << 1);
                out.extend(feature_bits(offer.stripes, offer.ports.is_some()));
                if let Some(ports) = &offer.ports {
                    out.put_u8(ports.len() as u8);
                    (ports.iter().flat_map(|range| [range.start(), range.end()]))
                        .for_each(|port| out.put_u16(*port));
                }
                WELCOME
            }
            Self::Packet(fragment) => {
                out.put_u32(fragment.packet);
                fragment.follows.iter().for_each(|back| out.put_u16(*back));
                if !fragment.is_whole() {
                    out.put_u16(fragment.packet_length);
                    out.put_u16(fragment.offset);
                }
                out.put_slice(&fragment.bytes);
                match (fragment.follows, fragment.is_whole()) {
                    (None, true) => PACKET,
                    (None, false) => FRAGMENT,
                    (Some(_), true) => STRIPED_PACKET,
                    (Some(_), false) => STRIPED_FRAGMENT,
                }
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
            HELLO => Self::Hello(get_hello(body)?),
            WELCOME => Self::Welcome(get_welcome(body)?),
            PACKET | FRAGMENT | STRIPED_PACKET | STRIPED_FRAGMENT => {
                Self::Packet(get_fragment(body, kind)?)
            }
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

/// The byte is left out if it is 0, as the first release has none.
fn feature_bits(stripes: bool, forwards: bool) -> Option<u8> {
    Some((u8::from(stripes) * STRIPES) | (u8::from(forwards) * FORWARDS)).filter(|bits| *bits != 0)
}

fn get_hello(body: &mut Bytes) -> Result<Hello, Malformed> {
    let (session, mode, scheduler) = (body.try_get_u64()?, get_variant(body)?, get_variant(body)?);
    let (rank, link, features) = (
        body.try_get_u8()?,
        get_link(body)?,
        body.try_get_u8().unwrap_or(0),
    );
    Ok(Hello {
        session,
        mode,
        scheduler: if features & STRIPES != 0 {
            Scheduler::Stripe
        } else {
            scheduler
        },
        rank,
        link,
        wants_forwards: features & FORWARDS != 0,
    })
}

fn get_welcome(body: &mut Bytes) -> Result<Welcome, Malformed> {
    let (session, bits, features) = (
        body.try_get_u64()?,
        body.try_get_u8()?,
        body.try_get_u8().unwrap_or(0),
    );
    let ports = (features & FORWARDS != 0).then(|| {
        let ranges = (0..body.try_get_u8()?).map(|_| Ok(body.try_get_u16()?..=body.try_get_u16()?));
        ranges.collect::<Result<_, Malformed>>()
    });
    Ok(Welcome {
        session,
        families: Families {
            ipv4: bits & 1 != 0,
            ipv6: bits & 2 != 0,
        },
        offer: Offer {
            stripes: features & STRIPES != 0,
            ports: ports.transpose()?,
        },
    })
}

fn get_fragment(body: &mut Bytes, kind: u8) -> Result<Fragment, Malformed> {
    let packet = body.try_get_u32()?;
    let follows = (kind >= STRIPED_PACKET)
        .then(|| body.try_get_u16())
        .transpose()?;
    let (packet_length, offset) = match [PACKET, STRIPED_PACKET].contains(&kind) {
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
        follows,
        bytes: std::mem::take(body),
    })
}
