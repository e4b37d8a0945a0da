//! A running `synrace run`.

use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;

use super::binary::{STATE_DIR, binary_of};
use super::report::{BondStatus, Flow, Status, SubtunnelStatus};
use crate::{Host, Lab, Process, wait_until};

impl Lab {
    /// Starts `synrace run --lan lan` with further `flags`, and waits until it is attached.
    #[track_caller]
    pub fn start_agent(&self, flags: &str) -> Agent {
        Agent::start(&self.router, &format!("--lan lan {flags}"))
    }

    /// Like [`Lab::start_agent`], with `config` as the text of its file.
    #[track_caller]
    pub fn start_agent_with_config(&self, config: &str) -> Agent {
        self.start_agent(&format!("--config {}", self.write_config(config)))
    }

    /// Saves `config` on the router and returns its path there.
    pub fn write_config(&self, config: &str) -> &'static str {
        let path = "/run/config.toml";
        self.router.write(path, config);
        path
    }
}

/// A running agent. Dropping it kills the process, and shows its log if the test is failing.
pub struct Agent {
    router: Host,
    process: Process,
}

impl Agent {
    /// Starts `synrace run` with exactly these `flags`, and waits until it is attached.
    #[track_caller]
    pub fn start(router: &Host, flags: &str) -> Agent {
        Agent::start_binary(&binary_of(router), router, flags)
    }

    /// Like [`Agent::start`], from another file.
    #[track_caller]
    pub fn start_binary(path: &Path, router: &Host, flags: &str) -> Agent {
        let agent = Agent::launch(path, router, &format!("run {flags}"));
        router.let_strays_out();
        agent
    }

    #[track_caller]
    pub(super) fn launch(path: &Path, router: &Host, arguments: &str) -> Agent {
        let arguments = arguments.split_whitespace();
        let mut agent = Agent {
            router: router.clone(),
            process: Process::start(router.command(path).args(STATE_DIR).args(arguments)),
        };
        wait_until("the agent to attach", || {
            assert!(agent.is_running(), "the agent ended while starting");
            router.synrace("status").succeeded()
        });
        agent
    }

    pub fn process_id(&self) -> u32 {
        self.process.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.is_running()
    }

    pub fn log(&self) -> String {
        self.process.stdout() + &self.process.stderr()
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.query("status --json")
    }

    #[track_caller]
    pub fn flows(&self) -> Vec<Flow> {
        self.query("flows --json")
    }

    /// The flow that a LAN socket at `source` opened.
    #[track_caller]
    pub fn flow_from(&self, source: SocketAddr) -> Option<Flow> {
        self.flows().into_iter().find(|flow| flow.source == source)
    }

    /// The page at the default metrics address.
    #[track_caller]
    pub fn metrics(&self) -> String {
        self.router.run("curl --disable --silent --show-error --fail --noproxy * --max-time 20 http://127.0.0.1:9747/metrics")
    }

    /// The value of one series, named as on the page: `synrace_wins_total{wan="wan1"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.metrics();
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("no series {series} in:\n{page}"))
    }

    /// Runs a command such as `reload` or `drain wan1`, which must succeed.
    #[track_caller]
    pub fn order(&self, arguments: &str) {
        let outcome = self.router.synrace(arguments);
        assert!(outcome.succeeded(), "`synrace {arguments}`: {outcome:?}");
    }

    /// Waits until the link is in `state` in both families.
    #[track_caller]
    pub fn await_state(&self, number: u8, state: &str) {
        wait_until(&format!("wan{number} to be {state}"), || {
            let (status, name) = (self.status(), format!("wan{number}"));
            (status.links.iter()).any(|link| {
                link.interface == name && link.ipv4.state == state && link.ipv6.state == state
            })
        });
    }

    #[track_caller]
    pub fn bond(&self) -> BondStatus {
        self.status().bond.expect("the agent has a bond")
    }

    /// Waits until every subtunnel works.
    #[track_caller]
    pub fn await_bond(&self) {
        wait_until("every subtunnel to work", || {
            let bond = self.bond();
            bond.up && bond.subtunnels.iter().all(SubtunnelStatus::works)
        });
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.process.wait();
    }

    /// Sends SIGTERM and waits for the exit.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.process.wait().status
    }

    /// Runs `synrace down`, which must succeed and end this agent.
    #[track_caller]
    pub fn down(&mut self) {
        self.router.hold_strays_back();
        let outcome = self.router.synrace("down");
        assert!(outcome.succeeded(), "`synrace down` failed: {outcome:?}");
        self.process.wait();
    }

    /// Runs a command that prints JSON, and must succeed.
    #[track_caller]
    pub fn query<T: DeserializeOwned>(&self, arguments: &str) -> T {
        let outcome = self.router.synrace(arguments);
        match serde_json::from_str(&outcome.stdout) {
            Ok(answer) if outcome.succeeded() => answer,
            parsed => panic!(
                "`synrace {arguments}` failed ({:?}): {outcome:?}",
                parsed.err()
            ),
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = self.router.synrace("status --json").stdout;
            eprintln!(
                "--- agent log ---\n{}--- agent status ---\n{status}",
                self.log()
            );
        }
    }
}
