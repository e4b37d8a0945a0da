//! Polling, so that a test is as quick as the machine allows and still passes on a slow one.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long the lab waits for something that should happen. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// An emulated machine asks for more.
pub(crate) fn patience() -> Duration {
    let seconds = std::env::var("SYNRACE_PATIENCE_SECONDS").ok();
    (seconds.and_then(|text| text.parse().ok())).map_or(PATIENCE, |seconds| {
        PATIENCE.max(Duration::from_secs(seconds))
    })
}

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Polls until `probe` yields a value; panics after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = started.elapsed();
        assert!(waited < patience(), "timed out waiting for: {what}");
        // Probes often start a process, so a long wait backs off.
        sleep((waited / 4).clamp(ms(2), patience() / 200));
    }
}

/// Polls until `condition` holds; panics after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
