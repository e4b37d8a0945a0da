//! How a flow's link is chosen.

use serde::{Deserialize, Serialize};
use synrace_common as datapath;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[repr(u8)]
pub enum Algorithm {
    Race = datapath::Algorithm::RACE.0,
    Adaptive = datapath::Algorithm::ADAPTIVE.0,
    Failover = datapath::Algorithm::FAILOVER.0,
    Random = datapath::Algorithm::RANDOM.0,
    RoundRobin = datapath::Algorithm::ROUND_ROBIN.0,
    Weighted = datapath::Algorithm::WEIGHTED.0,
    EpsilonGreedy = datapath::Algorithm::EPSILON_GREEDY.0,
    Ucb = datapath::Algorithm::UCB.0,
    Thompson = datapath::Algorithm::THOMPSON.0,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[repr(u8)]
pub enum Affinity {
    Flow = datapath::Affinity::BY_FLOW.0,
    Soft = datapath::Affinity::SOFT.0,
    Pair = datapath::Affinity::BY_PAIR.0,
    Client = datapath::Affinity::BY_CLIENT.0,
}

impl Algorithm {
    /// Whether it needs reports of the flows' progress.
    pub fn learns(self) -> bool {
        matches!(
            self,
            Self::Adaptive | Self::EpsilonGreedy | Self::Ucb | Self::Thompson
        )
    }
}

impl From<Algorithm> for datapath::Algorithm {
    fn from(algorithm: Algorithm) -> Self {
        Self(algorithm as u8)
    }
}

impl From<Affinity> for datapath::Affinity {
    fn from(affinity: Affinity) -> Self {
        Self(affinity as u8)
    }
}
