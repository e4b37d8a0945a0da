//! Runs a program as root in private mount, network and PID namespaces, so that it has no
//! route out, sees none of the machine's pins, and leaves no process behind.

use std::env;
use std::path::Path;
use std::thread::available_parallelism;

use anyhow::Result;

use crate::system::{root_prefix, search_path, target_folder};

const UNSHARE: &str = "unshare --mount --net --pid --fork --kill-child --mount-proc";

/// The shell stays as process 1: the program would ignore Ctrl-C in that place.
const SCRIPT: &str = r#"ip link set lo up && mount -t bpf bpf /sys/fs/bpf && "$@"; exit $?"#;

/// The `--config` value that makes cargo start tests and binaries this way, with `variables`
/// in their environment.
pub fn cargo_runner_setting(variables: &[(&str, &Path)]) -> Result<String> {
    let mut words: Vec<String> = root_prefix().iter().map(|&word| word.into()).collect();
    words.push(format!("PATH={}", search_path()?.display()));
    words.push(format!(
        "SYNRACE_BIN={}",
        target_folder()?.join("release/synrace").display()
    ));
    for (name, path) in variables {
        words.push(format!("{name}={}", path.display()));
    }
    // An end-to-end test waits for three quarters of its time.
    let threads = available_parallelism()?.get() * 3;
    words.push(format!("RUST_TEST_THREADS={threads}"));
    // sudo clears the environment. The user's own settings come later, and so win.
    let wanted = |name: &str| {
        ["SYNRACE_", "RUST_"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    for (name, value) in env::vars_os() {
        if name.to_str().is_some_and(wanted) {
            words.push(format!("{}={}", name.display(), value.display()));
        }
    }
    words.extend(
        UNSHARE
            .split(' ')
            .chain(["sh", "-c", SCRIPT, "lab"])
            .map(String::from),
    );
    // A JSON list of strings is TOML too.
    let list = serde_json::to_string(&words)?;
    Ok(format!("target.'cfg(unix)'.runner = {list}"))
}
