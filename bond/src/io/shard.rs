//! Runs some of a hub's peers on a thread, which takes them in turn.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use mio::event::Event;
use socket2::Socket;

use super::connector::Connector;
use super::device::{Buffers, Device};
use super::udp::Udp;
use super::upstream::Upstreams;
use super::worker::{Mailbox, SOCKETS, Task, Worker, random_seed};
use crate::drops::{Drops, Reason};
use crate::hub::nat::SharedNat;
use crate::hub::{Errand, HubPolicy, Shard};
use crate::keys::PublicKey;
use crate::transport::UdpSink;

/// For each peer. It is about what the socket's buffer holds.
const MAX_WAITING: usize = 4096;
/// What one peer gets done before the next one's turn.
const ERRANDS_IN_A_TURN: usize = 256;

type Queues = Arc<Mutex<BTreeMap<PublicKey, VecDeque<Errand>>>>;

/// Where the gate leaves a shard's errands.
pub struct Inbox {
    queues: Queues,
    mailbox: Mailbox<ShardTask>,
}

pub struct ShardTask {
    pub shard: Shard,
    /// Of packets that it could not send.
    pub drops: Drops,
    queues: Queues,
    udp: Udp,
    device: Device,
    buffers: Buffers,
    upstreams: Upstreams,
}

impl Inbox {
    pub fn post(&self, errands: impl Iterator<Item = (PublicKey, Errand)>, drops: &mut Drops) {
        let mut queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        let was_idle = queues.is_empty();
        for (key, errand) in errands {
            let queue = queues.entry(key).or_default();
            match queue.len() < MAX_WAITING || matches!(errand, Errand::Attach(_)) {
                true => queue.push_back(errand),
                false => drops.count(Reason::PeerBacklog),
            }
        }
        let must_wake = was_idle && !queues.is_empty();
        drop(queues);
        if must_wake {
            self.mailbox.tell(|_| {});
        }
    }
}

impl ShardTask {
    pub fn start(
        socket: Socket,
        device: Device,
        egress: String,
        nat: SharedNat,
    ) -> io::Result<(Worker<Self>, Inbox)> {
        let queues = Queues::default();
        let own_queues = Arc::clone(&queues);
        let worker = Worker::start(move |registry, mailbox: Mailbox<Self>| {
            let mut udp = Udp::new(registry, SOCKETS)?;
            udp.add(0, socket, false)?;
            let connector = Connector::start(&egress, move |token, socket| {
                mailbox
                    .tell(move |task| task.upstreams.on_connecting(token, socket, &mut task.shard));
            })?;
            Ok(Self {
                shard: Shard::new(nat, random_seed()?),
                drops: Drops::default(),
                queues: own_queues,
                udp,
                device,
                buffers: Buffers::default(),
                upstreams: Upstreams::new(registry, connector)?,
            })
        })?;
        let mailbox = worker.mailbox.clone();
        Ok((worker, Inbox { queues, mailbox }))
    }

    pub fn set_policy(&mut self, policy: HubPolicy) {
        self.upstreams.keep_peers(|key| policy.has_peer(key));
        self.shard.set_policy(Instant::now(), policy, &mut self.udp);
    }

    /// Also returns whether more are waiting.
    fn next_errands(&self) -> (Vec<(PublicKey, Errand)>, bool) {
        let (mut queues, mut errands) = (
            self.queues.lock().unwrap_or_else(PoisonError::into_inner),
            Vec::new(),
        );
        queues.retain(|key, queue| {
            errands.extend(
                queue
                    .drain(..queue.len().min(ERRANDS_IN_A_TURN))
                    .map(|errand| (*key, errand)),
            );
            !queue.is_empty()
        });
        (errands, !queues.is_empty())
    }
}

impl Task for ShardTask {
    fn on_event(&mut self, event: &Event) {
        self.upstreams.on_event(event);
    }

    fn tick(&mut self) -> io::Result<Instant> {
        let (errands, has_more) = self.next_errands();
        let (now, shard) = (Instant::now(), &mut self.shard);
        for (key, errand) in errands {
            shard.take(now, key, errand, &mut self.udp);
        }
        self.device
            .write(&mut shard.delivered, &mut self.buffers, &mut self.drops);
        self.upstreams.tick(now, shard);
        let due = shard.tick(now, &mut self.udp);
        self.udp.flush();
        self.drops
            .add(Reason::SocketError, std::mem::take(&mut self.udp.failures));
        let has_events = (shard.peers.values_mut()).any(|peer| !peer.streams().events.is_empty());
        Ok(if has_more || has_events || !shard.delivered.is_empty() {
            now
        } else {
            due
        })
    }

    fn stop(&mut self) {
        self.shard.stop(Instant::now(), &mut self.udp);
        self.udp.flush();
    }
}
