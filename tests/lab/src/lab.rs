//! A running site.

use std::net::IpAddr;
use std::sync::Arc;

use crate::emulator::Emulator;
use crate::retry::fail_in_drop;
use crate::{Family, Host, HttpServer, Wan, addresses};

/// Stands for a link's number where traffic came by the hub.
pub const BY_HUB: u8 = u8::MAX;

/// Made by [`Site::build`](crate::Site::build). Dropping it fails the test if any ISP saw a
/// packet with a source that is not its link's.
pub struct Lab {
    /// Each has the interface `eth0`.
    pub clients: Vec<Host>,
    /// Has the interfaces `lan`, `wan1`, `wan2` and so on.
    pub router: Host,
    /// Has the interfaces `isp1`, `isp2` and so on.
    pub server: Host,
    pub wans: Vec<Wan>,
    pub http: Arc<HttpServer>,
    pub emulator: Emulator,
    pub(crate) hub: Option<Host>,
    pub(crate) _switch: Option<Host>,
}

impl Lab {
    /// For the first client and the server. A host resets a segment that is repeated after the
    /// close, so a test that counts resets needs this too.
    pub fn retransmit_only_what_is_lost(&self) {
        for host in [self.client(), &self.server] {
            host.retransmit_only_what_is_lost();
        }
    }

    /// The first client.
    pub fn client(&self) -> &Host {
        &self.clients[0]
    }

    /// `wan(1)` is `wan1`.
    pub fn wan(&self, number: u8) -> &Wan {
        &self.wans[usize::from(number - self.wans[0].number)]
    }

    /// Has the interface `eth0`, which the server's `hub` faces.
    #[track_caller]
    pub fn hub(&self) -> &Host {
        self.hub.as_ref().expect("the site was built `with_hub`")
    }

    /// The number of the link that carried a packet which reached the server from `source`,
    /// or [`BY_HUB`].
    #[track_caller]
    pub fn wan_of(&self, source: IpAddr) -> u8 {
        let source = source.to_canonical();
        if source == addresses::hub(Family::of(source)) {
            return BY_HUB;
        }
        match self
            .wans
            .iter()
            .find(|wan| wan.sources(Family::of(source)).contains(&source))
        {
            Some(wan) => wan.number,
            None => panic!("{source} is no link's address"),
        }
    }

    /// Handshakes that the server has answered and that nobody has completed or reset.
    pub fn half_open_at_server(&self) -> usize {
        self.server
            .run("ss --tcp --numeric --no-header state syn-recv")
            .lines()
            .count()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let report = |wan: &Wan| {
            let (packets, sources) = wan.take_foreign_packets();
            (packets > 0).then(|| {
                format!(
                    "{packets} packets left {} with a foreign source:\n{sources}",
                    wan.interface
                )
            })
        };
        let leaks: String = self.wans.iter().filter_map(report).collect();
        if !leaks.is_empty() {
            fail_in_drop(&leaks);
        }
    }
}
