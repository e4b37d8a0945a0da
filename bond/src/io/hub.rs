//! Runs a hub on its socket and TUN device.

use std::io;
use std::time::Instant;

use mio::Token;
use mio::event::Event;

use super::device::{Buffers, Device};
use super::udp::Udp;
use super::upstream::Upstreams;
use super::worker::{DEVICES, RELAYS, SOCKETS, Task, Worker, random_seed};
use crate::drops::Reason;
use crate::hub::{HubCore, HubPolicy};
use crate::report::HubReport;
use crate::settings::HubSettings;
use crate::transport::UdpSink;

/// Runs until it is dropped.
pub struct Hub {
    worker: Worker<HubTask>,
}

struct HubTask {
    core: HubCore,
    udp: Udp,
    device: Device,
    buffers: Buffers,
    upstreams: Upstreams,
}

impl Hub {
    pub fn start(settings: HubSettings, device: Device, policy: HubPolicy) -> io::Result<Self> {
        let worker = Worker::start(move |registry, _| {
            let (now, mut udp) = (Instant::now(), Udp::new(registry)?);
            udp.bind(0, settings.listen, None)?;
            let mut core = HubCore::new(now, &settings.key, random_seed()?)?;
            core.set_policy(now, policy, &mut udp);
            device.register(registry, Token(DEVICES))?;
            Ok(HubTask {
                core,
                udp,
                device,
                buffers: Buffers::default(),
                upstreams: Upstreams::new(registry, settings.egress)?,
            })
        })?;
        Ok(Self { worker })
    }

    pub fn set_policy(&self, policy: HubPolicy) {
        self.worker.mailbox.tell(move |task| {
            task.upstreams.keep_peers(|key| policy.peers.contains(key));
            (task.core).set_policy(Instant::now(), policy, &mut task.udp);
        });
    }

    pub fn report(&self) -> HubReport {
        let report = (self.worker.mailbox).ask(|task| task.core.report(Instant::now()));
        report.unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.worker.is_running()
    }
}

impl Task for HubTask {
    fn on_event(&mut self, event: &Event) {
        match event.token().0 {
            DEVICES => self.device.is_readable = true,
            RELAYS.. => self.upstreams.on_event(event),
            token => self.udp.on_event(token - SOCKETS),
        }
    }

    fn tick(&mut self) -> io::Result<Instant> {
        let (now, core) = (Instant::now(), &mut self.core);
        for (_, arrival) in self.udp.read() {
            core.receive(now, arrival, &mut self.udp);
        }
        (self.device).write(&mut core.delivered, &mut self.buffers, &mut core.drops);
        for (header, packet) in self.device.read(&mut self.buffers, &mut core.drops)? {
            core.send_packet(now, &header, packet);
        }
        self.upstreams.tick(now, core);
        let due = core.tick(now, &mut self.udp);
        self.udp.wants_timestamps = !core.measurements.is_empty();
        self.udp.flush();
        let failures = std::mem::take(&mut self.udp.failures);
        core.drops.add(Reason::SocketError, failures);
        let has_events = (core.peers.values_mut()).any(|peer| !peer.streams().events.is_empty());
        let is_busy = self.udp.is_readable() || self.device.is_readable || has_events;
        Ok(if is_busy { now } else { due })
    }

    fn stop(&mut self) {
        self.core.stop(Instant::now(), &mut self.udp);
        self.udp.flush();
    }
}
