//! Readies a TUN device of the bond, and removes it.

use std::io;

use anyhow::Result;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};
use synrace_net::Interface;

use super::netlink::{Netlink, tolerate};
use super::sysctls;

/// With no address and no group, IPv6 has nothing to solicit or report.
const QUIET_IPV6: [(&str, u64); 4] = [
    ("addr_gen_mode", 1),
    ("accept_ra", 0),
    // This version leaves a group in silence, if it has never reported it.
    ("force_mld_version", 1),
    // That leaves the routers' group. Only the machine's own switch decides what is forwarded.
    ("forwarding", 0),
];

/// Changes nothing in a device that is ready, since each change makes the agent reconcile.
pub fn prepare(netlink: &mut Netlink, device: &Interface, mtu: u32) -> Result<()> {
    if device.is_up && device.mtu == mtu {
        return Ok(());
    }
    for (name, value) in QUIET_IPV6 {
        sysctls::set_if_present(&format!("net/ipv6/conf/{}/{name}", device.name), value)?;
    }
    // The bond has fair queues of its own, and one in front of them would only add delay.
    let mut qdisc = TcMessage::with_index(device.index.cast_signed());
    qdisc.header.parent = TcHandle::ROOT;
    qdisc.attributes.push(TcAttribute::Kind("noqueue".into()));
    let create = NLM_F_CREATE | NLM_F_REPLACE;
    netlink.change(Rtnl::NewQueueDiscipline(qdisc), create)?;

    let mut link = named_by_index(device);
    link.header.flags = LinkFlags::Up;
    link.header.change_mask = LinkFlags::Up | LinkFlags::Multicast;
    link.attributes = vec![LinkAttribute::Mtu(mtu)];
    Ok(netlink.change(Rtnl::SetLink(link), 0)?)
}

/// An interface of another kind that has the name is not ours.
pub fn remove(netlink: &mut Netlink, device: &Interface) -> io::Result<()> {
    if !device.is_tun() {
        return Ok(());
    }
    let outcome = netlink.change(Rtnl::DelLink(named_by_index(device)), 0);
    tolerate(outcome, &[libc::ENODEV])
}

fn named_by_index(device: &Interface) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.header.index = device.index;
    link
}
