//! Tells the datapath that the agent is there. Without that it holds no SYN-ACK, resets losers itself,
//! and sends no new flow into the bond.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use synrace_common::MAX_LINKS;
use synrace_linux::clock;

use crate::datapath::maps::Cell;

/// The datapath takes the agent for gone after missing three beats.
const INTERVAL: Duration = Duration::from_millis(250);

pub struct Heartbeat {
    map: Cell<synrace_common::Heartbeat>,
    pub due: Instant,
    /// Each beat stores these, so that they outlive the agent.
    pub resets_sent: [u64; MAX_LINKS],
}

impl Heartbeat {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let map = Cell::<synrace_common::Heartbeat>::open(pin_dir, "pulse")?;
        Ok(Self {
            due: Instant::now(),
            resets_sent: map.get()?.resets_sent,
            map,
        })
    }

    pub fn beat_if_due(&mut self, now: Instant) -> Result<()> {
        if now < self.due {
            return Ok(());
        }
        self.due = now + INTERVAL;
        self.store(clock::since_boot().as_nanos() as u64)
    }

    pub fn stop(&mut self) -> Result<()> {
        self.store(0)
    }

    fn store(&mut self, heartbeat_ns: u64) -> Result<()> {
        self.map.set(synrace_common::Heartbeat {
            heartbeat_ns,
            resets_sent: self.resets_sent,
        })
    }
}
