//! Reads the machine's interfaces, addresses and default routes.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::tc::{TcAttribute, TcMessage};
use synrace_net::{Address, Interface, Network, Qdisc};

use super::attributes::attribute;
use super::cake;
use super::netlink::Netlink;
pub use super::netlink::address_family;
use super::{clock, default_routes};

/// Marks the routes and rules that synrace adds.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(97);

/// For a caller that has no netlink socket of its own.
pub fn current() -> io::Result<Network> {
    read(&mut Netlink::route()?)
}

pub fn read(netlink: &mut Netlink) -> io::Result<Network> {
    let mut interfaces = netlink.dump(Rtnl::GetLink(LinkMessage::default()), interface)?;
    let request = Rtnl::GetQueueDiscipline(TcMessage::default());
    for (ifindex, qdisc) in netlink.dump(request, qdisc)? {
        if let Some(interface) = interfaces.iter_mut().find(|i| i.index == ifindex) {
            interface.qdiscs.push(qdisc);
        }
    }
    let (request, now) = (
        Rtnl::GetAddress(AddressMessage::default()),
        clock::since_boot(),
    );
    let addresses = netlink.dump(request, |message| address(message, now))?;
    Ok(Network {
        interfaces,
        addresses,
        // Last, since a link's notice comes before the kernel has removed its routes, and listing the
        // links has waited for that.
        default_routes: default_routes::read(netlink)?,
    })
}

pub fn neighbour_address(address: IpAddr) -> NeighbourAttribute {
    NeighbourAttribute::Destination(match address {
        IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
        IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
    })
}

pub fn is_neighbour(entry: &NeighbourMessage, among: &[IpAddr]) -> bool {
    (among.iter()).any(|address| entry.attributes.contains(&neighbour_address(*address)))
}

fn interface(message: Rtnl) -> Option<Interface> {
    let Rtnl::NewLink(link) = message else {
        return None;
    };
    let mut interface = Interface {
        index: link.header.index,
        is_up: link.header.flags.contains(LinkFlags::Up),
        has_carrier: link.header.flags.contains(LinkFlags::LowerUp),
        ..Interface::default()
    };
    let is_ethernet = link.header.link_layer_type == LinkLayerType::Ether;
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
            LinkAttribute::Address(mac) if is_ethernet => interface.mac = mac.try_into().ok(),
            LinkAttribute::LinkInfo(infos) => {
                interface.kind = attribute!(infos, LinkInfo::Kind).map(ToString::to_string);
            }
            _ => {}
        }
    }
    Some(interface)
}

fn qdisc(message: Rtnl) -> Option<(u32, Qdisc)> {
    let Rtnl::NewQueueDiscipline(qdisc) = message else {
        return None;
    };
    let kind = attribute!(qdisc.attributes, TcAttribute::Kind)?.clone();
    let is_default = qdisc.header.handle.major == 0;
    let found = Qdisc {
        asks_conntrack: cake::has_nat(&kind, &qdisc.attributes),
        kind,
        is_default,
    };
    Some((qdisc.header.index as u32, found))
}

fn address(message: Rtnl, now: Duration) -> Option<Address> {
    let Rtnl::NewAddress(address) = message else {
        return None;
    };
    let (header, attributes) = (address.header, address.attributes);
    let unready = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    if header.scope != AddressScope::Universe || header.flags.intersects(unready) {
        return None;
    }
    let lease = attribute!(attributes, AddressAttribute::CacheInfo)
        .filter(|_| !header.flags.contains(AddressHeaderFlags::Permanent));
    Some(Address {
        ifindex: header.index,
        net: IpNet::new(own_address(&attributes)?, header.prefix_len).ok()?,
        is_deprecated: header.flags.contains(AddressHeaderFlags::Deprecated),
        is_secondary: header.flags.contains(AddressHeaderFlags::Secondary),
        lease_age: lease.map(|lease| age(lease.cstamp, now)),
    })
}

/// The stamp counts hundredths of a second from the boot, and wraps. It is by the kernel's ticks,
/// which may be ahead of its clock, so all ages are made a day longer.
fn age(stamp: u32, now: Duration) -> Duration {
    let later = (now + Duration::from_hours(24)).as_millis() / 10;
    Duration::from_millis(10) * (later as u32).wrapping_sub(stamp)
}

pub fn own_address(attributes: &[AddressAttribute]) -> Option<IpAddr> {
    // On a point-to-point link, `Address` is the peer's.
    let local = attribute!(attributes, AddressAttribute::Local);
    (local.or(attribute!(attributes, AddressAttribute::Address))).copied()
}
