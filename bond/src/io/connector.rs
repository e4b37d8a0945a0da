//! Begins the hub's connections to servers, on threads of its own. Even without blocking, `connect` takes
//! milliseconds once the kernel has to search for a free port.

use std::io;
use std::net::SocketAddr;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use mio::Token;
use socket2::{Domain, Socket, Type};

use super::relay;
use crate::settings::MAX_STREAMS;

/// Each server has one of them, so one whose ports are running out delays few others.
const THREADS: usize = 4;
/// After this, a client that still waits retransmits its SYN, which starts another attempt.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Its threads end with it.
pub struct Connector(Vec<SyncSender<(Token, SocketAddr)>>);

impl Connector {
    pub fn start(
        egress: &str,
        report: impl Fn(Token, io::Result<Socket>) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let start = |_| {
            let ((orders, waiting), egress, report) = (
                mpsc::sync_channel(MAX_STREAMS),
                egress.to_owned(),
                report.clone(),
            );
            let work = move || {
                waiting
                    .iter()
                    .for_each(|(token, server)| report(token, connect(&egress, server)))
            };
            thread::Builder::new()
                .name("connect".into())
                .spawn(work)
                .map(|_| orders)
        };
        (0..THREADS).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Fails if too many are waiting.
    pub fn order(&self, token: Token, server: SocketAddr) -> io::Result<()> {
        let last = match server {
            SocketAddr::V4(server) => server.ip().octets()[3],
            SocketAddr::V6(server) => server.ip().octets()[15],
        };
        let thread = &self.0[(usize::from(last) + usize::from(server.port())) % THREADS];
        thread.try_send((token, server)).map_err(io::Error::other)
    }
}

fn connect(egress: &str, server: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    relay::configure(&socket)?;
    socket.bind_device(Some(egress.as_bytes()))?;
    socket.set_tcp_user_timeout(Some(CONNECT_TIMEOUT))?;
    match socket.connect(&server.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
