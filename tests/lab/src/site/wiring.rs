//! Steps that every wire needs.

use crate::addresses::Subnet;
use crate::{Family, Host, wait_until};

/// One end of a wire.
#[derive(Clone, Copy)]
pub struct Port<'a> {
    pub host: &'a Host,
    pub interface: &'a str,
}

impl Port<'_> {
    pub fn add_veth_to(self, peer: Port) {
        self.host
            .add_veth(self.interface, peer.host, peer.interface);
    }

    pub fn bring_up(self, mtu: u32, subnet: Subnet, host_number: u8, families: &[Family]) {
        let interface = self.interface;
        let mut batch = format!("link set {interface} mtu {mtu} up\n");
        for &family in families {
            let no_dad = if family == Family::V6 { "nodad" } else { "" };
            batch += &format!(
                "address add {} dev {interface} {no_dad}\n",
                subnet.cidr(family, host_number)
            );
        }
        self.host.ip(&batch);
    }

    /// Prepares this end of a veth pair for XDP on the other end, which can neither finish a
    /// checksum nor redirect to a peer without NAPI. GRO is what turns NAPI on.
    pub fn serve_xdp_peer(self) {
        self.host
            .run(&format!("ethtool -K {} tx off gro on", self.interface));
    }

    /// The kernel notices a carrier in the background; a packet sent earlier would be lost.
    /// The link-local address is the last thing that it sets up.
    pub fn wait_until_usable(self) {
        wait_until("a link-local address", || {
            let listing = self
                .host
                .run(&format!("ip address show dev {}", self.interface));
            listing.contains("scope link") && !listing.contains("tentative")
        });
    }
}
