//! Where a tunnel sends its outer packets.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::link::{
    InfoData, InfoGeneve, InfoGre, InfoGre6, InfoIpTunnel, InfoVxlan, LinkAttribute, LinkInfo,
    LinkMessage,
};

use crate::attributes::attribute;
use crate::netlink::Netlink;

/// The far end that the routes have to find. It is `None` for an interface that is no tunnel, is
/// bound to another interface, or keeps its peers elsewhere, as WireGuard does.
pub fn routed_remote(netlink: &mut Netlink, ifindex: u32) -> io::Result<Option<IpAddr>> {
    let mut request = LinkMessage::default();
    request.header.index = ifindex;
    let Rtnl::NewLink(link) = netlink.get(Rtnl::GetLink(request))? else {
        return Ok(None);
    };
    let infos = attribute!(link.attributes, LinkAttribute::LinkInfo);
    let data = infos.and_then(|infos| attribute!(infos, LinkInfo::Data));
    Ok(data.and_then(remote_if_unbound))
}

fn remote_if_unbound(data: &InfoData) -> Option<IpAddr> {
    fn ip(address: Option<&(impl Into<IpAddr> + Copy)>) -> Option<IpAddr> {
        address.map(|&address| address.into())
    }
    let (remote, bound_to) = match data {
        InfoData::Vxlan(all) => (
            ip(attribute!(all, InfoVxlan::Group)).or(ip(attribute!(all, InfoVxlan::Group6))),
            attribute!(all, InfoVxlan::Link),
        ),
        InfoData::Geneve(all) => (
            ip(attribute!(all, InfoGeneve::Remote)).or(ip(attribute!(all, InfoGeneve::Remote6))),
            None,
        ),
        InfoData::GreTun(all) | InfoData::GreTap(all) => (
            ip(attribute!(all, InfoGre::Remote)),
            attribute!(all, InfoGre::Link),
        ),
        InfoData::GreTun6(all) | InfoData::GreTap6(all) => (
            ip(attribute!(all, InfoGre6::Remote)),
            attribute!(all, InfoGre6::Link),
        ),
        InfoData::IpTunnel(all) => (
            ip(attribute!(all, InfoIpTunnel::Remote)),
            attribute!(all, InfoIpTunnel::Link),
        ),
        _ => return None,
    };
    remote.filter(|remote| !remote.is_unspecified() && bound_to.is_none_or(|&index| index == 0))
}
