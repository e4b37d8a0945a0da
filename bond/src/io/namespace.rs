//! Makes the TCP terminator of proxy mode: a TUN device and a listener in their own namespace.
//!
//! A child process makes them and hands them over, since only a process with one thread may enter
//! the user namespace that an agent without CAP_SYS_ADMIN needs for it.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use mio::net::TcpListener;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Domain, Socket, Type};
use tun_rs::DeviceBuilder;

use super::device::Device;
use super::relay;
use crate::proxy::{TERMINATOR_PORT, TERMINATOR_V4, TERMINATOR_V6};
use crate::settings::MAX_STREAMS;

/// Given this as its only argument, the program must call [`make_terminator`] before it has threads.
pub const TERMINATOR_COMMAND: &str = "make-terminator";
/// The device drops what does not fit, and thousands of sockets may write at once.
/// Newer kernels refuse a longer queue.
const QUEUE_PACKETS: i32 = 32_767;
const DEVICE: &str = "terminator";

pub fn make_terminator() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)
        .or_else(|_| unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET))?;
    let tun = DeviceBuilder::new()
        .name(DEVICE)
        .ipv4(TERMINATOR_V4.0, TERMINATOR_V4.1, None)
        .ipv6(TERMINATOR_V6.0, TERMINATOR_V6.1)
        .build_sync()?;
    let listener = Socket::new(Domain::IPV6, Type::STREAM, None)?;
    listener.set_only_v6(false)?;
    relay::configure(&listener)?;
    listener.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, TERMINATOR_PORT)).into())?;
    listener.listen(MAX_STREAMS as i32)?;
    let descriptors = [tun.as_raw_fd(), listener.as_raw_fd()];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let (parent, text) = (io::stdin().as_raw_fd(), [IoSlice::new(b".")]);
    sendmsg::<()>(parent, &text, &rights, MsgFlags::empty(), None)?;
    Ok(())
}

pub(super) fn start_terminator() -> io::Result<(Device, TcpListener)> {
    let (ours, theirs) = UnixDatagram::pair()?;
    let mut command = Command::new("/proc/self/exe");
    let child = (command.arg(TERMINATOR_COMMAND).stdin(OwnedFd::from(theirs))).output()?;
    if !child.status.success() {
        return Err(io::Error::other(format!(
            "cannot make the network namespace of proxy mode ({}); if that was refused, \
             allow user namespaces in the sysctls and in AppArmor, as `synrace check` shows",
            String::from_utf8_lossy(&child.stderr).trim()
        )));
    }
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 2]));
    let mut text = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(ours.as_raw_fd(), &mut text, Some(&mut space), flags)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let pair = <[RawFd; 2]>::try_from(descriptors).map_err(|_| io::ErrorKind::InvalidData)?;
    // SAFETY: the kernel has just made these two for us, and nothing else knows them.
    let [tun, listener] = pair.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) });
    lengthen_queue(&listener)?;
    Ok((Device::adopt(tun)?, listener.into()))
}

/// The parent does this, because the ioctl needs CAP_NET_ADMIN in the initial user namespace. It
/// applies to the socket's network namespace.
fn lengthen_queue(socket: &OwnedFd) -> io::Result<()> {
    // SAFETY: it is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(DEVICE.bytes()) {
        *place = byte as _;
    }
    // libc has no `ifr_qlen`, which is the same integer.
    request.ifr_ifru.ifru_metric = QUEUE_PACKETS;
    // SAFETY: the request is the structure that this call takes, and outlives it.
    let outcome = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFTXQLEN as _, &request) };
    Errno::result(outcome)?;
    Ok(())
}
