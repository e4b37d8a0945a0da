//! The interfaces' byte counters.

use std::collections::BTreeMap;
use std::io;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use synrace_net::{Reading, Readings};

use super::attributes::attribute;
use super::netlink::{Netlink, RECEIVE_BYTES, messages_in, subscribe};

/// More than the socket holds, so that a storm of notices cannot keep the agent here.
const MAX_NOTICES_AT_ONCE: usize = 1024;

pub struct Counters {
    /// The notice of a deletion has the interface's final counts.
    notices: Socket,
    buffer: Vec<u8>,
}

impl Counters {
    pub fn open() -> io::Result<Self> {
        let notices = subscribe(NETLINK_ROUTE, &[libc::RTNLGRP_LINK])?;
        let buffer = Vec::with_capacity(RECEIVE_BYTES);
        Ok(Self { notices, buffer })
    }

    pub fn read<'a>(
        &mut self,
        netlink: &mut Netlink,
        names: impl IntoIterator<Item = &'a str>,
    ) -> BTreeMap<&'a str, Readings> {
        let mut all = BTreeMap::new();
        for name in names {
            let mut request = LinkMessage::default();
            request.attributes.push(LinkAttribute::IfName(name.into()));
            // Whatever keeps an interface from being read, the next reading makes up for it.
            let current = match netlink.get(Rtnl::GetLink(request)) {
                Ok(Rtnl::NewLink(link)) => reading(&link).map(|(_, reading)| reading),
                _ => None,
            };
            let deleted = Vec::new();
            all.insert(name, Readings { deleted, current });
        }
        // In this order, an interface that goes in between is seen twice rather than out of turn.
        for (name, last) in self.deletions() {
            if let Some(readings) = all.get_mut(name.as_str()) {
                readings.current.take_if(|now| now.ifindex == last.ifindex);
                readings.deleted.push(last);
            }
        }
        all
    }

    fn deletions(&mut self) -> Vec<(String, Reading)> {
        let mut deletions = Vec::new();
        for _ in 0..MAX_NOTICES_AT_ONCE {
            self.buffer.clear();
            match self.notices.recv(&mut self.buffer, 0) {
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => continue,
                Err(_) => break,
                Ok(_) => {}
            }
            for message in messages_in(&self.buffer) {
                // A port that leaves its bridge is announced alike, in the bridge's family.
                if let NetlinkPayload::InnerMessage(Rtnl::DelLink(link)) = message.payload
                    && link.header.interface_family == AddressFamily::Unspec
                {
                    deletions.extend(reading(&link));
                }
            }
        }
        deletions
    }
}

fn reading(link: &LinkMessage) -> Option<(String, Reading)> {
    let name = attribute!(link.attributes, LinkAttribute::IfName)?;
    let stats = attribute!(link.attributes, LinkAttribute::Stats64)?;
    let (ifindex, bytes) = (link.header.index, [stats.rx_bytes, stats.tx_bytes]);
    Some((name.clone(), Reading { ifindex, bytes }))
}
