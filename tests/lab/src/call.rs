//! A UDP call: numbered datagrams that never pause, each echoed by the server.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};

use crate::{Family, Host, Lab, Repeating, ms, wait_until};

const INTERVAL: Duration = ms(10);

#[derive(Clone, Copy)]
struct Echo {
    number: u64,
    arrived: Instant,
    /// The source that the server saw.
    seen_as: IpAddr,
}

pub struct Call {
    /// The client's own address and port.
    pub source: SocketAddr,
    echoes: Arc<Mutex<Vec<Echo>>>,
    sender: Repeating,
    _listeners: [Repeating; 2],
}

impl Lab {
    /// Calls one of the server's addresses from the first client.
    pub fn call(&self, destination: IpAddr) -> Call {
        let server = bind(&self.server, destination);
        let service = server.local_addr().expect("a socket has an address");
        let client = Arc::new(bind(self.client(), Family::of(destination).any()));
        client.connect(service).expect("the client has a route");
        let source = client.local_addr().expect("a socket has an address");
        let echoes = Arc::new(Mutex::new(Vec::new()));

        // Sending and receiving may fail while a link is down; that shows as a missing echo.
        let echo_server = Repeating::start(move |_| {
            let mut number = [0; 8];
            if let Ok((_, peer)) = server.recv_from(&mut number) {
                let echo = format!("{} {}", u64::from_be_bytes(number), peer.ip());
                let _ = server.send_to(echo.as_bytes(), peer);
            }
        });
        let (socket, heard) = (Arc::clone(&client), Arc::clone(&echoes));
        let listener = Repeating::start(move |_| {
            let mut buffer = [0; 100];
            if let Ok(length) = socket.recv(&mut buffer) {
                let echo = parse(&buffer[..length]).expect("the echo is undamaged");
                heard.lock().expect("no thread has failed").push(echo);
            }
        });
        let sender = Repeating::start(move |number| {
            let _ = client.send(&number.to_be_bytes());
            sleep(INTERVAL);
        });
        Call {
            source,
            echoes,
            sender,
            _listeners: [echo_server, listener],
        }
    }
}

impl Call {
    fn echoes(&self) -> Vec<Echo> {
        self.echoes.lock().expect("no thread has failed").clone()
    }

    /// Waits until datagrams that are sent from now on come back, and the server sees `address`.
    #[track_caller]
    pub fn await_echo_as(&self, address: IpAddr) {
        let sent = self.sender.rounds();
        wait_until(&format!("the call to be heard as {address}"), || {
            let echoes = self.echoes.lock().expect("no thread has failed");
            (echoes.last()).is_some_and(|echo| echo.number > sent && echo.seen_as == address)
        });
    }

    /// The sources that the server has seen, in the order of sending, without repeats.
    pub fn route(&self) -> Vec<IpAddr> {
        let mut echoes = self.echoes();
        echoes.sort_by_key(|echo| echo.number);
        echoes.dedup_by_key(|echo| echo.seen_as);
        echoes.iter().map(|echo| echo.seen_as).collect()
    }

    /// The longest time between two echoes.
    pub fn longest_gap(&self) -> Duration {
        let echoes = self.echoes();
        let gaps = echoes.windows(2).map(|two| two[1].arrived - two[0].arrived);
        gaps.max().unwrap_or_default()
    }

    /// Hangs up, and checks that every datagram came back once.
    #[track_caller]
    pub fn assert_nothing_lost(mut self) {
        let last = self.sender.rounds();
        wait_until("the call's last echo", || {
            self.echoes().iter().any(|echo| echo.number > last + 2)
        });
        self.sender.finish();
        let echoes = self.echoes();
        let heard: BTreeSet<_> = echoes.iter().map(|echo| echo.number).collect();
        let lost: Vec<_> = (0..=last).filter(|n| !heard.contains(n)).collect();
        assert!(lost.is_empty(), "{} lost {lost:?}", self.source);
        assert_eq!(heard.len(), echoes.len(), "a datagram came back twice");
    }
}

fn bind(host: &Host, address: IpAddr) -> UdpSocket {
    let socket = (host.enter(|| UdpSocket::bind((address, 0)))).expect("bind a UDP socket");
    // A thread that a busy machine holds up must not look like loss.
    setsockopt(&socket, RcvBufForce, &(4 << 20)).expect("enlarge the buffer");
    socket.set_read_timeout(Some(ms(30))).expect("bound reads");
    socket
}

fn parse(echo: &[u8]) -> Option<Echo> {
    let (number, seen_as) = str::from_utf8(echo).ok()?.split_once(' ')?;
    Some(Echo {
        number: number.parse().ok()?,
        arrived: Instant::now(),
        seen_as: seen_as.parse().ok()?,
    })
}
