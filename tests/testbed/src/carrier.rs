//! The ways to carry a site's traffic that a bond is compared with, and the bond's own.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Carrier {
    /// Plain TCP on the first link, through masquerade
    Wan1,
    /// Plain TCP on the second link
    Wan2,
    /// A connection of the kernel's MPTCP for each flow, opened on the first link
    MptcpWan1,
    /// The same, opened on the second link
    MptcpWan2,
    /// IP packets inside one MPTCP connection
    MptcpTunnel,
    /// wireguard-go on the first link
    WireguardGo,
    /// No bond: each connection races, without affinity
    PlainRace,
    /// The tunnel, with the scheduler of this name
    RoundRobin,
    Lowrtt,
    Otias,
    Afmt,
    HtmtPlain,
    Htmt,
    Stripe,
    /// The proxy, with video replicated and given priority
    Boost,
    /// The proxy, with no rule for video
    BoostUnmarked,
}

impl Carrier {
    pub const TUNNELS: [Carrier; 6] = [
        Carrier::RoundRobin,
        Carrier::Lowrtt,
        Carrier::Otias,
        Carrier::Afmt,
        Carrier::HtmtPlain,
        Carrier::Htmt,
    ];

    pub fn is_mptcp(self) -> bool {
        matches!(self, Carrier::MptcpWan1 | Carrier::MptcpWan2)
    }

    pub fn has_hub(self) -> bool {
        Carrier::TUNNELS.contains(&self)
            || self == Carrier::Stripe
            || self.is_proxy()
            || matches!(self, Carrier::MptcpTunnel | Carrier::WireguardGo)
    }

    pub fn is_proxy(self) -> bool {
        matches!(self, Carrier::Boost | Carrier::BoostUnmarked)
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
