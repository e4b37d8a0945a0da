//! How the sockets' tasks pass requests to the daemon's loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};

use super::protocol::{Reply, Request};

pub struct Call {
    pub request: Request,
    /// `None` for a signal.
    pub(super) reply_to: Option<oneshot::Sender<Reply>>,
}

impl Call {
    pub fn answer(self, reply: Result<Reply>) {
        let reply = reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
        // The client may have given up.
        let _ = self.reply_to.map(|client| client.send(reply));
    }
}

#[derive(Clone)]
pub struct Caller {
    calls: mpsc::Sender<Call>,
    /// Shared by the clones.
    is_waiting: Arc<AtomicBool>,
}

impl Caller {
    pub fn new(calls: mpsc::Sender<Call>) -> Self {
        let is_waiting = Arc::default();
        Self { calls, is_waiting }
    }

    pub fn for_new_client(&self) -> Self {
        Self::new(self.calls.clone())
    }

    /// Whether the agent owes it a reply.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting.load(Ordering::Relaxed)
    }

    pub async fn ask(&self, request: Request) -> Result<Reply> {
        let (reply_to, reply) = oneshot::channel();
        let reply_to = Some(reply_to);
        self.is_waiting.store(true, Ordering::Relaxed);
        // A call that cannot be sent is dropped, which ends the wait for its reply.
        let _ = self.calls.send(Call { request, reply_to }).await;
        let reply = reply.await;
        self.is_waiting.store(false, Ordering::Relaxed);
        reply.context("the agent is stopping")
    }
}
