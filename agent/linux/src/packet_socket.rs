//! Sends IP packets straight to a link's driver, where neither the firewall nor our own
//! translation can get at them.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use synrace_net::Family;

/// Room for a few thousand packets that a driver has yet to send.
const SEND_BUFFER_BYTES: usize = 4 << 20;

pub struct PacketSocket(Socket);

pub struct NextHop {
    pub ifindex: u32,
    pub mac: [u8; 6],
    pub family: Family,
}

impl PacketSocket {
    pub fn open() -> io::Result<Self> {
        // With no protocol it receives nothing.
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        // In a container's user namespace this is refused, and the default has to do.
        let _ = setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER_BYTES);
        let on: libc::c_int = 1;
        // SAFETY: the pointer and the length describe `on`, which outlives the call.
        let outcome = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                libc::PACKET_QDISC_BYPASS,
                ptr::from_ref(&on).cast(),
                size_of_val(&on) as libc::socklen_t,
            )
        };
        nix::Error::result(outcome)?;
        Ok(Self(socket))
    }

    /// Sends the packets with as few calls as it can, and returns how many the driver took.
    pub fn send_all<'a>(&self, to: &NextHop, packets: impl Iterator<Item = &'a [u8]>) -> usize {
        let mut address = link_layer_address(to);
        let mut parts: Vec<_> = packets
            .map(|packet| libc::iovec {
                iov_base: packet.as_ptr().cast_mut().cast(),
                iov_len: packet.len(),
            })
            .collect();
        let name = ptr::from_mut(&mut address).cast();
        let mut messages: Vec<_> = (parts.iter_mut())
            .map(|part| {
                // SAFETY: the struct holds only integers and pointers, for which zero is valid.
                let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
                message.msg_hdr.msg_name = name;
                message.msg_hdr.msg_namelen = size_of::<libc::sockaddr_ll>() as libc::socklen_t;
                message.msg_hdr.msg_iov = part;
                message.msg_hdr.msg_iovlen = 1;
                message
            })
            .collect();
        let (mut next, mut sent) = (0, 0);
        while next < messages.len() {
            let rest = &mut messages[next..];
            // SAFETY: each message points at `address`, one of `parts` and one packet, which all
            // outlive the call, and the kernel only reads them.
            let taken = unsafe {
                libc::sendmmsg(self.0.as_raw_fd(), rest.as_mut_ptr(), rest.len() as u32, 0)
            };
            let taken = usize::try_from(taken).unwrap_or(0);
            sent += taken;
            next += taken.max(1);
        }
        sent
    }
}

fn link_layer_address(hop: &NextHop) -> libc::sockaddr_ll {
    let mut sll_addr = [0; 8];
    sll_addr[..6].copy_from_slice(&hop.mac);
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: hop.family.ether_type().to_be(),
        sll_ifindex: hop.ifindex as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr,
    }
}
