//! TC hooks on kernels before 6.6: filters with a fixed priority and handle, on a clsact qdisc.
//! A filter has nothing to pin, so its program is pinned, as a record for `down`.

use std::fs;
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions};
use aya::programs::{SchedClassifier, TcAttachType};
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};
use synrace_linux::cure::{self, OrCure};
use synrace_linux::files::remove_if_present;
use synrace_linux::netlink::{Netlink, tolerate};
use synrace_linux::tc_filters::{Filter, Side, filters, filters_of};
use synrace_net::Interface;

/// A user's BPF filter may have the same priority.
pub const OURS: Filter = Filter {
    // Ahead of the 10 at which SQM's scripts divert what comes in, and clear of the popular 1.
    priority: 7,
    handle: 0x5ace,
};

pub fn attach_type(side: Side) -> TcAttachType {
    match side {
        Side::Ingress => TcAttachType::Ingress,
        Side::Egress => TcAttachType::Egress,
    }
}

pub fn ensure(
    program: &mut SchedClassifier,
    on: &Interface,
    side: Side,
    pin: &Path,
    is_ours: bool,
) -> Result<()> {
    ensure!(
        !on.has_qdisc("ingress"),
        "its `ingress` qdisc leaves no room for an egress filter; replace that qdisc by `clsact`, \
         or upgrade to Linux 6.6"
    );
    if !on.has_qdisc("clsact") {
        match tc::qdisc_add_clsact(&on.name).map_err(anyhow::Error::from) {
            Ok(()) => fs::create_dir_all(added_qdisc_record(pin, on.index))?,
            Err(error) if cure::errno(&error) == Some(libc::ENOENT) => {
                let cure = "the kernel needs CONFIG_NET_SCH_INGRESS, or the module sch_ingress";
                Err(error).or_cure("cannot add a clsact qdisc", &[(&[libc::ENOENT], cure)])?
            }
            // The interface's other hook may just have added it. If not, the filter fails.
            Err(_) => {}
        }
    }
    let (priority, handle) = (OURS.priority, OURS.handle.into());
    let link = if filters(on.index, side)?.contains(&OURS) {
        if is_ours && pin.exists() {
            return Ok(());
        }
        let old =
            SchedClassifierLink::attached(&on.name, attach_type(side), priority, handle, None)?;
        program.attach_to_link(old)?
    } else {
        let place = TcAttachOptions::Netlink(NlOptions {
            priority,
            handle,
            classid: None,
        });
        let taken = format!("move any other filter away from priority {priority}");
        let missing = "the kernel needs CONFIG_NET_CLS_BPF, or the module cls_bpf";
        (program.attach_with_options(&on.name, attach_type(side), place)).or_cure(
            "cannot add a tc filter",
            &[
                (&[libc::EINVAL, libc::EEXIST], &taken),
                (&[libc::ENOENT], missing),
            ],
        )?
    };
    // Dropping it would detach the filter.
    mem::forget(program.take_link(link)?);
    remove_if_present(pin)?;
    Ok(program.pin(pin)?)
}

/// Also removes the qdisc, if we added it and nothing else has come to use it.
pub fn detach(ifindex: u32, side: Side, pin: &Path) -> Result<()> {
    let mut netlink = Netlink::route()?;
    let gone = [libc::ENOENT, libc::ENODEV, libc::EINVAL];
    let mut filter = filters_of(ifindex, side);
    filter.header.info = u32::from(OURS.priority) << 16;
    filter.header.handle = OURS.handle.into();
    filter.attributes.push(TcAttribute::Kind("bpf".into()));
    tolerate(netlink.change(Rtnl::DelTrafficFilter(filter), 0), &gone)?;
    let record = added_qdisc_record(pin, ifindex);
    if record.exists()
        && filters(ifindex, Side::Ingress)?.is_empty()
        && filters(ifindex, Side::Egress)?.is_empty()
    {
        let mut qdisc = TcMessage::with_index(ifindex as i32);
        qdisc.header.parent = TcHandle::CLSACT;
        qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
        tolerate(netlink.change(Rtnl::DelQueueDiscipline(qdisc), 0), &gone)?;
        fs::remove_dir(record)?;
    }
    Ok(())
}

/// A folder, as a BPF filesystem holds no plain files.
fn added_qdisc_record(pin: &Path, ifindex: u32) -> PathBuf {
    pin.with_file_name(format!("{ifindex}-clsact"))
}
