//! Traffic that goes on in the background while a test does something else.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};

/// A thread that repeats one step until it is finished or dropped. If the step panics, so do those.
pub struct Repeating {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Progress {
    rounds: AtomicU64,
    must_stop: AtomicBool,
}

impl Repeating {
    /// `step` is given the number of its round, from 0.
    pub fn start(mut step: impl FnMut(u64) + Send + 'static) -> Repeating {
        let progress = Arc::new(Progress::default());
        let shared = Arc::clone(&progress);
        let thread = Some(thread::spawn(move || {
            while !shared.must_stop.load(Relaxed) {
                step(shared.rounds.load(Relaxed));
                shared.rounds.fetch_add(1, Relaxed);
            }
        }));
        Repeating { progress, thread }
    }

    /// How many rounds are complete.
    pub fn rounds(&self) -> u64 {
        self.progress.rounds.load(Relaxed)
    }

    /// Waits for the round under way, and returns how many there were.
    pub fn finish(&mut self) -> u64 {
        self.progress.must_stop.store(true, Relaxed);
        if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join)
            && !thread::panicking()
        {
            resume_unwind(panic);
        }
        self.rounds()
    }
}

impl Drop for Repeating {
    fn drop(&mut self) {
        self.finish();
    }
}
