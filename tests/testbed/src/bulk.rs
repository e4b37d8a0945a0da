//! TCP flows that send all they can, and when their bytes arrive.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use synrace_lab::emulator::Direction;
use synrace_lab::{Capture, PATIENCE, ms};

use super::statistics::fairness;
use super::{Testbed, mean, reordering, sleep_until};

const CHUNK_BYTES: usize = 1 << 17;
const SAMPLING: Duration = ms(100);

#[derive(Clone, Copy)]
pub struct Bulk {
    pub flows: usize,
    pub direction: Direction,
    /// What the figures leave out at the beginning.
    pub warm_up: Duration,
    /// What they cover.
    pub length: Duration,
    /// The link that falls silent when the warm-up ends.
    pub cut: Option<u8>,
    /// Whether to capture the packets, which an unshaped link has too many of.
    pub watches_order: bool,
}

pub struct BulkLog {
    /// Counted, like all times here, from when the flows began.
    pub steady: Range<Duration>,
    flows: Vec<Flow>,
    /// The mean of the senders' smoothed RTTs.
    pub rtt_ms: f64,
    pub overtaken_percent: Option<f64>,
}

struct Flow {
    arrivals: Vec<(Duration, usize)>,
    ended: Duration,
}

impl Bulk {
    pub const fn downloads(flows: usize, warm_up_seconds: u64, seconds: u64) -> Bulk {
        Bulk {
            flows,
            direction: Direction::Down,
            warm_up: Duration::from_secs(warm_up_seconds),
            length: Duration::from_secs(seconds),
            cut: None,
            watches_order: true,
        }
    }

    pub const fn going(self, direction: Direction) -> Bulk {
        Bulk { direction, ..self }
    }

    pub fn run(self, bed: &Testbed) -> BulkLog {
        let (listener, _) = bed.listen();
        let connect = |_| self.connect(bed, &listener).expect("open a connection");
        let pairs: Vec<_> = (0..self.flows).map(connect).collect();
        let (receiver, interface) = match self.direction {
            Direction::Down => (bed.lab.client(), "eth0"),
            Direction::Up => (&bed.lab.server, "hub"),
        };
        // Only a tunnel hands the receiver packets that took different links.
        let is_watched = self.watches_order && bed.hub.is_some() && !bed.carrier.is_proxy();
        let mut capture = is_watched.then(|| Capture::start(receiver, interface));
        let (began, steady) = (Instant::now(), self.warm_up..self.warm_up + self.length);
        thread::scope(|scope| {
            let start = |index: usize| {
                let [sender, receiver] = &pairs[index];
                scope.spawn(move || send(sender));
                scope.spawn(move || receive(receiver, began))
            };
            let receivers: Vec<_> = (0..self.flows).map(start).collect();
            sleep_until(began + steady.start);
            let warm_up_packets = capture.as_mut().map_or(0, |all| all.packets().len());
            if let Some(link) = self.cut {
                bed.lab.wan(link).cut();
            }
            let mut rtts = Vec::new();
            while began.elapsed() < steady.end {
                thread::sleep(SAMPLING);
                rtts.extend(pairs.iter().flat_map(|[sender, _]| rtt_ms(sender)));
                capture.as_mut().map(Capture::packets);
            }
            for end in pairs.iter().flatten() {
                // It fails on a connection that broke, whose threads have ended anyway.
                let _ = end.shutdown(Shutdown::Both);
                // A reset drops what is still unsent, which would load the next run.
                let _ = socket2::SockRef::from(end).set_linger(Some(Duration::ZERO));
            }
            let flows = receivers
                .into_iter()
                .map(|one| one.join().expect("no receiver panics"));
            BulkLog {
                steady,
                flows: flows.collect(),
                rtt_ms: mean(rtts),
                overtaken_percent: (capture.as_mut())
                    .map(|all| reordering::overtaken_percent(&all.packets()[warm_up_packets..])),
            }
        })
    }

    /// The sender's end and the receiver's.
    fn connect(self, bed: &Testbed, listener: &TcpListener) -> io::Result<[TcpStream; 2]> {
        let near = bed.near_end().enter(|| bed.socket())?;
        near.connect_timeout(&listener.local_addr()?.into(), PATIENCE)?;
        // As a request would, this completes the handshake even if its last packet is lost.
        let mut near = TcpStream::from(near);
        near.write_all(&[0])?;
        let (mut far, _) = listener.accept()?;
        far.read_exact(&mut [0])?;
        Ok(match self.direction {
            Direction::Down => [far, near],
            Direction::Up => [near, far],
        })
    }
}

fn send(mut stream: &TcpStream) {
    let filler = vec![0; CHUNK_BYTES];
    while stream.write_all(&filler).is_ok() {}
}

fn receive(mut stream: &TcpStream, began: Instant) -> Flow {
    let (mut buffer, mut arrivals) = (vec![0; CHUNK_BYTES], Vec::new());
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        arrivals.push((began.elapsed(), length));
    }
    Flow {
        arrivals,
        ended: began.elapsed(),
    }
}

fn rtt_ms(stream: &TcpStream) -> nix::Result<f64> {
    // SAFETY: `tcp_info` is plain data, for which all zeroes is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut size = size_of_val(&info) as libc::socklen_t;
    let (socket, value) = (stream.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the call writes at most `size` bytes to `info`, and both outlive it.
    Errno::result(unsafe {
        libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, value, &raw mut size)
    })?;
    Ok(f64::from(info.tcpi_rtt) / 1e3)
}

impl BulkLog {
    /// Of all flows together, in Mbit/s.
    pub fn goodput(&self) -> f64 {
        self.goodput_after(Duration::ZERO)
    }

    /// Without so much more of the beginning.
    pub fn goodput_after(&self, skipped: Duration) -> f64 {
        self.rates(skipped).iter().sum()
    }

    pub fn fairness(&self) -> f64 {
        fairness(&self.rates(Duration::ZERO))
    }

    fn rates(&self, skipped: Duration) -> Vec<f64> {
        let period = self.steady.start + skipped..self.steady.end;
        let rate = |flow: &Flow| {
            let counted = flow.arrivals.iter().filter(|(at, _)| period.contains(at));
            let bytes: usize = counted.map(|(_, bytes)| bytes).sum();
            bytes as f64 * 8e-6 / (period.end - period.start).as_secs_f64()
        };
        self.flows.iter().map(rate).collect()
    }

    /// The longest that any receiver waited for its next byte, if that ended after the warm-up.
    pub fn longest_gap(&self) -> Duration {
        let longest = |flow: &Flow| {
            let times = flow.arrivals.iter().map(|&(at, _)| at);
            let earlier = [Duration::ZERO].into_iter().chain(times.clone());
            let gaps = earlier.zip(times.chain([self.steady.end]));
            let counted = gaps.filter(|(_, end)| *end > self.steady.start);
            counted.map(|(start, end)| end.saturating_sub(start)).max()
        };
        self.flows
            .iter()
            .filter_map(longest)
            .max()
            .unwrap_or_default()
    }

    pub fn broken_flows(&self) -> usize {
        let is_broken = |flow: &&Flow| flow.ended < self.steady.end;
        self.flows.iter().filter(is_broken).count()
    }
}
