//! Decides which flow sends next, and on which subtunnel.
//!
//! A new scheduler needs a variant of [`Scheduler`] and an arm in [`Scheduler::build`]. If it only
//! chooses a path for each packet, it is a `PathSelector`. If it also orders flows, a [`Schedule`].

mod balancer;
mod boost;
mod context;
mod fair_queue;
mod selectors;
pub mod stripe;

use std::time::Instant;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

use balancer::Balancer;
use boost::Boost;
pub use context::{Context, FlowId, FlowMap, Path, Schedule};
use fair_queue::FairQueue;
use selectors::{Afmt, Htmt, LowRtt, Otias, PathSelector, RoundRobin};

/// A variant's position is its code in the protocol, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    /// HTMT, with each busy flow kept on the subtunnel that gives it the highest rate.
    Htmt,
    /// HTMT's published rule alone.
    HtmtPlain,
    Lowrtt,
    Otias,
    Afmt,
    RoundRobin,
    Boost,
    /// `Htmt`, except that a flow which is too much for its subtunnel is spread over all.
    Stripe,
}

impl Scheduler {
    pub(crate) fn build(self, now: Instant, hasher: FixedState) -> Box<dyn Schedule> {
        let selector: Box<dyn PathSelector> = match self {
            Self::Htmt | Self::HtmtPlain | Self::Stripe => Box::new(Htmt),
            Self::Lowrtt => Box::new(LowRtt),
            Self::Otias => Box::new(Otias),
            Self::Afmt => Box::new(Afmt),
            Self::RoundRobin => Box::new(RoundRobin::default()),
            Self::Boost => return Box::new(Boost::new(now, hasher)),
        };
        let balancer = matches!(self, Self::Htmt | Self::Stripe).then(Balancer::default);
        Box::new(FairQueue::new(now, selector, balancer, hasher))
    }
}
