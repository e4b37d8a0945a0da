//! Keeps conntrack right about the TCP flows whose packets it does not all see.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use synrace_common::{ArrivalKey, Connection, FlowKey, FlowState, FlowUpdate, UpdateKind};
use synrace_linux::conntrack::Conntrack;
use synrace_net::TCP;

use crate::datapath::Datapath;
use crate::datapath::maps::Maps;

/// Time for the last packets of an ended flow to pass the firewall.
const LAST_PACKETS: Duration = Duration::from_secs(2);
/// Entries that fall due within this are deleted together, to wake the thread less often.
const BATCHING: Duration = Duration::from_millis(100);

/// Beyond these, entries are deleted early, which bounds memory.
const MAX_ENDED: usize = 16_384;

pub struct ConntrackEntries {
    conntrack: Conntrack,
    /// Flows that may take the fast path, once the datapath is told.
    offloads: Vec<FlowUpdate>,
    /// When to delete each, with its key and its client.
    ended: VecDeque<(Instant, FlowKey, SocketAddr)>,
}

impl ConntrackEntries {
    pub fn open() -> Result<Self> {
        Ok(Self {
            conntrack: Conntrack::open()?,
            offloads: Vec::new(),
            ended: VecDeque::new(),
        })
    }

    /// The few packets that conntrack sees of an offloaded flow would be out of its window.
    pub fn prepare_offload(&mut self, flow: &Connection) -> Result<()> {
        let (key, client) = (flow.id.key, flow.client());
        match self.conntrack.stop_checking_window(client, key.remote()) {
            // It has ended, or is tracked where we cannot find it, such as in a zone.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            outcome => outcome.context(
                "TCP flows cannot take the fast path; load the module nf_conntrack_netlink",
            )?,
        }
        self.offloads.push(FlowUpdate {
            key,
            kind: UpdateKind::OFFLOAD,
            expected: flow.id.client_isn,
        });
        Ok(())
    }

    pub fn note_end(&mut self, now: Instant, key: FlowKey, client: SocketAddr) {
        self.ended.push_back((now + LAST_PACKETS, key, client));
    }

    pub fn due(&self) -> Option<Instant> {
        self.ended.front().map(|(due, ..)| *due + BATCHING)
    }

    pub fn do_what_is_due(&mut self, now: Instant, datapath: &Datapath) -> Result<()> {
        let offloads = std::mem::take(&mut self.offloads);
        datapath.callable("update_flows")?.update(&offloads)?;
        let mut outcome = Ok(());
        loop {
            let is_overfull = self.ended.len() > MAX_ENDED;
            let next = (self.ended).pop_front_if(|(due, ..)| is_overfull || *due <= now);
            let Some((_, key, client)) = next else {
                return outcome.context("cannot delete a conntrack entry");
            };
            if !is_in_use_again(&datapath.maps, key, client) {
                outcome = outcome.and(self.conntrack.delete(TCP, client, key.remote()));
            }
        }
    }
}

fn is_in_use_again(maps: &Maps, key: FlowKey, client: SocketAddr) -> bool {
    // In this order, a flow that is being promoted is found in one or the other.
    let transient = maps.transients.get(&key).map(|entry| entry.flow);
    let bonded = ArrivalKey::new(TCP, client, key.remote());
    (transient.into_iter().chain(maps.flows.get(&key))).any(|flow| {
        flow.client() == client && ![FlowState::CLOSED, FlowState::PROMOTED].contains(&flow.state)
    }) || maps.bonded.get(&bonded).is_some()
}
