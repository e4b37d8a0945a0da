//! Reads a next hop in each form that the kernel has: in a route, or as a nexthop object.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
    NlasIterator, Parseable,
};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteLwEnCapType, RouteVia};

use super::attributes::{attribute, untyped};
use super::netlink::Netlink;

// From linux/nexthop.h, which netlink-packet-route does not cover.
const RTM_GETNEXTHOP: u16 = 106;
const HEADER_BYTES: usize = 8;
const GROUP_MEMBER_BYTES: usize = 8;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_ENCAP_TYPE: u16 = 7;

/// Its flags are left out. `onlink` changes nothing for us, and `dead` and `linkdown` only repeat
/// the state of the interface, which must be found as a link even then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hop {
    pub ifindex: u32,
    pub gateway: Option<IpAddr>,
    pub encapsulation: Option<RouteLwEnCapType>,
}

pub(crate) fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}

pub(crate) fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(v4)) => Some((*v4).into()),
        RouteAttribute::Via(RouteVia::Inet6(v6)) => Some((*v6).into()),
        _ => None,
    })
}

/// The hops that a route spells out.
pub(crate) fn in_route(attributes: &[RouteAttribute]) -> Vec<Hop> {
    let hop = |ifindex, attributes: &[RouteAttribute]| Hop {
        ifindex,
        gateway: gateway(attributes),
        encapsulation: attribute!(attributes, RouteAttribute::EncapType).copied(),
    };
    match attribute!(attributes, RouteAttribute::MultiPath) {
        Some(paths) => (paths.iter())
            .map(|path| hop(path.interface_index, &path.attributes))
            .collect(),
        None => Vec::from_iter(
            attribute!(attributes, RouteAttribute::Oif).map(|ifindex| hop(*ifindex, attributes)),
        ),
    }
}

/// The hops of a nexthop object or of a group, or `None` if it has been deleted.
pub(crate) fn of_object(netlink: &mut Netlink, id: u32) -> io::Result<Option<Vec<Hop>>> {
    let Some(object) = Object::get(netlink, id)? else {
        return Ok(None);
    };
    // A group holds no groups, and is no hop itself.
    let mut hops = Vec::from_iter(object.hop());
    let members = untyped(&object.0, NHA_GROUP).unwrap_or_default();
    for id in (members.chunks(GROUP_MEMBER_BYTES)).filter_map(<[u8]>::first_chunk) {
        let member = Object::get(netlink, u32::from_ne_bytes(*id))?;
        hops.extend(member.and_then(|member| member.hop()));
    }
    Ok(Some(hops))
}

#[derive(Clone)]
struct Object(Vec<DefaultNla>);

impl Object {
    fn get(netlink: &mut Netlink, id: u32) -> io::Result<Option<Self>> {
        match netlink.get(Self(vec![DefaultNla::new(NHA_ID, id.to_ne_bytes().into())])) {
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn bytes<const N: usize>(&self, kind: u16) -> Option<[u8; N]> {
        untyped(&self.0, kind)?.try_into().ok()
    }

    /// `None` for a group or a blackhole.
    fn hop(&self) -> Option<Hop> {
        let ipv4 = self.bytes::<4>(NHA_GATEWAY).map(IpAddr::from);
        Some(Hop {
            ifindex: u32::from_ne_bytes(self.bytes(NHA_OIF)?),
            gateway: ipv4.or(self.bytes::<16>(NHA_GATEWAY).map(IpAddr::from)),
            encapsulation: (self.bytes(NHA_ENCAP_TYPE)).map(|kind| u16::from_ne_bytes(kind).into()),
        })
    }
}

impl NetlinkSerializable for Object {
    fn message_type(&self) -> u16 {
        RTM_GETNEXTHOP
    }

    fn buffer_len(&self) -> usize {
        HEADER_BYTES + self.0.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, attributes) = buffer.split_at_mut(HEADER_BYTES);
        header.fill(0);
        self.0.as_slice().emit(attributes);
    }
}

impl NetlinkDeserializable for Object {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let attributes = NlasIterator::new(payload.get(HEADER_BYTES..).unwrap_or_default());
        let attributes = attributes.map(|attribute| DefaultNla::parse(&attribute?));
        attributes.collect::<Result<_, _>>().map(Self)
    }
}
