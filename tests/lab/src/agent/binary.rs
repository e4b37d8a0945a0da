//! Finds the `synrace` binary, and runs its commands.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Host, Outcome, Process};

/// The default is among the machine's own files, which the hosts share.
pub const STATE_DIR: [&str; 2] = ["--state-dir", "/run/state"];

/// `SYNRACE_BIN`, or else the workspace's release build.
pub fn binary() -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/release/synrace");
    let path = std::env::var_os("SYNRACE_BIN").map_or_else(default, PathBuf::from);
    path.canonicalize().unwrap_or_else(|error| {
        panic!(
            "{}: {error}; run `cargo build --release` or set SYNRACE_BIN",
            path.display()
        )
    })
}

pub fn binary_of(host: &Host) -> PathBuf {
    host.chosen_synrace().unwrap_or_else(binary)
}

impl Host {
    /// Runs `synrace` with `arguments`, split at white space, to its end.
    #[track_caller]
    pub fn synrace(&self, arguments: &str) -> Outcome {
        let mut command = Command::new(binary_of(self));
        command.args(STATE_DIR).args(arguments.split_whitespace());
        self.launch(|| Process::run(&mut command))
    }

    /// Were we to write the copy, another test's fork could hold it open and keep it from running.
    #[track_caller]
    pub fn copy_synrace_to(&self, path: &str) {
        let copied = Process::run(self.command("cp").arg(binary()).arg(path));
        assert!(copied.succeeded(), "{}", copied.stderr);
    }
}
