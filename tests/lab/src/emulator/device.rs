//! The TAP and TUN devices at the ends of an emulated link.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use etherparse::{Icmpv6Type, NetSlice, SlicedPacket, TransportSlice};

use crate::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// A TAP device.
    Ethernet,
    /// A TUN device, like PPP or a cellular modem.
    BareIp,
}

pub struct Device {
    file: File,
    framing: Framing,
}

impl Device {
    /// Creates the interface on `host`, still down. It lasts as long as the device.
    pub fn create(host: &Host, interface: &str, framing: Framing) -> Device {
        let file = host
            .enter(|| open(interface, framing))
            .unwrap_or_else(|error| {
                panic!("cannot create {interface} on {}: {error}", host.name())
            });
        Device { file, framing }
    }

    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = (&self.file).read(buffer).ok()?;
        Some(&buffer[..length])
    }

    pub(super) fn send(&self, frame: &[u8]) {
        // An interface that is down refuses the frame, which is then lost as on a real wire.
        let _ = (&self.file).write(frame);
    }

    fn parse<'a>(&self, frame: &'a [u8]) -> Option<SlicedPacket<'a>> {
        match self.framing {
            Framing::Ethernet => SlicedPacket::from_ethernet(frame).ok(),
            Framing::BareIp => SlicedPacket::from_ip(frame).ok(),
        }
    }

    /// Whether `frame` comes from `address` or goes to it.
    pub(super) fn involves(&self, frame: &[u8], address: IpAddr) -> bool {
        let ends: [IpAddr; 2] = match self.parse(frame).and_then(|packet| packet.net) {
            Some(NetSlice::Ipv4(ip)) => [
                ip.header().source().into(),
                ip.header().destination().into(),
            ],
            Some(NetSlice::Ipv6(ip)) => [
                ip.header().source().into(),
                ip.header().destination().into(),
            ],
            _ => return false,
        };
        ends.contains(&address)
    }

    /// Whether `frame` is ARP or its IPv6 counterpart.
    pub(super) fn resolves_neighbours(&self, frame: &[u8]) -> bool {
        if self.framing == Framing::BareIp {
            return false;
        }
        self.parse(frame)
            .is_some_and(|packet| match (packet.net, packet.transport) {
                (Some(NetSlice::Arp(_)), _) => true,
                (_, Some(TransportSlice::Icmpv6(icmp))) => {
                    matches!(
                        icmp.icmp_type(),
                        Icmpv6Type::NeighborSolicitation | Icmpv6Type::NeighborAdvertisement(_)
                    )
                }
                _ => false,
            })
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn open(interface: &str, framing: Framing) -> io::Result<File> {
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    let kind = match framing {
        Framing::Ethernet => libc::IFF_TAP,
        Framing::BareIp => libc::IFF_TUN,
    };
    // SAFETY: `ifreq` is plain data, for which all zeroes is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = (kind | libc::IFF_NO_PI) as libc::c_short;
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(interface.bytes())
    {
        *slot = byte as libc::c_char;
    }
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    nix::errno::Errno::result(unsafe {
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
    })?;
    Ok(file)
}
