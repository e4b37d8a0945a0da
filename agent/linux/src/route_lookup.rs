//! Asks the kernel how it would route a packet, as `ip route get` does.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteType};
use synrace_net::{Family, ICMP, ICMPV6, TCP, UDP};

use super::attributes::attribute;
use super::netlink::{Netlink, address_family};
use super::next_hops::{gateway, ip};

#[derive(Clone, Debug)]
pub struct Resolved {
    pub table: u32,
    pub prefix: IpNet,
    /// The destination is this machine.
    pub is_local: bool,
    pub ifindex: u32,
    pub gateway: Option<IpAddr>,
    /// What a socket that is not bound would get.
    pub source: Option<IpAddr>,
}

pub struct Lookup {
    message: RouteMessage,
    destination: IpAddr,
}

impl Lookup {
    pub fn to(destination: IpAddr) -> Self {
        let mut message = RouteMessage::default();
        message.header.address_family = address_family(Family::of(destination));
        message.header.destination_prefix_length = IpNet::from(destination).prefix_len();
        // Without it, IPv4 names the main table whichever it used.
        message.header.flags = RouteFlags::LookupTable;
        message.attributes = vec![RouteAttribute::Destination(destination.into())];
        Self {
            message,
            destination,
        }
    }

    /// `ifindex` is where it comes in, or 0 for this machine's own packet.
    pub fn from(mut self, source: SocketAddr, ifindex: u32) -> Self {
        let attributes = &mut self.message.attributes;
        if !source.ip().is_unspecified() {
            self.message.header.source_prefix_length = IpNet::from(source.ip()).prefix_len();
            attributes.push(RouteAttribute::Source(source.ip().into()));
        }
        attributes.push(RouteAttribute::Sport(source.port()));
        attributes.extend((ifindex != 0).then_some(RouteAttribute::Iif(ifindex)));
        self
    }

    pub fn carrying(mut self, protocol: u8, port: u16, dscp: u8, mark: u32) -> Self {
        use RouteAttribute::{Dport, IpProto, Mark};
        self.message.header.tos = dscp << 2;
        let protocol =
            Self::can_name(protocol, Family::of(self.destination)).then_some(IpProto(protocol));
        (self.message.attributes).extend(protocol.into_iter().chain([Dport(port), Mark(mark)]));
        self
    }

    /// The kernel refuses a question about any other protocol.
    pub fn can_name(protocol: u8, family: Family) -> bool {
        [TCP, UDP, [ICMP, ICMPV6][family as usize]].contains(&protocol)
    }

    pub fn ask(mut self, netlink: &mut Netlink) -> io::Result<Resolved> {
        let mut get = |message| match netlink.get(Rtnl::GetRoute(message))? {
            Rtnl::NewRoute(route) => Ok(route),
            _ => Err(io::Error::other("the kernel's answer was no route")),
        };
        // The first answer has the one next hop, and the second the table's entry.
        let RouteMessage {
            header, attributes, ..
        } = get(self.message.clone())?;
        self.message.header.flags |= RouteFlags::FibMatch;
        let length = get(self.message)?.header.destination_prefix_length;
        Ok(Resolved {
            table: *attribute!(attributes, RouteAttribute::Table).unwrap_or(&header.table.into()),
            prefix: (IpNet::new(self.destination, length).map_err(io::Error::other)?).trunc(),
            is_local: header.kind == RouteType::Local,
            ifindex: *attribute!(attributes, RouteAttribute::Oif).unwrap_or(&0),
            gateway: gateway(&attributes),
            source: attribute!(attributes, RouteAttribute::PrefSource).and_then(ip),
        })
    }
}
