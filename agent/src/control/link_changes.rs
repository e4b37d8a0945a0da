//! Logs each change of a link, and runs the user's command for it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use synrace_common::Family;
use synrace_core::health::State;
use synrace_core::links::Link;
use synrace_core::snapshot::{Snapshot, Verdicts};
use tokio::process::Command;
use tokio::sync::mpsc;
use tracing::{info, warn};

use crate::report::text::printable;

const COMMAND_TIME: Duration = Duration::from_secs(30);
const MAX_WAITING_COMMANDS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
struct Facts {
    states: [State; 2],
    addresses: [Option<IpAddr>; 2],
    is_draining: bool,
    /// `None` without a quota.
    is_exhausted: Option<bool>,
}

impl Facts {
    fn state(&self) -> &'static str {
        match self.states[0].min(self.states[1]) {
            State::Up | State::Degraded if self.is_draining => "draining",
            state => state.name(),
        }
    }
}

struct Job {
    command: String,
    environment: Vec<(&'static str, String)>,
}

pub struct LinkChanges {
    /// By link.
    told: BTreeMap<String, Facts>,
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
        let told = BTreeMap::new();
        Self { told, jobs }
    }

    pub fn tell(&mut self, verdicts: &Verdicts) {
        let Snapshot {
            config,
            links,
            site,
        } = &*verdicts.snapshot;
        (self.told).retain(|name, _| links.iter().any(|link| link.name == *name));
        for link in links {
            let name = &link.name;
            let facts = Facts {
                states: Family::ALL.map(|family| verdicts.state(link, family)),
                addresses: link.uplinks.map(|uplink| uplink.address),
                is_draining: site.draining.contains(link.slot),
                is_exhausted: (config.wan(name).and_then(|wan| wan.quota()))
                    .map(|_| link.over_quota.is_some()),
            };
            let before = self.told.get(name).copied();
            let is_queued = |command: &String| {
                let (command, environment) =
                    (command.clone(), environment(name, facts, before, verdicts));
                self.jobs
                    .try_send(Job {
                        command,
                        environment,
                    })
                    .is_ok()
            };
            // If the queue is full, the change is told later, as it stands then.
            if before != Some(facts) && config.on_link_change.as_ref().is_none_or(is_queued) {
                let [ipv4, ipv6] = Family::ALL.map(|family| describe(link, family, verdicts));
                info!(
                    "{}",
                    printable(&format!("{name} is {}: {ipv4}; {ipv6}", facts.state()))
                );
                self.told.insert(name.clone(), facts);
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
    format!(
        "{family} {}{address}{reason}",
        verdicts.state(link, family).name()
    )
}

fn environment(
    name: &str,
    facts: Facts,
    before: Option<Facts>,
    verdicts: &Verdicts,
) -> Vec<(&'static str, String)> {
    let text = |address: Option<IpAddr>| address.map(|ip| ip.to_string()).unwrap_or_default();
    let address = |family| {
        text(
            verdicts
                .preferred(family)
                .and_then(|link| link.uplink(family).address),
        )
    };
    let preferred = Family::ALL
        .into_iter()
        .find_map(|family| verdicts.preferred(family));
    let quota = match facts.is_exhausted {
        Some(true) => "exhausted",
        Some(false) => "available",
        None => "",
    };
    vec![
        ("SYNRACE_LINK", name.into()),
        ("SYNRACE_STATE", facts.state().into()),
        (
            "SYNRACE_PREVIOUS_STATE",
            before.map_or("unknown", |old| old.state()).into(),
        ),
        ("SYNRACE_IPV4", text(facts.addresses[0])),
        ("SYNRACE_IPV6", text(facts.addresses[1])),
        ("SYNRACE_IPV4_STATE", facts.states[0].name().into()),
        ("SYNRACE_IPV6_STATE", facts.states[1].name().into()),
        ("SYNRACE_QUOTA", quota.into()),
        (
            "SYNRACE_PREFERRED_LINK",
            preferred.map(|link| link.name.clone()).unwrap_or_default(),
        ),
        ("SYNRACE_PREFERRED_IPV4", address(Family::V4)),
        ("SYNRACE_PREFERRED_IPV6", address(Family::V6)),
    ]
}

#[cfg(test)]
mod tests {
    use synrace_core::{config, links};

    use super::*;

    #[test]
    fn a_change_is_told_once_and_waits_while_the_queue_is_full() {
        let config = config::parse("on_link_change = 'true'").unwrap();
        let links = links::discover(
            &config,
            &synrace_net::example::network(2),
            &Default::default(),
        );
        let snapshot = Snapshot {
            config,
            links,
            ..Snapshot::default()
        }
        .into();
        let verdicts = Verdicts {
            snapshot,
            ..Verdicts::default()
        };
        let ((jobs, mut queue), told) = (mpsc::channel(1), BTreeMap::new());
        let mut changes = LinkChanges { told, jobs };
        let told = [(); 3].map(|()| {
            changes.tell(&verdicts);
            queue
                .try_recv()
                .map(|job| job.environment[0].1.clone())
                .unwrap_or_default()
        });
        assert_eq!(told, ["wan2", "wan1", ""]);
    }
}
