//! The router's TUN devices, one for each class of bonded traffic. They outlive the agent, so that
//! the datapath always has somewhere to send a bonded connection.

use std::io;

use anyhow::{Context, Result};
use synrace_bond::{DEVICE_MTU, Device};
use synrace_core::names::BOND_DEVICES;
use synrace_linux::cure::{LOAD_TUN, OrCure};
use synrace_linux::netlink::Netlink;
use synrace_linux::tun;
use synrace_net::{Interface, Network};

use super::routing;

pub fn open(class: usize) -> Result<Device> {
    let name = BOND_DEVICES[class];
    let taken = "see that no other program or interface has that name";
    Device::open_persistent(name).or_cure(
        format_args!("cannot open the TUN device {name}"),
        &[LOAD_TUN, (&[libc::EBUSY, libc::EINVAL], taken)],
    )
}

pub fn prepare(netlink: &mut Netlink, device: &Interface) -> Result<()> {
    // Without an IPv4 address it would fail even the loose reverse-path check.
    (routing::lend_source_address(netlink, device.index).map_err(Into::into))
        .and_then(|()| tun::prepare(netlink, device, DEVICE_MTU))
        .with_context(|| format!("cannot set up {}", device.name))
}

pub fn keep_only(netlink: &mut Netlink, network: &Network, classes: &[usize]) -> io::Result<()> {
    (0..BOND_DEVICES.len())
        .filter(|class| !classes.contains(class))
        .filter_map(|class| network.interface(BOND_DEVICES[class]))
        .try_for_each(|device| tun::remove(netlink, device))
}
