//! HTTP, and `GET /metrics`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::TEXT_FORMAT;
use socket2::SockRef;
use synrace_linux::cure::{BAD_ADDRESS, OrCure};
use tokio::net::{TcpListener, TcpSocket};

use super::calls::Caller;
use super::clients::serve_clients;
use super::protocol::{Reply, Request};
use crate::report::metrics;

/// The least that hyper allows.
const MAX_REQUEST_BYTES: usize = 8192;
/// A client that finds this queue full waits a second. The kernel caps it at `somaxconn`.
const BACKLOG: u32 = 4096;

pub type Answer = Response<Full<Bytes>>;

/// If it `is_early`, the machine need not have the address yet. It may overlap the one that it is `replacing`.
pub fn listen(
    address: SocketAddr,
    is_early: bool,
    replacing: Option<&TcpListener>,
    what: &str,
    cure: &str,
) -> Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    };
    let listener = socket.and_then(|socket| {
        socket.set_reuseaddr(true)?;
        // IPv6 sockets have this option too.
        SockRef::from(&socket).set_freebind_v4(is_early)?;
        if let Some(old) = replacing {
            SockRef::from(old).set_reuse_port(true)?;
            socket.set_reuseport(true)?;
        }
        socket.bind(address)?;
        socket.listen(BACKLOG)
    });
    let unshared = (replacing.into_iter().chain(&listener))
        .try_for_each(|socket| SockRef::from(socket).set_reuse_port(false));
    let listener = unshared.and(listener);
    listener.or_cure(
        format_args!("cannot serve {what} on {address}"),
        &[(BAD_ADDRESS, cure)],
    )
}

pub async fn serve<Responding: Future<Output = Result<Answer>> + Send + 'static>(
    listener: Arc<TcpListener>,
    agent: Caller,
    respond: impl Fn(hyper::Request<Incoming>, Caller) -> Responding + Clone + Send + 'static,
) {
    let accept = || async {
        let (stream, source) = listener.accept().await?;
        Ok((stream, Some(source.ip())))
    };
    let answer = move |stream, agent: Caller| {
        let respond = respond.clone();
        let service = service_fn(move |request| respond(request, agent.clone()));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        async { Ok(connection.await?) }
    };
    serve_clients(agent, accept, answer).await;
}

pub fn listen_for_scrapes(
    address: SocketAddr,
    is_early: bool,
    replacing: Option<&TcpListener>,
) -> Result<Arc<TcpListener>> {
    listen(
        address,
        is_early,
        replacing,
        "metrics",
        "choose another address with --metrics",
    )
    .map(Arc::new)
}

pub async fn answer_scrape(request: hyper::Request<Incoming>, agent: Caller) -> Result<Answer> {
    let response = Response::builder();
    if request.uri().path() != "/metrics" {
        let hint = "Metrics are at /metrics.\n".into();
        return Ok(response.status(StatusCode::NOT_FOUND).body(hint)?);
    }
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let hint = "Use GET.\n".into();
        return Ok(response.status(StatusCode::METHOD_NOT_ALLOWED).body(hint)?);
    }
    let text = match agent.ask(Request::Status).await? {
        Reply::Status(status) => metrics::of_router(&status)?,
        Reply::HubStatus(status) => metrics::of_hub(&status)?,
        _ => bail!("the agent has no status"),
    };
    let response = response.header(CONTENT_TYPE, TEXT_FORMAT);
    Ok(response.body(text.into())?)
}
