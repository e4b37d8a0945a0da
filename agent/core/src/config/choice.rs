//! How a flow's link is chosen.

use serde::{Deserialize, Serialize};
use synrace_common as datapath;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    Race,
    Adaptive,
    Failover,
    Random,
    RoundRobin,
    Weighted,
    EpsilonGreedy,
    Ucb,
    Thompson,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Affinity {
    Flow,
    Soft,
    Pair,
    Client,
}

impl Algorithm {
    /// It needs to hear how flows get on.
    pub fn learns(self) -> bool {
        matches!(
            self,
            Self::Adaptive | Self::EpsilonGreedy | Self::Ucb | Self::Thompson
        )
    }
}

impl From<Algorithm> for datapath::Algorithm {
    fn from(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Race => Self::RACE,
            Algorithm::Adaptive => Self::ADAPTIVE,
            Algorithm::Failover => Self::FAILOVER,
            Algorithm::Random => Self::RANDOM,
            Algorithm::RoundRobin => Self::ROUND_ROBIN,
            Algorithm::Weighted => Self::WEIGHTED,
            Algorithm::EpsilonGreedy => Self::EPSILON_GREEDY,
            Algorithm::Ucb => Self::UCB,
            Algorithm::Thompson => Self::THOMPSON,
        }
    }
}

impl From<Affinity> for datapath::Affinity {
    fn from(affinity: Affinity) -> Self {
        match affinity {
            Affinity::Flow => Self::BY_FLOW,
            Affinity::Soft => Self::SOFT,
            Affinity::Pair => Self::BY_PAIR,
            Affinity::Client => Self::BY_CLIENT,
        }
    }
}
