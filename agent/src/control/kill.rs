//! Ends the flows that `synrace flows --kill` selects.

use anyhow::{Context, Result, ensure};
use synrace_common::{FlowUpdate, UpdateKind};
use synrace_core::sweep;
use synrace_linux::conntrack::Conntrack;
use synrace_net::{TCP, UDP};

use crate::datapath::Datapath;
use crate::flows::FlowTable;
use crate::report::flows::{BOND, Filter};

/// Returns how many there were.
pub fn kill(filter: &Filter, datapath: &Datapath) -> Result<u64> {
    ensure!(
        filter.wan.as_deref() != Some(BOND),
        "bonded flows cannot be ended one by one; drop them in the firewall"
    );
    let (table, mut conntrack, mut count) =
        (FlowTable::open(&datapath.pin_dir)?, Conntrack::open()?, 0);
    table.check(filter)?;
    table.for_each_entry(|key, flow| {
        if !table.is_live(&key, &flow) || !filter.selects(&table.row(&key, &flow)) {
            return Ok(());
        }
        count += 1;
        datapath.update_flows([FlowUpdate {
            key,
            kind: UpdateKind::KILL,
            expected: flow.client_isn,
            ..FlowUpdate::default()
        }])?;
        match (key.protocol, sweep::keepalive(&key, &flow, &table.site)) {
            (TCP, Some((ifindex, frame))) => {
                datapath.callable("send_to_lan")?.inject(&frame, ifindex)
            }
            // Or the firewall would take its next packet for one that it has accepted.
            (UDP, _) => (conntrack.delete(UDP, flow.client(), key.remote()))
                .context("cannot delete a conntrack entry"),
            _ => Ok(()),
        }
    })?;
    Ok(count)
}
