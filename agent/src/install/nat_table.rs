//! An nftables chain that translates our traffic to itself. A connection is translated only once,
//! so this keeps a `masquerade` rule from hiding the LAN's address and tying the flow to one link:
//!
//! ```text
//! table inet synrace {
//!     chain postrouting {
//!         type nat hook postrouting priority 90
//!         rt ip nexthop <made-up hop> snat ip to ip saddr
//!         rt ip6 nexthop <made-up hop> snat ip6 to ip6 saddr
//!     }
//! }
//! ```
//!
//! With a bond, a second chain lets in from the hub only replies and the callers of forwards, since a firewall
//! that names the links knows nothing of the bond's device.

use synrace_bond::Forward;
use synrace_common::Family;
use synrace_core::names::{BOND_DEVICES, made_up_hop};
use synrace_linux::nftables::{Chain, Hook, Rule};

pub const NAME: &str = "synrace";
pub const NAT_CHAIN: &str = "postrouting";
/// Just ahead of `srcnat`, which is 100.
pub const PRIORITY: i32 = 90;

pub fn chains(forwards: Option<&[Forward]>) -> Vec<Chain> {
    let keep_source =
        |family| (Rule::default().next_hop(made_up_hop(family))).snat_to_own_source(family);
    let mut chains = vec![Chain {
        name: NAT_CHAIN,
        kind: "nat",
        hook: Hook::PostRouting,
        priority: PRIORITY,
        rules: Family::ALL.map(keep_source).into(),
    }];
    let from_hub = || Rule::default().entering_by(BOND_DEVICES[0]);
    let admit = |&Forward { protocol, to, .. }: &Forward| {
        (from_hub()
            .destination(to.ip().into())
            .protocol(protocol as u8))
        .to_ports(&(to.port()..=to.port()))
        .accept()
    };
    chains.extend(forwards.map(|forwards| {
        Chain {
            name: "from_hub",
            kind: "filter",
            hook: Hook::PreRouting,
            priority: libc::NF_IP_PRI_FILTER,
            rules: forwards
                .iter()
                .map(admit)
                .chain(Rule::only_replies(from_hub))
                .collect(),
        }
    }));
    chains
}
