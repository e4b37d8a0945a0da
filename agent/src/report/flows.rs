//! `synrace flows`. It streams from the pinned maps, so it needs no agent and little memory.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde::Serialize;
use synrace_common::{ArrivalKey, BondedFlow, Flow, FlowKey, FlowState, Site};
use synrace_core::config::Protocol;
use synrace_core::expiry::{has_expired, idle_seconds, is_live_in_bond};
use synrace_core::sources;
use synrace_linux::clock;

use super::text::printable;
use crate::datapath::maps::{self, Table};
use crate::datapath::pins;
use crate::folders::Folders;

/// The field names are public.
#[derive(Serialize)]
struct Row {
    protocol: String,
    source: SocketAddr,
    destination: SocketAddr,
    wan: String,
    translated: SocketAddr,
    state: &'static str,
    offloaded: bool,
    bonded: bool,
    idle_seconds: u32,
}

pub fn print(out: &mut impl Write, folders: &Folders, json: bool) -> Result<()> {
    let (pin_dir, now) = (&folders.pin_dir, clock::seconds());
    let site = pins::installed_site(pin_dir)?.with_context(|| {
        let folder = pin_dir.display();
        format!("there is no datapath in {folder}; start one with `synrace run`")
    })?;
    if json {
        write!(out, "[")?;
    } else {
        let titles = ["PROTO", "SOURCE", "DESTINATION", "LINK", "AS", "STATE"];
        print_columns(out, titles, "IDLE")?;
    }
    let mut separator = "";
    let mut print = |row: Option<Row>| -> Result<()> {
        match row {
            Some(row) if json => {
                write!(out, "{separator}\n{}", serde_json::to_string(&row)?)?;
                separator = ",";
            }
            Some(row) => print_row(out, &row)?,
            None => {}
        }
        Ok(())
    };
    pins::for_each_flow(pin_dir, |key, flow| print(row(&key, &flow, &site, now)))?;
    Table::open(pin_dir, "bonded")?
        .for_each(|key, flow| print(bonded_row(&key, &flow, &site, now)))?;
    if json {
        writeln!(out, "\n]")?;
    }
    Ok(())
}

/// `None` for an entry that is not a live flow on a link.
fn row(key: &FlowKey, flow: &Flow, site: &Site, now: u32) -> Option<Row> {
    if has_expired(key, flow, &site.timeouts, maps::lease_of(site), now) {
        return None;
    }
    let link = site.links.get(usize::from(flow.link))?;
    let address = sources::of_flow(key, flow, site)?;
    Some(Row {
        protocol: protocol_name(key.protocol),
        source: flow.client(),
        destination: key.remote(),
        wan: link.port.name(),
        translated: SocketAddr::new(address.ip(), key.wan_port),
        state: state_name(flow.state)?,
        offloaded: flow.is_offloaded() && site.lease_jiffies != 0,
        bonded: false,
        idle_seconds: idle_seconds(flow, now),
    })
}

/// Only the hub translates it.
fn bonded_row(key: &ArrivalKey, flow: &BondedFlow, site: &Site, now: u32) -> Option<Row> {
    let row = Row {
        protocol: protocol_name(key.protocol()),
        source: key.local(),
        destination: key.remote(),
        wan: "bond".into(),
        translated: key.local(),
        state: state_name(flow.state)?,
        offloaded: false,
        bonded: true,
        idle_seconds: now.saturating_sub(flow.last_seen),
    };
    is_live_in_bond(key, flow, &site.timeouts, now).then_some(row)
}

fn protocol_name(number: u8) -> String {
    Protocol::of(number).map_or_else(|| number.to_string(), |known| known.to_string())
}

fn state_name(state: FlowState) -> Option<&'static str> {
    match state {
        FlowState::OPENING => Some("opening"),
        FlowState::ESTABLISHED => Some("established"),
        FlowState::CLOSING => Some("closing"),
        _ => None,
    }
}

fn print_row(out: &mut impl Write, row: &Row) -> Result<()> {
    let state = match row.offloaded {
        true => "offloaded",
        false => row.state,
    };
    let columns: [&str; 6] = [
        &row.protocol,
        &row.source.to_string(),
        &row.destination.to_string(),
        &printable(&row.wan),
        &row.translated.to_string(),
        state,
    ];
    print_columns(out, columns, &format!("{} s", row.idle_seconds))
}

fn print_columns(out: &mut impl Write, columns: [&str; 6], idle: &str) -> Result<()> {
    let [protocol, source, destination, link, translated, state] = columns;
    Ok(writeln!(
        out,
        "{protocol:<5} {source:<22} {destination:<22} {link:<8} {translated:<22} {state:<11} {idle}"
    )?)
}
