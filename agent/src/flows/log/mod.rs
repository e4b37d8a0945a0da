//! The flow log. The datapath leaves a record in a ring when a flow ends, and a thread of its own passes
//! those on. Nothing waits for it: what finds no room, here or further on, is counted as lost.

mod file;
mod ipfix;
mod reader;
mod record;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use synrace_core::config::Log;

use crate::datapath::maps::Cell;
use crate::report::status::LogStatus;
use reader::Reader;
use record::Tally;

pub struct FlowLog {
    pin_dir: PathBuf,
    settings: Log,
    running: Option<Running>,
    tally: Arc<Tally>,
}

struct Running {
    must_stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl FlowLog {
    pub fn new(pin_dir: &Path) -> Self {
        Self {
            pin_dir: pin_dir.into(),
            settings: Log::default(),
            running: None,
            tally: Arc::default(),
        }
    }

    pub fn follow(&mut self, settings: &Log) -> Result<()> {
        if *settings == self.settings {
            return Ok(());
        }
        self.stop();
        if settings.is_on() {
            let reader = Reader::open(&self.pin_dir, settings, &self.tally)?;
            let must_stop = Arc::<AtomicBool>::default();
            let seen = Arc::clone(&must_stop);
            let thread = thread::Builder::new()
                .name("log".into())
                .spawn(move || reader.run(&seen))?;
            self.running = Some(Running { must_stop, thread });
        }
        self.settings = settings.clone();
        Ok(())
    }

    /// The ring keeps what comes from here on, for the next agent.
    pub fn stop(&mut self) {
        self.settings = Log::default();
        if let Some(Running { must_stop, thread }) = self.running.take() {
            must_stop.store(true, Relaxed);
            // Its panic has been reported.
            let _ = thread.join();
        }
    }

    pub fn status(&self) -> Result<Option<LogStatus>> {
        if self.running.is_none() {
            return Ok(None);
        }
        let lost = [
            (
                "datapath",
                Cell::open(&self.pin_dir, "records_lost")?.get()?,
            ),
            ("file", self.tally.lost_by_file.load(Relaxed)),
            ("ipfix", self.tally.lost_by_ipfix.load(Relaxed)),
        ];
        Ok(Some(LogStatus {
            records: self.tally.records.load(Relaxed),
            lost: lost.map(|(place, count)| (place.into(), count)).into(),
        }))
    }
}
