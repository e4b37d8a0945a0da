//! How long a new flow would take on a link. `ebpf/bpf/race/forecast.h` does the same sums, so that an
//! answer which cannot be beaten need not wait for the agent.
//!
//! A flow takes some round trips, and on top the time that its bytes need. The race measures one
//! round trip. So a link's handicap is the second part divided by the number of round trips, and the
//! least handshake time plus handicap is then the least time in all.

use std::iter::zip;
use std::time::Duration;

use synrace_common::{Forecast, MAX_LINKS, PLAN_PARTS, Plan};

use super::load::{DOWN, UP};

const PICOSECONDS: f64 = 1e12;
const PARTS: f64 = PLAN_PARTS as f64;

/// The datapath keeps a plan until one of its figures has moved by this share.
const RETELL_BEYOND: f64 = 0.04;

pub type Handicaps = [Duration; MAX_LINKS];

/// Seconds, on top of the round trips.
#[derive(Clone, Copy, Default)]
pub struct Delay {
    /// For the flow's own bytes, by what was measured earlier.
    pub own: f64,
    /// For those of the flows that it would share the link with.
    pub competing: f64,
}

pub fn picoseconds(seconds: f64) -> u32 {
    (seconds * PICOSECONDS) as u32
}

pub fn parts(count: f64) -> u32 {
    (count * PARTS).round() as u32
}

pub fn rounds(plan: &Plan) -> f64 {
    (f64::from(plan.rounds) / PARTS).max(1.0)
}

pub fn delay(forecast: &Forecast, plan: &Plan, slot: usize) -> Delay {
    let mut delay = Delay::default();
    for direction in [DOWN, UP] {
        let (lane, size) = (
            forecast.lanes[direction][slot],
            f64::from(plan.bytes[direction]),
        );
        // Flows share a link evenly, so none of the others gets more bytes meanwhile than this one.
        let competing = (size * f64::from(lane.flows) / PARTS).min(lane.bytes.into());
        delay.own += size * f64::from(plan.costs[direction][slot].max(lane.cost)) / PICOSECONDS;
        delay.competing += competing * f64::from(lane.byte_time) / PICOSECONDS;
    }
    delay
}

pub fn handicaps(forecast: &Forecast, plan: &Plan) -> Handicaps {
    std::array::from_fn(|slot| {
        let Delay { own, competing } = delay(forecast, plan, slot);
        Duration::from_secs_f64((own + competing) / rounds(plan))
    })
}

pub fn are_alike(told: &Plan, new: &Plan) -> bool {
    let figures = |plan: &Plan| {
        let arrays = plan.costs.into_iter().chain([plan.least_rtt_us]).flatten();
        arrays.chain(plan.bytes).chain([plan.rounds.into()])
    };
    let is_near =
        |(old, new): (u32, u32)| f64::from(old.abs_diff(new)) <= f64::from(old) * RETELL_BEYOND;
    (told.trial, told.is_bulk) == (new.trial, new.is_bulk)
        && zip(figures(told), figures(new)).all(is_near)
}
