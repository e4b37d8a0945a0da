//! A made-up network, for the other crates' unit tests.

use crate::ip::Family;
use crate::network::{Address, DefaultRoute, Interface, MAIN_TABLE, Network};

/// `wan1` to `wan<count>`, each on 198.18.<n>.0/24, with the last one as the kernel's favourite.
pub fn network(count: u32) -> Network {
    let mut network = Network::default();
    for index in 1..=count {
        network.interfaces.push(Interface {
            name: format!("wan{index}"),
            index,
            mtu: 1500,
            mac: Some([2; 6]),
            is_up: true,
            has_carrier: true,
            ..Interface::default()
        });
        network
            .addresses
            .push(address(index, &format!("198.18.{index}.2/24")));
        network.default_routes.push(DefaultRoute {
            family: Family::V4,
            table: MAIN_TABLE,
            ifindex: index,
            metric: 100 - index,
            gateway: Some([198, 18, index as u8, 1].into()),
            encapsulation: None,
            preferred_source: None,
            only_from: None,
            mtu: None,
        });
    }
    network
}

pub fn address(ifindex: u32, net: &str) -> Address {
    Address {
        ifindex,
        net: net.parse().unwrap(),
        is_deprecated: false,
        is_secondary: false,
        lease_age: None,
    }
}
