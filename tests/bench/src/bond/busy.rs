//! The bond under a real site's load: many short connections, and a CPU that others want too.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use socket2::SockRef;
use synrace_lab::{PATIENCE, ms};
use synrace_testbed::{Bulk, Carrier, Testbed, quantile, stream_video};

use super::bulk::{USUAL, rate_sum, side_by_side};
use super::echo;
use crate::report::Report;
use crate::sample::Sample;
use crate::verdict::{DELAY, FAILURES, LINK_SHARE, Metric};

const CLIENTS: u32 = 30;
/// More than the hub has ports toward one server.
const CONNECTIONS: u32 = 35_000;
const SPINNERS: usize = 64;

/// Answers each connection with so many bytes, while `work` runs. The client closes first, as browsers do.
fn serving<T>(listener: &TcpListener, bytes: usize, work: impl FnOnce() -> T) -> T {
    SockRef::from(listener)
        .set_read_timeout(Some(ms(100)))
        .expect("bound the wait");
    let (is_done, file) = (AtomicBool::new(false), vec![0; bytes]);
    thread::scope(|scope| {
        for _ in 0..2 * CLIENTS {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    // The client counts the failures.
                    let _ = listener.accept().and_then(|(mut stream, _)| {
                        stream.set_read_timeout(Some(PATIENCE))?;
                        stream.write_all(&file)?;
                        stream.read(&mut [0])
                    });
                }
            });
        }
        let outcome = work();
        is_done.store(true, Relaxed);
        outcome
    })
}

fn fetch(server: SocketAddr, bytes: usize) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&server, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.read_exact(&mut vec![0; bytes])
}

fn on_each_client(bed: &Testbed, work: impl Fn(u32) + Sync) {
    let work = &work;
    bed.near_end().enter(|| {
        thread::scope(|scope| {
            (0..CLIENTS).for_each(|client| drop(scope.spawn(move || work(client))))
        })
    });
}

/// 1,000 new connections a second to one server, and another flow's round trips in the last third.
pub fn churn(report: &mut Report) {
    let bed = Testbed::unshaped(Carrier::BoostUnmarked);
    // A site has many hosts, and so does not run out of ports itself.
    bed.near_end().set_sysctl("net.ipv4.tcp_tw_reuse", 1);
    let ((listener, server), ping, failed) =
        (bed.listen(), echo::client(&bed.lab), AtomicU32::new(0));
    let idle = echo::round_trips(&bed.lab, &ping, || sleep(ms(1000))).0;
    let open = |numbers: std::ops::Range<u32>| {
        let start = Instant::now();
        on_each_client(&bed, |client| {
            for number in (client..numbers.end - numbers.start).step_by(CLIENTS as usize) {
                sleep(ms(number.into()).saturating_sub(start.elapsed()));
                failed.fetch_add(fetch(server, 100).is_err().into(), Relaxed);
            }
        });
        f64::from(numbers.end - numbers.start) / start.elapsed().as_secs_f64()
    };
    let (busy, rate) = serving(&listener, 100, || {
        open(0..CONNECTIONS / 3 * 2);
        echo::round_trips(&bed.lab, &ping, || open(CONNECTIONS / 3 * 2..CONNECTIONS))
    });
    let added = Sample::single(quantile(&busy, 0.99) - quantile(&idle, 0.5));
    report.add(
        "Proxy, churn: a ping's 99th percentile, over its idle time",
        &added,
        Metric::shown(" ms", 1),
    );
    report.add(
        "Proxy, churn: connections a second",
        &Sample::single(rate),
        Metric::shown("", 0),
    );
    report.add(
        "Proxy, churn: failed connections",
        &Sample::single(failed.into_inner().into()),
        FAILURES,
    );
}

/// A video without a rule, beside clients that fetch 200 kB back to back.
pub fn steady_flow(report: &mut Report, rounds: usize) {
    let (length, carriers) = (
        Duration::from_secs(10),
        [Carrier::BoostUnmarked, Carrier::Htmt],
    );
    let round = |seed| {
        let beds = carriers.map(|carrier| Testbed::shaped(carrier, &USUAL, seed));
        side_by_side(&beds, |_, bed| {
            let ((listener, server), start) = (bed.listen(), Instant::now());
            let browse = |_| while start.elapsed() < length && fetch(server, 200_000).is_ok() {};
            serving(&listener, 200_000, || {
                stream_video(bed, length, ms(2000), || on_each_client(bed, browse)).0
            })
        })
    };
    let rounds = Vec::from_iter((1..=rounds as u64).map(round));
    for (index, mode) in ["Proxy", "Tunnel"].into_iter().enumerate() {
        let loss = Sample::of(&rounds, |both| {
            100.0 * both[index].0.lost() as f64 / both[index].0.sent as f64
        });
        report.add(
            format!("{mode}, 30 clients: a video's loss"),
            &loss,
            Metric::shown("%", 1),
        );
        let delay = Sample::of(&rounds, |both| both[index].0.delay_ms(0.95));
        report.add(
            format!("{mode}, 30 clients: its delay, 95th percentile"),
            &delay,
            DELAY,
        );
    }
}

/// Five downloads, beside ordinary threads that never sleep.
pub fn short_of_cpu(report: &mut Report, rounds: usize) {
    let carriers = [
        Carrier::Htmt,
        Carrier::BoostUnmarked,
        Carrier::WireguardGo,
        Carrier::MptcpWan1,
    ];
    let round = |seed| {
        let beds = carriers.map(|carrier| Testbed::shaped(carrier, &USUAL, seed));
        let (is_done, bulk) = (
            AtomicBool::new(false),
            Bulk {
                watches_order: false,
                ..Bulk::downloads(5, 3, 6)
            },
        );
        thread::scope(|scope| {
            (0..SPINNERS).for_each(|_| {
                drop(scope.spawn(|| {
                    while !is_done.load(Relaxed) {
                        std::hint::spin_loop()
                    }
                }))
            });
            let runs = beds
                .each_ref()
                .map(|bed| scope.spawn(move || bulk.run(bed).goodput()));
            let rates = runs.map(thread::ScopedJoinHandle::join);
            is_done.store(true, Relaxed);
            rates.map(|rate| rate.expect("the run ends"))
        })
    };
    let rounds = Vec::from_iter((1..=rounds as u64).map(round));
    for (index, carrier) in carriers.into_iter().enumerate() {
        let links = if carrier == Carrier::WireguardGo {
            &USUAL[..1]
        } else {
            &USUAL
        };
        let share = Sample::of(&rounds, |rates| 100.0 * rates[index] / rate_sum(links));
        report.add(
            format!("Short of CPU, {carrier}: of its links' rate"),
            &share,
            LINK_SHARE,
        );
    }
}
