//! A socket filter that keeps a routing daemon's updates from waking us or filling our sockets.

use std::io;

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
use netlink_sys::Socket;
use socket2::{SockFilter, SockRef};

const TYPE_AT: u32 = 4;
/// The second byte of `struct rtmsg`, which follows the netlink header.
const PREFIX_LENGTH_AT: u32 = 17;

/// Has the kernel drop the notices of all routes but default ones. Each comes in its own datagram.
pub(crate) fn ignore_specific_routes(socket: &Socket) -> io::Result<()> {
    let step = |code: u32, operand| SockFilter::new(code as u16, 0, 0, operand);
    // The filter loads in network order, and netlink is in the host's.
    let skip_if = |value: u16, equal, other| {
        let code = (BPF_JMP | BPF_JEQ) as u16;
        SockFilter::new(code, equal, other, value.to_be().into())
    };
    SockRef::from(socket).attach_filter(&[
        step(BPF_LD | BPF_H | BPF_ABS, TYPE_AT),
        skip_if(libc::RTM_NEWROUTE, 1, 0),
        skip_if(libc::RTM_DELROUTE, 0, 3),
        step(BPF_LD | BPF_B | BPF_ABS, PREFIX_LENGTH_AT),
        skip_if(0, 1, 0),
        step(BPF_RET, 0),
        step(BPF_RET, u32::MAX),
    ])
}
