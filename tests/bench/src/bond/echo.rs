//! The round trips of a thin UDP flow, beside other work.

use std::net::UdpSocket;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use synrace_lab::{Family, Lab, addresses, ms};

const INTERVAL: Duration = ms(10);
/// What a lost datagram counts as.
const TIMEOUT: Duration = ms(1000);

/// In milliseconds, for as long as `meanwhile` runs. The `clients` take turns.
pub fn round_trips<T: Send>(
    lab: &Lab,
    clients: &[UdpSocket],
    meanwhile: impl FnOnce() -> T + Send,
) -> (Vec<f64>, T) {
    let server = lab
        .server
        .enter(|| UdpSocket::bind((addresses::server(Family::V4), 0)))
        .expect("bind");
    let address = server.local_addr().expect("it is bound");
    for socket in clients.iter().chain([&server]) {
        socket.set_read_timeout(Some(TIMEOUT)).expect("bound reads");
    }
    let round_trip = |(number, client): (u64, &UdpSocket)| {
        sleep(INTERVAL);
        let (start, question, mut heard) = (Instant::now(), number.to_be_bytes(), [0; 8]);
        // A failure shows as a loss.
        let _ = client.send_to(&question, address);
        while let Ok((_, from)) = server.recv_from(&mut heard) {
            if heard == question {
                let _ = server.send_to(&heard, from);
                while client.recv(&mut heard).is_ok() && heard != question {}
                break;
            }
        }
        start.elapsed().min(TIMEOUT).as_secs_f64() * 1e3
    };
    thread::scope(|scope| {
        let work = scope.spawn(meanwhile);
        let turns = (1..)
            .zip(clients.iter().cycle())
            .take_while(|_| !work.is_finished());
        (
            turns.map(round_trip).collect(),
            work.join().expect("the work does not panic"),
        )
    })
}

pub fn client(lab: &Lab) -> [UdpSocket; 1] {
    [lab.client()
        .enter(|| UdpSocket::bind((Family::V4.any(), 0)))
        .expect("bind")]
}
