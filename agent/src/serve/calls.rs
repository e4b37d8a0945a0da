//! How the sockets' tasks pass requests to the daemon's loop.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::protocol::{Reply, Request};

/// A client gets this long for all of its connection.
const CLIENT_TIME: Duration = Duration::from_secs(5);
const MAX_CLIENTS: usize = 64;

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
pub struct Caller(pub mpsc::Sender<Call>);

impl Caller {
    pub async fn ask(&self, request: Request) -> Result<Reply> {
        let ((reply_to, reply), stopping) = (oneshot::channel(), "the agent is stopping");
        let reply_to = Some(reply_to);
        (self.0.send(Call { request, reply_to }).await.ok()).context(stopping)?;
        reply.await.context(stopping)
    }
}

/// Serves a bounded number of clients, each for a bounded time.
pub async fn serve_clients<Client, Accepting, Serving>(
    accept: impl Fn() -> Accepting,
    serve: impl Fn(Client) -> Serving,
) where
    Accepting: Future<Output = std::io::Result<Client>>,
    Serving: Future<Output = Result<()>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok(client) = accept().await else {
            // Out of descriptors, most likely, which trying again at once would not cure.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let serving = tokio::time::timeout(CLIENT_TIME, serve(client));
        tokio::spawn(async move {
            // A client that fails has only itself to tell.
            let _ = serving.await;
            drop(place);
        });
    }
}
