//! A host is a network namespace and a mount namespace that only file descriptors keep alive.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal};

use crate::{Outcome, Process, wait_until};

/// A machine of the lab, with its own interfaces, sysctls, `/sys/fs/bpf` and `/run`.
/// It vanishes with its last clone, socket and process.
#[derive(Clone)]
pub struct Host(Arc<Namespaces>);

struct Namespaces {
    name: String,
    network: File,
    mounts: File,
    synrace: Mutex<Option<PathBuf>>,
}

impl Namespaces {
    fn join(&self) -> nix::Result<()> {
        // Threads share a root directory, and the kernel moves only one that does not.
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
        setns(&self.network, CloneFlags::CLONE_NEWNET)
    }

    /// A program would inherit the signal mask that `on_own_thread` sets.
    fn join_to_start_a_program(&self) -> nix::Result<()> {
        SigSet::from(Signal::SIGCHLD).thread_unblock()?;
        self.join()
    }
}

impl Host {
    /// A host with loopback up and nothing else. `name` appears in failure messages.
    pub fn new(name: &str) -> Host {
        let host = Host(Arc::new(on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
                .expect("the lab needs root: run it with `cargo xtask test`");
            mount_private_folders().expect("mount the host's private folders");
            let open = |kind| {
                File::open(format!("/proc/thread-self/ns/{kind}")).expect("open a namespace")
            };
            Namespaces {
                name: name.to_owned(),
                network: open("net"),
                mounts: open("mnt"),
                synrace: Mutex::default(),
            }
        })));
        // A new namespace inherits some of these from the machine.
        for scope in ["all", "default"] {
            host.set_sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), 0);
            host.set_sysctl(&format!("net.ipv6.conf.{scope}.accept_dad"), 0);
            host.set_sysctl(&format!("net.ipv6.conf.{scope}.accept_ra"), 0);
            host.set_sysctl(&format!("net.ipv6.conf.{scope}.keep_addr_on_down"), 1);
        }
        host.set_forwarding(false);
        host.run("ip link set lo up");
        host
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// From now on, this host's agent, hub and commands are started from `binary`.
    pub fn use_synrace(&self, binary: &Path) {
        *self.0.synrace.lock().expect("no thread has failed") = Some(binary.to_owned());
    }

    pub(crate) fn chosen_synrace(&self) -> Option<PathBuf> {
        self.0.synrace.lock().expect("no thread has failed").clone()
    }

    /// Runs `work` on this host. Sockets and threads that it creates stay here.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.0.join().expect("enter the host");
            work()
        })
    }

    /// Runs `start`, whose plain `Command` then runs on this host without a fork of the test process.
    pub(crate) fn launch<T: Send>(&self, start: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.0.join_to_start_a_program().expect("enter the host");
            start()
        })
    }

    /// A command that will run on this host, in `/`. It costs a fork, so `run` is quicker.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let namespaces = Arc::clone(&self.0);
        let mut command = Command::new(program);
        // SAFETY: the closure only makes system calls and allocates nothing.
        unsafe { command.pre_exec(move || Ok(namespaces.join_to_start_a_program()?)) };
        command
    }

    /// Runs a command line, split at white space, and returns its output. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.run_with_input(line, "")
    }

    /// Runs a command line that may fail.
    #[track_caller]
    pub fn try_run(&self, line: &str) -> Outcome {
        self.execute(line, "")
    }

    #[track_caller]
    pub fn run_with_input(&self, line: &str, input: &str) -> String {
        let outcome = self.execute(line, input);
        assert!(
            outcome.succeeded(),
            "`{line}` failed on {}: {}{}\n{input}",
            self.name(),
            outcome.stdout,
            outcome.stderr
        );
        outcome.stdout
    }

    /// Starts a command line in the background.
    #[track_caller]
    pub fn spawn(&self, line: &str) -> Process {
        let (program, arguments) = split(line);
        Process::start(self.command(program).args(arguments))
    }

    /// Runs `ip` commands, one a line, without the leading `ip`.
    #[track_caller]
    pub fn ip(&self, batch: &str) {
        self.run_with_input("ip -batch -", batch);
    }

    /// `ip` gives up if the kernel removes an entry first, as it does after a loss of carrier.
    #[track_caller]
    pub fn flush_neighbours(&self, selector: &str) {
        let line = format!("ip neighbour flush {selector}");
        wait_until(&line, || self.try_run(&line).succeeded());
    }

    /// Loads an nftables script.
    #[track_caller]
    pub fn nft(&self, script: &str) {
        self.run_with_input("nft -f -", &format!("{script}\n"));
    }

    pub fn read(&self, path: &str) -> String {
        self.enter(|| fs::read_to_string(path))
            .unwrap_or_else(|error| panic!("cannot read {path} on {}: {error}", self.name()))
    }

    pub fn write(&self, path: &str, text: &str) {
        self.enter(|| fs::write(path, text))
            .unwrap_or_else(|error| panic!("cannot write {path} on {}: {error}", self.name()));
    }

    pub fn sysctl(&self, key: &str) -> String {
        self.read(&sysctl_path(key)).trim().to_owned()
    }

    pub fn set_sysctl(&self, key: &str, value: impl ToString) {
        let value = value.to_string();
        self.enter(|| fs::write(sysctl_path(key), value))
            .unwrap_or_else(|error| panic!("cannot set {key} on {}: {error}", self.name()));
    }

    pub fn set_forwarding(&self, on: bool) {
        self.set_sysctl("net.ipv4.ip_forward", u8::from(on));
        self.set_sysctl("net.ipv6.conf.all.forwarding", u8::from(on));
    }

    /// Makes new connections wait 5 s before they retransmit, so that a loss causes a
    /// retransmission and a stall of the machine does not.
    pub fn retransmit_only_what_is_lost(&self) {
        // No tail loss probes.
        self.set_sysctl("net.ipv4.tcp_early_retrans", 0);
        let routes = self.run("ip -4 route") + "\n" + &self.run("ip -6 route");
        let beyond_gateways = routes.lines().filter(|route| route.contains(" via "));
        let changes = beyond_gateways.map(|route| format!("route change {route} rto_min 5s\n"));
        self.ip(&changes.collect::<String>());
    }

    /// A protocol counter such as `("TcpExt", "TCPSynRetrans")` or `("Tcp", "RetransSegs")`.
    pub fn counter(&self, group: &str, name: &str) -> u64 {
        let tables =
            self.read("/proc/thread-self/net/snmp") + &self.read("/proc/thread-self/net/netstat");
        let mut rows = tables
            .lines()
            .filter_map(|row| row.strip_prefix(group)?.strip_prefix(':'));
        let mut columns = || rows.next().unwrap_or_default().split_whitespace();
        let (names, values) = (columns(), columns());
        names
            .zip(values)
            .find_map(|(found, value)| (found == name).then(|| value.parse().ok())?)
            .unwrap_or_else(|| panic!("the kernel has no counter {group}{name}"))
    }

    /// Joins this host to `peer` with a veth pair, still down.
    pub fn add_veth(&self, interface: &str, peer: &Host, peer_interface: &str) {
        let namespace = format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            peer.0.network.as_raw_fd()
        );
        self.run(&format!(
            "ip link add {interface} type veth peer name {peer_interface} netns {namespace}"
        ));
    }

    #[track_caller]
    fn execute(&self, line: &str, input: &str) -> Outcome {
        let (program, arguments) = split(line);
        let mut command = Command::new(program);
        command
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = (self.launch(|| command.spawn()))
            .unwrap_or_else(|error| panic!("cannot start `{line}`: {error}"));
        let mut stdin = child.stdin.take().expect("stdin is piped");
        thread::scope(|scope| {
            // A command that stops reading early says why in its outcome.
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child
                .wait_with_output()
                .expect("wait for the command")
                .into()
        })
    }
}

fn split(line: &str) -> (&str, impl Iterator<Item = &str>) {
    let mut words = line.split_whitespace();
    (words.next().expect("a command line names a program"), words)
}

fn sysctl_path(key: &str) -> String {
    assert!(
        key.starts_with("net."),
        "{key} would reach the whole machine"
    );
    format!("/proc/sys/{}", key.replace('.', "/"))
}

/// Lets synrace run with its default paths, and keeps it from seeing a real installation.
fn mount_private_folders() -> nix::Result<()> {
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    let cover = |path, kind| mount(Some(kind), path, Some(kind), MsFlags::empty(), none);
    cover("/sys", "sysfs")?;
    cover("/sys/fs/bpf", "bpf")?;
    cover("/run", "tmpfs")?;
    for folder in ["/etc/synrace", "/var/lib/synrace"] {
        if Path::new(folder).exists() {
            cover(folder, "tmpfs")?;
        }
    }
    Ok(())
}

/// Namespaces belong to a thread, so a throwaway one leaves the caller's untouched.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    // A child that ends while `posix_spawn` blocks signals has its SIGCHLD sent to any other thread,
    // where a read with a timeout would fail with EINTR. So threads that use the lab refuse it.
    (SigSet::from(Signal::SIGCHLD).thread_block()).expect("block SIGCHLD");
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| resume_unwind(panic))
}
