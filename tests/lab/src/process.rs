//! Child processes that end with the test.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::wait_for;

/// What a finished command left behind.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.status.success()
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Outcome {
        Outcome {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

/// A background process, killed on drop or when the thread that started it ends.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn start(command: &mut Command) -> Process {
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Process::spawn(command)
    }

    /// Runs a command that ends by itself, and kills it if it does not.
    #[track_caller]
    pub fn run(command: &mut Command) -> Outcome {
        Process::spawn(command).wait()
    }

    #[track_caller]
    fn spawn(command: &mut Command) -> Process {
        // Files rather than pipes: nobody has to drain them for the child to go on.
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("create a log file"));
        command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().expect("open the log file"))
            .stderr(stderr.reopen().expect("open the log file"));
        match command.spawn() {
            Ok(child) => Process {
                child,
                stdout,
                stderr,
            },
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.exit_status().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once reaped, the id may belong to someone else.
        if self.is_running() {
            kill(Pid::from_raw(self.id() as i32), signal).expect("signal the child");
        }
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> Outcome {
        let status = wait_for("the process to end", || self.exit_status());
        Outcome {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    pub fn stdout(&self) -> String {
        read_log(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_log(&self.stderr)
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("poll the child")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read_log(log: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(log).expect("read the log file")).into_owned()
}
