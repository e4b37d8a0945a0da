//! The sysctls that a router needs.

use std::path::Path;

use anyhow::Result;
use synrace_linux::conntrack::Conntrack;
use synrace_linux::cure::{LOAD_CONNTRACK, OrCure};
use synrace_linux::sysctls::{change, load, read, restore_only};
use synrace_net::TCP;

use crate::datapath::pins;

const BE_LIBERAL: &str = "net/netfilter/nf_conntrack_tcp_be_liberal";

fn rp_filter(interface: &str) -> String {
    format!("net/ipv4/conf/{interface}/rp_filter")
}

pub fn loosen_rp_filter<'a>(record: &Path, wans: impl Iterator<Item = &'a str>) -> Result<()> {
    let for_all = read(&rp_filter("all"));
    for name in wans.map(rp_filter) {
        // The larger of the two applies; 1 is strict and 2 is loose.
        if read(&name).is_some_and(|own| for_all.max(Some(own)) == Some(1)) {
            change(record, &name, 2, "so that replies may come in on any link")?;
        }
    }
    Ok(())
}

/// Conntrack misses most packets of an offloaded flow, and must not draw conclusions from that.
pub fn prepare_for_offload(record: &Path, tcp_established: u32) -> Result<()> {
    if read(BE_LIBERAL) == Some(0) {
        let why = "so that conntrack accepts a flow of which it sees only some packets";
        change(record, BE_LIBERAL, 1, why)?;
    }
    let name = "net/netfilter/nf_conntrack_tcp_timeout_unacknowledged";
    let established = read("net/netfilter/nf_conntrack_tcp_timeout_established");
    let wanted = established.unwrap_or(0).min(tcp_established.into());
    if read(name).is_some_and(|seconds| seconds < wanted) {
        let why = "so that an idle offloaded flow is kept";
        change(record, name, wanted, why)?;
    }
    let name = "net/netfilter/nf_conntrack_tcp_ignore_invalid_rst";
    if read(name) == Some(0) {
        let why = "so that a long offloaded flow can be reset";
        change(record, name, 1, why)?;
    }
    Ok(())
}

/// Lets conntrack check TCP's windows again, except those that it has lost track of.
pub fn end_offload(record: &Path, pin_dir: &Path) -> Result<()> {
    if !load(record)?.contains_key(BE_LIBERAL) {
        return Ok(());
    }
    let mut conntrack = Conntrack::open()?;
    pins::for_each_flow(pin_dir, |key, flow| {
        if key.protocol == TCP && flow.offloaded != 0 && flow.is_open() {
            conntrack.stop_checking_window(flow.client(), key.remote())?;
        }
        Ok(())
    })
    .or_cure("cannot ask conntrack", &[LOAD_CONNTRACK])?;
    restore_only(record, BE_LIBERAL)
}
