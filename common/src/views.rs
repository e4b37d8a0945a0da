//! The generated structs' fields as the types that the rest of Rust uses.

use std::ffi::c_char;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::Zeroable;
use synrace_net::{Family, Interface};

use crate::generated::{
    Address, Answer, ArrivalKey, Bond, Counters, DNS_PORT, Flow, FlowCounts, FlowKey, FlowState,
    Label, MAX_LANS, MAX_LINKS, NO_WINNER, Port, Race, Resource, Rule, Rulebook, Served, Service,
    Site, Source,
};
use crate::link_set::LinkSet;

impl Address {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.octets).to_canonical()
    }

    pub fn family(self) -> Family {
        Family::of(self.ip())
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let octets = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        Self { octets }
    }
}

impl FlowKey {
    pub fn remote(&self) -> SocketAddr {
        SocketAddr::new(self.remote_address.ip(), self.remote_port)
    }

    /// At the port and the alias that an entry of `ports` leads to.
    pub fn at(self, place: u32) -> Self {
        Self {
            wan_port: place as u16,
            alias: (place >> 16) as u16,
            ..self
        }
    }

    /// As an index into the datapath's arrays by family.
    pub fn family(&self) -> usize {
        self.remote_address.family() as usize
    }
}

impl Flow {
    /// It may take the fast path, which needs to know the way to its LAN.
    pub fn is_offloaded(&self) -> bool {
        self.offloaded != 0
            && self.exemptions == 0
            && self.state == FlowState::ESTABLISHED
            && usize::from(self.lan) < MAX_LANS
    }

    pub fn has(&self, resource: Resource) -> bool {
        self.resources & resource.0 != 0
    }

    pub fn is_cached(&self) -> bool {
        let outbound = Resource::CACHE_SLOT;
        self.has(outbound) || self.has(Resource(outbound.0 << 1))
    }

    /// It has been given a link, and has not ended.
    pub fn is_open(&self) -> bool {
        matches!(
            self.state,
            FlowState::OPENING | FlowState::ESTABLISHED | FlowState::CLOSING
        )
    }

    pub fn is_query(&self, key: &FlowKey) -> bool {
        (key.protocol, key.remote_port) == (synrace_net::UDP, DNS_PORT)
    }

    pub fn is_answered_query(&self, key: &FlowKey) -> bool {
        self.is_query(key) && self.state == FlowState::ESTABLISHED
    }

    /// No link has answered its SYN.
    pub fn is_unanswered(&self, key: &FlowKey) -> bool {
        key.protocol == synrace_net::TCP && self.race.winner == NO_WINNER
    }

    pub fn client(&self) -> SocketAddr {
        SocketAddr::new(self.lan_address.ip(), self.lan_port)
    }
}

impl Race {
    /// The losers that have not been heard of.
    pub fn silent_losers(&self) -> LinkSet {
        let links_that = |kind: Answer| LinkSet((self.answers >> kind.0) as u8);
        let heard = links_that(Answer::ANSWERED) | links_that(Answer::HAS_REFUSED);
        (self.entrants & !heard).filter(|_| self.winner < MAX_LINKS as u32)
    }
}

impl FlowCounts {
    pub fn live(&self) -> u64 {
        self.created.saturating_sub(self.removed)
    }
}

impl ArrivalKey {
    pub fn new(protocol: u8, local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            local_address: local.ip().into(),
            remote_address: remote.ip().into(),
            local_port: local.port(),
            remote_port: remote.port(),
            protocol: protocol.into(),
        }
    }

    pub fn protocol(&self) -> u8 {
        self.protocol as u8
    }

    pub fn local(&self) -> SocketAddr {
        SocketAddr::new(self.local_address.ip(), self.local_port)
    }

    pub fn remote(&self) -> SocketAddr {
        SocketAddr::new(self.remote_address.ip(), self.remote_port)
    }
}

impl Port {
    /// A name without an interface keeps its slot, and matches no packet.
    pub fn new(name: &str, interface: Option<&Interface>) -> Self {
        let mut port = Self::default();
        store_text(&mut port.name, name);
        if let Some(interface) = interface {
            port.ifindex = interface.index;
            port.mtu = interface.mtu;
            port.mac = interface.mac.unwrap_or_default();
            port.has_ethernet = interface.mac.is_some().into();
        }
        port
    }

    pub fn name(&self) -> String {
        stored_text(&self.name)
    }
}

impl Source {
    /// Its address, unless the link has lost it.
    pub fn usable(&self) -> Option<IpAddr> {
        (self.serves == Served::ALL_FLOWS).then(|| self.address.ip())
    }
}

impl Site {
    /// As `working_links()` in the datapath, for a connection to `host`.
    pub fn working_for_tcp(&self, host: Address) -> LinkSet {
        let (family, distrust) = (host.family() as usize, &self.distrust);
        let doubted = distrust.doubted.filter(|_| distrust.doubted_host == host);
        let failing = distrust.failing[family][Service::SERVICE_TCP.0 as usize] | doubted;
        let working = self.healthy[family] & !failing;
        if working.is_empty() {
            self.healthy[family]
        } else {
            working
        }
    }
}

impl Label {
    /// Takes as much of the name as fits.
    pub fn named(name: &str) -> Self {
        let mut label = Self {
            is_in_use: 1,
            ..Self::zeroed()
        };
        store_text(&mut label.name, name);
        label
    }

    pub fn name(&self) -> String {
        stored_text(&self.name)
    }
}

fn store_text(field: &mut [c_char], text: &str) {
    (field.iter_mut().zip(text.bytes())).for_each(|(stored, byte)| *stored = bytemuck::cast(byte));
}

fn stored_text(field: &[c_char]) -> String {
    let mut parts = bytemuck::cast_slice(field).split(|byte: &u8| *byte == 0);
    String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned()
}

impl Bond {
    pub fn reaches(&self, family: Family) -> bool {
        self.families >> family as u8 & 1 == 1
    }
}

impl Rulebook {
    /// Takes the first `MAX_RULES`.
    pub fn new(fields: u32, rules: impl IntoIterator<Item = Rule>) -> Self {
        let mut book = Self {
            fields,
            ..Self::zeroed()
        };
        (book.rules.iter_mut().zip(rules)).for_each(|(stored, rule)| *stored = rule);
        book
    }
}

impl Counters {
    /// Adds up the CPUs' counters.
    pub fn total(per_cpu: impl IntoIterator<Item = Self>) -> Self {
        let mut total = Self::default();
        for cpu in per_cpu {
            let sums: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut total));
            let counts: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&cpu));
            for (sum, count) in sums.iter_mut().zip(counts) {
                *sum = sum.wrapping_add(*count);
            }
        }
        total
    }
}
