//! Knows the default routes, at a cost that does not grow with the other routes.
//!
//! The kernel cannot be asked for default routes alone. So all routes are listed once, and from then
//! on its notices keep a copy of the default ones. But it removes and changes some without a notice,
//! so each reading also lists the start of every table that has any. IPv4 lists default routes first,
//! which makes that exact. IPv6 lists them last, and only in a large table is the copy relied on.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_REPLACE, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Rtnl;
use netlink_packet_route::link::{LinkFlags, LinkMessage};
use netlink_packet_route::route::{
    RouteAttribute, RouteMessage, RouteMetric, RoutePreference, RouteProtocol, RouteType,
};
use netlink_sys::Socket;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use synrace_net::{DefaultRoute, Family};

use super::attributes::attribute;
use super::netlink::{Netlink, RECEIVE_BYTES, address_family, messages_in, subscribe};
use super::next_hops::{self, Hop, ip};
use super::route_filter::ignore_specific_routes;

/// How far into a table a reading goes.
const MOST_LISTED: usize = 500;
/// Room for thousands of notices, since losing one means listing all routes again.
const NOTICE_BYTES: usize = 2 << 20;

/// Shared by all readers in the process, which stays in one network namespace.
static TABLES: Mutex<Option<Tables>> = Mutex::new(None);

/// One for each next hop. Of those with one metric, the routers of higher preference come first.
pub(crate) fn read(netlink: &mut Netlink) -> io::Result<Vec<DefaultRoute>> {
    let mut shared = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
    let followed = shared.take().and_then(Tables::after_notices);
    let tables = followed.map_or_else(|| Tables::list(netlink), Ok)?;
    shared.insert(tables).read(netlink)
}

type TableId = (Family, u32);

struct Tables {
    notices: Socket,
    buffer: Vec<u8>,
    entries: BTreeMap<TableId, Vec<Entry>>,
}

/// One way of a default route.
#[derive(Clone)]
struct Entry {
    /// Without its hop.
    route: DefaultRoute,
    way: Way,
    preference: RoutePreference,
    /// IPv6 joins such entries of one metric into a multipath route.
    is_joinable: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Hop(Hop),
    /// It is looked up at each reading, as it can be replaced under the route.
    Object(u32),
    /// Such as `unreachable`.
    Nowhere,
}

impl Tables {
    fn list(netlink: &mut Netlink) -> io::Result<Self> {
        let groups = [libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE];
        let notices = subscribe(netlink_sys::protocols::NETLINK_ROUTE, &groups)?;
        ignore_specific_routes(&notices)?;
        // Without the privilege for it, the usual size will do.
        let _ = setsockopt(&notices, RcvBufForce, &NOTICE_BYTES);
        let mut entries = BTreeMap::<_, Vec<_>>::new();
        let request = Rtnl::GetRoute(RouteMessage::default());
        let routes = netlink.dump(request, |message| match message {
            Rtnl::NewRoute(route) => parse(&route),
            _ => None,
        })?;
        for (table, found) in routes {
            entries.entry(table).or_default().extend(found);
        }
        Ok(Self {
            notices,
            buffer: Vec::with_capacity(RECEIVE_BYTES),
            entries,
        })
    }

    /// `None` if any were lost.
    fn after_notices(mut self) -> Option<Self> {
        loop {
            self.buffer.clear();
            if let Err(error) = self.notices.recv(&mut self.buffer, 0) {
                return (error.kind() == io::ErrorKind::WouldBlock).then_some(self);
            }
            for message in messages_in(&self.buffer) {
                let (route, is_added) = match &message.payload {
                    NetlinkPayload::InnerMessage(Rtnl::NewRoute(route)) => (route, true),
                    NetlinkPayload::InnerMessage(Rtnl::DelRoute(route)) => (route, false),
                    _ => continue,
                };
                let Some((table, named)) = parse(route) else {
                    continue;
                };
                let entries = self.entries.entry(table).or_default();
                let replaces = is_added && message.header.flags & NLM_F_REPLACE != 0;
                if let Some(new) = named.first().filter(|_| replaces) {
                    remove_replaced(entries, new);
                }
                entries.retain(|old| !named.iter().any(|new| new.is_same_as(old)));
                entries.extend(named.into_iter().filter(|_| is_added));
            }
        }
    }

    fn read(&mut self, netlink: &mut Netlink) -> io::Result<Vec<DefaultRoute>> {
        let mut routes = Vec::new();
        for (table, entries) in &mut self.entries {
            match list_start(*table)? {
                Some(listed) => *entries = listed,
                None => remove_downed(netlink, entries)?,
            }
            let mut ranked = entries.clone();
            ranked.sort_by_key(|entry| match entry.preference {
                RoutePreference::High => 0,
                RoutePreference::Low => 2,
                _ => 1,
            });
            for Entry { route, way, .. } in ranked {
                let hops = match way {
                    Way::Hop(hop) => Some(vec![hop]),
                    Way::Object(id) => next_hops::of_object(netlink, id)?,
                    Way::Nowhere => continue,
                };
                // Deleting an object deletes its routes, perhaps without a notice.
                entries.retain(|entry| hops.is_some() || entry.way != way);
                routes.extend(hops.into_iter().flatten().map(|hop| DefaultRoute {
                    ifindex: hop.ifindex,
                    gateway: hop.gateway,
                    encapsulation: hop.encapsulation.map(|kind| kind.to_string()),
                    ..route.clone()
                }));
            }
        }
        self.entries.retain(|_, entries| !entries.is_empty());
        Ok(routes)
    }
}

impl Entry {
    fn has_place_of(&self, other: &Self) -> bool {
        (self.route.metric, self.route.only_from) == (other.route.metric, other.route.only_from)
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.has_place_of(other) && self.way == other.way
    }

    fn is_in_route_of(&self, other: &Self) -> bool {
        self.has_place_of(other) && (self.way == other.way || self.is_joinable && other.is_joinable)
    }
}

/// A notice does not say which route was replaced, so this chooses as `fib6_add_rt2node` does.
fn remove_replaced(entries: &mut Vec<Entry>, new: &Entry) {
    let rivals = entries.iter().filter(|old| old.has_place_of(new));
    let replaced =
        rivals.min_by_key(|old| (old.is_joinable != new.is_joinable, old.way != new.way));
    if let Some(replaced) = replaced.cloned() {
        entries.retain(|old| !old.is_in_route_of(&replaced));
    }
}

/// With `skip_notify_on_dev_down`, a route goes without a notice once all its interfaces are down.
fn remove_downed(netlink: &mut Netlink, entries: &mut Vec<Entry>) -> io::Result<()> {
    let mut alive = Vec::new();
    for entry in entries.iter() {
        let is_alive = match entry.way {
            Way::Hop(hop) => is_up(netlink, hop.ifindex)?,
            Way::Object(_) | Way::Nowhere => true,
        };
        alive.extend(is_alive.then(|| entry.clone()));
    }
    entries.retain(|entry| alive.iter().any(|other| entry.is_in_route_of(other)));
    Ok(())
}

fn is_up(netlink: &mut Netlink, ifindex: u32) -> io::Result<bool> {
    let mut request = LinkMessage::default();
    request.header.index = ifindex;
    match netlink.get(Rtnl::GetLink(request)) {
        Ok(Rtnl::NewLink(link)) => Ok(link.header.flags.contains(LinkFlags::Up)),
        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
        _ => Ok(false),
    }
}

/// A table's default routes, or `None` if they lie too far into it.
fn list_start((family, table): TableId) -> io::Result<Option<Vec<Entry>>> {
    let mut request = RouteMessage::default();
    request.header.address_family = address_family(family);
    request.attributes.push(RouteAttribute::Table(table));
    let (mut entries, mut listed) = (Vec::new(), 0);
    Netlink::route()?.dump_start(Rtnl::GetRoute(request), |message| {
        let Rtnl::NewRoute(route) = message else {
            return ControlFlow::Continue(());
        };
        let found = parse(&route);
        listed += usize::from(found.is_none());
        entries.extend(found.into_iter().flat_map(|(_, entries)| entries));
        let destination = attribute!(route.attributes, RouteAttribute::Destination).and_then(ip);
        // Prefixes such as 0.0.0.0/1 come even before the default routes.
        let is_past = destination.is_some_and(|ip| ip.is_ipv4() && !ip.is_unspecified());
        match is_past || listed == MOST_LISTED {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    })?;
    Ok((listed < MOST_LISTED).then_some(entries))
}

/// `None` unless it is a default route.
fn parse(message: &RouteMessage) -> Option<(TableId, Vec<Entry>)> {
    let (header, attributes) = (&message.header, &message.attributes);
    if header.destination_prefix_length != 0 {
        return None;
    }
    let source = attribute!(attributes, RouteAttribute::Source).and_then(ip);
    let metrics = attribute!(attributes, RouteAttribute::Metrics);
    let route = DefaultRoute {
        family: (Family::ALL.into_iter()).find(|f| address_family(*f) == header.address_family)?,
        table: *attribute!(attributes, RouteAttribute::Table).unwrap_or(&header.table.into()),
        ifindex: 0,
        metric: *attribute!(attributes, RouteAttribute::Priority).unwrap_or(&0),
        gateway: None,
        encapsulation: None,
        preferred_source: attribute!(attributes, RouteAttribute::PrefSource).and_then(ip),
        only_from: source.and_then(|ip| IpNet::new(ip, header.source_prefix_length).ok()),
        mtu: metrics.and_then(|all| attribute!(all, RouteMetric::Mtu).copied()),
    };
    let ways = match (header.kind, attribute!(attributes, RouteAttribute::NhId)) {
        // A route shows as a blackhole for as long as its object is one.
        (RouteType::Unicast | RouteType::BlackHole, Some(id)) => vec![Way::Object(*id)],
        (RouteType::Unicast, None) => {
            (next_hops::in_route(attributes).into_iter().map(Way::Hop)).collect()
        }
        _ => vec![Way::Nowhere],
    };
    let entry = |way| Entry {
        route: route.clone(),
        way,
        preference: (attribute!(attributes, RouteAttribute::Preference).copied())
            .unwrap_or_default(),
        is_joinable: header.protocol != RouteProtocol::Ra
            && matches!(way, Way::Hop(hop) if hop.gateway.is_some()),
    };
    let entries = ways.into_iter().map(entry).collect();
    Some(((route.family, route.table), entries))
}
