//! A video of 1 Mbit/s over UDP, from the server to the site.

use std::net::{SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use synrace_lab::{Family, Host, addresses, ms, wait_for};

use super::testbed::VIDEO_PORT;
use super::{Testbed, quantile, sleep_until};

const FRAME_BYTES: usize = 1250;
const INTERVAL: Duration = ms(10);
/// The viewer keeps saying where it is, as a race may move it to another link.
const GREETING_INTERVAL: Duration = ms(200);

pub struct VideoLog {
    pub sent: usize,
    /// One way, of each datagram that arrived.
    pub delays_ms: Vec<f64>,
}

impl VideoLog {
    pub fn lost(&self) -> usize {
        self.sent - self.delays_ms.len()
    }

    pub fn delay_ms(&self, share: f64) -> f64 {
        quantile(&self.delays_ms, share)
    }
}

/// Sends for `length` while `meanwhile` runs, and waits up to `grace` more for the last datagrams.
pub fn stream_video<T>(
    bed: &Testbed,
    length: Duration,
    grace: Duration,
    meanwhile: impl FnOnce() -> T,
) -> (VideoLog, T) {
    let address = SocketAddr::new(addresses::server(Family::V4), VIDEO_PORT);
    let sender = bind(&bed.lab.server, address);
    let receiver = bind(bed.near_end(), SocketAddr::new(Family::V4.any(), 0));
    receiver.connect(address).expect("the viewer has a route");
    let viewer = wait_for("the viewer's greeting", || {
        let _ = receiver.send(&[0]);
        Some(sender.recv_from(&mut [0]).ok()?.1)
    });
    sender.set_nonblocking(true).expect("stop waiting");
    let (began, frames) = (Instant::now(), length.div_duration_f64(INTERVAL) as u32);
    thread::scope(|scope| {
        scope.spawn(|| send(&sender, viewer, began, frames));
        let watcher = scope.spawn(|| watch(&receiver, began, frames, length + grace));
        let outcome = meanwhile();
        (watcher.join().expect("the viewer does not panic"), outcome)
    })
}

fn bind(host: &Host, address: SocketAddr) -> UdpSocket {
    let socket = host
        .enter(|| UdpSocket::bind(address))
        .expect("bind a UDP socket");
    // A queue that empties at once must not look like loss.
    setsockopt(&socket, RcvBufForce, &(4 << 20)).expect("enlarge the buffer");
    socket
        .set_read_timeout(Some(GREETING_INTERVAL))
        .expect("bound reads");
    socket
}

/// A datagram begins with its number and the microsecond of its sending.
fn send(sender: &UdpSocket, mut viewer: SocketAddr, began: Instant, frames: u32) {
    let mut frame = [0; FRAME_BYTES];
    for number in 0..frames {
        sleep_until(began + INTERVAL * number);
        while let Ok((_, address)) = sender.recv_from(&mut [0]) {
            viewer = address;
        }
        let head = [number, began.elapsed().as_micros() as u32].map(u32::to_be_bytes);
        frame[..8].copy_from_slice(head.as_flattened());
        // A failure shows as a loss.
        let _ = sender.send_to(&frame, viewer);
    }
}

fn watch(receiver: &UdpSocket, began: Instant, frames: u32, limit: Duration) -> VideoLog {
    let (mut seen, mut delays_ms) = (vec![false; frames as usize], Vec::new());
    let mut greeted = began;
    while began.elapsed() < limit && delays_ms.len() < seen.len() {
        let mut head = [[0; 4]; 2];
        if receiver.recv(head.as_flattened_mut()).is_ok() {
            let [number, sent] = head.map(u32::from_be_bytes);
            if !std::mem::replace(&mut seen[number as usize], true) {
                delays_ms.push(began.elapsed().as_secs_f64() * 1e3 - f64::from(sent) / 1e3);
            }
        }
        if greeted.elapsed() >= GREETING_INTERVAL {
            greeted = Instant::now();
            let _ = receiver.send(&[0]);
        }
    }
    VideoLog {
        sent: seen.len(),
        delays_ms,
    }
}
