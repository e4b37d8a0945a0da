//! Capacity traces of cellular links, recorded or generated.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use synrace_lab::Lab;
use synrace_lab::emulator::{Direction, Trace};

pub struct Recording {
    down: Trace,
    up: Option<Trace>,
}

impl Recording {
    pub fn read(down: &Path) -> Result<Recording> {
        let parse = |path: &Path| -> Result<Trace> {
            let text = fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            text.parse()
                .map_err(|error| anyhow!("{}: {error}", path.display()))
        };
        let up = down.with_extension("up");
        Ok(Recording {
            down: parse(down)?,
            up: up.exists().then(|| parse(&up)).transpose()?,
        })
    }

    /// Like LTE in a moving car: a median of 4 Mbit/s, from which the rate strays by a factor of
    /// two for about ten seconds at a time.
    pub fn generate(random: &mut fastrand::Rng) -> Recording {
        Recording::of(wander(random, 120_000, 1.0))
    }

    /// The same, `length` long and scaled to a mean of so many Mbit/s.
    pub fn generate_with_mean(
        random: &mut fastrand::Rng,
        length: Duration,
        mean: f64,
    ) -> Recording {
        let milliseconds = length.as_millis() as u64;
        let unscaled_packets = wander(&mut random.clone(), milliseconds, 1.0).len() as f64;
        let packets = mean * 1e6 * length.as_secs_f64() / (8.0 * 1500.0);
        Recording::of(wander(random, milliseconds, packets / unscaled_packets))
    }

    fn of(times: Vec<u64>) -> Recording {
        let down = Trace::new(times).expect("the times are in order");
        Recording { down, up: None }
    }
}

fn wander(random: &mut fastrand::Rng, milliseconds: u64, scale: f64) -> Vec<u64> {
    let (mut times, mut level, mut packets) = (Vec::new(), 0.0_f64, 0.0);
    for millisecond in 1..=milliseconds {
        if millisecond % 100 == 0 {
            level = 0.99 * level + 0.34 * (random.f64() - 0.5);
        }
        packets += scale * level.exp() / 3.0 * 2.0 * random.f64();
        times.extend(std::iter::repeat_n(millisecond, packets as usize));
        packets = packets.fract();
    }
    times
}

/// Makes each link follow its file in `traces` from now on, or without one a generated trace.
/// Each seed takes the next `stretch` of them.
pub fn follow_traces(
    lab: &Lab,
    traces: &[PathBuf],
    seed: u64,
    stretch: Duration,
    generate: impl Fn(&mut fastrand::Rng) -> Recording,
) {
    let mut random = fastrand::Rng::with_seed(seed);
    let skipped = stretch * seed.saturating_sub(1) as u32;
    for (index, wan) in lab.wans.iter().enumerate() {
        let Recording { down, up } = match traces.get(index) {
            Some(path) => Recording::read(path).expect("the trace was readable a moment ago"),
            None => generate(&mut random),
        };
        wan.follow_trace(Direction::Down, down, skipped);
        if let Some(up) = up {
            wan.follow_trace(Direction::Up, up, skipped);
        }
    }
}

/// As results name them.
pub fn trace_names(traces: &[PathBuf]) -> String {
    let names = (traces.iter()).filter_map(|path| Some(path.file_stem()?.to_string_lossy()));
    names.collect::<Vec<_>>().join(" and ")
}
