//! Capacity traces in Mahimahi's format: each line is a time in milliseconds at which the link can
//! deliver 1,500 bytes.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use synrace_bond::Estimate;
use tempfile::NamedTempFile;

use super::capacities::{Capacities, DIRECTIONS};

const CHANCE_BITS: f64 = 1500.0 * 8.0;
/// A trace grows with its rate, by up to 0.75 MB a second at this one.
const MAX_BITS_PER_SECOND: f64 = 1e9;
/// Ten trains in a row that do not arrive are an outage.
const LONGEST_HOLD_SECONDS: f64 = 1.0;

pub struct TraceFolder(PathBuf);

impl TraceFolder {
    /// Finds what would stand in the way, before any time is spent on measuring.
    pub fn prepare<'a>(path: &Path, links: impl Iterator<Item = &'a str>) -> Result<Self> {
        let folder = Self(path.to_owned());
        (fs::create_dir_all(path).and_then(|()| folder.draft())).map_err(|error| {
            anyhow!("cannot write into {path:?} ({error}); give --traces another folder")
        })?;
        for file in links.flat_map(|link| DIRECTIONS.map(|direction| folder.file(link, direction)))
        {
            ensure!(
                file.symlink_metadata().is_err(),
                "{file:?} exists already; remove it, or give --traces another folder"
            );
        }
        Ok(folder)
    }

    /// A file gets its name only once it is whole.
    pub fn write(&self, capacities: &Capacities) -> Result<()> {
        for (link, direction, capacity) in capacities.rows() {
            if capacity.estimates.is_empty() {
                continue;
            }
            let file = self.file(link, direction);
            let written = self.draft().and_then(|draft| {
                write_trace(draft.as_file(), &capacity.estimates, capacities.seconds)?;
                draft.as_file().sync_all()?;
                Ok(draft.persist_noclobber(&file)?)
            });
            written.with_context(|| format!("cannot write {file:?}"))?;
        }
        Ok(())
    }

    fn file(&self, link: &str, direction: &str) -> PathBuf {
        self.0.join(format!("{link}-{direction}.trace"))
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        (builder.permissions(Permissions::from_mode(0o666))).tempfile_in(&self.0)
    }
}

/// Each estimate holds until the next, and the first from the start. A trace repeats after its last
/// line, so that is always at the end.
fn write_trace(out: impl Write, estimates: &[Estimate], seconds: u32) -> io::Result<()> {
    let (mut out, end) = (BufWriter::new(out), seconds * 1000);
    let (mut left, mut bits) = (estimates, 0.0);
    for millisecond in 1..=end {
        while (left.get(1)).is_some_and(|next| next.at_seconds * 1e3 < millisecond.into()) {
            left = &left[1..];
        }
        let age = |estimate: &Estimate| f64::from(millisecond) / 1e3 - estimate.at_seconds;
        let is_near = |estimate: &&Estimate| age(estimate).abs() <= LONGEST_HOLD_SECONDS;
        let current = left.first().filter(is_near);
        let rate = current.map_or(0.0, |estimate| estimate.bits_per_second);
        bits += rate.clamp(0.0, MAX_BITS_PER_SECOND) / 1e3;
        let chances = ((bits / CHANCE_BITS) as u32).max((millisecond == end).into());
        bits %= CHANCE_BITS;
        (0..chances).try_for_each(|_| writeln!(out, "{millisecond}"))?;
    }
    out.flush()
}

#[cfg(test)]
mod tests {
    use synrace_bond::Measurement;

    use super::*;

    fn estimates(all: &[(f64, f64)]) -> Vec<Estimate> {
        let estimate = |&(at_seconds, bits_per_second)| Estimate {
            at_seconds,
            bits_per_second,
        };
        all.iter().map(estimate).collect()
    }

    fn trace(all: &[(f64, f64)]) -> String {
        let mut text = Vec::new();
        write_trace(&mut text, &estimates(all), 3).unwrap();
        String::from_utf8(text).unwrap().replace('\n', " ")
    }

    #[test]
    fn each_estimate_holds_until_the_next_and_a_trace_lasts_to_the_end() {
        let slump = [(0.1, 60e3), (0.4, 0.0), (0.6, 24e6), (0.601, 0.0)];
        assert_eq!(trace(&slump), "200 400 601 601 3000 ");
        let outage = [(0.0, 24e3), (2.5, 48e3)];
        assert_eq!(trace(&outage), "500 1000 2750 3000 ");
        assert_eq!(trace(&[(0.0, 1e30)]).matches(' ').count(), 83_334);
    }

    #[test]
    fn a_file_that_is_there_stays_even_if_it_came_meanwhile() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("new");
        let prepare = || TraceFolder::prepare(&path, ["wan1"].into_iter());
        let folder = prepare().unwrap();
        let file = path.join("wan1-download.trace");
        fs::write(&file, "mine").unwrap();
        assert!(prepare().is_err_and(|error| error.to_string().contains("exists already")));
        let measured = Measurement {
            link: "wan1".into(),
            download: estimates(&[(0.0, 1e6)]),
            ..Measurement::default()
        };
        assert!(folder.write(&Capacities::of(1, vec![measured])).is_err());
        assert_eq!(fs::read_to_string(file).unwrap(), "mine");
        assert_eq!(fs::read_dir(path).unwrap().count(), 1);
    }
}
