//! The ways of choosing a link that are compared.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use synrace_testbed::Line;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Contender {
    Wan1,
    Wan2,
    Wan3,
    Random,
    RoundRobin,
    /// With the links' rates as their weights
    Weighted,
    EpsilonGreedy,
    Ucb,
    Thompson,
    /// The papers' algorithm: a race with no affinity, whose losers are reset at once
    PlainRace,
    Race,
    Adaptive,
}

impl Contender {
    pub const FIXED: [Contender; 3] = [Contender::Wan1, Contender::Wan2, Contender::Wan3];

    /// The agent's whole configuration file.
    pub fn config(self, links: &[Line]) -> String {
        match self {
            Contender::Wan1 | Contender::Wan2 | Contender::Wan3 => {
                format!("[[rule]]\nvia = [\"{self}\"]\nfallback = \"drop\"\n")
            }
            Contender::PlainRace => "affinity = \"flow\"\ncancel = \"immediate\"\n".into(),
            Contender::Weighted => {
                let section = |(number, line): (u8, &Line)| {
                    let weight = (line.goodput() / 1e6).round();
                    format!("[[wan]]\ninterface = \"wan{number}\"\nweight = {weight}\n")
                };
                let sections: String = (1..).zip(links).map(section).collect();
                format!("algorithm = \"weighted\"\n{sections}")
            }
            _ => format!("algorithm = \"{self}\"\n"),
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
