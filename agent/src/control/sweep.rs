//! Walks through `flows`, a batch at each turn of the loop, and ends those that must end. It then
//! mends the counts and the `ports` that the maps' own eviction has left wrong.

use std::collections::HashMap;
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use synrace_common::{
    Address, ArrivalKey, Flow, FlowCounts, FlowKey, FlowUpdate, Host, Reason, Resource, UpdateKind,
};
use synrace_core::snapshot::Verdicts;
use synrace_core::{expiry, sweep};
use synrace_linux::clock;
use synrace_linux::conntrack::Conntrack;
use synrace_net::TCP;

use crate::datapath::maps::{self, Maps};
use crate::datapath::{Cursor, Datapath};

pub struct Sweep {
    pub due: Instant,
    due_if_overflowing: Instant,
    /// How many flows had been turned away for lack of room at the last look.
    refused: u64,
    walk: Walk,
    conntrack: Conntrack,
}

#[derive(Default)]
struct Walk {
    in_flows: Cursor,
    in_ports: Cursor,
    counts_before: FlowCounts,
    admitted: u64,
    /// Each host as it was before, and how many of its flows have been seen since.
    hosts: HashMap<Address, (Host, u32)>,
    took: Duration,
}

impl Sweep {
    pub fn starting(due: Instant) -> Result<Self> {
        Ok(Self {
            due,
            due_if_overflowing: due,
            refused: 0,
            walk: Walk::default(),
            conntrack: Conntrack::open()?,
        })
    }

    pub fn restart(&mut self, now: Instant) {
        (self.due, self.walk) = (now, Walk::default());
    }

    pub fn hurry_if_overflowing(&mut self, datapath: &Datapath) -> Result<()> {
        let drops = datapath.maps.counters()?.drops;
        let refused = [Reason::TABLE_FULL, Reason::HOST_LIMIT].map(|why| drops[why.0 as usize]);
        if mem::replace(&mut self.refused, refused.iter().sum()) != self.refused {
            self.due = self.due.min(self.due_if_overflowing);
        }
        Ok(())
    }

    pub fn step(&mut self, now: Instant, datapath: &Datapath, verdicts: &Verdicts) -> Result<()> {
        let findings = self.walk.next_batch(datapath, verdicts);
        if findings.is_err() || matches!(self.walk.in_ports, Cursor::End) {
            let took = mem::take(&mut self.walk).took;
            [self.due, self.due_if_overflowing] = [false, true].map(|is_overflowing| {
                now + expiry::pause_after_sweep(took, &verdicts.site.timeouts, is_overflowing)
            });
        }
        let findings = findings?;
        datapath.update_flows(findings.updates)?;
        let to_lan = datapath.callable("send_to_lan")?;
        let resets = (findings.keepalives.iter())
            .map(|(ifindex, frame)| to_lan.inject(frame, *ifindex))
            .fold(Ok(()), Result::and)
            .context("cannot reset a flow on a dead link");
        (findings.expired.iter())
            .filter(|(key, flow)| !is_in_use_again(&datapath.maps, key, flow))
            .try_for_each(|(key, flow)| self.conntrack.delete(TCP, flow.client(), key.remote()))
            .context("cannot delete a conntrack entry")
            .and(resets)
    }
}

/// The client may have a new connection from the same socket, at any port or in the bond.
fn is_in_use_again(maps: &Maps, key: &FlowKey, old: &Flow) -> bool {
    let lan_side = ArrivalKey::new(TCP, old.client(), key.remote());
    let is_at =
        |place| (maps.flows.get(&key.at(place))).is_some_and(|new| new.client() == old.client());
    is_at(old.lan_port.into())
        || maps.ports.get(&lan_side).is_some_and(is_at)
        || maps.bonded.get(&lan_side).is_some()
}

impl Walk {
    fn next_batch(&mut self, datapath: &Datapath, verdicts: &Verdicts) -> Result<sweep::Findings> {
        let (started, maps) = (clock::cpu_time(), &datapath.maps);
        let findings = match self.in_flows {
            Cursor::End => self.next_ports(maps),
            _ => self.next_flows(maps, verdicts),
        };
        self.took += clock::cpu_time() - started;
        findings
    }

    fn next_flows(&mut self, maps: &Maps, verdicts: &Verdicts) -> Result<sweep::Findings> {
        if matches!(self.in_flows, Cursor::Start) {
            self.counts_before = maps.flow_counts()?;
            maps.hosts.for_each(|address, host| {
                self.hosts
                    .extend((host.opened != host.ended).then_some((address, (host, 0))));
                Ok(())
            })?;
        }
        let batch = maps.flows.next_batch(&mut self.in_flows)?;
        for (_, flow) in &batch {
            self.admitted += u64::from(flow.has(Resource::ADMISSION));
            if let Some((_, seen)) = self.hosts.get_mut(&flow.lan_address) {
                *seen += u32::from(flow.has(Resource::HOST_SHARE));
            }
        }
        let lease = maps::lease_of(&verdicts.site);
        let mut findings = sweep::examine(&batch, verdicts, lease, clock::since_boot());
        if matches!(self.in_flows, Cursor::End) {
            findings.updates.extend(self.write_offs(maps)?);
        }
        Ok(findings)
    }

    fn write_offs(&self, maps: &Maps) -> Result<Vec<FlowUpdate>> {
        let write_off = |kind, lan_address, expected| FlowUpdate {
            key: FlowKey::default(),
            lan_address,
            kind,
            expected,
        };
        let evicted = expiry::evicted(self.counts_before, self.admitted, maps.flow_counts()?);
        let evicted = u32::try_from(evicted).unwrap_or(u32::MAX);
        let mut updates = vec![write_off(
            UpdateKind::WRITE_OFF,
            Address::default(),
            evicted,
        )];
        maps.hosts.for_each(|address, after| {
            let &(before, seen) = self.hosts.get(&address).unwrap_or(&Default::default());
            let evicted = expiry::evicted_of_host(before, seen, after);
            updates.push(write_off(UpdateKind::WRITE_OFF_HOST, address, evicted));
            Ok(())
        })?;
        updates.retain(|update| update.expected > 0);
        Ok(updates)
    }

    fn next_ports(&mut self, maps: &Maps) -> Result<sweep::Findings> {
        let check = |(lan_side, place): (ArrivalKey, u32)| FlowUpdate {
            key: FlowKey {
                remote_address: lan_side.remote_address,
                remote_port: lan_side.remote_port,
                protocol: lan_side.protocol(),
                ..FlowKey::default()
            }
            .at(place),
            lan_address: lan_side.local_address,
            kind: UpdateKind::CHECK_PORT,
            expected: lan_side.local_port.into(),
        };
        let batch = maps.ports.next_batch(&mut self.in_ports)?;
        Ok(sweep::Findings {
            updates: batch.into_iter().map(check).collect(),
            ..Default::default()
        })
    }
}
