//! Describes a site, and builds it.

mod firewall;
mod hub;
mod lan;
mod link;
mod uplink;
mod wiring;

use std::sync::Arc;
use std::time::Duration;

use crate::addresses::{SERVER_ADDRESSES, Subnet};
use crate::emulator::{Emulator, Tick};
use crate::{Family, Host, HttpServer, Lab};

pub use link::Link;

#[derive(Clone, Debug)]
pub struct Site {
    links: Vec<Link>,
    lan: lan::Lan,
    firewall: bool,
    hub: bool,
    seed: u64,
    tick: Tick,
}

impl Site {
    /// The links become `wan1`, `wan2` and so on. The first holds the best default route.
    pub fn with_links(links: impl IntoIterator<Item = Link>) -> Site {
        let lan = lan::Lan {
            clients: 1,
            bridged: false,
            xdp_ready: false,
        };
        Site {
            links: links.into_iter().collect(),
            lan,
            firewall: false,
            hub: false,
            seed: 0,
            tick: Tick::default(),
        }
    }

    /// Several clients reach the router's `lan` through a switch.
    pub fn clients(mut self, count: u8) -> Site {
        self.lan.clients = count;
        self
    }

    /// Makes the router's `lan` itself a bridge, with a port for each client.
    pub fn bridged_lan(mut self) -> Site {
        self.lan.bridged = true;
        self
    }

    /// Makes the router's `lan` behave as a real NIC does toward XDP.
    pub fn xdp_ready_lan(mut self) -> Site {
        self.lan.xdp_ready = true;
        self
    }

    /// Gives the router default drop, `ct state invalid drop`, masquerade and strict `rp_filter`.
    pub fn usual_firewall(mut self) -> Site {
        self.firewall = true;
        self
    }

    /// Adds a host for a bond's hub, beyond the server.
    pub fn with_hub(mut self) -> Site {
        self.hub = true;
        self
    }

    /// Seeds the emulator's loss and jitter.
    pub fn seed(mut self, seed: u64) -> Site {
        self.seed = seed;
        self
    }

    /// Lets the emulator deliver only at multiples of `step`, which costs far less at high rates.
    pub fn emulator_tick(mut self, step: Duration) -> Site {
        self.tick = Tick(step);
        self
    }

    pub fn build(self) -> Lab {
        let server = Host::new("server");
        for family in Family::BOTH {
            let add = |number| {
                format!(
                    "address add {} dev lo\n",
                    Subnet::SERVER.host(family, number)
                )
            };
            server.ip(&(1..=SERVER_ADDRESSES).map(add).collect::<String>());
        }
        let hub = self.hub.then(|| hub::build(&server));
        let http = Arc::new(HttpServer::start(&server));
        self.build_toward(server, hub, http, 1)
    }

    /// A second site, with the same LAN addresses, that shares the server and the hub of `first`.
    /// Its links' numbers follow those of `first`.
    pub fn build_beside(self, first: &Lab) -> Lab {
        let last = first.wans.last().map_or(0, |wan| wan.number);
        let (server, hub) = (first.server.clone(), first.hub.clone());
        self.build_toward(server, hub, Arc::clone(&first.http), last + 1)
    }

    fn build_toward(
        self,
        server: Host,
        hub: Option<Host>,
        http: Arc<HttpServer>,
        first_link: u8,
    ) -> Lab {
        let router = Host::new("router");
        router.set_forwarding(true);
        let (clients, switch) = self.lan.build(&router);

        let (mut wans, cables): (Vec<_>, Vec<_>) = (first_link..)
            .zip(&self.links)
            .map(|(number, link)| uplink::build(number, link, &router, &server))
            .unzip();
        let emulated: Vec<_> = cables.iter().map(Option::is_some).collect();
        let emulator =
            Emulator::start(cables.into_iter().flatten().collect(), self.seed, self.tick);
        for (cable, (wan, _)) in wans
            .iter_mut()
            .zip(emulated)
            .filter(|(_, emulated)| *emulated)
            .enumerate()
        {
            wan.control = Some(emulator.control(cable));
        }

        if self.firewall {
            firewall::install_usual(&router);
        }
        if hub.is_some() {
            wans.iter().for_each(hub::route_from);
        }
        Lab {
            clients,
            router,
            server,
            wans,
            http,
            emulator,
            hub,
            _switch: switch,
        }
    }
}
