//! The race thread's loop. `Races` and `Monitor` decide, and this does what they say.

use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, ppoll};
use synrace_common::{Delays, Event};
use synrace_core::health::delays::micros;
use synrace_core::learning::{DOWN, UP};
use synrace_core::monitor::Monitor;
use synrace_core::race::Races;
use synrace_core::snapshot::{Snapshot, Verdicts};
use synrace_linux::clock::{self, StampClock};

use super::heartbeat::Heartbeat;
use super::maps::Maps;
use super::messages::{Command, LinkFigures, Notice, Report};
use super::notices::Notices;
use super::sender::Sender;
use crate::datapath::Datapath;
use crate::datapath::maps;

/// About what the ring holds, so that a flood of events cannot starve the rest of the loop.
const MAX_EVENTS_AT_ONCE: usize = 16_384;

/// While events keep coming they are batched for this long, as waking up costs more than
/// handling a race.
const BATCH_DELAY: Duration = Duration::from_millis(2);

const WHY_LYING: &str =
    "it completes handshakes, but next to no data follows, or one page for every server";

pub struct Worker {
    events: RingBuf<MapData>,
    maps: Maps,
    verdicts: Verdicts,
    /// As in `Site::bond`.
    bond_families: u8,
    races: Races,
    monitor: Monitor,
    sender: Sender,
    heartbeat: Heartbeat,
    notices: Notices,
}

impl Worker {
    pub fn new(datapath: &Datapath, pin_dir: &Path, notices: Notices) -> Result<Self> {
        let maps = Maps::open(pin_dir)?;
        Ok(Self {
            events: maps::open(pin_dir, "events")?,
            verdicts: Verdicts {
                site: maps.site.get()?,
                ..Verdicts::default()
            },
            bond_families: 0,
            races: Races::default(),
            monitor: Monitor::new(Instant::now(), maps.traffic()?),
            sender: Sender::open(datapath)?,
            heartbeat: Heartbeat::open(pin_dir)?,
            maps,
            notices,
        })
    }

    pub fn run(mut self, commands: &mpsc::Receiver<Command>, mut woken: PipeReader) {
        let mut has_snapshot = false;
        loop {
            if has_snapshot && !self.turn_and_wait(&woken) {
                continue;
            }
            let byte = woken.read_exact(&mut [0]).ok();
            let command = byte.and_then(|()| commands.try_recv().ok());
            let now = Instant::now();
            // A reply fails only if the control thread has given up.
            match command.unwrap_or(Command::Stop) {
                Command::Apply(snapshot, reply_to) => {
                    has_snapshot = true;
                    let _ = reply_to.send(self.apply(now, snapshot));
                }
                Command::Report(reply_to) => drop(reply_to.send(self.report(now))),
                Command::Remember(reply_to) => {
                    drop(reply_to.send(self.races.memory(now, &self.verdicts.snapshot)))
                }
                Command::Restore(memory, age) => {
                    let (saved_at, links) = (now.checked_sub(age), &self.verdicts.snapshot.links);
                    self.races
                        .learning
                        .restore(*memory, saved_at.unwrap_or(now), links);
                }
                Command::BondReaches(families) => {
                    (self.bond_families, self.monitor.due) = (families, now)
                }
                Command::UseFlows(flows) => self.maps.flows = *flows,
                Command::Stop if has_snapshot => return self.hand_over(),
                Command::Stop => return,
            }
        }
    }

    /// Returns whether a command has come.
    fn turn_and_wait(&mut self, woken: &PipeReader) -> bool {
        let is_busy = self.read_events() > 0;
        self.do_what_is_due();
        let now = Instant::now();
        let batch_due = is_busy.then(|| now + BATCH_DELAY);
        let deadlines = self.races.due().into_iter().chain(batch_due);
        let due = deadlines.fold(self.heartbeat.due.min(self.monitor.due), Instant::min);
        let mut sources =
            [woken.as_fd(), self.events.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // While events are batched, only the control thread may wake us.
        let awaited = &mut sources[..if is_busy { 1 } else { 2 }];
        // A signal may cut it short, which only makes the next turn come early.
        let _ = ppoll(awaited, Some((due - now).into()), None);
        sources[0].any() == Some(true)
    }

    /// Returns how many there were.
    fn read_events(&mut self) -> usize {
        let (mut count, clock) = (0, StampClock::read());
        while count < MAX_EVENTS_AT_ONCE
            && let Some(record) = self.events.next()
        {
            count += 1;
            match Event::parse(&record) {
                Some((Event::HostRefused(host), _)) => self.notices.push(Notice::HostRefused(host)),
                Some((event, stamp)) => {
                    let (now, at, verdicts) =
                        (Instant::now(), clock.time_of(stamp), &self.verdicts);
                    self.monitor
                        .on_event(now, at, &event, &verdicts.snapshot.config);
                    self.races.on_event(now, at, &event, verdicts);
                }
                None => {}
            }
            for (slot, frame) in self.races.replays.drain(..) {
                self.notices
                    .warn(self.sender.replay(&self.verdicts.site, slot, frame));
            }
        }
        count
    }

    /// A step that fails is tried again later; stopping would help no one.
    fn do_what_is_due(&mut self) {
        let now = Instant::now();
        self.races.advance(now, &self.verdicts);
        self.notices.warn(self.heartbeat.beat_if_due(now));
        let sent = self.send();
        self.notices.warn(sent);
        let taught = self.teach(now);
        self.notices.warn(taught);
        let watched = self.watch_links(now);
        self.notices.warn(watched);
        self.notices.flush();
    }

    fn send(&mut self) -> Result<()> {
        let (site, races) = (&self.verdicts.site, &mut self.races);
        for (slot, frame) in races.replays.drain(..) {
            self.notices.warn(self.sender.replay(site, slot, frame));
        }
        if !races.resets.is_empty() {
            let learned = self.maps.learned.get()?;
            let sent = &mut self.heartbeat.resets_sent;
            self.sender.resets(site, &learned, &mut races.resets, sent);
        }
        Ok(())
    }

    /// Hands the datapath what has been learned.
    fn teach(&mut self, now: Instant) -> Result<()> {
        let (maps, learning) = (&mut self.maps, &mut self.races.learning);
        for (host, delays) in self.monitor.delays.news.drain(..) {
            let (us, measured_at) = (delays.map(micros), clock::seconds());
            maps.delays.insert(host, Delays { us, measured_at })?;
        }
        if self.verdicts.site.measuring == 0 {
            return Ok(());
        }
        (learning.take_new_odds().into_iter())
            .try_for_each(|(pair, odds)| maps.odds.insert(pair, odds))?;
        (learning.take_new_plans(now).into_iter())
            .try_for_each(|(host, plan)| maps.plans.insert(host, plan))?;
        maps.forecast
            .update(learning.forecast(now, &self.verdicts.snapshot))
    }

    fn watch_links(&mut self, now: Instant) -> Result<()> {
        if now < self.monitor.due {
            return Ok(());
        }
        // In case the map cannot be read.
        self.monitor.due = self.heartbeat.due;
        let (traffic, flows) = (self.maps.traffic()?, &self.maps.flows);
        let poll = (self.monitor).poll(now, &traffic, &self.verdicts, |key| flows.get(key));
        (self.maps.grades).update(self.monitor.grades(now, &self.verdicts.snapshot.links))?;
        for (from, probe) in poll.probes {
            self.sender.probe(&self.verdicts.site, from, probe);
        }
        for (slot, family) in poll.given_up {
            let name = self.verdicts.site.links[slot].port.name();
            let text = format!("{name:?} {family}: still down, so its TCP flows are reset");
            self.notices.push(Notice::Info(text));
        }
        self.publish(now, Arc::clone(&self.verdicts.snapshot))
    }

    /// Hands the datapath, and then the control thread, whatever has changed.
    fn publish(&mut self, now: Instant, snapshot: Arc<Snapshot>) -> Result<()> {
        let demoted = self.races.demoted(now, &snapshot.config);
        let mut verdicts = self.monitor.judge(snapshot, demoted);
        // A family is gained only once the control thread has routed it, but is lost at once.
        verdicts.site.bond.families &= self.bond_families;
        verdicts.site.generation = self.verdicts.site.generation;
        if verdicts.site != self.verdicts.site {
            verdicts.site.generation = verdicts.site.generation.wrapping_add(1);
        }
        if verdicts != self.verdicts {
            self.maps.site.set(verdicts.site)?;
            self.notices.push(Notice::Verdicts(verdicts.clone().into()));
            self.verdicts = verdicts;
        }
        Ok(())
    }

    fn apply(&mut self, now: Instant, snapshot: Arc<Snapshot>) -> Result<()> {
        for slot in self.verdicts.links_replaced_in(&snapshot).slots() {
            self.races.forget(slot);
        }
        self.monitor.configure(now, &self.verdicts, &snapshot);
        self.publish(now, snapshot).map(|()| self.notices.flush())
    }

    fn report(&self, now: Instant) -> Report {
        let (learning, site) = (&self.races.learning, &self.verdicts.site);
        Report {
            verdicts: self.verdicts.clone(),
            links: std::array::from_fn(|slot| LinkFigures {
                rtt: self.races.rtts[slot],
                why_demoted: match () {
                    () if site.distrust.lying.contains(slot) => Some(WHY_LYING.into()),
                    () if site.demoted.contains(slot) => learning.why_demoted(now, slot),
                    () => None,
                },
                quality: self.monitor.figures(now, slot),
                bytes_per_second: [DOWN, UP]
                    .map(|direction| learning.bytes_per_second(now, slot, direction)),
                probes_sent: self.sender.probes_sent[slot],
                resets_sent: self.heartbeat.resets_sent[slot],
            }),
            resets_failed: self.races.resets.failed,
            notices_lost: self.notices.lost,
            races: self.races.recent.newest_first().copied().collect(),
        }
    }

    /// Leaves new losers to the datapath, and resets those that it has already reported.
    fn hand_over(mut self) {
        if self.heartbeat.stop().is_ok() {
            while self.read_events() > 0 {}
        }
        self.races.finish(Instant::now(), &self.verdicts);
        let outcome = self.send().and(self.heartbeat.stop());
        self.notices.warn(outcome);
        self.notices.flush();
    }
}
