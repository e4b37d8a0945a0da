//! Which routers may connect to a hub, and which destinations they may reach through it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use super::nat::is_in_nat_pool;
use crate::keys::PublicKey;
use crate::settings::Families;

/// The metadata services of AWS, Alibaba and Azure. Those of other clouds are link-local.
const METADATA: [IpAddr; 3] = [
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
];

/// What may change while a hub runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HubPolicy {
    pub peers: Vec<PeerPolicy>,
    /// The families in which the egress interface has a route.
    pub families: Families,
    /// Every address of the machine. Peers may reach none of them.
    pub own_addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerPolicy {
    pub key: PublicKey,
    /// Those that it may have forwarded.
    pub ports: Vec<RangeInclusive<u16>>,
    pub max_flows: usize,
    /// In each direction.
    pub bytes_per_second: Option<u64>,
}

impl HubPolicy {
    pub(crate) fn has_peer(&self, key: &PublicKey) -> bool {
        self.peers.iter().any(|peer| peer.key == *key)
    }

    /// A peer may not reach the hub itself, its link-local neighbours, or another peer.
    pub(crate) fn allows(&self, destination: IpAddr) -> bool {
        let is_ordinary = match destination {
            IpAddr::V4(v4) => {
                // 0/8 is "this network", and from 224/4 on addresses are multicast or reserved.
                (1..224).contains(&v4.octets()[0]) && !v4.is_loopback() && !v4.is_link_local()
            }
            // A socket would treat an IPv4-mapped address as IPv4, and so bypass the check above.
            IpAddr::V6(v6) => {
                v6.to_ipv4().is_none() && !v6.is_multicast() && !v6.is_unicast_link_local()
            }
        };
        is_ordinary
            && !METADATA.contains(&destination)
            && !is_in_nat_pool(destination)
            && !self.own_addresses.contains(&destination)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_other_machines_beyond_the_hub_may_be_reached() {
        let policy = HubPolicy {
            own_addresses: vec!["192.0.2.1".parse().unwrap()],
            ..HubPolicy::default()
        };
        let allows = |address: &str| policy.allows(address.parse().unwrap());
        let forbidden = "0.0.0.0 127.0.0.53 169.254.1.1 192.0.2.1 224.0.0.1 240.1.2.3 \
            255.255.255.255 :: ::1 ::ffff:127.0.0.1 fe80::1 ff02::1 fd73:796e:7261:6366::5 \
            fd00:ec2::254 100.100.100.200 168.63.129.16";
        for address in forbidden.split_whitespace() {
            assert!(!allows(address), "{address}");
        }
        assert!(["192.0.2.2", "10.0.0.1", "2001:db8::1"].map(allows) == [true; 3]);
    }
}
