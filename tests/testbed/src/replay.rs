//! Plays a workload's connections. For each burst the client sends a length, and the server
//! answers with so many bytes.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::workload::Connection;
use super::{Testbed, sleep_until};

static FILLER: [u8; 1 << 16] = [0; 1 << 16];

/// How one connection fared.
#[derive(Default)]
pub struct Served {
    pub bytes: u64,
    /// From each request to the last byte of its answer.
    active: Duration,
    /// From the SYN to the last byte of the first answer, or to the failure.
    pub first_answer: Duration,
    pub complete: bool,
}

impl Served {
    /// In Mbit/s, while it was active. One that never opened has 0.
    pub fn throughput(&self) -> f64 {
        match self.bytes {
            0 => 0.0,
            bytes => bytes as f64 * 8e-6 / self.active.as_secs_f64(),
        }
    }
}

/// Whatever is unfinished at `deadline` counts as far as it has come.
pub fn play(
    bed: &Testbed,
    connections: &[Connection],
    began: Instant,
    deadline: Instant,
) -> Vec<Served> {
    let (listener, address) = bed.listen();
    let run_clients = || {
        thread::scope(|scope| {
            let start = |index: usize| {
                let bursts = &connections[index];
                sleep_until(began + bursts[0].due);
                scope.spawn(move || run_client(bed, address, bursts, began, deadline))
            };
            let clients: Vec<_> = (0..connections.len()).map(start).collect();
            let served = clients
                .into_iter()
                .map(|client| client.join().expect("no client panics"));
            served.collect()
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| serve(&listener, deadline));
        bed.near_end().enter(run_clients)
    })
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    // A socket takes a timeout of 0 microseconds as none.
    let left = deadline.saturating_duration_since(Instant::now());
    (left.as_millis() > 0)
        .then_some(left)
        .ok_or(io::ErrorKind::TimedOut.into())
}

fn serve(listener: &TcpListener, deadline: Instant) {
    // MPTCP's `accept` ignores a timeout.
    listener.set_nonblocking(true).expect("stop waiting");
    thread::scope(|scope| {
        while let Ok(left) = time_left(deadline) {
            let _ = ppoll(
                &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
                Some(left.into()),
                None,
            );
            if let Ok((stream, _)) = listener.accept() {
                // The client records a connection that broke.
                scope.spawn(move || answer(&stream, deadline));
            }
        }
    });
}

fn answer(mut stream: &TcpStream, deadline: Instant) -> io::Result<()> {
    loop {
        let mut request = [0; 4];
        stream.set_read_timeout(Some(time_left(deadline)?))?;
        stream.read_exact(&mut request)?;
        let mut left = u32::from_be_bytes(request) as usize;
        while left > 0 {
            stream.set_write_timeout(Some(time_left(deadline)?))?;
            left -= stream.write(&FILLER[..left.min(FILLER.len())])?;
        }
    }
}

fn run_client(
    bed: &Testbed,
    server: SocketAddr,
    bursts: &Connection,
    began: Instant,
    deadline: Instant,
) -> Served {
    let (mut served, opened, mut first_answer) = (Served::default(), Instant::now(), None);
    let socket = bed.socket().expect("open a socket");
    let attempt = || -> io::Result<()> {
        socket.connect_timeout(&server.into(), time_left(deadline)?)?;
        let stream = TcpStream::from(socket);
        for burst in bursts {
            sleep_until(began + burst.due);
            let asked = Instant::now();
            let outcome = fetch(&stream, burst.bytes, deadline, &mut served.bytes);
            served.active += asked.elapsed();
            first_answer.get_or_insert(opened.elapsed());
            outcome?;
        }
        Ok(())
    };
    served.complete = attempt().is_ok();
    served.first_answer = first_answer.unwrap_or(opened.elapsed());
    served
}

fn fetch(
    mut stream: &TcpStream,
    bytes: u32,
    deadline: Instant,
    received: &mut u64,
) -> io::Result<()> {
    stream.write_all(&bytes.to_be_bytes())?;
    let (goal, mut buffer) = (*received + u64::from(bytes), [0; 1 << 14]);
    while *received < goal {
        stream.set_read_timeout(Some(time_left(deadline)?))?;
        match stream.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => *received += length as u64,
        }
    }
    Ok(())
}
