//! What a router's agent and a hub have in common as daemons.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use synrace_linux::files::remove_if_present;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::calls::{Call, Caller};
use super::protocol::{Reply, Request};
use super::web::Page;
use super::{http, socket};
use crate::folders::Folders;
use crate::report::text::printable;

/// Runs `serving` on this thread, and then removes the control socket.
pub fn run(folders: &Folders, serving: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serving);
    outcome.and(remove_if_present(&folders.socket()))
}

/// Turns connections and signals into calls.
pub struct Server {
    calls: mpsc::Receiver<Call>,
    caller: Caller,
    metrics: (SocketAddr, Arc<TcpListener>, JoinHandle<()>),
    pub page: Option<Page>,
    hang_up: Signal,
    terminate: Signal,
    interrupt: Signal,
}

impl Server {
    /// From here on a signal waits for `next`, and cannot cut an installation in half.
    pub fn start(folders: &Folders, metrics: SocketAddr, is_early: bool) -> Result<Self> {
        let (sender, calls) = mpsc::channel(16);
        let caller = Caller::new(sender);
        tokio::spawn(socket::serve(socket::listen(folders)?, caller.clone()));
        let listener = http::listen_for_scrapes(metrics, is_early, None)?;
        let serving = tokio::spawn(http::serve(
            Arc::clone(&listener),
            caller.clone(),
            http::answer_scrape,
        ));
        Ok(Self {
            calls,
            caller,
            metrics: (metrics, listener, serving),
            page: None,
            hang_up: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub fn show(&mut self, page: Option<Page>) {
        self.page = page.map(|page| page.start(self.caller.clone()));
    }

    pub fn announce_ready(&self) {
        if let Err(error) = sd_notify::notify(false, &[NotifyState::Ready]) {
            warn!("cannot tell systemd: {error}");
        }
    }

    pub async fn next(&mut self) -> Call {
        let request = tokio::select! {
            Some(call) = self.calls.recv() => return call,
            _ = self.hang_up.recv() => Request::Reload,
            _ = self.terminate.recv() => Request::Stop,
            _ = self.interrupt.recv() => Request::Stop,
        };
        Call {
            request,
            reply_to: None,
        }
    }

    /// `loaded` is the new configuration and its address for the metrics, which move there only if
    /// `apply` succeeds. SIGHUP has nobody to answer, so the outcome goes into the log too.
    pub fn reload<T>(
        &mut self,
        loaded: Result<(T, SocketAddr)>,
        apply: impl FnOnce(T) -> Result<()>,
    ) -> Result<Reply> {
        let outcome = loaded.and_then(|(config, address)| {
            let listener = (address != self.metrics.0)
                .then(|| http::listen_for_scrapes(address, false, Some(&self.metrics.1)))
                .transpose()?;
            apply(config)?;
            if let Some(listener) = listener {
                let serving = tokio::spawn(http::serve(
                    Arc::clone(&listener),
                    self.caller.clone(),
                    http::answer_scrape,
                ));
                self.metrics.2.abort();
                self.metrics = (address, listener, serving);
            }
            Ok(Reply::Done)
        });
        (outcome.context("the running configuration stays"))
            .inspect(|_| info!("reloaded the configuration"))
            .inspect_err(|error| warn!(target: "reload", "{}", printable(&format!("{error:#}"))))
    }
}
