//! The daemon's side of the control socket.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use synrace_linux::cure::{BAD_PATH, FORBIDDEN, OrCure};
use synrace_linux::files::remove_if_present;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::calls::Caller;
use super::clients::serve_clients;
use super::protocol::Reply;
use crate::folders::Folders;

const MAX_REQUEST_BYTES: u64 = 1024;

/// The caller holds the folder's lock, so a socket that is there is a dead agent's.
pub fn listen(folders: &Folders) -> Result<UnixListener> {
    let path = folders.socket();
    remove_if_present(&path)?;
    let cure = "choose another --run-dir";
    let listener = UnixListener::bind(&path).or_cure(
        format_args!("cannot listen on {}", path.display()),
        &[(BAD_PATH, cure), (FORBIDDEN, cure)],
    )?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub async fn serve(listener: UnixListener, agent: Caller) {
    let accept = || async { Ok((listener.accept().await?.0, None)) };
    serve_clients(agent, accept, answer).await;
}

async fn answer(mut stream: UnixStream, agent: Caller) -> Result<()> {
    let mut line = String::new();
    (BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line)).await?;
    let reply = match serde_json::from_str(&line) {
        Ok(request) => agent.ask(request).await?,
        Err(_) => Reply::Failed("the agent does not know this request; restart it".into()),
    };
    Ok(stream.write_all(&serde_json::to_vec(&reply)?).await?)
}
