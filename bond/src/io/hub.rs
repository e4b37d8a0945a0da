//! Runs a hub: one thread that reads its socket and its TUN device, and a shard for each core.

use std::collections::BTreeMap;
use std::io;
use std::thread::available_parallelism;
use std::time::Instant;

use mio::Token;
use mio::event::Event;

use super::device::{Buffers, Device};
use super::shard::{Inbox, ShardTask};
use super::udp::Udp;
use super::worker::{DEVICES, SOCKETS, Task, Worker, random_seed};
use crate::drops::Reason;
use crate::hub::nat::SharedNat;
use crate::hub::{Gate, HubPolicy};
use crate::keys::PublicKey;
use crate::report::{BondReport, HubReport};
use crate::settings::HubSettings;
use crate::transport::UdpSink;

/// One reading thread could not keep more of them busy.
const MAX_SHARDS: usize = 8;

/// Runs until it is dropped.
pub struct Hub {
    gate: Worker<GateTask>,
    shards: Vec<Worker<ShardTask>>,
    /// Each peer with its shard, in the policy's order.
    places: Vec<(PublicKey, usize)>,
}

struct GateTask {
    gate: Gate,
    udp: Udp,
    device: Device,
    buffers: Buffers,
    inboxes: Vec<Inbox>,
    places: BTreeMap<PublicKey, usize>,
}

impl Hub {
    pub fn start(settings: HubSettings, device: Device, policy: HubPolicy) -> io::Result<Self> {
        let (made, shards) = std::sync::mpsc::channel();
        let gate = Worker::start(move |registry, _| {
            let (nat, mut udp, mut inboxes) = (
                SharedNat::new(&settings.key),
                Udp::new(registry, SOCKETS)?,
                Vec::new(),
            );
            udp.bind(0, settings.listen, None)?;
            device.register(registry, Token(DEVICES))?;
            for _ in 0..available_parallelism()?.get().min(MAX_SHARDS) {
                let (shard, inbox) = ShardTask::start(
                    udp.duplicate(0)?,
                    device.clone(),
                    settings.egress.clone(),
                    nat.clone(),
                )?;
                made.send(shard).ok();
                inboxes.push(inbox);
            }
            Ok(GateTask {
                gate: Gate::new(Instant::now(), &settings.key, nat, random_seed()?)?,
                udp,
                device,
                buffers: Buffers::default(),
                inboxes,
                places: BTreeMap::new(),
            })
        })?;
        let mut hub = Self {
            gate,
            shards: shards.try_iter().collect(),
            places: Vec::new(),
        };
        hub.set_policy(&policy);
        Ok(hub)
    }

    /// A peer keeps its shard, and a new one gets that with the fewest.
    pub fn set_policy(&mut self, policy: &HubPolicy) {
        let mut places: BTreeMap<_, _> = self
            .places
            .drain(..)
            .filter(|(key, _)| policy.has_peer(key))
            .collect();
        for peer in &policy.peers {
            let crowd = |shard: &usize| places.values().filter(|place| *place == shard).count();
            let emptiest = (0..self.shards.len()).min_by_key(crowd).unwrap_or(0);
            self.places
                .push((peer.key, *places.entry(peer.key).or_insert(emptiest)));
        }
        for (index, shard) in self.shards.iter().enumerate() {
            let mut own = policy.clone();
            own.peers.retain(|peer| places[&peer.key] == index);
            shard.mailbox.tell(|task| task.set_policy(own));
        }
        self.gate.mailbox.tell(|task| {
            task.gate.set_peers(&Vec::from_iter(places.keys().copied()));
            task.places = places;
        });
    }

    pub fn report(&self) -> HubReport {
        let of_gate = |task: &mut GateTask| {
            (
                task.gate.acceptor.pending.len() as u64,
                task.gate.drops.by_name(),
            )
        };
        let (pending_handshakes, mut drops) = self.gate.mailbox.ask(of_gate).unwrap_or_default();
        let of_shard = |task: &mut ShardTask| {
            let peers = task
                .shard
                .peers
                .iter()
                .map(|(key, peer)| (*key, peer.report(Instant::now())));
            (Vec::from_iter(peers), task.drops.by_name())
        };
        let mut peers = BTreeMap::<_, BondReport>::new();
        for (its_peers, its_drops) in self
            .shards
            .iter()
            .filter_map(|shard| shard.mailbox.ask(of_shard))
        {
            peers.extend(its_peers);
            its_drops
                .into_iter()
                .for_each(|(reason, count)| *drops.entry(reason).or_default() += count);
        }
        let peers = self
            .places
            .iter()
            .filter_map(|(key, _)| peers.remove(key))
            .collect();
        HubReport {
            peers,
            pending_handshakes,
            drops,
        }
    }

    pub fn is_running(&self) -> bool {
        self.gate.is_running() && self.shards.iter().all(Worker::is_running)
    }
}

impl Task for GateTask {
    fn on_event(&mut self, event: &Event) {
        match event.token().0 {
            DEVICES => self.device.is_readable = true,
            token => self.udp.on_event(token - SOCKETS),
        }
    }

    fn tick(&mut self) -> io::Result<Instant> {
        let (now, gate) = (Instant::now(), &mut self.gate);
        let mut errands: Vec<_> = self
            .udp
            .read()
            .into_iter()
            .filter_map(|(_, arrival)| gate.receive(now, arrival, &mut self.udp))
            .collect();
        let replies = self.device.read(&mut self.buffers, &mut gate.drops)?;
        errands.extend(
            replies
                .into_iter()
                .filter_map(|(header, packet)| gate.route(header, packet)),
        );
        for (index, inbox) in self.inboxes.iter().enumerate() {
            let mut own = errands
                .extract_if(.., |(key, _)| self.places.get(key) == Some(&index))
                .peekable();
            if own.peek().is_some() {
                inbox.post(own, &mut gate.drops);
            }
        }
        gate.drops.add(Reason::NoSuchHost, errands.len());
        let due = gate.tick(now, &mut self.udp);
        self.udp.wants_timestamps = !gate.measurements.is_empty();
        self.udp.flush();
        gate.drops
            .add(Reason::SocketError, std::mem::take(&mut self.udp.failures));
        Ok(if self.udp.is_readable() || self.device.is_readable {
            now
        } else {
            due
        })
    }

    fn stop(&mut self) {}
}
