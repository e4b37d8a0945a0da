//! The router's TUN devices, one for each class of bonded traffic. They outlive the agent, so that
//! the datapath always has somewhere to send a bonded connection.

use std::io;

use anyhow::{Context, Result, anyhow};
use synrace_bond::{DEVICE_MTU, Device};
use synrace_core::names::BOND_DEVICES;
use synrace_linux::netlink::Netlink;
use synrace_linux::tun;
use synrace_net::{Interface, Network};

use super::routing;

pub fn open(class: usize) -> Result<Device> {
    let name = BOND_DEVICES[class];
    Device::open_persistent(name).map_err(|error| {
        anyhow!(
            "cannot open the TUN device {name} ({error}); load the module tun, and check that \
             /dev/net/tun is there and that no other interface has the name"
        )
    })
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
