//! Keeps the quotas' counts on disk. A thread does the writing, so that a slow disk holds up nothing else.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use synrace_core::quota::Ledger;
use synrace_linux::cure::{BAD_PATH, FORBIDDEN, OrCure};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::report::text::printable;
use crate::state_file;

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const RETRY: Duration = Duration::from_secs(10);
/// How long a stopping agent waits for the disk.
const LAST_WAIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    rest: T,
}

#[derive(Debug)]
pub enum ReadError {
    Damaged(String),
    /// It may be sound, and so stays where it is.
    Foreign(String),
}

impl ReadError {
    pub fn describe(&self, path: &Path) -> String {
        let path = path.display();
        match self {
            Self::Damaged(why) => format!(
                "{path} is damaged ({why}), so it is set aside and quotas count from 0; restore a \
                 copy while the agent is stopped"
            ),
            Self::Foreign(why) => format!(
                "{path} {why}, so quotas count from 0 and are not saved; put that right and restart \
                 the agent, or remove the file"
            ),
        }
    }
}

pub fn read(path: &Path) -> Result<Ledger, ReadError> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Ledger::default()),
        Err(error) => return Err(ReadError::Foreign(format!("cannot be read ({error})"))),
        Ok(_) => {}
    }
    let damaged = |error: serde_json::Error| ReadError::Damaged(error.to_string());
    let file: Versioned<serde_json::Value> = serde_json::from_slice(&bytes).map_err(damaged)?;
    if file.version > VERSION {
        let why = format!("is from a newer synrace (format {})", file.version);
        return Err(ReadError::Foreign(why));
    }
    serde_json::from_value(file.rest).map_err(damaged)
}

fn write(path: &Path, ledger: &Ledger) -> io::Result<()> {
    let contents = Versioned {
        version: VERSION,
        rest: ledger,
    };
    state_file::replace(
        path,
        (serde_json::to_string_pretty(&contents)? + "\n").as_bytes(),
    )
}

fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let names = (1..=u16::MAX).map(|number| path.with_added_extension(format!("damaged-{number}")));
    let free = { names }.find(|name| !name.exists());
    let free = free.ok_or(ErrorKind::AlreadyExists)?;
    fs::rename(path, &free).map(|()| free)
}

/// A ledger to save, or a request to be told once saving the latest has been tried.
enum Job {
    Save(Ledger),
    Flush(mpsc::Sender<()>),
}

pub struct QuotaFile {
    jobs: mpsc::Sender<Job>,
    write_failure: watch::Receiver<Option<String>>,
    /// Reported for as long as this agent runs, since its counts are too low.
    damage: Option<String>,
}

impl QuotaFile {
    /// A file that cannot be used is reported, and gives an empty ledger.
    pub fn open(path: PathBuf) -> io::Result<(Self, Ledger)> {
        let (mut damage, mut keep_reason) = (None, None);
        let ledger = read(&path).unwrap_or_else(|error| {
            let mut text = error.describe(&path);
            if let ReadError::Damaged(_) = error
                && let Ok(kept) = set_aside(&path)
            {
                text = format!("{text} (it is now {})", kept.display());
                damage = Some(text.clone());
            } else {
                keep_reason = Some(text.clone());
            }
            warn!("{}", printable(&text));
            Ledger::default()
        });
        let (jobs, inbox) = mpsc::channel();
        let (failure, write_failure) = watch::channel(keep_reason.clone());
        thread::Builder::new().spawn(move || keep_writing(&path, keep_reason, &inbox, &failure))?;
        let file = Self {
            jobs,
            write_failure,
            damage,
        };
        Ok((file, ledger))
    }

    pub fn save(&self, ledger: Ledger) {
        // The thread lives for as long as this does.
        let _ = self.jobs.send(Job::Save(ledger));
    }

    pub fn problem(&self) -> Option<String> {
        let write_failure = self.write_failure.borrow().clone();
        write_failure.or_else(|| self.damage.clone())
    }

    /// Waits for one more attempt at whatever is unsaved. Returns false if the disk is too slow.
    pub fn flush(&self) -> bool {
        let (done, awaited) = mpsc::channel();
        self.jobs.send(Job::Flush(done)).is_ok()
            && awaited.recv_timeout(LAST_WAIT) != Err(RecvTimeoutError::Timeout)
    }
}

/// `keep_reason` says why the file that is there must not be replaced.
fn keep_writing(
    path: &Path,
    mut keep_reason: Option<String>,
    jobs: &mpsc::Receiver<Job>,
    failures: &watch::Sender<Option<String>>,
) {
    let mut unsaved = None;
    loop {
        let first = match jobs.recv_timeout(RETRY) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        // Dropping these senders at the end of the turn wakes the callers of `flush`.
        let mut waiting = Vec::new();
        for job in first.into_iter().chain(jobs.try_iter()) {
            match job {
                Job::Save(ledger) => unsaved = Some(ledger),
                Job::Flush(done) => waiting.push(done),
            }
        }
        let Some(ledger) = &unsaved else { continue };
        keep_reason.take_if(|_| path.try_exists().is_ok_and(|exists| !exists));
        let failure = keep_reason.clone().or_else(|| {
            let cure = "make room there, or choose another --state-dir";
            let full = &[libc::ENOSPC, libc::EDQUOT];
            let saved = write(path, ledger).or_cure(
                format_args!("cannot save the quotas' counts in {}", path.display()),
                &[(full, cure), (FORBIDDEN, cure), (BAD_PATH, cure)],
            );
            Some(saved.err()?.to_string())
        });
        unsaved.take_if(|_| failure.is_none());
        if failures.send_replace(failure.clone()) != failure {
            match failure {
                Some(text) => warn!("{}", printable(&text)),
                None => info!("the quotas' counts are being saved again"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ledger(boot_id: &str) -> Ledger {
        serde_json::from_value(serde_json::json!({ "boot_id": boot_id, "links": {} })).unwrap()
    }

    fn save(file: &QuotaFile, boot_id: &str) {
        file.save(ledger(boot_id));
        while !file.flush() {}
    }

    #[test]
    fn the_latest_ledger_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/quotas.json");
        let (file, found) = QuotaFile::open(path.clone()).unwrap();
        assert_eq!(found, Ledger::default());
        (0..50).for_each(|number| file.save(ledger(&number.to_string())));
        save(&file, "last");
        assert_eq!(read(&path).unwrap(), ledger("last"));
        assert_eq!(file.problem(), None);
    }

    #[test]
    fn every_damaged_file_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("quotas.json");
        for (number, text) in (1..).zip(["", "\0\0\0", "{\"version\": 1, \"bo", "{\"version\": 1}"])
        {
            fs::write(&path, text).unwrap();
            let (file, _) = QuotaFile::open(path.clone()).unwrap();
            save(&file, "fresh");
            let kept = format!("{}.damaged-{number}", path.display());
            assert!(file.problem().unwrap().contains(&kept));
            assert_eq!(fs::read_to_string(kept).unwrap(), text);
            assert_eq!(read(&path).unwrap(), ledger("fresh"));
        }
    }

    #[test]
    fn a_newer_file_stays_until_it_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, newer) = (folder.path().join("quotas.json"), "{\"version\": 2}");
        fs::write(&path, newer).unwrap();
        let (file, _) = QuotaFile::open(path.clone()).unwrap();
        save(&file, "first");
        assert!(file.problem().unwrap().contains("newer synrace"));
        assert_eq!(fs::read_to_string(&path).unwrap(), newer);

        fs::remove_file(&path).unwrap();
        save(&file, "second");
        assert_eq!(read(&path).unwrap(), ledger("second"));
        assert_eq!(file.problem(), None);
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_is_tried_again() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("quotas.json");
        let (file, _) = QuotaFile::open(path.clone()).unwrap();
        save(&file, "old");
        fs::create_dir(path.with_added_extension("new")).unwrap();
        save(&file, "new");
        assert!(file.problem().unwrap().starts_with("cannot save"));
        assert_eq!(read(&path).unwrap(), ledger("old"));

        fs::remove_dir(path.with_added_extension("new")).unwrap();
        save(&file, "newest");
        assert_eq!(read(&path).unwrap(), ledger("newest"));
        assert_eq!(file.problem(), None);
    }
}
