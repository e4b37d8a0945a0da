//! The control thread's end of the race thread.

use std::io::{self, PipeWriter, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use synrace_core::learning::Memory;
use synrace_core::snapshot::Snapshot;
use tokio::sync::mpsc::Receiver;

use super::messages::{Command, Notice, Report};
use super::notices::Notices;
use super::worker::Worker;
use crate::datapath::Datapath;
use crate::datapath::maps::Table;

const GONE: &str = "the race thread has stopped";

/// Dropping it stops the thread, and waits for that.
pub struct RaceThread {
    pub commands: Commands,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone)]
pub struct Commands {
    queue: mpsc::Sender<Command>,
    /// The thread sleeps in `poll`, so a byte in this pipe wakes it.
    wake: Arc<PipeWriter>,
}

impl Commands {
    pub fn send(&self, command: Command) -> Result<()> {
        self.queue.send(command).ok().context(GONE)?;
        (&*self.wake).write_all(&[0]).context(GONE)
    }
}

impl RaceThread {
    /// It does nothing until it has a snapshot.
    pub fn spawn(datapath: &Datapath, pin_dir: &Path) -> Result<(Self, Receiver<Notice>)> {
        let ((queue, inbox), (woken, wake)) = (mpsc::channel(), io::pipe()?);
        let (notices, receiver) = Notices::channel();
        let worker = Worker::new(datapath, pin_dir, notices)?;
        let thread = thread::Builder::new().name("race".into());
        let thread = Some(thread.spawn(move || worker.run(&inbox, woken))?);
        let wake = Arc::new(wake);
        let commands = Commands { queue, wake };
        Ok((Self { commands, thread }, receiver))
    }

    pub fn apply(&self, snapshot: Arc<Snapshot>) -> Result<()> {
        self.ask(|reply_to| Command::Apply(snapshot, reply_to))?
    }

    pub fn report(&self) -> Result<Report> {
        self.ask(Command::Report)
    }

    /// It is empty unless `adaptive` is in use.
    pub fn memory(&self) -> Result<Memory> {
        self.ask(Command::Remember)
    }

    pub fn restore(&self, memory: Memory, age: Duration) -> Result<()> {
        self.commands.send(Command::Restore(memory.into(), age))
    }

    pub fn reopen_flows(&self, pin_dir: &Path) -> Result<()> {
        let flows = Table::open(pin_dir, "flows")?;
        self.commands.send(Command::UseFlows(flows.into()))
    }

    fn ask<T>(&self, command: impl FnOnce(mpsc::Sender<T>) -> Command) -> Result<T> {
        let (reply_to, reply) = mpsc::channel();
        self.commands.send(command(reply_to))?;
        reply.recv().context(GONE)
    }

    pub fn stop(&mut self) {
        // If it is gone already, its panic has been reported.
        let _ = self.commands.send(Command::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for RaceThread {
    fn drop(&mut self) {
        self.stop();
    }
}
