//! The `tc` filters on an interface.

use std::io;

use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::tc::{TcHandle, TcMessage};

use super::netlink::Netlink;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Ingress,
    Egress,
}

/// The request for, or the start of a change to, one side's filters.
pub fn filters_of(ifindex: u32, side: Side) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex as i32);
    message.header.parent = TcHandle {
        major: TcHandle::CLSACT.major,
        minor: match side {
            Side::Egress => TcHandle::MIN_EGRESS,
            Side::Ingress => TcHandle::MIN_INGRESS,
        },
    };
    message
}

#[derive(Clone, Copy, PartialEq)]
pub struct Filter {
    pub priority: u16,
    pub handle: u32,
}

pub fn filters(ifindex: u32, side: Side) -> io::Result<Vec<Filter>> {
    let request = Rtnl::GetTrafficFilter(filters_of(ifindex, side));
    let mut filters = Netlink::route()?.dump(request, |message| match message {
        Rtnl::NewTrafficFilter(filter) => Some(Filter {
            priority: (filter.header.info >> 16) as u16,
            handle: filter.header.handle.into(),
        }),
        _ => None,
    })?;
    // Each priority has a heading without a handle. It stands in for filters that we cannot parse.
    let listed = filters.clone();
    filters.retain(|filter| {
        let is_under = |other: &Filter| other.priority == filter.priority && other.handle != 0;
        filter.handle != 0 || !listed.iter().any(is_under)
    });
    Ok(filters)
}
