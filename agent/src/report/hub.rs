//! A hub's state, as `status` and /metrics show it. The field names are public.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use synrace_bond::{BondReport, Families, PublicKey};

use super::bond::BondText;
use super::text::{drops_line, printable};

#[derive(Debug, Serialize, Deserialize)]
pub struct HubStatus {
    pub version: String,
    pub listen: SocketAddr,
    pub public_key: PublicKey,
    pub egress: String,
    /// Those in which the egress leads somewhere.
    pub families: Families,
    pub peers: Vec<PeerStatus>,
    pub pending_handshakes: u64,
    /// Packets that belong to no peer or that the hub's nftables table stopped, by reason.
    pub drops: BTreeMap<String, u64>,
    /// What other firewalls would do to the peers' traffic.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    pub name: Option<String>,
    #[serde(flatten)]
    pub bond: BondReport,
}

impl fmt::Display for HubStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (version, listen, egress) = (&self.version, self.listen, printable(&self.egress));
        let exit = match (self.families.ipv4, self.families.ipv6) {
            (true, true) => "IPv4 and IPv6 leave",
            (true, false) => "only IPv4 leaves",
            (false, true) => "only IPv6 leaves",
            (false, false) => "no default route leads out",
        };
        writeln!(f, "synrace {version}: hub on {listen}; {exit} by {egress}")?;
        writeln!(f, "Public key: {}", self.public_key)?;
        let up = self.peers.iter().filter(|peer| peer.bond.up).count();
        let (all, pending) = (self.peers.len(), self.pending_handshakes);
        writeln!(f, "Peers: {up} of {all} up; handshakes pending: {pending}")?;
        for PeerStatus { name, bond } in &self.peers {
            let name = printable(name.as_deref().unwrap_or("Peer"));
            write!(f, "\n{name} {}", BondText(bond))?;
        }
        let warnings = (self.warnings.iter()).map(|text| format!("Warning: {}", printable(text)));
        (drops_line(&self.drops).into_iter().chain(warnings))
            .try_for_each(|line| writeln!(f, "\n{line}"))
    }
}
