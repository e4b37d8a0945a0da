//! `synrace hub`: runs `synrace-hub` as a daemon, and answers the operator.

use std::future::pending;
use std::mem;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use synrace_hub::{Config, DEVICE, Installation, other_firewalls};
use synrace_linux::watch::{Change, Watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tracing::{info, warn};

use crate::config::hub::Options;
use crate::folders::Folders;
use crate::report::hub::{HubStatus, PeerStatus};
use crate::report::text::printable;
use crate::serve::protocol::{Reply, Request};
use crate::serve::{self, Server};
use crate::{log, preflight};

/// How often to look at what the kernel does not announce, and to retry what failed.
const INSPECTION: Duration = Duration::from_secs(1);
/// Changes come in bursts, and each reconcile reads the whole network.
const LEAST_PAUSE: Duration = Duration::from_millis(20);

struct Hub {
    config: Config,
    installation: Installation,
    /// What the latest reconcile or inspection failed with.
    failure: Option<String>,
    other_firewalls: OtherFirewalls,
}

/// The kernel can take seconds to list a large ruleset, so another thread reads it.
#[derive(Default)]
struct OtherFirewalls {
    is_current: bool,
    reading: Option<JoinHandle<Vec<String>>>,
    warnings: Vec<String>,
}

pub fn run(options: &Options, folders: &Folders) -> Result<()> {
    preflight::reserve_descriptors()?;
    let (config, metrics) = options.load()?;
    preflight::require_network_privileges()?;
    let _claim = folders.claim_run_dir()?;
    serve::run(folders, async {
        let server = Server::start(folders, metrics, false)?;
        let watch = Watch::open(&[])?;
        let installation = Installation::start(&config, folders.hub_sysctls())?;
        let (listen, key) = (config.settings.listen, config.settings.key.public());
        info!("the hub listens on {listen}, with the public key {key}");
        server.announce_ready();
        let hub = Hub {
            config,
            installation,
            failure: None,
            other_firewalls: OtherFirewalls::default(),
        };
        hub.serve(options, server, watch).await
    })
}

pub fn is_installed() -> bool {
    Path::new("/sys/class/net").join(DEVICE).exists()
}

/// For the commands that work without asking an agent.
pub fn require_absence(command: &str) -> Result<()> {
    ensure!(!is_installed(), only_for_routers(command));
    Ok(())
}

fn only_for_routers(command: &str) -> anyhow::Error {
    anyhow!(
        "this is a hub, and `{command}` is for routers; `synrace status` shows the hub's peers, and `synrace down` removes it"
    )
}

impl Hub {
    async fn serve(
        mut self,
        options: &Options,
        mut server: Server,
        mut watch: Watch,
    ) -> Result<()> {
        let mut inspections = interval(INSPECTION);
        inspections.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut next_reconcile, no_sets) = (None, Default::default());
        loop {
            tokio::select! {
                changed = watch.changed(&no_sets) => {
                    self.other_firewalls.is_current &= changed? == Change::Network;
                    next_reconcile.get_or_insert(Instant::now() + LEAST_PAUSE);
                }
                () = sleep_until(next_reconcile.unwrap_or_else(Instant::now)), if next_reconcile.is_some() => {
                    next_reconcile = None;
                    self.attempt(Installation::reconcile);
                }
                _ = inspections.tick() => self.inspect(),
                () = self.other_firewalls.collect() => {}
                call = server.next() => {
                    let reply = match call.request {
                        Request::Status => self.status().map(|status| Reply::HubStatus(status.into())),
                        Request::Reload => server.reload(options.load(), |config| self.reload(config)),
                        Request::Stop => break,
                        Request::Overview => Err(only_for_routers("top")),
                        Request::Explain(_) => Err(only_for_routers("explain")),
                        Request::History | Request::Kill(_) => Err(only_for_routers("flows")),
                        Request::Drain(_) => Err(only_for_routers("drain")),
                        Request::Undrain(_) => Err(only_for_routers("undrain")),
                    };
                    call.answer(reply);
                }
            }
        }
        info!("stopping; the device and the nftables table stay until `synrace down`");
        Ok(())
    }

    fn inspect(&mut self) {
        match self.failure.is_none() && self.installation.is_running() {
            true => self.attempt(Installation::inspect),
            false => self.attempt(Installation::reconcile),
        }
        let firewalls = &mut self.other_firewalls;
        if firewalls.reading.is_none() && !mem::replace(&mut firewalls.is_current, true) {
            let needs = other_firewalls::Needs::of(&self.config, self.installation.families());
            let read = move || other_firewalls::warnings(&needs);
            firewalls.reading = Some(spawn_blocking(read));
        }
    }

    fn attempt(&mut self, step: fn(&mut Installation, &Config) -> Result<()>) {
        let families = self.installation.families();
        let outcome = step(&mut self.installation, &self.config);
        self.failure = (outcome.as_ref().err()).map(|error| printable(&format!("{error:#}")));
        log::fault(outcome);
        self.other_firewalls.is_current &= families == self.installation.families();
    }

    fn reload(&mut self, config: Config) -> Result<()> {
        ensure!(
            config.settings == self.config.settings,
            "`listen`, `egress` and the key cannot change while the hub runs; restart it"
        );
        self.config = config;
        self.other_firewalls.is_current = false;
        self.attempt(Installation::reconcile);
        Ok(())
    }

    fn status(&self) -> Result<HubStatus> {
        let report = (self.installation.report())
            .context("the hub is running but carries nothing; its log says why")?;
        let (settings, configured) = (&self.config.settings, &self.config.peers);
        let peers = report.peers.into_iter().map(|bond| {
            let peer = (configured.iter()).find(|peer| peer.public_key == bond.public_key);
            let name = peer.and_then(|peer| peer.name.clone());
            PeerStatus { name, bond }
        });
        let warnings = self.failure.iter().chain(&self.other_firewalls.warnings);
        Ok(HubStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            listen: settings.listen,
            public_key: settings.key.public(),
            egress: settings.egress.clone(),
            families: self.installation.families(),
            peers: peers.collect(),
            pending_handshakes: report.pending_handshakes,
            drops: report.drops,
            warnings: warnings.cloned().collect(),
        })
    }
}

impl OtherFirewalls {
    /// Waits for a reading to end, and logs what is new in it.
    async fn collect(&mut self) {
        let Some(reading) = &mut self.reading else {
            return pending().await;
        };
        let warnings = reading.await.unwrap_or_default();
        for warning in warnings.iter().filter(|new| !self.warnings.contains(new)) {
            warn!("{}", printable(warning));
        }
        (self.reading, self.warnings) = (None, warnings);
    }
}
