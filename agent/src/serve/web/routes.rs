//! What each path of the status page answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use hyper::body::Incoming;
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use hyper::{Method, Response, StatusCode};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::access::Access;
use crate::flows::FlowTable;
use crate::flows::hosts::Meter;
use crate::report::flows::Filter;
use crate::serve::calls::Caller;
use crate::serve::http::Answer;
use crate::serve::protocol::{Reply, Request};

const MOST_FLOWS: usize = 200;
const MOST_HOSTS: usize = 100;

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

pub struct Site {
    pub access: Access,
    pub pin_dir: PathBuf,
    /// Whoever walks the flow table holds it, so that visitors can take one core at most.
    pub meter: Arc<Mutex<Meter>>,
}

pub async fn respond(
    site: Arc<Site>,
    request: hyper::Request<Incoming>,
    agent: Caller,
) -> Result<Answer> {
    let mut response = Response::builder()
        .header(CONTENT_SECURITY_POLICY, POLICY)
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(CACHE_CONTROL, "no-store");
    let refusal = |status, text: &str| (status, TEXT, format!("{text}\n"));
    let file = |kind, text: &str| (StatusCode::OK, kind, text.to_owned());
    let (status, kind, body) = match request.uri().path() {
        _ if !site.access.knows_host(request.headers()) => refusal(
            StatusCode::FORBIDDEN,
            "This name is not known here. Use the router's address, or add the name to `names` in [web].",
        ),
        _ if !site.access.has_token(request.headers()) => {
            response = response.header(
                WWW_AUTHENTICATE,
                "Basic realm=\"synrace\", charset=\"UTF-8\"",
            );
            refusal(
                StatusCode::UNAUTHORIZED,
                "Give the token as the password, with any user name.",
            )
        }
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            refusal(StatusCode::METHOD_NOT_ALLOWED, "Use GET.")
        }
        "/" => file("text/html; charset=utf-8", include_str!("page/index.html")),
        "/style.css" => file("text/css", include_str!("page/style.css")),
        "/main.js" => file("text/javascript", include_str!("page/main.js")),
        "/view.js" => file("text/javascript", include_str!("page/view.js")),
        "/charts.js" => file("text/javascript", include_str!("page/charts.js")),
        "/parts.js" => file("text/javascript", include_str!("page/parts.js")),
        path => match answer(
            &site,
            path,
            request.uri().query().unwrap_or_default(),
            &agent,
        )
        .await
        {
            Ok(Some(json)) => (StatusCode::OK, JSON, json),
            Ok(None) => refusal(StatusCode::NOT_FOUND, "There is no such page."),
            Err(error) => refusal(StatusCode::BAD_REQUEST, &format!("{error:#}")),
        },
    };
    Ok(response
        .status(status)
        .header(CONTENT_TYPE, kind)
        .body(body.into())?)
}

async fn answer(site: &Site, path: &str, query: &str, agent: &Caller) -> Result<Option<String>> {
    let request = match path {
        "/api/status" => Request::Status,
        "/api/history" => Request::History,
        "/api/explain" => Request::Explain(arguments(query)?),
        "/api/hosts" => return walk(site, hosts).await,
        "/api/flows" => {
            let (filter, pin_dir) = (arguments(query)?, site.pin_dir.clone());
            return walk(site, move |_| flows(&FlowTable::open(&pin_dir)?, &filter)).await;
        }
        _ => return Ok(None),
    };
    Ok(Some(match agent.ask(request).await? {
        Reply::Status(status) => serde_json::to_string(&status)?,
        Reply::History(history) => serde_json::to_string(&history)?,
        Reply::Explanation(explanation) => serde_json::to_string(&explanation)?,
        Reply::Failed(cause) => bail!(cause),
        _ => bail!("the agent answers another question"),
    }))
}

async fn walk(
    site: &Site,
    work: impl FnOnce(&mut Meter) -> Result<String> + Send + 'static,
) -> Result<Option<String>> {
    let mut meter = Arc::clone(&site.meter).lock_owned().await;
    spawn_blocking(move || work(&mut meter).map(Some)).await?
}

fn hosts(meter: &mut Meter) -> Result<String> {
    if Instant::now() >= meter.due {
        meter.read()?;
    }
    Ok(serde_json::to_string(
        &meter.hosts.0[..meter.hosts.0.len().min(MOST_HOSTS)],
    )?)
}

fn flows(table: &FlowTable, filter: &Filter) -> Result<String> {
    let mut rows = Vec::new();
    let outcome = table.for_each(filter, |row| {
        rows.push(row);
        (rows.len() < MOST_FLOWS)
            .then_some(())
            .ok_or_else(|| anyhow!("enough"))
    });
    if rows.len() < MOST_FLOWS {
        outcome?;
    }
    Ok(serde_json::to_string(&rows)?)
}

/// Reads a query as the command would read its arguments, so both accept and refuse the same.
fn arguments<T: clap::Args + clap::FromArgMatches>(query: &str) -> Result<T> {
    let command = T::augment_args(
        clap::Command::new("")
            .no_binary_name(true)
            .disable_help_flag(true),
    );
    let command = command.mut_args(|argument| {
        let name: &str = ["source", "destination"]
            .into_iter()
            .find(|name| argument.get_id() == name)
            .unwrap_or_default();
        if argument.is_positional() {
            argument.long(name)
        } else {
            argument
        }
    });
    let pairs =
        form_urlencoded::parse(query.as_bytes()).filter(|(_, value)| !value.trim().is_empty());
    let matches =
        command.try_get_matches_from(pairs.map(|(key, value)| format!("--{key}={}", value.trim())));
    matches
        .and_then(|matches| T::from_arg_matches(&matches))
        .map_err(|error| {
            let text = error.to_string();
            anyhow!(
                text.trim_start_matches("error: ")
                    .split("\n\n")
                    .next()
                    .unwrap_or_default()
                    .to_owned()
            )
        })
}
