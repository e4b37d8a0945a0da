//! The link emulator: it carries frames between pairs of TAP or TUN devices.
//!
//! One thread serves all of a lab's links, earliest frame first. A busy machine can therefore
//! make every link late, but cannot let a slow link overtake a fast one.

mod device;
mod pipe;
mod pipe_table;
mod timing;
mod trace;

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub use device::{Device, Framing};
pub use pipe::{Conditions, Pipe};
pub use pipe_table::Direction;
use pipe_table::{Frame, PipeTable};
pub use timing::{Lateness, Tick};
pub use trace::Trace;

/// Frames moved in one go, so that neither reading nor delivering starves the other.
const BATCH: usize = 64;

/// A link to emulate.
pub struct Cable {
    /// Pairs of a downstream and an upstream device. All pairs share the link's queues.
    pub ends: Vec<[Device; 2]>,
    pub conditions: Conditions,
}

/// Runs until dropped.
pub struct Emulator {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// Changes one cable of a running emulator.
#[derive(Clone)]
pub struct Control {
    shared: Arc<Shared>,
    cable: usize,
}

struct Shared {
    epoch: Instant,
    tick: Tick,
    state: Mutex<State>,
    changed: EventFd,
}

struct State {
    pipes: PipeTable,
    lateness: Lateness,
    stopping: bool,
}

/// What enters at port `n` leaves at port `n ^ 1`.
struct Port {
    device: Device,
    cable: usize,
    direction: Direction,
}

impl Emulator {
    pub fn start(cables: Vec<Cable>, seed: u64, tick: Tick) -> Emulator {
        let pipes = PipeTable::new(cables.iter().map(|cable| cable.conditions), seed);
        let mut ports = Vec::new();
        for (cable, Cable { ends, .. }) in cables.into_iter().enumerate() {
            let directions = [Direction::Up, Direction::Down].into_iter().cycle();
            let devices = ends.into_iter().flatten().zip(directions);
            ports.extend(devices.map(|(device, direction)| Port {
                device,
                cable,
                direction,
            }));
        }
        let shared = Arc::new(Shared {
            epoch: Instant::now(),
            tick,
            state: Mutex::new(State {
                pipes,
                lateness: Lateness::default(),
                stopping: false,
            }),
            changed: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .expect("create an eventfd"),
        });
        let thread = thread::spawn({
            let shared = Arc::clone(&shared);
            move || shared.carry(&ports)
        });
        Emulator {
            shared,
            thread: Some(thread),
        }
    }

    /// Covers the time since the last call.
    pub fn take_lateness(&self) -> Lateness {
        std::mem::take(&mut self.shared.lock().lateness)
    }

    /// `cable` is a position in the list given to [`Emulator::start`].
    pub fn control(&self, cable: usize) -> Control {
        Control {
            shared: Arc::clone(&self.shared),
            cable,
        }
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.shared.update(|state| state.stopping = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Control {
    /// With a `remote`, only the traffic to or from that address is affected.
    pub fn change(
        &self,
        direction: Direction,
        remote: Option<IpAddr>,
        edit: impl FnOnce(&mut Conditions),
    ) {
        self.shared.update(|state| {
            let pipe = state.pipes.pipe(self.cable, direction, remote);
            pipe.change(self.shared.now(), edit);
        });
    }

    pub fn follow(&self, direction: Direction, trace: Trace, skipped: Duration) {
        self.shared.update(|state| {
            let pipe = state.pipes.pipe(self.cable, direction, None);
            pipe.follow(self.shared.now(), trace, skipped);
        });
    }
}

impl Shared {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A failed test must still be able to stop the thread.
        self.state
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn update(&self, edit: impl FnOnce(&mut State)) {
        edit(&mut self.lock());
        self.changed.write(1).expect("wake the emulator");
    }

    fn carry(&self, ports: &[Port]) {
        // SAFETY: takes no pointers. It favours this thread alone; a refusal only costs precision.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
        let mut watched: Vec<_> = ports
            .iter()
            .map(|port| port.device.as_fd())
            .chain([self.changed.as_fd()])
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let mut buffer = vec![0; 1 << 16];
        loop {
            let mut state = self.lock();
            if state.stopping {
                return;
            }
            for entry in (0..ports.len()).filter(|&port| watched[port].any() != Some(false)) {
                self.collect(&mut state.pipes, ports, entry, &mut buffer);
            }
            let next_event = self.deliver(&mut state, ports);
            drop(state);

            let timeout = next_event.map(|at| at.saturating_sub(self.now()).into());
            let _ = ppoll(&mut watched, timeout, None);
            if watched[ports.len()].any() == Some(true) {
                let _ = self.changed.read();
            }
            // A deleted interface would otherwise wake the thread without pause.
            for (slot, _) in watched.iter_mut().zip(ports) {
                if slot
                    .revents()
                    .is_some_and(|events| events.contains(PollFlags::POLLERR))
                {
                    *slot = PollFd::new(self.changed.as_fd(), PollFlags::empty());
                }
            }
        }
    }

    fn collect(&self, pipes: &mut PipeTable, ports: &[Port], entry: usize, buffer: &mut [u8]) {
        let (
            Port {
                device,
                cable,
                direction,
            },
            exit,
        ) = (&ports[entry], entry ^ 1);
        for _ in 0..BATCH {
            let Some(bytes) = device.receive(buffer) else {
                return;
            };
            let pipe = pipes.route(*cable, *direction, |remote| device.involves(bytes, remote));
            // The gateway is a modem in the same room; the delay lies beyond it.
            if device.resolves_neighbours(bytes) && !pipe.conditions().cut {
                ports[exit].device.send(bytes);
            } else {
                let bytes = bytes.to_vec();
                pipe.offer(self.now(), Frame { bytes, exit });
            }
        }
    }

    /// Sends what is due, and returns when there is next something to do.
    fn deliver(&self, state: &mut State, ports: &[Port]) -> Option<Duration> {
        let now = self.now();
        let horizon = self.tick.horizon(now);
        for _ in 0..BATCH {
            let (at, pipe) = state.pipes.earliest(horizon)?;
            let wake = self.tick.wake_for(at);
            let Some(frame) = pipe.take_due(horizon) else {
                return Some(wake);
            };
            state.lateness.record(self.now().saturating_sub(wake));
            ports[frame.exit].device.send(&frame.bytes);
        }
        Some(now)
    }
}
