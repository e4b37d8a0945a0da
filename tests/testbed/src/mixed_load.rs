//! BOOST's setting: the web traffic of a train's users and a video, on two LTE links.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use synrace_lab::{Capture, Family, addresses, ms};

use super::replay::{self, Served};
use super::{
    Carrier, Line, Recording, Testbed, VideoLog, follow_traces, mean, reordering, sleep_until,
    stream_video, workload,
};

/// Bursts fall due for so long.
pub const LENGTH: Duration = Duration::from_secs(40);
/// The last of them have so much more time.
const GRACE: Duration = Duration::from_secs(8);
/// In Mbit/s. It is the same for every seed, so that a load of 5x always fills both links.
const GENERATED_MEAN: f64 = 4.5;
const SAMPLING: Duration = ms(100);

/// Traces replace the rate, which sizes the buffer: the paper's 1,000 packets.
const fn lte(rtt_ms: u64) -> Line {
    Line {
        buffer: ms(2400),
        cellular: true,
        ..Line::new(5, rtt_ms)
    }
}

pub const LINES: [Line; 2] = [lte(50), lte(60)];

pub struct Outcome {
    pub flows: Vec<Served>,
    pub video: VideoLog,
    /// What all receivers at the site held behind gaps, at regular moments.
    pub reorder_kb: Vec<f64>,
    /// What the clients asked for, in Mbit/s.
    pub offered: f64,
}

impl Outcome {
    /// Each flow's, in Mbit/s.
    pub fn throughputs(&self) -> Vec<f64> {
        self.flows.iter().map(Served::throughput).collect()
    }

    pub fn mean_throughput(&self) -> f64 {
        mean(self.throughputs())
    }

    /// Of the bytes that were asked for.
    pub fn delivered_percent(&self) -> f64 {
        100.0 * rate(self.flows.iter().map(|flow| flow.bytes).sum()) / self.offered
    }

    pub fn unfinished_percent(&self) -> f64 {
        100.0 * mean(self.flows.iter().map(|flow| f64::from(!flow.complete)))
    }
}

/// `bed` has the [`LINES`]. A seed sets the workload and the stretch of the traces.
pub fn run(bed: &Testbed, traces: &[PathBuf], seed: u64, multiple: usize) -> Outcome {
    let connections = workload::connections(seed, LENGTH, multiple);
    let generate = |random: &mut _| Recording::generate_with_mean(random, LENGTH, GENERATED_MEAN);
    follow_traces(&bed.lab, traces, seed, LENGTH, generate);
    let (video, (flows, reorder_kb)) = stream_video(bed, LENGTH, GRACE, || {
        let began = Instant::now();
        std::thread::scope(|scope| {
            let gauge = scope.spawn(|| follow_reordering(bed));
            let flows = replay::play(bed, &connections, began, began + LENGTH + GRACE);
            (flows, gauge.join().expect("the gauge does not panic"))
        })
    });
    let bytes = connections
        .iter()
        .flatten()
        .map(|burst| u64::from(burst.bytes));
    Outcome {
        flows,
        video,
        reorder_kb,
        offered: rate(bytes.sum()),
    }
}

fn rate(bytes: u64) -> f64 {
    bytes as f64 * 8e-6 / LENGTH.as_secs_f64()
}

/// Captures wherever a kernel at the site puts segments back in order, and asks the proxy.
fn follow_reordering(bed: &Testbed) -> Vec<f64> {
    let mut captures = vec![Capture::start(bed.lab.client(), "eth0")];
    if bed.carrier.is_mptcp() || bed.carrier == Carrier::MptcpTunnel {
        let links = bed.lab.wans.iter();
        captures.extend(links.map(|wan| Capture::start(&bed.lab.router, &wan.interface)));
    }
    let (began, mut samples) = (Instant::now(), Vec::new());
    for number in 1..=LENGTH.div_duration_f64(SAMPLING) as u32 {
        sleep_until(began + SAMPLING * number);
        for capture in &mut captures {
            capture.packets();
        }
        let in_proxy = bed.carrier.is_proxy().then(|| bed.proxy_reorder_bytes());
        samples.push((SystemTime::now(), in_proxy.unwrap_or(0.0)));
    }
    let end = SystemTime::now() + SAMPLING;
    let far_ends = [addresses::server, addresses::hub].map(|address| address(Family::V4));
    let packets = captures.iter_mut().flat_map(Capture::packets);
    for held in reordering::held(
        packets.filter(|packet| far_ends.contains(&packet.source.ip())),
        end,
    ) {
        let [first, last] = [held.during.start, held.during.end]
            .map(|time| samples.partition_point(|&(at, _)| at < time));
        for (_, bytes) in &mut samples[first..last] {
            *bytes += held.bytes as f64;
        }
    }
    samples.iter().map(|(_, bytes)| bytes / 1e3).collect()
}
