//! Notices that the network or the firewall has changed. What changed is then read afresh, so a
//! lost notification costs nothing.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use anyhow::Context;
use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::cure::{OrCure, UNSUPPORTED};
use super::netlink::{RECEIVE_BYTES, messages_in, subscribe};
use super::network::is_neighbour;
use super::route_filter::ignore_specific_routes;
use super::ruleset;

const ROUTE_GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Network,
    /// Only the elements of sets that are not followed.
    Sets,
    Firewall,
}

pub struct Watch {
    network: AsyncFd<Socket>,
    firewall: AsyncFd<Socket>,
    neighbours: Vec<IpAddr>,
    buffer: Vec<u8>,
}

impl Watch {
    /// Of the neighbour table, only the entries for `neighbours` are followed.
    pub fn open(neighbours: &[IpAddr]) -> anyhow::Result<Self> {
        let cannot = "cannot follow the network";
        let cures = [(UNSUPPORTED, "enable nftables (CONFIG_NF_TABLES)")];
        let network = watch(NETLINK_ROUTE, &ROUTE_GROUPS).context(cannot)?;
        ignore_specific_routes(network.get_ref()).context("cannot filter the routes' notices")?;
        Ok(Self {
            network,
            firewall: watch(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])
                .or_cure(cannot, &cures)?,
            neighbours: neighbours.to_vec(),
            buffer: Vec::with_capacity(RECEIVE_BYTES),
        })
    }

    /// Forgets the firewall's changes so far.
    pub fn skip_firewall_changes(&mut self) {
        while self.firewall.get_ref().recv_from_full().is_ok() {}
    }

    pub async fn changed(&mut self, followed_sets: &BTreeSet<String>) -> io::Result<Change> {
        loop {
            let (mut ready, change) = tokio::select! {
                ready = self.network.readable() => (ready?, Change::Network),
                ready = self.firewall.readable() => (ready?, Change::Firewall),
            };
            let mut changed = None;
            // Bounded, so that a storm of notices leaves time for other work.
            for _ in 0..1024 {
                self.buffer.clear();
                match ready.try_io(|socket| socket.get_ref().recv(&mut self.buffer, 0)) {
                    Ok(Ok(_)) => {
                        changed = changed.max(match change {
                            Change::Network => {
                                concerns_us(&self.buffer, &self.neighbours).then_some(change)
                            }
                            _ if ruleset::outdates(&self.buffer, followed_sets) => Some(change),
                            _ => Some(Change::Sets),
                        })
                    }
                    Ok(Err(error)) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                        changed = Some(change)
                    }
                    Ok(Err(error)) => return Err(error),
                    Err(_would_block) => break,
                }
            }
            if let Some(change) = changed {
                return Ok(change);
            }
            tokio::task::yield_now().await;
        }
    }
}

fn watch(protocol: isize, groups: &[u32]) -> io::Result<AsyncFd<Socket>> {
    let socket = subscribe(protocol, groups)?;
    // SAFETY: the socket owns its descriptor, and is never replaced inside the `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

/// What cannot be decoded does, such as the notice of a nexthop object.
fn concerns_us(datagram: &[u8], neighbours: &[IpAddr]) -> bool {
    let concerns = messages_in::<Rtnl>(datagram).map(|message| match message.payload {
        NetlinkPayload::InnerMessage(Rtnl::NewNeighbour(entry) | Rtnl::DelNeighbour(entry)) => {
            is_neighbour(&entry, neighbours)
        }
        _ => true,
    });
    concerns.max().unwrap_or(true)
}
