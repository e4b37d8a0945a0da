//! The fast path leaves alone the flows of which the firewall must see every packet.

mod judging;
mod traffic;
