//! Walks through `flows`, a batch at each turn of the loop, and ends those that must end.

use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use synrace_common::{FlowCounts, FlowKey, FlowUpdate, Reason, UpdateKind};
use synrace_core::snapshot::Verdicts;
use synrace_core::{expiry, sweep};
use synrace_linux::clock;

use super::conntrack::ConntrackEntries;
use crate::datapath::{Cursor, Datapath, maps};

pub struct Sweep {
    pub due: Instant,
    due_if_overflowing: Instant,
    /// How many flows a full table had turned away at the last look.
    refused: u64,
    walk: Walk,
}

#[derive(Default)]
struct Walk {
    cursor: Cursor,
    counts_before: FlowCounts,
    seen: u64,
    took: Duration,
}

impl Sweep {
    pub fn new(due: Instant) -> Self {
        Self {
            due,
            due_if_overflowing: due,
            refused: 0,
            walk: Walk::default(),
        }
    }

    pub fn restart(&mut self, now: Instant) {
        (self.due, self.walk) = (now, Walk::default());
    }

    pub fn hurry_if_overflowing(&mut self, datapath: &Datapath) -> Result<()> {
        let refused = datapath.maps.counters()?.drops[Reason::TABLE_FULL.0 as usize];
        if mem::replace(&mut self.refused, refused) != refused {
            self.due = self.due.min(self.due_if_overflowing);
        }
        Ok(())
    }

    pub fn step(
        &mut self,
        now: Instant,
        datapath: &Datapath,
        verdicts: &Verdicts,
        conntrack: &mut ConntrackEntries,
    ) -> Result<()> {
        let findings = self.walk.next_batch(datapath, verdicts);
        if findings.is_err() || matches!(self.walk.cursor, Cursor::End) {
            let took = mem::take(&mut self.walk).took;
            [self.due, self.due_if_overflowing] = [false, true].map(|is_overflowing| {
                now + expiry::pause_after_sweep(took, &verdicts.site.timeouts, is_overflowing)
            });
        }
        let findings = findings?;
        let update_flows = datapath.callable("update_flows")?;
        update_flows.update(&findings.updates)?;
        let to_lan = datapath.callable("send_to_lan")?;
        (findings.expired.iter())
            .for_each(|(key, flow)| conntrack.note_end(now, *key, flow.client()));
        (findings.keepalives.iter())
            .map(|(ifindex, frame)| to_lan.inject(frame, *ifindex))
            .fold(Ok(()), Result::and)
            .context("cannot reset a flow on a dead link")
    }
}

impl Walk {
    fn next_batch(&mut self, datapath: &Datapath, verdicts: &Verdicts) -> Result<sweep::Findings> {
        let (started, maps) = (clock::cpu_time(), &datapath.maps);
        if matches!(self.cursor, Cursor::Start) {
            self.counts_before = maps.flow_counts.get()?;
        }
        let batch = maps.flows.next_batch(&mut self.cursor)?;
        let lease = maps::lease_of(&verdicts.site);
        let mut findings = sweep::examine(&batch, verdicts, lease, clock::seconds());
        self.seen += batch.len() as u64;
        self.took += clock::cpu_time() - started;
        if matches!(self.cursor, Cursor::End) {
            let evicted = expiry::evicted(self.counts_before, self.seen, maps.flow_counts.get()?);
            findings.updates.extend((evicted > 0).then_some(FlowUpdate {
                key: FlowKey::default(),
                kind: UpdateKind::WRITE_OFF,
                expected: u32::try_from(evicted).unwrap_or(u32::MAX),
            }));
        }
        Ok(findings)
    }
}
