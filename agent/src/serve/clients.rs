//! Serves a socket's clients: a bounded number, each for a bounded time. A newcomer takes the place
//! of one that dawdles, so that no number of idle connections makes it wait.

use std::cmp::Reverse;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use super::calls::Caller;

/// A client gets this long for all of its connection.
const CLIENT_TIME: Duration = Duration::from_secs(5);
const MAX_CLIENTS: usize = 64;

struct Client {
    /// `None` on the control socket.
    source: Option<IpAddr>,
    caller: Caller,
    task: JoinHandle<()>,
}

pub async fn serve_clients<Stream, Accepting, Serving>(
    agent: Caller,
    accept: impl Fn() -> Accepting,
    serve: impl Fn(Stream, Caller) -> Serving,
) where
    Accepting: Future<Output = io::Result<(Stream, Option<IpAddr>)>>,
    Serving: Future<Output = Result<()>> + Send + 'static,
{
    // The oldest first.
    let mut clients = Vec::new();
    loop {
        let Ok((stream, source)) = accept().await else {
            // Out of descriptors, most likely, which trying again at once would not cure.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        make_room(&mut clients).await;
        let caller = agent.for_new_client();
        let serving = timeout(CLIENT_TIME, serve(stream, caller.clone()));
        // A client that fails has only itself to tell.
        let task = tokio::spawn(async { drop(serving.await) });
        clients.push(Client {
            source,
            caller,
            task,
        });
        // Its request is read before a flood of later clients can push it out.
        yield_now().await;
    }
}

async fn make_room(clients: &mut Vec<Client>) {
    loop {
        clients.retain(|client| !client.task.is_finished());
        if clients.len() < MAX_CLIENTS {
            return;
        }
        let Some(index) = least_deserving(clients) else {
            sleep(Duration::from_millis(1)).await;
            continue;
        };
        let task = clients.remove(index).task;
        task.abort();
        // Only then is its descriptor closed.
        let _ = task.await;
    }
}

/// The oldest from the address that has the most, but none that the agent itself keeps waiting.
fn least_deserving(clients: &[Client]) -> Option<usize> {
    let by_source = clients.iter().counts_by(|client| client.source);
    (0..clients.len())
        .filter(|index| !clients[*index].caller.is_waiting())
        .min_by_key(|index| Reverse(by_source[&clients[*index].source]))
}
