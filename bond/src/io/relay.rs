//! A stream's TCP socket, at either end.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};

use crate::streams::{PumpStatus, Socket, Streams};

/// The application's keepalives end at the router, so these detect a host that has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(300))
    .with_interval(Duration::from_secs(30));
/// TCP_NOTSENT_LOWAT. Without it, bytes for a stalled reader would escape our flow control.
const UNSENT_IN_KERNEL: u32 = 32 << 10;

pub struct Relay {
    pub socket: TcpStream,
    is_readable: bool,
    is_writable: bool,
    pub failure: Option<ErrorKind>,
    has_sent_fin: bool,
}

const DESCRIPTORS: u64 = 1 << 16;

pub fn allow_many_sockets() -> io::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // Each growth of a threaded process's table of descriptors waits for an RCU grace period, so grow it now.
    let highest = most.min(DESCRIPTORS) as libc::c_int - 1;
    let any = std::fs::File::open("/")?;
    let copy = fcntl(&any, FcntlArg::F_DUPFD_CLOEXEC(highest));
    // SAFETY: the descriptor is new, and nothing else knows of it.
    drop(copy.map(|copy| unsafe { OwnedFd::from_raw_fd(copy) }));
    Ok(())
}

/// Accepted sockets inherit all this. With a linger of zero, even `kill -9` ends in a reset.
pub fn configure(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_linger(Some(Duration::ZERO))?;
    // Otherwise an urgent byte would be missing from the stream.
    socket.set_out_of_band_inline(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_tcp_notsent_lowat(UNSENT_IN_KERNEL)
}

impl Relay {
    pub fn new(mut socket: TcpStream, registry: &Registry, token: Token) -> io::Result<Self> {
        registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            socket,
            is_readable: true,
            is_writable: true,
            failure: None,
            has_sent_fin: false,
        })
    }

    pub fn on_event(&mut self, event: &Event) {
        self.is_readable |= event.is_readable() || event.is_read_closed();
        self.is_writable |= event.is_writable();
        if event.is_error() {
            self.take_error();
        }
    }

    fn take_error(&mut self) {
        let error = self.socket.take_error().unwrap_or_else(Some);
        self.failure = self.failure.or(error.map(|error| error.kind()));
    }

    fn has_unacknowledged_bytes(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one `int`, and is given one.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes > 0
    }

    /// Returns whether to keep it. Dropping it resets the connection, unless that ended cleanly.
    pub fn pump(&mut self, streams: &mut Streams, stream: u64, scratch: &mut Vec<u8>) -> bool {
        let status = streams.pump(stream, self, scratch);
        // After a complete response, an RST must not overtake the last bytes.
        let is_whole =
            status == PumpStatus::Broken && self.has_sent_fin && self.has_unacknowledged_bytes();
        if status == PumpStatus::Finished || is_whole {
            // It cannot fail on an open socket.
            SockRef::from(&self.socket).set_linger(None).ok();
        }
        status == PumpStatus::Open
    }
}

/// Skips the system call if the last one would have blocked and no event has come since.
fn if_ready(is_ready: &mut bool, call: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    let outcome = match is_ready {
        true => call(),
        false => Err(ErrorKind::WouldBlock.into()),
    };
    *is_ready = !matches!(&outcome, Err(error) if error.kind() == ErrorKind::WouldBlock);
    outcome
}

impl Read for Relay {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if_ready(&mut self.is_readable, || self.socket.read(buffer))
    }
}

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if_ready(&mut self.is_writable, || self.socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for Relay {
    fn finish_writing(&mut self) -> io::Result<()> {
        self.has_sent_fin = true;
        self.socket.shutdown(Shutdown::Write).map_err(|error| {
            self.take_error();
            self.failure.map_or(error, io::Error::from)
        })
    }

    fn failure(&self) -> Option<ErrorKind> {
        self.failure
    }
}
