//! Asks a driver what it can do with XDP, over the `netdev` family of Linux 6.3 and later.

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
    NlasIterator,
};
use netlink_sys::protocols::NETLINK_GENERIC;
use synrace_net::XdpFeatures;

use super::attributes::untyped;
use super::netlink::Netlink;

const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_REDIRECT: u64 = 2;
const NETDEV_XDP_ACT_NDO_XMIT: u64 = 4;

/// `None` where the kernel cannot say.
pub fn of(ifindex: u32) -> Option<XdpFeatures> {
    let mut netlink = Netlink::open(NETLINK_GENERIC).ok()?;
    let mut ask = |family, command, (key, value): (u16, &[u8]), wanted| {
        let attributes = vec![DefaultNla::new(key, value.to_vec())];
        let request = Generic {
            family,
            command,
            attributes,
        };
        untyped(&netlink.get(request).ok()?.attributes, wanted)
    };
    let netdev = ask(
        libc::GENL_ID_CTRL as u16,
        libc::CTRL_CMD_GETFAMILY as u8,
        (libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0"),
        libc::CTRL_ATTR_FAMILY_ID as u16,
    )?;
    let features = ask(
        u16::from_ne_bytes(netdev.try_into().ok()?),
        NETDEV_CMD_DEV_GET,
        (NETDEV_A_DEV_IFINDEX, &ifindex.to_ne_bytes()),
        NETDEV_A_DEV_XDP_FEATURES,
    )?;
    let features = u64::from_ne_bytes(features.try_into().ok()?);
    Some(XdpFeatures {
        redirects: features & NETDEV_XDP_ACT_REDIRECT != 0,
        takes_redirects: features & NETDEV_XDP_ACT_NDO_XMIT != 0,
    })
}

#[derive(Clone)]
struct Generic {
    family: u16,
    command: u8,
    attributes: Vec<DefaultNla>,
}

const HEADER_BYTES: usize = size_of::<libc::genlmsghdr>();

impl NetlinkSerializable for Generic {
    fn message_type(&self) -> u16 {
        self.family
    }

    fn buffer_len(&self) -> usize {
        HEADER_BYTES + self.attributes.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, attributes) = buffer.split_at_mut(HEADER_BYTES);
        header.copy_from_slice(&[self.command, 1, 0, 0]);
        self.attributes.as_slice().emit(attributes);
    }
}

impl NetlinkDeserializable for Generic {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let ([command, ..], attributes) =
            (payload.split_first_chunk::<HEADER_BYTES>()).ok_or("no generic netlink header")?;
        let attributes = NlasIterator::new(attributes)
            .map(|nla| nla.map(|nla| DefaultNla::new(nla.kind(), nla.value().to_vec())));
        Ok(Self {
            family: header.message_type,
            command: *command,
            attributes: attributes.collect::<Result<_, _>>()?,
        })
    }
}
