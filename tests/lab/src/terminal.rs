//! A program on a pseudo-terminal, and the screen that its user would see.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, Winsize, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;

use crate::wait_for;

/// Dropping it kills the program.
pub struct Terminal {
    master: Option<PtyMaster>,
    slave: OwnedFd,
    child: Child,
    parser: vt100::Parser,
}

impl Terminal {
    pub fn start(command: &mut Command, columns: u16, rows: u16) -> Terminal {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let master = posix_openpt(flags | OFlag::O_NONBLOCK).expect("open a pseudo-terminal");
        let path = (grantpt(&master)
            .and(unlockpt(&master))
            .and(ptsname_r(&master)))
        .expect("unlock it");
        let slave = nix::fcntl::open(path.as_str(), flags, nix::sys::stat::Mode::empty())
            .expect("open its slave");
        set_size(&slave, columns, rows);
        let stream = || File::from(slave.try_clone().expect("share the terminal"));
        command.stdin(stream()).stdout(stream()).stderr(stream());
        // SAFETY: the closure makes two system calls, neither with a pointer, and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                Errno::result(libc::setsid())?;
                Ok(Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?)
            })
        };
        Terminal {
            child: command
                .env_remove("NO_COLOR")
                .spawn()
                .expect("start the program"),
            master: Some(master),
            slave,
            parser: vt100::Parser::new(rows, columns, 0),
        }
    }

    pub fn screen(&mut self) -> &vt100::Screen {
        let mut buffer = [0; 4096];
        while let Some(Ok(length @ 1..)) =
            self.master.as_mut().map(|master| master.read(&mut buffer))
        {
            self.parser.process(&buffer[..length]);
        }
        self.parser.screen()
    }

    /// Waits for a line whose words satisfy `wanted`.
    #[track_caller]
    pub fn await_line(&mut self, what: &str, wanted: impl Fn(&[&str]) -> bool) {
        crate::wait_until(what, || {
            let mut lines = self.screen().rows(0, u16::MAX);
            lines.any(|line| wanted(&line.split_whitespace().collect::<Vec<_>>()))
        });
    }

    pub fn press(&mut self, keys: &str) {
        let master = self.master.as_mut().expect("it has not hung up");
        master.write_all(keys.as_bytes()).expect("type");
    }

    pub fn resize(&mut self, columns: u16, rows: u16) {
        self.parser.screen_mut().set_size(rows, columns);
        set_size(&self.slave, columns, rows);
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("signal the program");
    }

    /// As when an SSH connection breaks.
    pub fn hang_up(&mut self) {
        self.master = None;
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the program to end", || {
            self.screen();
            self.child.try_wait().expect("poll the program")
        })
    }

    /// Whether a shell could use it as it is.
    pub fn is_restored(&mut self) -> bool {
        let flags = tcgetattr(&self.slave).expect("read the modes").local_flags;
        let screen = self.screen();
        flags.contains(LocalFlags::ECHO | LocalFlags::ICANON | LocalFlags::ISIG)
            && !screen.alternate_screen()
            && !screen.hide_cursor()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- screen ---\n{}", self.screen().contents());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn set_size(terminal: &OwnedFd, columns: u16, rows: u16) {
    let size = Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: this request reads one `winsize`, which outlives the call.
    let outcome = unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) };
    Errno::result(outcome).expect("set the terminal's size");
}
