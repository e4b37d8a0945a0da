//! The commands' side of the control socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::protocol::{Overview, Reply, Request};
use crate::folders::Folders;
use crate::report::explanation::{Explanation, Question};

pub const WRONG_ANSWER: &str = "the agent answers another question; restart it";
const TIMEOUT: Duration = Duration::from_secs(10);
/// A reload that resizes the table loads every program again, which is slow on a small router.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(120);

/// `None` when no agent is listening.
fn connect(folders: &Folders) -> Result<Option<net::UnixStream>> {
    match net::UnixStream::connect(folders.socket()) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
            ErrorKind::PermissionDenied => bail!("only root may ask the agent; use sudo"),
            _ => Err(error).with_context(|| format!("cannot reach {}", folders.socket().display())),
        },
    }
}

fn exchange(mut stream: net::UnixStream, request: &Request) -> io::Result<Reply> {
    let mut reply = Vec::new();
    stream.set_read_timeout(Some(match request {
        Request::Reload | Request::Kill(_) => RELOAD_TIMEOUT,
        _ => TIMEOUT,
    }))?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    stream.read_to_end(&mut reply)?;
    Ok(serde_json::from_slice(&reply)?)
}

pub fn ask(folders: &Folders, request: &Request) -> Result<Reply> {
    let stream = connect(folders)?.context(
        "no agent is running; start one with `synrace run`, or a hub with `synrace hub`",
    )?;
    match exchange(stream, request).context("the agent does not answer; restart it")? {
        Reply::Failed(cause) => Err(anyhow!(cause)),
        reply => Ok(reply),
    }
}

pub fn overview(folders: &Folders) -> Result<Box<Overview>> {
    match ask(folders, &Request::Overview)? {
        Reply::Overview(overview) => Ok(overview),
        _ => bail!(WRONG_ANSWER),
    }
}

pub fn explain(folders: &Folders, question: Question) -> Result<Explanation> {
    match ask(folders, &Request::Explain(question))? {
        Reply::Explanation(explanation) => Ok(*explanation),
        _ => bail!(WRONG_ANSWER),
    }
}

/// Asks a running agent to stop, and waits for it to let go of its folders.
pub fn stop_agent(folders: &Folders) -> Result<()> {
    let Some(stream) = connect(folders)? else {
        return Ok(());
    };
    // It may be gone before its reply is out. If it stays, its lock will say so.
    let _ = exchange(stream, &Request::Stop);
    let deadline = Instant::now() + TIMEOUT;
    while folders.claim_existing().is_err() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
