//! A web server for real clients: `GET /N` returns N seeded bytes.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use socket2::SockRef;

use crate::wait::patience;
use crate::{Family, Host};

/// The response header that tells the client which address the server saw.
pub(crate) const PEER_HEADER: &str = "X-Peer: ";

/// The same bytes for the same length, and unrelated ones for any other.
pub fn seeded_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Listens on port 80 of every address, until dropped.
pub struct HttpServer {
    listener: TcpListener,
    requests: Arc<Mutex<Vec<SocketAddr>>>,
}

impl HttpServer {
    pub fn start(host: &Host) -> HttpServer {
        // 0x403: TCP Fast Open on every listener, so that data in a SYN is acted on at once.
        host.set_sysctl("net.ipv4.tcp_fastopen", 0x403);
        let listener = host
            .enter(|| TcpListener::bind((Family::V6.any(), 80)))
            .expect("listen on port 80");
        let requests = Arc::default();
        let (acceptor, log) = (
            listener.try_clone().expect("share the listener"),
            Arc::clone(&requests),
        );
        thread::spawn(move || {
            while let Ok((stream, peer)) = acceptor.accept() {
                let log = Arc::clone(&log);
                // A broken connection is for the client's side of the test to report.
                thread::spawn(move || respond(stream, peer, &log));
            }
        });
        HttpServer { listener, requests }
    }

    /// Where each request so far came from.
    pub fn requests(&self) -> Vec<SocketAddr> {
        self.requests
            .lock()
            .expect("no thread panics with the log")
            .clone()
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        // This makes `accept` fail, which ends the thread.
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn respond(
    mut stream: TcpStream,
    peer: SocketAddr,
    log: &Mutex<Vec<SocketAddr>>,
) -> io::Result<()> {
    stream.set_read_timeout(Some(patience()))?;
    stream.set_write_timeout(Some(patience()))?;
    let head: Vec<_> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some(length) = head.first().and_then(|line| requested_length(line)) else {
        return stream.write_all(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n");
    };
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    log.lock()
        .expect("no thread panics with the log")
        .push(peer);
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\nConnection: close\r\n{PEER_HEADER}{peer}\r\n\r\n"
    );
    stream.write_all(&[head.into_bytes(), seeded_bytes(length)].concat())
}

fn requested_length(request_line: &str) -> Option<usize> {
    request_line
        .strip_prefix("GET /")?
        .split(' ')
        .next()?
        .parse()
        .ok()
}
