//! Appends records to a file of JSON lines. A thread does the writing, so that a disk that hangs holds up
//! nothing else.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::mem;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use synrace_linux::cure::{BAD_PATH, FORBIDDEN, OrCure};

use super::record::{Record, Tally};
use crate::log;

const CHUNK_BYTES: usize = 1 << 16;
/// Two seconds' worth at 20,000 flows a second.
const MOST_WAITING: usize = 256;
/// How long a stopping agent waits for the disk.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Whole lines, and their number.
#[derive(Default)]
struct Chunk(Vec<u8>, u64);

pub struct LogFile {
    chunk: Chunk,
    chunks: Option<SyncSender<Chunk>>,
    /// It closes when the thread has written all.
    finished: Receiver<()>,
    tally: Arc<Tally>,
}

impl LogFile {
    pub fn start(path: PathBuf, tally: Arc<Tally>) -> io::Result<Self> {
        let ((chunks, waiting), (alive, finished)) =
            (mpsc::sync_channel(MOST_WAITING), mpsc::channel());
        let own_tally = Arc::clone(&tally);
        thread::Builder::new()
            .name("log file".into())
            .spawn(move || {
                let (_alive, mut file) = (alive, None);
                // The empty one shows at once whether the file can be written.
                for Chunk(lines, count) in [Chunk::default()].into_iter().chain(waiting) {
                    let outcome = append(&path, &mut file, &lines);
                    own_tally
                        .lost_by_file
                        .fetch_add(count * u64::from(outcome.is_err()), Relaxed);
                    log::fault(outcome);
                }
            })?;
        Ok(Self {
            chunk: Chunk::default(),
            chunks: Some(chunks),
            finished,
            tally,
        })
    }

    pub fn add(&mut self, record: &Record) {
        // Nothing in a record can fail to serialise, and a `Vec` takes any write.
        let _ = serde_json::to_writer(&mut self.chunk.0, record);
        self.chunk.0.push(b'\n');
        self.chunk.1 += 1;
        if self.chunk.0.len() >= CHUNK_BYTES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let count = self.chunk.1;
        if count > 0
            && (self.chunks.iter())
                .all(|chunks| chunks.try_send(mem::take(&mut self.chunk)).is_err())
        {
            self.tally.lost_by_file.fetch_add(count, Relaxed);
        }
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        self.chunks = None;
        let _ = self.finished.recv_timeout(LAST_WAIT);
    }
}

fn append(path: &Path, file: &mut Option<File>, lines: &[u8]) -> Result<()> {
    let cure = "choose a file in /var/log/synrace, where the service may write";
    try_append(path, file, lines).or_cure(
        format_args!(
            "cannot write the flow log {}, so records are lost",
            path.display()
        ),
        &[
            (&[libc::ENOSPC, libc::EDQUOT], "make room there"),
            (FORBIDDEN, cure),
            (BAD_PATH, cure),
        ],
    )
}

fn try_append(path: &Path, open: &mut Option<File>, lines: &[u8]) -> io::Result<()> {
    let identity =
        |metadata: io::Result<fs::Metadata>| metadata.ok().map(|found| (found.dev(), found.ino()));
    // logrotate has moved it away.
    open.take_if(|file| identity(file.metadata()) != identity(fs::metadata(path)));
    let file = match open {
        Some(file) => file,
        None => {
            (DirBuilder::new().recursive(true).mode(0o700))
                .create(path.parent().unwrap_or(path))?;
            open.insert(
                OpenOptions::new()
                    .append(true)
                    .create(true)
                    .mode(0o600)
                    .open(path)?,
            )
        }
    };
    let length = file.metadata()?.len();
    // Half a line would spoil the next one too.
    file.write_all(lines)
        .inspect_err(|_| drop(file.set_len(length)))
}
