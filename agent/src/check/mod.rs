//! `synrace check`: what would keep synrace from working here, or change what the user's own
//! rules mean. It only reads.

mod bond;
mod finding;
mod firewall;
mod hub;
mod machine;
mod metering;
mod policy;
mod router;
mod tunnels;

use std::io::Write;
use std::iter::{chain, once};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result, ensure};
use synrace_common::Site;
use synrace_core::config::{Config, FastPath};
use synrace_core::snapshot::Snapshot;
use synrace_core::{aliases, fast_path, links};
use synrace_linux::{driver, network, ruleset, sysctls};
use synrace_net::Network;
use tracing::warn;

use crate::config::bond::Bond;
use crate::config::web::Web;
use crate::config::{self, Options, sandbox};
use crate::datapath::hooks::Hooks;
use crate::datapath::{features, pins};
use crate::exemptions::{self, Exemptions};
use crate::folders::Folders;
use crate::install;
use crate::preflight;
use finding::{Finding, Severity, failure};
use router::Router;

/// A generated firewall can have thousands of rules of one kind. With `skip_netfilter` there is no
/// limit, as any of them may be what kept something out.
const MAX_LOGGED: usize = 20;

pub fn run(out: &mut impl Write, options: &Options, folders: &Folders) -> Result<()> {
    let mut findings = match config::hub::Options::instead_of(options.file(), options.metrics) {
        Some(of_hub) => hub::diagnose(&of_hub),
        None => {
            ensure!(
                !crate::hub::is_installed(),
                "this is a hub; name its file, as in `synrace check --config /etc/synrace/hub.toml`"
            );
            diagnose(options, folders)
        }
    };
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    for finding in &findings {
        write!(out, "{finding}")?;
    }
    out.flush()?;
    ensure!(
        findings.iter().all(|f| f.severity != Severity::Error),
        "the check found errors; each is listed with its cure"
    );
    Ok(())
}

/// For the agent's log, at a start and a reload. The kernel takes seconds to list a ruleset with
/// thousands of sets, which must not stall the agent, so this has a thread of its own.
pub fn warn_about_setup(snapshot: Snapshot) {
    static LATEST: Mutex<Option<Snapshot>> = Mutex::new(None);
    static TURN: Mutex<()> = Mutex::new(());
    let latest = || LATEST.lock().unwrap_or_else(PoisonError::into_inner);
    let is_thread_waiting = latest().replace(snapshot).is_some();
    if is_thread_waiting {
        return;
    }
    let started = thread::Builder::new().spawn(move || {
        let _turn = TURN.lock();
        let request = latest().take();
        if let Some(snapshot) = request {
            log_warnings(&snapshot);
        }
    });
    if let Err(error) = started {
        latest().take();
        warn!("cannot look at the firewall ({error}); run `synrace check`");
    }
}

/// What a reload tells the operator at once.
pub fn mistakes_in(Snapshot { config, links, .. }: &Snapshot) -> Vec<String> {
    let of = |network| {
        likely_mistakes(Router {
            config,
            network: &network,
            links,
        })
    };
    let findings = network::current().map(of).unwrap_or_default();
    findings.into_iter().map(|finding| finding.text).collect()
}

fn log_warnings(Snapshot { config, links, .. }: &Snapshot) {
    let mut findings = match network::current().context("cannot read the network") {
        Ok(ref network) => {
            let router = Router {
                config,
                network,
                links,
            };
            [
                likely_mistakes(router),
                tunnels::examine(router),
                examine_firewall(router),
            ]
            .concat()
        }
        Err(error) => vec![failure(&error)],
    };
    findings.retain(|finding| finding.severity <= Severity::Warning);
    let limit = match config.skip_netfilter {
        true => usize::MAX,
        false => MAX_LOGGED,
    };
    for finding in findings.iter().take(limit) {
        warn!(target: "reload", "{}", finding.on_one_line());
    }
    if findings.len() > limit {
        warn!(target: "reload", "there are more such warnings; `synrace check` lists them all");
    }
}

fn diagnose(options: &Options, folders: &Folders) -> Vec<Finding> {
    let config = options.load();
    let privileges = preflight::require_privileges();
    let bpffs = preflight::require_bpffs(&folders.pin_dir);
    let mut findings = vec![
        verdict(&config, "the configuration is valid"),
        verdict(&bpffs, "the BPF filesystem is mounted"),
    ];
    if let Err(error) = &privileges {
        let text =
            format!("the kernel, the firewall and the fast path were not checked: {error:#}");
        findings.push(Severity::Warning.says(text));
    } else {
        findings.push(verdict(
            &features::require_all(),
            "the kernel has the BPF features that synrace needs",
        ));
        let bond = config.iter().flat_map(|(_, bond)| bond);
        let files = chain(options.file(), bond.map(|bond| bond.key_file.as_path()));
        findings.extend(files.filter_map(unreadable_for_service));
        if let Ok((config, _)) = &config {
            let beside = |named| options.file().map(|file| file.with_file_name(named));
            let lists = config
                .rule
                .iter()
                .flat_map(|rule| rule.files())
                .filter_map(beside);
            let token = config.web.iter().filter_map(|web| web.token_file.clone());
            findings.extend(chain(lists, token).filter_map(|file| unreadable_for_service(&file)));
            findings.extend(
                config
                    .log
                    .flows
                    .iter()
                    .filter_map(|file| unwritable_for_service(file)),
            );
            findings.extend(Web::of(config).err().iter().map(failure));
        }
    }
    if let Ok((config, bond)) = &config {
        let examined = examine_router(config, bond.as_ref(), folders, privileges.is_ok());
        findings.extend(examined.unwrap_or_else(|error| vec![failure(&error)]));
    }
    findings
}

fn unwritable_for_service(file: &Path) -> Option<Finding> {
    let cure =
        "put the flow log into /var/log/synrace, or add its folder to the unit's ReadWritePaths";
    (!sandbox::is_writable(file))
        .then(|| Severity::Warning.says(format!("synrace.service cannot keep {file:?}; {cure}")))
}

/// Only a warning, as synrace may be run in another way.
fn unreadable_for_service(file: &Path) -> Option<Finding> {
    let obstacle = sandbox::obstacle(file)?;
    Some(Severity::Warning.says(format!("synrace.service cannot read {file:?}: {obstacle}")))
}

fn verdict<T>(outcome: &Result<T>, when_fine: &str) -> Finding {
    (outcome.as_ref()).map_or_else(failure, |_| Severity::Ok.says(when_fine))
}

fn examine_router(
    config: &Config,
    bond: Option<&Bond>,
    folders: &Folders,
    is_privileged: bool,
) -> Result<Vec<Finding>> {
    let network = network::current().context("cannot read the network")?;
    let (mut site, mut findings) = (Site::default(), Vec::new());
    if is_privileged {
        match installed_site(folders, &network) {
            Ok(installed) => site = installed,
            Err(error) => findings.push(failure(&error)),
        }
    }
    findings.extend((links::check_names(config, &network, &site).err().iter()).map(failure));
    let router = Router {
        config,
        network: &network,
        links: &links::discover(config, &network, &site),
    };
    findings.extend(machine::examine(router, &sysctls::read));
    findings.extend(likely_mistakes(router));
    findings.extend(tunnels::examine(router));
    findings.extend(metering::modems(router, Path::new("/sys/class/net")));
    if let Some(bond) = bond {
        findings.extend(is_privileged.then(|| bond::key(bond)));
        findings.extend(bond::devices(router, Path::new("/dev/net/tun")));
        findings.extend(bond::namespaces(bond, sysctls::read));
        findings.extend(bond::apparmor(bond, Path::new("/proc")));
        findings.extend(bond::reachability(router, bond));
    }
    if is_privileged {
        findings.extend(metering::saved_counts(&folders.quota_file()));
        findings.extend(fast_paths(router, folders));
        findings.extend(exempt_flows(router));
        findings.extend(examine_firewall(router));
    }
    Ok(findings)
}

fn likely_mistakes(
    Router {
        config,
        network,
        links,
    }: Router,
) -> Vec<Finding> {
    let all = [
        config.warnings.clone(),
        links::absent_lans(config, network),
        aliases::problems(config, links, network),
    ];
    all.into_iter()
        .flatten()
        .map(|text| Severity::Warning.says(text))
        .collect()
}

/// What `run` would adopt.
fn installed_site(folders: &Folders, network: &Network) -> Result<Site> {
    match pins::installed_site(&folders.pin_dir)? {
        Some(site) => Ok(site),
        None => install::require_absence(network).map(|()| Site::default()),
    }
}

fn fast_paths(router: Router, folders: &Folders) -> Vec<Finding> {
    let mut hooks = Hooks::new(folders.hooks());
    let wans = router.links.iter().map(|link| &link.name);
    let names = router.config.lan.iter().chain(wans);
    (names.filter_map(|name| router.network.interface(name)))
        .flat_map(|interface| {
            let choice = hooks.choose_fast_path(router.config, interface);
            let reason = &choice.reason;
            let gets = match choice.path {
                FastPath::Off => format!("no fast path: {reason}"),
                FastPath::Xdp => format!("the XDP fast path: {reason}"),
                FastPath::Tc | FastPath::Auto => format!("the TC fast path: {reason}"),
            };
            let path = Severity::Ok.says(format!("{} gets {gets}", interface.name));
            let obstacle = choice.obstacle_to_skipping(router.config, &interface.name);
            let hazard = fast_path::xdp_hazards(&interface.name, &driver::of(interface));
            let warnings = chain(obstacle, hazard.filter(|_| choice.path == FastPath::Xdp));
            once(path).chain(warnings.map(|text| Severity::Warning.says(text)))
        })
        .collect()
}

fn exempt_flows(router: Router) -> Vec<Finding> {
    let passages = exemptions::passages(router.config, router.links, router.network);
    // `examine_firewall` reports a failure.
    let found = Exemptions::find(&passages, &exemptions::legacy_tables()).unwrap_or_default();
    (found
        .reasons
        .iter()
        .map(|reason| Severity::Note.says(reason.to_string())))
    .collect()
}

fn examine_firewall(router: Router) -> Vec<Finding> {
    let mut findings = match ruleset::read(&install::all_tables()) {
        Ok(found) => firewall::examine(router, &found, &ruleset::legacy_tables()),
        Err(error) => vec![Severity::Warning.says(format!("{error:#}"))],
    };
    findings.extend(policy::examine(router));
    findings
}
