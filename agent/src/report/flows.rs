//! What `synrace flows` selects by, and prints.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use synrace_common::Flow;
use synrace_core::config::{Prefix, Protocol};

use super::text::{bytes, printable};

/// In place of a link's name.
pub const BOND: &str = "bond";

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[group(id = "filter", multiple = true)]
pub struct Filter {
    /// Only flows from this address or prefix, on the LAN or after translation
    #[arg(long, value_name = "PREFIX", value_parser = prefix)]
    pub source: Option<IpNet>,
    /// Only flows to this address or prefix
    #[arg(long, value_name = "PREFIX", value_parser = prefix)]
    pub destination: Option<IpNet>,
    /// Only flows on this link
    #[arg(long, value_name = "IF")]
    pub wan: Option<String>,
    /// Only flows of the rule with this name
    #[arg(long, value_name = "NAME")]
    pub rule: Option<String>,
}

fn prefix(text: &str) -> Result<IpNet, String> {
    text.parse().map(|Prefix(net)| net)
}

impl Filter {
    pub fn selects(&self, row: &Row) -> bool {
        let holds =
            |net: Option<IpNet>, end: SocketAddr| net.is_none_or(|net| net.contains(&end.ip()));
        (holds(self.source, row.source) || holds(self.source, row.translated))
            && holds(self.destination, row.destination)
            && self.wan.as_ref().is_none_or(|wan| *wan == row.wan)
            && (self.rule.is_none() || self.rule == row.rule)
    }
}

/// The field names are public.
#[derive(Serialize)]
pub struct Row {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub wan: String,
    pub translated: SocketAddr,
    pub state: &'static str,
    pub offloaded: bool,
    pub bonded: bool,
    pub idle_seconds: u32,
    pub rule: Option<String>,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Default, Serialize)]
pub struct Counts {
    download_bytes: u64,
    upload_bytes: u64,
    download_packets: u64,
    upload_packets: u64,
}

impl Counts {
    pub fn of(flow: &Flow) -> Self {
        let ([upload_bytes, download_bytes], [upload_packets, download_packets]) =
            (flow.bytes, flow.packets);
        Self {
            download_bytes,
            upload_bytes,
            download_packets,
            upload_packets,
        }
    }
}

/// Prints each row as `visit_rows` hands it over.
pub fn print(
    out: &mut impl Write,
    json: bool,
    visit_rows: impl FnOnce(&mut dyn FnMut(Row) -> Result<()>) -> Result<()>,
) -> Result<()> {
    if !json {
        let titles = [
            "PROTO",
            "SOURCE",
            "DESTINATION",
            "LINK",
            "AS",
            "STATE",
            "IDLE",
            "DOWN",
            "UP",
            "RULE",
        ];
        print_columns(out, titles)?;
        return visit_rows(&mut |row| print_row(out, &row));
    }
    let mut separator = "";
    write!(out, "[")?;
    visit_rows(&mut |row| {
        let before = std::mem::replace(&mut separator, ",");
        Ok(write!(out, "{before}\n{}", serde_json::to_string(&row)?)?)
    })?;
    Ok(writeln!(out, "\n]")?)
}

fn print_row(out: &mut impl Write, row: &Row) -> Result<()> {
    let count = |count| if row.bonded { "-".into() } else { bytes(count) };
    print_columns(
        out,
        [
            &row.protocol.to_string(),
            &row.source.to_string(),
            &row.destination.to_string(),
            &printable(&row.wan),
            &row.translated.to_string(),
            if row.offloaded {
                "offloaded"
            } else {
                row.state
            },
            &format!("{} s", row.idle_seconds),
            &count(row.counts.download_bytes),
            &count(row.counts.upload_bytes),
            &printable(row.rule.as_deref().unwrap_or("-")),
        ],
    )
}

fn print_columns(out: &mut impl Write, columns: [&str; 10]) -> Result<()> {
    let [
        protocol,
        source,
        destination,
        link,
        translated,
        state,
        idle,
        down,
        up,
        rule,
    ] = columns;
    Ok(writeln!(
        out,
        "{protocol:<5} {source:<22} {destination:<22} {link:<8} {translated:<22} {state:<11} {idle:>6} {down:>9} {up:>9}  {rule}"
    )?)
}
