//! Keeps an nftables table of our own, over netlink, so that no `nft` program is needed.

mod listing;
mod rule;
mod table;

pub use listing::drops_in;
pub(crate) use listing::nftables_part;
pub use netlink_packet_netfilter::nftables::InetHookNumber as Hook;
pub use rule::{ESTABLISHED, NEW, RELATED, Rule};
pub use table::{Chain, Repair, Table};
