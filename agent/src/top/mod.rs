//! `synrace top`: owns the terminal, and redraws it whenever there is news.

mod bond;
mod history;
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
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::folders::Folders;
use crate::serve::client;
use crate::serve::protocol::Overview;
use history::History;

const REFRESH: Duration = Duration::from_secs(1);

enum News {
    Agent(Instant, Result<Box<Overview>>),
    Resized,
    Quit,
}

pub fn run(folders: &Folders) -> Result<()> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "`top` needs a terminal; in a script or a pipe, use `synrace status --json`"
    );
    // Blocked before any thread starts, so that none of them dies with the terminal still raw.
    let signals = SigSet::from_iter([
        Signal::SIGHUP,
        Signal::SIGINT,
        Signal::SIGQUIT,
        Signal::SIGTERM,
    ]);
    signals.thread_block()?;
    let outcome = ratatui::try_init().and_then(|terminal| {
        // Its `drop` panics if the terminal has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        let outcome = listen(folders, signals).and_then(|news| show(&mut terminal, &news));
        outcome.and(terminal.show_cursor())
    });
    match outcome.and(ratatui::try_restore()) {
        // It has hung up, and nobody is left to tell.
        Err(_) if !io::stdout().is_terminal() => Ok(()),
        outcome => outcome.context("cannot draw on this terminal; use `synrace status`"),
    }
}

fn show(terminal: &mut DefaultTerminal, news: &Receiver<News>) -> io::Result<()> {
    let mut history = History::default();
    loop {
        terminal.draw(|frame| screen::draw(frame, &history, Instant::now()))?;
        match news.recv_timeout(2 * REFRESH) {
            Ok(News::Agent(at, overview)) => history.record(at, overview),
            Ok(News::Quit) => return Ok(()),
            Ok(News::Resized) | Err(_) => {}
        }
    }
}

/// Each source has a thread, so that an agent that hangs does not take the keyboard with it.
fn listen(folders: &Folders, signals: SigSet) -> io::Result<Receiver<News>> {
    let (sender, news) = mpsc::sync_channel(16);
    let (folders, mut pause) = (folders.clone(), Duration::ZERO);
    relay(&sender, move || {
        thread::sleep(std::mem::replace(&mut pause, REFRESH));
        let overview = client::overview(&folders);
        Some(News::Agent(Instant::now(), overview))
    })?;
    relay(&sender, move || signals.wait().ok().map(|_| News::Quit))?;
    relay(&sender, || event::read().map_or(Some(News::Quit), meaning))?;
    Ok(news)
}

fn relay(
    sender: &SyncSender<News>,
    mut next: impl FnMut() -> Option<News> + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    let relaying = move || while next().is_none_or(|news| sender.send(news).is_ok()) {};
    thread::Builder::new().spawn(relaying).map(drop)
}

fn meaning(event: Event) -> Option<News> {
    match event {
        Event::Resize(..) => Some(News::Resized),
        Event::Key(key) => match key.code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => Some(News::Quit),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => Some(News::Quit),
            _ => None,
        },
        _ => None,
    }
}
