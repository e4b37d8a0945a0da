//! `synrace top`: owns the terminal, and redraws it whenever something changes.

mod bond;
mod history;
mod hosts;
mod links;
mod races;
mod screen;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::flows::hosts::Meter;
use crate::folders::Folders;
use crate::report::hosts::Hosts;
use crate::serve::client;
use crate::serve::protocol::Overview;
use history::History;

const REFRESH: Duration = Duration::from_secs(1);

enum Update {
    Agent(Instant, Result<Box<Overview>>),
    Hosts(Hosts),
    Resized,
    Quit,
}

pub fn run(folders: &Folders) -> Result<()> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "`top` needs a terminal; in a script or a pipe, use `synrace status --json`"
    );
    // Blocked before any thread starts, so that none of them dies with the terminal still raw.
    let signals = SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
    signals.thread_block()?;
    let outcome = ratatui::try_init().and_then(|terminal| {
        // Its `drop` panics if the terminal has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        let outcome = listen(folders, signals).and_then(|updates| show(&mut terminal, &updates));
        outcome.and(terminal.show_cursor())
    });
    match outcome.and(ratatui::try_restore()) {
        // It has hung up, and nobody is left to tell.
        Err(_) if !io::stdout().is_terminal() => Ok(()),
        outcome => outcome.context("cannot draw on this terminal; use `synrace status`"),
    }
}

fn show(terminal: &mut DefaultTerminal, updates: &Receiver<Update>) -> io::Result<()> {
    let mut history = History::default();
    loop {
        terminal.draw(|frame| screen::draw(frame, &history, Instant::now()))?;
        match updates.recv_timeout(2 * REFRESH) {
            Ok(Update::Agent(at, overview)) => history.record(at, overview),
            Ok(Update::Hosts(hosts)) => history.hosts = hosts,
            Ok(Update::Quit) => return Ok(()),
            Ok(Update::Resized) | Err(_) => {}
        }
    }
}

/// Each source has a thread, so that an agent that hangs does not take the keyboard with it.
fn listen(folders: &Folders, signals: SigSet) -> io::Result<Receiver<Update>> {
    let (sender, updates) = mpsc::sync_channel(16);
    let mut meter = Meter::new(&folders.pin_dir);
    relay(&sender, move || {
        thread::sleep(meter.due.saturating_duration_since(Instant::now()));
        // Without a datapath or the right to read it, the headline says what is wrong.
        Some(Update::Hosts(
            meter
                .read()
                .map(|()| meter.hosts.clone())
                .unwrap_or_default(),
        ))
    })?;
    let (folders, mut pause) = (folders.clone(), Duration::ZERO);
    relay(&sender, move || {
        thread::sleep(std::mem::replace(&mut pause, REFRESH));
        let overview = client::overview(&folders);
        Some(Update::Agent(Instant::now(), overview))
    })?;
    relay(&sender, move || signals.wait().ok().map(|_| Update::Quit))?;
    relay(&sender, || {
        event::read().map_or(Some(Update::Quit), update_for)
    })?;
    Ok(updates)
}

fn relay(
    sender: &SyncSender<Update>,
    mut next: impl FnMut() -> Option<Update> + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    let relaying = move || while next().is_none_or(|update| sender.send(update).is_ok()) {};
    thread::Builder::new().spawn(relaying).map(drop)
}

fn update_for(event: Event) -> Option<Update> {
    match event {
        Event::Resize(..) => Some(Update::Resized),
        Event::Key(key) => match key.code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => Some(Update::Quit),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => Some(Update::Quit),
            _ => None,
        },
        _ => None,
    }
}
