//! The log's thread. It empties the ring, and now and then walks the table for the flows that last.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use aya::maps::{MapData, RingBuf};
use chrono::{DateTime, Utc};
use nix::poll::{PollFd, PollFlags, poll};
use synrace_common::{ALL_REFUSED, Flow, FlowKey, FlowState, MAX_LINKS, Resource};
use synrace_core::config::Log;
use synrace_linux::clock;
use synrace_net::TCP;

use super::file::LogFile;
use super::ipfix::Exporter;
use super::record::{Record, Tally};
use crate::datapath::maps;
use crate::flows::table::FlowTable;
use crate::log;

const POLL_MS: u8 = 100;
/// From the ring or from the table, before the other gets a turn.
const FLOWS_IN_A_TURN: usize = 4096;
/// How long a stopping agent spends on the flows that are still open.
const LAST_WALK: Duration = Duration::from_secs(2);

pub struct Reader {
    pin_dir: PathBuf,
    ring: RingBuf<MapData>,
    outlets: Outlets,
    interval: Duration,
}

struct Outlets {
    table: FlowTable,
    /// When `CLOCK_MONOTONIC` was at 0.
    booted_at: DateTime<Utc>,
    file: Option<LogFile>,
    exporter: Option<Exporter>,
    tally: Arc<Tally>,
}

impl Reader {
    pub fn open(pin_dir: &Path, settings: &Log, tally: &Arc<Tally>) -> Result<Self> {
        Ok(Self {
            pin_dir: pin_dir.into(),
            ring: maps::open(pin_dir, "records")?,
            outlets: Outlets {
                table: FlowTable::open(pin_dir)?,
                booted_at: clock::booted_at().into(),
                file: (settings
                    .flows
                    .clone()
                    .map(|path| LogFile::start(path, tally.clone())))
                .transpose()?,
                exporter: (settings.ipfix.map(|to| Exporter::new(to, tally.clone()))),
                tally: tally.clone(),
            },
            interval: Duration::from_secs(settings.interval_seconds.into()),
        })
    }

    pub fn run(mut self, must_stop: &AtomicBool) {
        let (mut due, mut walked_at) = (Instant::now() + self.interval, 0);
        while !must_stop.load(Relaxed) {
            if self.read_ring() < FLOWS_IN_A_TURN {
                // A signal only makes the next turn come early.
                let _ = poll(
                    &mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)],
                    POLL_MS,
                );
            }
            if Instant::now() >= due {
                let since = std::mem::replace(&mut walked_at, clock::seconds());
                log::fault(self.report_lasting(since, must_stop).or_else(|error| {
                    match must_stop.load(Relaxed) {
                        true => Ok(()),
                        false => Err(error),
                    }
                }));
                due = Instant::now() + self.interval;
            }
        }
        log::fault(self.report_the_rest(walked_at));
    }

    /// After `synrace down` or a reboot, nobody will see these flows end.
    fn report_the_rest(&mut self, since: u32) -> Result<()> {
        let deadline = Instant::now() + LAST_WALK;
        while self.read_ring() == FLOWS_IN_A_TURN && Instant::now() < deadline {}
        let table = FlowTable::open(&self.pin_dir)?;
        let lease = maps::lease_of(&table.site).as_secs() as u32;
        let outcome = table.for_each_entry(|key, flow| {
            ensure!(
                Instant::now() < deadline,
                "the log is stopping, and had no time for all the flows that are still open"
            );
            let is_unreported = !flow.is_open()
                || flow.is_answered_query(&key)
                || flow.last_seen + lease + 2 >= since;
            if is_unreported && !flow.has(Resource::RECORDED) {
                self.outlets
                    .add_for_each_link(&key, flow, clock::since_boot());
            }
            Ok(())
        });
        self.outlets.flush();
        outcome
    }

    /// Returns how many records there were.
    fn read_ring(&mut self) -> usize {
        let mut ended = Vec::<synrace_common::Record>::new();
        while ended.len() < FLOWS_IN_A_TURN
            && let Some(bytes) = self.ring.next()
        {
            ended.extend(bytemuck::try_pod_read_unaligned::<synrace_common::Record>(
                &bytes,
            ));
        }
        // After them, so that it knows every address that they can have had.
        log::fault(self.outlets.refresh());
        for record in &ended {
            self.outlets
                .add_last(&record.key, record.flow, Duration::from_nanos(record.at_ns));
        }
        self.outlets.flush();
        ended.len()
    }

    /// Those that have had a packet `since` that second.
    fn report_lasting(&mut self, since: u32, must_stop: &AtomicBool) -> Result<()> {
        let (table, mut count) = (FlowTable::open(&self.pin_dir)?, 0);
        let lease = maps::lease_of(&table.site).as_secs() as u32;
        (self.outlets.exporter.iter_mut()).for_each(Exporter::begin_walk);
        table.for_each_entry(|key, flow| {
            count += 1;
            if count % FLOWS_IN_A_TURN == 0 {
                ensure!(!must_stop.load(Relaxed), "the log is stopping");
                self.read_ring();
            }
            if flow.has(Resource::RECORDED) || !flow.is_open() {
                return Ok(());
            }
            let has_news = flow.last_seen + lease + 1 >= since && flow.started_at + 1 < table.now;
            if has_news && !flow.is_answered_query(&key) {
                self.outlets.add(&key, &flow, clock::since_boot());
            } else if let Some(exporter) = &mut self.outlets.exporter {
                exporter.keep(&key, &flow);
            }
            Ok(())
        })
    }
}

impl Outlets {
    fn refresh(&mut self) -> Result<()> {
        self.booted_at = clock::booted_at().into();
        self.table.refresh()
    }

    fn add_last(&mut self, key: &FlowKey, mut flow: Flow, at: Duration) {
        flow.state = FlowState::CLOSED;
        self.add_for_each_link(key, flow, at);
    }

    /// A query, or a SYN that no link has won, has left by several links, and any of them may be asked about it.
    fn add_for_each_link(&mut self, key: &FlowKey, mut flow: Flow, at: Duration) {
        let mut others = flow.race.entrants;
        if !flow.is_unanswered(key) {
            self.add(key, &flow, at);
            others.set(usize::from(flow.link) % MAX_LINKS, false);
            if !flow.is_query(key) && (key.protocol, flow.race.winner) != (TCP, ALL_REFUSED) {
                return;
            }
        }
        (flow.bytes[1], flow.packets[1]) = (0, 0);
        for slot in others.slots() {
            flow.link = slot as u8;
            flow.link_epoch = self.table.site.links[slot].uplinks[key.family()].epoch;
            flow.keeps_address = flow.race.owners.contains(slot).into();
            flow.alias = self
                .table
                .aliases
                .tag_for(flow.lan_address, flow.label, slot);
            self.add(key, &flow, at);
        }
    }

    fn add(&mut self, key: &FlowKey, flow: &Flow, at: Duration) {
        let seconds = |count: u32| Duration::from_secs(count.into());
        // A flow from an earlier release has no start.
        let start = match flow.started_at {
            0 => seconds(flow.last_seen),
            started => seconds(started) + Duration::from_millis(flow.started_ms.into()),
        };
        // `last_seen` is in whole seconds, and the fast path sets it only once in a lease.
        let lag = maps::lease_of(&self.table.site) * flow.has(Resource::USED_FAST_PATH).into();
        let end = at.min(seconds(flow.last_seen + 1) + lag).max(start);
        let record = Record {
            start: self.booted_at + start,
            end: self.booted_at + end,
            row: self.table.row(key, flow),
            protocol_number: key.protocol,
            ifindex: (self.table.site.links.get(usize::from(flow.link)))
                .map_or(0, |link| link.port.ifindex),
        };
        self.tally.records.fetch_add(1, Relaxed);
        self.file.iter_mut().for_each(|file| file.add(&record));
        (self.exporter.iter_mut()).for_each(|exporter| exporter.add(key, flow, &record));
    }

    fn flush(&mut self) {
        self.file.iter_mut().for_each(LogFile::flush);
        self.exporter.iter_mut().for_each(Exporter::flush);
    }
}
