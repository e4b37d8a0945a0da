//! Timed transfers over CUBIC, as in the papers, whatever the machine's default is.
//!
//! The client sends a direction and a length. The server answers with the number of the link that
//! the connection came by and then the bytes, or after an upload with one byte more.

use std::io::{self, IoSlice, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::{Domain, Socket, Type};
use synrace_lab::emulator::Direction;
use synrace_lab::{Family, Host, Throttle};

const PORT: u16 = 5001;
/// A transfer that takes longer is given up.
pub const TIME_LIMIT: Duration = Duration::from_secs(60);
/// Well inside the first receive window, so that the sender never waits for the reader.
const WAKING_BYTES: u64 = 24 * 1024;
static FILLER: [u8; 1 << 16] = [0; 1 << 16];

#[derive(Clone, Copy)]
pub struct Request {
    pub direction: Direction,
    pub bytes: u64,
    /// The sender's limit in bit/s, or 0 for none.
    pub rate: u64,
}

impl Request {
    fn encode(self) -> Vec<u8> {
        [self.direction as u64, self.bytes, self.rate]
            .map(u64::to_be_bytes)
            .concat()
    }

    fn read(mut stream: &TcpStream) -> io::Result<Request> {
        let mut words = [[0; 8]; 3];
        stream.read_exact(words.as_flattened_mut())?;
        let [direction, bytes, rate] = words.map(u64::from_be_bytes);
        let direction = if direction == Direction::Up as u64 {
            Direction::Up
        } else {
            Direction::Down
        };
        Ok(Request {
            direction,
            bytes,
            rate,
        })
    }
}

/// How far a transfer got. Times count from just before the SYN.
#[derive(Default)]
pub struct Timing {
    pub link: Option<u8>,
    pub connected: Option<Duration>,
    /// When half of a download had arrived.
    pub half: Option<Duration>,
    pub ended: Duration,
    pub complete: bool,
}

fn cubic_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_tcp_congestion(b"cubic")?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// Serves until the process ends. `link_of` names the link behind a source address.
pub fn serve(host: &Host, link_of: impl Fn(IpAddr) -> u8 + Send + 'static) -> io::Result<()> {
    let socket = host.enter(cubic_socket)?;
    socket.bind(&SocketAddr::new(Family::V4.any(), PORT).into())?;
    socket.listen(1024)?;
    let listener = TcpListener::from(socket);
    thread::spawn(move || {
        while let Ok((stream, peer)) = listener.accept() {
            let link = link_of(peer.ip());
            // The client records a transfer that broke.
            thread::spawn(move || answer(&stream, link));
        }
    });
    Ok(())
}

fn answer(mut stream: &TcpStream, link: u8) -> io::Result<()> {
    let request = Request::read(stream)?;
    match request.direction {
        Direction::Down => send(stream, &[link], request),
        Direction::Up => {
            stream.write_all(&[link])?;
            receive(stream, request.bytes, None)?;
            stream.write_all(&[link])
        }
    }
}

/// A socket that is ready for [`transfer`].
pub fn socket(host: &Host) -> Socket {
    host.enter(cubic_socket).expect("open a socket with CUBIC")
}

pub fn transfer(socket: Socket, server: IpAddr, request: Request) -> Timing {
    let (mut timing, started) = (Timing::default(), Instant::now());
    timing.complete = attempt(socket, server, request, started, &mut timing).is_ok();
    timing.ended = started.elapsed();
    timing
}

fn attempt(
    socket: Socket,
    server: IpAddr,
    request: Request,
    started: Instant,
    timing: &mut Timing,
) -> io::Result<()> {
    socket.connect_timeout(&SocketAddr::new(server, PORT).into(), TIME_LIMIT)?;
    timing.connected = Some(started.elapsed());
    let mut stream = &TcpStream::from(socket);
    stream.set_write_timeout(Some(TIME_LIMIT))?;
    stream.set_read_timeout(Some(TIME_LIMIT))?;
    let deadline = Some(started + TIME_LIMIT);
    match request.direction {
        Direction::Down => stream.write_all(&request.encode())?,
        Direction::Up => send(stream, &request.encode(), request)?,
    }
    let mut link = [0];
    stream.read_exact(&mut link)?;
    timing.link = Some(link[0]);
    if request.direction == Direction::Up {
        return receive(stream, 1, deadline);
    }
    receive(stream, request.bytes / 2, deadline)?;
    timing.half = Some(started.elapsed());
    receive(stream, request.bytes.div_ceil(2), deadline)
}

/// Keeps a transfer going until the process ends.
pub fn start_endless(host: &Host, server: IpAddr, direction: Direction, rate: u64) {
    let (socket, bytes) = (socket(host), u64::MAX);
    let request = Request {
        direction,
        bytes,
        rate,
    };
    thread::spawn(move || {
        socket.connect(&SocketAddr::new(server, PORT).into())?;
        let mut stream = &TcpStream::from(socket);
        stream.write_all(&request.encode())?;
        match direction {
            Direction::Down => receive(stream, bytes, None),
            Direction::Up => send(stream, &[], request),
        }
    });
}

/// `head` shares a packet with the first bytes, so as not to use up the initial window.
fn send(mut stream: &TcpStream, mut head: &[u8], request: Request) -> io::Result<()> {
    let throttle = (request.rate > 0).then(|| Throttle::new(request.rate));
    let mut left = request.bytes;
    while left > 0 {
        let chunk = &FILLER[..left.min(FILLER.len() as u64) as usize];
        let written = stream.write_vectored(&[IoSlice::new(head), IoSlice::new(chunk)])?;
        let of_head = written.min(head.len());
        head = &head[of_head..];
        left -= (written - of_head) as u64;
        if let Some(throttle) = &throttle {
            throttle.admit(written);
        }
    }
    Ok(())
}

/// Sleeps until a good many bytes are there, since waking for each packet is a fifth of a lab's cost.
fn receive(mut stream: &TcpStream, mut left: u64, deadline: Option<Instant>) -> io::Result<()> {
    let mut buffer = vec![0; FILLER.len()];
    while left > 0 {
        wake_at(stream, left.min(WAKING_BYTES) as libc::c_int)?;
        let patience = deadline.map(|at| at.saturating_duration_since(Instant::now()).into());
        if ppoll(
            &mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)],
            patience,
            None,
        )? == 0
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        match stream.read(&mut buffer[..left.min(FILLER.len() as u64) as usize])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => left -= length as u64,
        }
    }
    Ok(())
}

fn wake_at(stream: &TcpStream, bytes: libc::c_int) -> io::Result<()> {
    let (value, size) = (
        (&raw const bytes).cast(),
        size_of_val(&bytes) as libc::socklen_t,
    );
    // SAFETY: the call reads one `c_int`, which outlives it.
    Errno::result(unsafe {
        libc::setsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            value,
            size,
        )
    })?;
    Ok(())
}
