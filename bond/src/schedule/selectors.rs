//! The published rules that choose a subtunnel for one packet.

use std::time::Duration;

use super::context::Path;

/// The send buffer of the two rules that queue behind a full window, in slots.
const SEND_BUFFER: u64 = 64;

/// A flow's last packet.
#[derive(Clone, Copy, Debug)]
pub struct LastPacket {
    pub path_id: usize,
    /// The SRTT of the path that it took.
    pub srtt: Duration,
    pub age: Duration,
}

pub trait PathSelector {
    fn has_room(&self, path: &Path) -> bool {
        path.free_slots() > 0
    }

    /// Whether a flow's next packet may take `path` now.
    fn allows(&self, _path: &Path, _last: LastPacket) -> bool {
        true
    }

    /// The path with the lowest cost wins. The lowest SRTT breaks a tie.
    fn cost(&self, path: &Path) -> f64;

    fn on_sent(&mut self, _chosen: &Path) {}
}

fn keeps_order(path: &Path, last: LastPacket) -> bool {
    path.id == last.path_id || path.srtt + last.age > last.srtt
}

fn has_buffer(path: &Path) -> bool {
    path.free_slots() > 0 || path.queued < SEND_BUFFER * path.slot
}

pub struct Htmt;

impl PathSelector for Htmt {
    fn allows(&self, path: &Path, last: LastPacket) -> bool {
        keeps_order(path, last)
    }

    fn cost(&self, path: &Path) -> f64 {
        -path.htmt_weight()
    }
}

pub struct LowRtt;

impl PathSelector for LowRtt {
    fn cost(&self, path: &Path) -> f64 {
        path.srtt.as_secs_f64()
    }
}

/// The earliest delivery, counting the round trips that a packet would wait for the window.
pub struct Otias;

impl PathSelector for Otias {
    fn has_room(&self, path: &Path) -> bool {
        has_buffer(path)
    }

    fn cost(&self, path: &Path) -> f64 {
        let waits = (path.in_flight + path.queued + path.slot - 1) / path.window;
        (waits as f64 + 0.5) * path.srtt.as_secs_f64()
    }
}

/// Keeps order as HTMT does, but weighs how full a window is, and queues behind a full one.
pub struct Afmt;

impl PathSelector for Afmt {
    fn has_room(&self, path: &Path) -> bool {
        has_buffer(path)
    }

    fn allows(&self, path: &Path, last: LastPacket) -> bool {
        keeps_order(path, last)
    }

    fn cost(&self, path: &Path) -> f64 {
        let fill = (path.in_flight + path.queued + path.slot) as f64 / path.window as f64;
        fill * path.srtt.as_secs_f64()
    }
}

#[derive(Default)]
pub struct RoundRobin {
    next_id: usize,
}

impl PathSelector for RoundRobin {
    fn cost(&self, path: &Path) -> f64 {
        f64::from((path.id as u32).wrapping_sub(self.next_id as u32))
    }

    fn on_sent(&mut self, chosen: &Path) {
        self.next_id = chosen.id + 1;
    }
}
