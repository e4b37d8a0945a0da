//! Runs packet trains against the hub, on all links at once.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Events, Poll};

use super::client::resolve;
use super::udp::Udp;
use super::worker::{SOCKETS, random_seed};
use crate::report::Measurement;
use crate::router::{Sockets, address_pairs};
use crate::settings::{Link, RouterSettings};
use crate::trains::Trains;
use crate::transport::{Client, UdpSink};

/// Blocks for `duration` and a little more. Its connections are its own, so an agent may be running.
pub fn measure(
    settings: &RouterSettings,
    links: &[Link],
    duration: Duration,
) -> io::Result<Vec<Measurement>> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(16));
    let client = Client::new(&settings.key, settings.hub_key)?;
    let hub = resolve(&settings.hub);
    let mut udp = Udp::new(poll.registry(), SOCKETS)?;
    udp.wants_timestamps = true;
    let (mut results, mut running) = (Vec::new(), Vec::new());
    for (socket, link) in links.iter().enumerate() {
        let trains = start(&client, &hub, (socket, link), duration, &mut udp);
        results.push(Measurement {
            link: link.interface.clone(),
            problem: trains.as_ref().err().map(io::Error::to_string),
            ..Measurement::default()
        });
        running.push(trains.ok());
    }
    loop {
        let now = Instant::now();
        for (socket, arrival) in udp.read() {
            if let Some(trains) = &mut running[socket] {
                let (bytes, timestamp) = (arrival.bytes.len(), arrival.timestamp);
                trains.subtunnel.on_packet(now, arrival);
                trains.read(now, bytes, timestamp);
            }
        }
        let mut dues = Vec::new();
        for (slot, result) in running.iter_mut().zip(&mut results) {
            let due = slot.as_mut().and_then(|trains| trains.tick(now, &mut udp));
            if let Some(over) = slot.take_if(|_| due.is_none()) {
                (result.download, result.upload) = (over.inbound, over.outbound);
                result.problem = over.problem;
            }
            dues.extend(due);
        }
        udp.flush();
        let Some(due) = dues.into_iter().min() else {
            return Ok(results);
        };
        let due = if udp.is_readable() { now } else { due };
        let timeout = due.saturating_duration_since(Instant::now());
        match poll.poll(&mut events, Some(timeout)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => (events.iter()).for_each(|event| udp.on_event(event.token().0 - SOCKETS)),
        }
    }
}

fn start(
    client: &Client,
    hub: &[SocketAddr],
    (socket, link): (usize, &Link),
    duration: Duration,
    udp: &mut Udp,
) -> io::Result<Trains> {
    let (source, hub) = address_pairs(link, hub)?[0];
    udp.open(socket, link, source)?;
    let subtunnel = client.connect(Instant::now(), hub, (socket, link.mtu), random_seed()?)?;
    Ok(Trains::ask(subtunnel, duration))
}
