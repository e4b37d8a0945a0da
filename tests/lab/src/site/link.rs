//! Describes one Internet link.

use std::time::Duration;

use crate::emulator::{Conditions, Framing};
use crate::{Family, Proxy};

#[derive(Clone, Debug)]
pub struct Link {
    /// `None` is a plain veth pair.
    pub(super) framing: Option<Framing>,
    pub(super) conditions: Conditions,
    pub(super) mtu: u32,
    pub(super) families: Vec<Family>,
    pub(super) prefixes: Vec<String>,
    pub(super) nat_modem: bool,
    pub(super) proxy: Option<Proxy>,
    pub(super) neighbour: bool,
    pub(super) xdp_ready: bool,
}

impl Link {
    /// A veth pair with its default offloads and no delay.
    pub fn veth() -> Link {
        Link {
            framing: None,
            conditions: Conditions::default(),
            mtu: 1500,
            families: Family::BOTH.to_vec(),
            prefixes: Vec::new(),
            nat_modem: false,
            proxy: None,
            neighbour: false,
            xdp_ready: false,
        }
    }

    /// A veth pair that behaves as a real NIC does toward XDP.
    pub fn xdp_ready_veth() -> Link {
        Link {
            xdp_ready: true,
            ..Link::veth()
        }
    }

    /// An emulated Ethernet link with this round-trip time.
    pub fn tap(rtt: Duration) -> Link {
        let conditions = Conditions {
            delay: rtt / 2,
            ..Conditions::default()
        };
        Link {
            framing: Some(Framing::Ethernet),
            conditions,
            ..Link::veth()
        }
    }

    /// An emulated link with no Ethernet header and no gateway address.
    pub fn tun(rtt: Duration) -> Link {
        Link {
            framing: Some(Framing::BareIp),
            ..Link::tap(rtt)
        }
    }

    /// Edits the starting conditions of both directions.
    pub fn conditions(mut self, edit: impl FnOnce(&mut Conditions)) -> Link {
        assert!(self.framing.is_some(), "a veth link is not emulated");
        edit(&mut self.conditions);
        self
    }

    pub fn mtu(mut self, mtu: u32) -> Link {
        self.mtu = mtu;
        self
    }

    pub fn only(mut self, family: Family) -> Link {
        self.families = vec![family];
        self
    }

    /// A further prefix that the ISP routes to the site and accepts as a source.
    pub fn owning(mut self, prefix: &str) -> Link {
        self.prefixes.push(prefix.to_owned());
        self
    }

    /// Makes the ISP complete TCP handshakes itself.
    pub fn proxied(mut self, proxy: Proxy) -> Link {
        self.proxy = Some(proxy);
        self
    }

    /// Adds another customer, whose traffic shares the link's queues but never meets the router.
    pub fn with_neighbour(mut self) -> Link {
        assert!(self.framing.is_some(), "a veth link is not emulated");
        self.neighbour = true;
        self
    }

    /// Puts a stateful NAT modem between the router and the link. The router reaches it by veth.
    pub fn behind_nat_modem(mut self) -> Link {
        self.nat_modem = true;
        self
    }
}
