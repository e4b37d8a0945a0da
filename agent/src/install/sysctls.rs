//! The sysctls that a router needs.

use std::path::Path;

use anyhow::Result;
use synrace_linux::sysctls::{change, read};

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
