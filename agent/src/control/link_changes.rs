//! Logs each change of a link, and runs the user's command for it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use synrace_common::Family;
use synrace_core::health::State;
use synrace_core::links::Link;
use synrace_core::snapshot::Verdicts;
use tokio::process::Command;
use tokio::sync::mpsc;
use tracing::{info, warn};

use crate::report::text::printable;

const COMMAND_TIME: Duration = Duration::from_secs(30);
const MAX_WAITING_COMMANDS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
struct LinkState {
    states: [State; 2],
    addresses: [Option<IpAddr>; 2],
    is_draining: bool,
    /// `None` without a quota.
    is_exhausted: Option<bool>,
}

impl LinkState {
    fn state(&self) -> &'static str {
        match self.states[0].min(self.states[1]) {
            State::Up | State::Degraded if self.is_draining => "draining",
            state => state.into(),
        }
    }
}

struct Job {
    command: String,
    environment: Vec<(&'static str, String)>,
}

pub struct LinkChanges {
    /// By link.
    reported: BTreeMap<String, LinkState>,
    /// By link: what it was last said to fail at while it is alive.
    failures: BTreeMap<String, String>,
    jobs: mpsc::Sender<Job>,
}

impl LinkChanges {
    /// Commands run one after another, so that a stale update never overtakes a fresh one.
    pub fn start() -> Self {
        let (jobs, mut queue) = mpsc::channel::<Job>(MAX_WAITING_COMMANDS);
        tokio::spawn(async move {
            while let Some(job) = queue.recv().await {
                if let Err(error) = run(job).await {
                    warn!("on_link_change: {error:#}");
                }
            }
        });
        Self::queueing_in(jobs)
    }

    fn queueing_in(jobs: mpsc::Sender<Job>) -> Self {
        let (reported, failures) = Default::default();
        Self {
            reported,
            failures,
            jobs,
        }
    }

    fn log_failures(&mut self, link: &Link, verdicts: &Verdicts) {
        let of_family = |family| {
            (verdicts.faults(link, family).into_iter())
                .map(move |(_, why)| format!("{family}: {why}"))
        };
        let lie = (verdicts.site.distrust.lying.contains(link.slot))
            .then(|| "it answers connections itself, so it is demoted".into());
        let failures = Family::ALL
            .into_iter()
            .flat_map(of_family)
            .chain(lie)
            .join("; ");
        let before = self.failures.insert(link.name.clone(), failures.clone());
        let name = printable(&link.name);
        match () {
            () if before.unwrap_or_default() == failures => {}
            () if failures.is_empty() => info!("{name} is no longer avoided for any protocol"),
            () => warn!("{name}: {failures}"),
        }
    }

    pub fn report(&mut self, verdicts: &Verdicts) {
        let (config, links) = (&verdicts.snapshot.config, &verdicts.snapshot.links);
        (self.reported).retain(|name, _| links.iter().any(|link| link.name == *name));
        for link in links {
            self.log_failures(link, verdicts);
            let name = &link.name;
            let current = LinkState {
                states: Family::ALL.map(|family| verdicts.state(link, family)),
                addresses: link.uplinks.map(|uplink| uplink.address),
                is_draining: verdicts.snapshot.site.draining.contains(link.slot),
                is_exhausted: (config.wan(name).and_then(|wan| wan.quota()))
                    .map(|_| link.over_quota.is_some()),
            };
            let before = self.reported.get(name).copied();
            let is_queued = |command: &String| {
                let job = Job {
                    command: command.clone(),
                    environment: environment(name, current, before, verdicts),
                };
                self.jobs.try_send(job).is_ok()
            };
            // If the queue is full, the change is reported later, as it stands then.
            if before != Some(current) && config.on_link_change.as_ref().is_none_or(is_queued) {
                let [ipv4, ipv6] = Family::ALL.map(|family| describe(link, family, verdicts));
                let line = format!("{name} is {}: {ipv4}; {ipv6}", current.state());
                info!("{}", printable(&line));
                self.reported.insert(name.clone(), current);
            }
        }
    }
}

async fn run(job: Job) -> Result<()> {
    let mut child = Command::new("/bin/sh")
        .args(["-c", &job.command])
        .envs(job.environment)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .process_group(0)
        .spawn()?;
    let finished = tokio::time::timeout(COMMAND_TIME, child.wait()).await;
    if finished.is_err()
        && let Some(id) = child.id()
    {
        killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL)?;
    }
    let status = finished.ok().context("killed after 30 s")??;
    ensure!(status.success(), "{status}");
    Ok(())
}

fn describe(link: &Link, family: Family, verdicts: &Verdicts) -> String {
    let address = (link.uplink(family).address).map(|address| format!(" as {address}"));
    let reason = (verdicts.reason(link, family)).map(|reason| format!(" ({reason})"));
    let [address, reason] = [address, reason].map(Option::unwrap_or_default);
    format!("{family} {}{address}{reason}", verdicts.state(link, family))
}

fn environment(
    name: &str,
    current: LinkState,
    before: Option<LinkState>,
    verdicts: &Verdicts,
) -> Vec<(&'static str, String)> {
    let text = |address: Option<IpAddr>| address.map(|ip| ip.to_string()).unwrap_or_default();
    let address = |family| verdicts.preferred(family)?.uplink(family).address;
    let preferred = (verdicts.preferred(Family::V4)).or(verdicts.preferred(Family::V6));
    let preferred = preferred.map_or("", |link| &link.name);
    let previous_state = before.map_or("unknown", |old| old.state());
    let quota = match current.is_exhausted {
        Some(true) => "exhausted",
        Some(false) => "available",
        None => "",
    };
    vec![
        ("SYNRACE_LINK", name.into()),
        ("SYNRACE_STATE", current.state().into()),
        ("SYNRACE_PREVIOUS_STATE", previous_state.into()),
        ("SYNRACE_IPV4", text(current.addresses[0])),
        ("SYNRACE_IPV6", text(current.addresses[1])),
        ("SYNRACE_IPV4_STATE", current.states[0].to_string()),
        ("SYNRACE_IPV6_STATE", current.states[1].to_string()),
        ("SYNRACE_QUOTA", quota.into()),
        ("SYNRACE_PREFERRED_LINK", preferred.into()),
        ("SYNRACE_PREFERRED_IPV4", text(address(Family::V4))),
        ("SYNRACE_PREFERRED_IPV6", text(address(Family::V6))),
    ]
}

#[cfg(test)]
mod tests {
    use synrace_core::links::discover;
    use synrace_net::example::network;

    use synrace_core::snapshot::Snapshot;

    use super::*;

    #[test]
    fn a_change_is_told_once_and_waits_while_the_queue_is_full() {
        let (mut snapshot, mut verdicts) = (Snapshot::default(), Verdicts::default());
        snapshot.config.on_link_change = Some("true".into());
        snapshot.links = discover(&snapshot.config, &network(2), &snapshot.site);
        verdicts.snapshot = snapshot.into();
        let (jobs, mut queue) = mpsc::channel(1);
        let mut changes = LinkChanges::queueing_in(jobs);
        let reported = [(); 3].map(|()| {
            changes.report(&verdicts);
            let job = queue.try_recv();
            job.map_or(String::new(), |job| job.environment[0].1.clone())
        });
        assert_eq!(reported, ["wan2", "wan1", ""]);
    }
}
