//! The control thread. It reads the configuration, loads the datapath, keeps routes and nftables in
//! line, and answers requests. Any of that may take seconds, so no packet waits for it.

mod attachments;
mod bond;
mod explain;
mod firewall;
mod fitting;
mod kill;
mod link_changes;
mod memory;
mod router;
mod schedule;
mod status;
mod sweep;
mod usage;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use chrono::Utc;
use synrace_common::{Family, RefusedHost};
use synrace_core::names::made_up_hop;
use synrace_core::snapshot::Verdicts;
use synrace_linux::watch::{Change, Watch};
use tokio::sync::mpsc::Receiver;
use tracing::{info, warn};

use crate::config::Options;
use crate::config::web::Web;
use crate::datapath::features;
use crate::flows::log::FlowLog;
use crate::folders::Folders;
use crate::race::Notice;
use crate::report::history::{HOUR_STEP, History};
use crate::serve::protocol::{Reply, Request};
use crate::serve::{self, Call, Page, Server};
use crate::{check, log, preflight};
use link_changes::LinkChanges;
use memory::MemoryFile;
use router::{Router, Settings};
use schedule::Schedule;
use sweep::Sweep;

struct Control<'a> {
    options: &'a Options,
    server: Server,
    watch: Watch,
    notices: Receiver<Notice>,
    /// The race thread's latest.
    verdicts: Verdicts,
    router: Router,
    schedule: Schedule,
    sweep: Sweep,
    link_changes: LinkChanges,
    memory: MemoryFile,
    flow_log: FlowLog,
    /// It is kept only for the status page.
    history: History,
    history_due: Instant,
}

pub fn run(options: &Options, is_early: bool, folders: &Folders) -> Result<()> {
    preflight::reserve_descriptors()?;
    let settings = Settings::load(options)?;
    preflight::require_privileges()?;
    features::require_all()?;
    preflight::require_bpffs(&folders.pin_dir)?;
    let _claim = folders.claim()?;
    serve::run(folders, async {
        let mut control = Control::start(options, is_early, settings, folders)?;
        let outcome = control.serve().await;
        control.stop();
        outcome
    })
}

impl<'a> Control<'a> {
    fn start(
        options: &'a Options,
        is_early: bool,
        settings: Settings,
        folders: &Folders,
    ) -> Result<Self> {
        let mut watch = Watch::open(&Family::ALL.map(made_up_hop))?;
        let adopted = Router::find_installed(&settings, is_early, folders)?;
        let mut server = Server::start(folders, settings.config.metrics, is_early)?;
        server.show(prepare_page(
            &settings,
            &folders.pin_dir,
            is_early,
            &server,
        )?);
        let sweep = Sweep::starting(Instant::now())?;
        let (mut router, notices) = Router::start(settings, folders, adopted)?;
        // Ignore the change that our own table made. The first reconcile covers any other.
        watch.skip_firewall_changes();
        router.firewall.is_outdated = true;
        let now = Instant::now();
        let mut control = Self {
            options,
            server,
            watch,
            notices,
            // Until the first verdicts, the sweep needs the timeouts and epochs of what is adopted.
            verdicts: Verdicts {
                site: adopted.unwrap_or_default(),
                ..Verdicts::default()
            },
            router,
            schedule: Schedule::starting(now),
            sweep,
            link_changes: LinkChanges::start(),
            memory: MemoryFile::new(folders.memory_file()),
            flow_log: FlowLog::new(&folders.pin_dir),
            history: History::default(),
            history_due: now,
        };
        log::fault(
            control
                .flow_log
                .follow(&control.router.snapshot().config.log),
        );
        log::fault(control.memory.restore(&control.router.race));
        control.take_notices();
        check::warn_about_setup(control.router.snapshot().clone());
        let links = control.router.snapshot().links.iter();
        let names: Vec<_> = links.map(|link| &link.name).collect();
        let how = adopted.map_or("installed", |_| "adopted");
        info!("{how} the datapath; racing on {names:?}");
        control.server.announce_ready();
        Ok(control)
    }

    async fn serve(&mut self) -> Result<()> {
        loop {
            let due = self.do_what_is_due();
            // While notices keep coming, nothing else would let the sockets and signals be heard.
            tokio::task::yield_now().await;
            tokio::select! {
                () = tokio::time::sleep_until(due.into()) => {}
                notice = self.notices.recv() => self.on_notice(notice.context("the race thread has failed")?),
                change = self.watch.changed(&self.router.firewall.sets_read) => self.on_change(change?),
                () = self.router.bond.changed.notified() => self.follow_bond(),
                call = self.server.next() => match call.request {
                    Request::Stop => return Ok(()),
                    _ => self.answer(call),
                },
            }
        }
    }

    /// Returns when it is next needed. A step that fails is tried again later.
    fn do_what_is_due(&mut self) -> Instant {
        self.take_notices();
        let (now, datapath) = (Instant::now(), &self.router.datapath);
        if now >= self.sweep.due {
            log::fault(self.sweep.step(now, datapath, &self.verdicts));
        }
        if now >= self.router.usage.due && self.router.count_bytes() {
            self.schedule.note_change();
        }
        if now >= self.memory.due {
            log::fault(self.memory.save(&self.router.race));
        }
        if self.server.page.is_some() && now >= self.history_due {
            log::fault(self.record_history());
        }
        if self.router.bond.has_died() {
            warn!("the bond will be started again");
            self.follow_bond();
        }
        if now >= self.schedule.due() {
            let outcome = self.reconcile_or_inspect();
            self.schedule
                .note_pass(now, Instant::now(), outcome.is_ok());
            log::fault(outcome);
        }
        let due = self.sweep.due.min(self.router.usage.due);
        due.min(self.schedule.due())
    }

    fn reconcile_or_inspect(&mut self) -> Result<()> {
        // A change is reported only now if the queue of commands was full.
        self.link_changes.report(&self.verdicts);
        self.sweep.hurry_if_overflowing(&self.router.datapath)?;
        let outcome = match self.schedule.needs_reconciling()
            || !self.router.attachments.are_intact()
            || self.router.firewall.has_other_legacy_tables()
        {
            true => (self.router.reconcile()).and(self.ensure_helpers()),
            false => self.router.inspect(),
        };
        outcome.and(self.router.finish_migration())
    }

    fn ensure_helpers(&mut self) -> Result<()> {
        self.router.fitting.ensure_helpers(&self.verdicts)
    }

    fn on_change(&mut self, change: Change) {
        if change != Change::Network {
            self.router.firewall.changed_at = Some(Instant::now());
        }
        self.router.firewall.is_outdated |= change == Change::Firewall;
        match change {
            Change::Sets => log::fault(self.router.publish()),
            Change::Network | Change::Firewall => self.schedule.note_change(),
        }
    }

    fn take_notices(&mut self) {
        for _ in 0..self.notices.len() {
            if let Ok(notice) = self.notices.try_recv() {
                self.on_notice(notice);
            }
        }
    }

    fn on_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Verdicts(verdicts) => {
                if verdicts.ends_more_flows_than(&self.verdicts) {
                    self.sweep.restart(Instant::now());
                }
                if self.router.heed_probes(&verdicts.site) {
                    self.schedule.note_change();
                }
                self.link_changes.report(&verdicts);
                self.history_due = Instant::now();
                self.verdicts = *verdicts;
                if self.ensure_helpers().is_err() {
                    self.schedule.note_change();
                }
            }
            Notice::HostRefused(host) => warn!("{}", describe_refusal(&host)),
            Notice::Info(text) => info!("{text}"),
            Notice::Fault(error) => log::fault(Err(error)),
        }
    }

    fn follow_bond(&mut self) {
        // A family that no link has is routed only while the bond reaches it.
        self.schedule.note_change();
        log::fault(self.router.publish());
    }

    fn answer(&mut self, call: Call) {
        let done = |()| Reply::Done;
        let reply = match &call.request {
            Request::Status | Request::Overview => {
                if self.router.count_bytes() {
                    self.schedule.note_change();
                }
                status::gather(&mut self.router, &self.flow_log).map(|overview| {
                    match call.request {
                        Request::Status => Reply::Status(overview.status.into()),
                        _ => Reply::Overview(overview.into()),
                    }
                })
            }
            Request::Explain(question) => {
                explain::explain(question, &self.router.datapath, &self.verdicts)
                    .map(|answer| Reply::Explanation(answer.into()))
            }
            Request::History => self
                .record_history()
                .map(|()| Reply::History(self.history.clone().into())),
            Request::Kill(filter) => kill::kill(filter, &self.router.datapath).map(Reply::Killed),
            Request::Reload => self.reload(),
            Request::Drain(link) => self.router.set_draining(link, true).map(done),
            Request::Undrain(link) => self.router.set_draining(link, false).map(done),
            Request::Stop => Ok(Reply::Done),
        };
        // By the time a client has the reply, the log shows what the request caused.
        self.take_notices();
        call.answer(reply);
    }

    fn reload(&mut self) -> Result<Reply> {
        let loaded = Settings::load(self.options).and_then(|new| {
            let page = prepare_page(&new, &self.router.datapath.pin_dir, false, &self.server)?;
            let metrics = new.config.metrics;
            Ok(((new, page), metrics))
        });
        let mut next_page = None;
        let reply = self.server.reload(loaded, |(settings, page)| {
            // Another reconcile retries whatever fails here.
            self.schedule.note_change();
            let reloaded = self.router.reload(settings);
            // A walk cannot go on in a new table.
            self.sweep.restart(Instant::now());
            reloaded?;
            next_page = page;
            log::fault(self.router.reconcile());
            check::warn_about_setup(self.router.snapshot().clone());
            Ok(())
        })?;
        self.server.show(next_page);
        self.history_due = Instant::now();
        log::fault(self.flow_log.follow(&self.router.snapshot().config.log));
        let warnings = check::mistakes_in(self.router.snapshot());
        Ok(if warnings.is_empty() {
            reply
        } else {
            Reply::Warnings(warnings)
        })
    }

    fn record_history(&mut self) -> Result<()> {
        self.history_due = Instant::now() + Duration::from_secs(HOUR_STEP.unsigned_abs());
        let overview = status::gather(&mut self.router, &self.flow_log)?;
        self.history
            .record(Utc::now().timestamp(), &overview.status);
        Ok(())
    }

    fn stop(&mut self) {
        log::fault(self.memory.save(&self.router.race));
        self.router.stop();
        self.flow_log.stop();
        self.take_notices();
        info!("stopped; the datapath goes on without the agent until `synrace down`");
    }
}

fn prepare_page(
    settings: &Settings,
    pin_dir: &Path,
    is_early: bool,
    server: &Server,
) -> Result<Option<Page>> {
    let prepare = |web| Page::prepare(web, pin_dir, is_early, server.page.as_ref());
    Web::of(&settings.config)?.map(prepare).transpose()
}

fn describe_refusal(host: &RefusedHost) -> String {
    let RefusedHost { address, flows, .. } = host;
    let why = match host.is_at_limit {
        true => "which is all that max_flows_per_host allows",
        false => {
            "and the flow table is short of room; raise max_flows if that is no attack or fault"
        }
    };
    format!("refusing new flows of {address}: it has {flows}, {why}")
}
