//! The socket that every measured connection uses.

use std::io;

use socket2::{Domain, Protocol, Socket, Type};

/// CUBIC, as in the papers, whatever the machine's default is.
pub fn cubic_socket(multipath: bool) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::IPV4,
        Type::STREAM,
        multipath.then_some(Protocol::MPTCP),
    )?;
    socket.set_tcp_congestion(b"cubic")?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}
