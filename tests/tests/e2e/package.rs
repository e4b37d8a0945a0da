//! The .deb, installed by dpkg onto overlays that only the lab's router sees.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use synrace_lab::agent::Status;
use synrace_lab::{Family, Host, Lab, PATIENCE, Process, wait_until};

use crate::bond::sites::{MODES, ONLY_BOND, assert_downloads, two_veths};
use crate::snapshot::Snapshot;
use crate::support::slow_and_fast;

const ROUTER: Unit = Unit(include_str!("../../../packaging/synrace.service"));
const HUB: Unit = Unit(include_str!("../../../packaging/synrace-hub.service"));
const UNITS: &str = "synrace.service synrace-hub.service";
const POLICY: &str = "/usr/sbin/policy-rc.d";
/// What `systemctl enable synrace` makes.
const ENABLED: &str = "/etc/systemd/system/multi-user.target.wants/synrace.service";

struct Unit(&'static str);

impl Unit {
    fn setting(&self, key: &str) -> &'static str {
        let value = |line: &'static str| line.strip_prefix(key)?.strip_prefix('=');
        self.0.lines().find_map(value).expect("the unit sets it")
    }

    /// With no more than the unit's capabilities.
    fn confined(&self, command: &str) -> String {
        let set = self.setting("CapabilityBoundingSet").to_lowercase();
        let set = set.replace("cap_", "+").replace(' ', ",");
        format!("setpriv --no-new-privs --bounding-set=-all,{set} {command}")
    }

    fn command(&self, key: &str) -> String {
        self.confined(self.setting(key))
    }
}

fn deb() -> PathBuf {
    // Cargo names this folder inside `target/`, wherever that is.
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("../debian/synrace.deb")
}

/// From here on, what is written to the system's folders ends with the host. systemd seems to be
/// running, but `systemctl` only notes its arguments.
fn make_disposable(host: &Host) {
    (host.enter(|| fs::copy(deb(), "/run/synrace.deb"))).expect("`cargo xtask package` builds it");
    host.run("mount --mkdir -t tmpfs tmpfs /run/layers");
    for folder in ["etc", "usr", "var"] {
        let layer = format!("/run/layers/{folder}");
        host.run(&format!("mkdir -p {layer}/upper {layer}/work"));
        host.run(&format!(
            "mount -t overlay -o lowerdir=/{folder},upperdir={layer}/upper,workdir={layer}/work \
             overlay /{folder}"
        ));
    }
    // The overlays keep it alive, and snapshots of /run no longer see it.
    host.run("umount --lazy /run/layers");
    host.run("mkdir -p /run/systemd/system");
    // Container images have one.
    host.run(&format!("rm -f {POLICY}"));
    let noting = "#!/bin/sh\necho \"$*\" >>/run/systemctl.log\n";
    host.write("/usr/bin/systemctl", noting);
    host.run("chmod +x /usr/bin/systemctl");
}

/// Returns what the package asked of systemd.
fn dpkg(host: &Host, action: &str) -> String {
    host.write("/run/systemctl.log", "");
    // Container images tell dpkg to leave documentation out.
    host.run(&format!("dpkg --no-triggers --path-include=* {action}"));
    let log = host.read("/run/systemctl.log");
    // Debian's helpers ask questions too.
    let orders = log.lines().filter(|line| !line.contains("is-enabled"));
    orders.map(|line| format!("{line}\n")).collect()
}

/// Returns once the agent has said that it is ready.
fn start_notifying(router: &Host, command: &str) -> Process {
    let socket = router.enter(|| UnixDatagram::bind("/run/notify")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let agent = router.spawn(&format!("env NOTIFY_SOCKET=/run/notify {command}"));
    let mut message = [0; 64];
    let heard = socket.recv(&mut message);
    assert!(
        message.starts_with(b"READY=1"),
        "{heard:?}: {}",
        agent.stderr()
    );
    router.run("rm /run/notify");
    agent
}

#[track_caller]
fn assert_races(lab: &Lab) {
    for family in Family::BOTH {
        assert_eq!(lab.download(family, 100_000).wan, 2);
    }
}

#[test]
fn it_installs_races_upgrades_and_leaves_nothing_behind() {
    let lab = slow_and_fast().usual_firewall().build();
    let router = &lab.router;
    make_disposable(router);
    assert_eq!(
        dpkg(router, "--install /run/synrace.deb"),
        "daemon-reload\n"
    );
    assert!(!router.try_run("/usr/sbin/synrace status").succeeded());

    let verdict = router.try_run(&format!("systemd-analyze verify --man=no {UNITS}"));
    assert!(
        verdict.succeeded() && !verdict.stderr.contains("synrace"),
        "{verdict:?}"
    );
    assert!(
        router
            .run("zcat /usr/share/man/man8/synrace-run.8.gz")
            .contains(r"\-\-wan")
    );
    assert!(
        router
            .read("/usr/share/bash-completion/completions/synrace")
            .contains("undrain")
    );
    router.run("promtool check rules /usr/share/synrace/prometheus/alerts.yml");
    router.run("test -s /usr/share/synrace/grafana/dashboard.json");
    router.run("cp /usr/share/doc/synrace/examples/config.toml /etc/synrace/");
    router.run("/usr/sbin/synrace check");
    // The example's command would write to the system's log.
    let config =
        "lan = ['lan']\nwan = [{ interface = 'wan1' }, { interface = 'wan2', quota = '1 GB' }]";
    router.write("/etc/synrace/config.toml", config);

    let before = Snapshot::of(router);
    let mut agent = start_notifying(router, &ROUTER.command("ExecStart"));
    assert_races(&lab);
    router.run(&ROUTER.command("ExecReload"));
    let connection = lab.connect(Family::V4);

    let upgrade = dpkg(router, "--install /run/synrace.deb");
    assert_eq!(upgrade, format!("daemon-reload\ntry-restart {UNITS}\n"));
    assert!(agent.is_running());
    connection.exchange(10_000);
    connection.reset();

    router.hold_strays_back();
    router.run(&format!(
        "ln -s /usr/lib/systemd/system/synrace.service {ENABLED}"
    ));
    assert!(dpkg(router, "--remove synrace").contains(&format!("stop {UNITS}\n")));
    router.run(&format!("test ! -L {ENABLED}"));
    assert!(agent.wait().succeeded());
    before.assert_unchanged(router, "the removal");
    router.run("test -s /var/lib/synrace/quotas.json");
    dpkg(router, "--purge synrace");
    router.run("test ! -e /var/lib/synrace");
    router.run("test -s /etc/synrace/config.toml");
}

#[test]
fn a_policy_that_forbids_it_keeps_the_package_from_touching_the_service() {
    let lab = slow_and_fast().build();
    let router = &lab.router;
    make_disposable(router);
    router.write(POLICY, "#!/bin/sh\nexit 101\n");
    router.run(&format!("chmod +x {POLICY}"));
    dpkg(router, "--install /run/synrace.deb");
    let mut agent = start_notifying(router, "/usr/sbin/synrace run");
    for action in ["--install /run/synrace.deb", "--remove synrace"] {
        let orders = dpkg(router, action);
        assert!(!orders.contains("synrace"), "{action}: {orders}");
    }
    assert!(agent.is_running());
    assert_races(&lab);
}

#[test]
fn it_passes_lintian_and_has_a_changelog_and_the_licences() {
    let (host, deb) = (Host::new("packager"), deb());
    let deb = deb.display();
    host.run(&format!("lintian --no-cfg --fail-on error,warning {deb}"));
    host.run(&format!("dpkg-deb --extract {deb} /run/package"));
    let read = |name: &str| host.run(&format!("zcat /run/package/usr/share/doc/synrace/{name}"));
    let version = host.run(&format!("dpkg-deb --field {deb} Version"));
    assert!(read("changelog.gz").starts_with(&format!("synrace ({})", version.trim())));
    let notices = read("third-party-notices.gz");
    // ring's own file only points to others, which must be there too.
    for wanted in [
        "\naya 0.",
        "\ntokio 1.",
        "Tokio Contributors",
        "Brian Smith",
    ] {
        assert!(notices.contains(wanted), "no {wanted:?}");
    }
    assert!(!notices.contains("\nlibbpf-rs "), "only the tests use it");
}

/// `.ci/run` repeats this one with the binary that `cargo install` makes.
#[test]
fn four_capabilities_are_enough_outside_the_checkout() {
    let lab = slow_and_fast().usual_firewall().build();
    let router = &lab.router;
    router.copy_synrace_to("/run/installed");
    let synrace = |arguments: &str| ROUTER.confined(&format!("/run/installed {arguments}"));
    let config = lab.write_config("");
    let before = Snapshot::of(router);
    let run = synrace(&format!("run --lan lan --config {config}"));
    let mut killed = start_notifying(router, &run);
    assert_races(&lab);
    killed.signal(nix::sys::signal::Signal::SIGKILL);
    killed.wait();

    let mut agent = start_notifying(router, &run);
    lab.write_config("max_flows = 1000");
    for command in ["reload", "status", "flows", "check"] {
        router.run(&synrace(command));
    }
    assert_races(&lab);
    router.hold_strays_back();
    router.run(&synrace("down"));
    let outcome = agent.wait();
    assert!(
        outcome.succeeded() && !outcome.stderr.contains("WARN"),
        "{outcome:?}"
    );
    before.assert_unchanged(router, "`down`");
}

/// Sets the hub up as docs/bonding.md says, on port 443.
#[test]
fn both_ends_of_a_bond_run_with_their_units_capabilities() {
    let lab = two_veths().build();
    let (router, hub) = (&lab.router, lab.hub());
    make_disposable(hub);
    dpkg(hub, "--install /run/synrace.deb");
    let hub_key = hub.run("/usr/sbin/synrace keygen /etc/synrace/hub.key");
    let example = hub.read("/usr/share/doc/synrace/examples/hub.toml");
    let config = (example
        .replace("\n#[", "\n[")
        .replace("\n#public", "\npublic"))
    .replace("...", &router.public_key())
    .replace("7443", "443");
    hub.write("/etc/synrace/hub.toml", &config);
    let unused_key = hub.public_key();
    let before = Snapshot::of(hub);
    let mut far_end = start_notifying(hub, &HUB.command("ExecStart"));
    hub.run(&HUB.command("ExecReload"));

    router.copy_synrace_to("/run/installed");
    for mode in MODES {
        let config = lab.bond_config(mode, ONLY_BOND).replace(":7443", ":443");
        let path = lab.write_config(&config.replace(&unused_key, hub_key.trim()));
        let run = ROUTER.confined(&format!("/run/installed run --lan lan --config {path}"));
        let mut near_end = start_notifying(router, &run);
        wait_until("the bond", || {
            let status = router.run("/run/installed status --json");
            serde_json::from_str::<Status>(&status)
                .unwrap()
                .bond
                .unwrap()
                .up
        });
        assert_downloads(&lab);
        router.hold_strays_back();
        router.run(&ROUTER.confined("/run/installed down"));
        assert!(near_end.wait().succeeded());
    }

    dpkg(hub, "--remove synrace");
    let outcome = far_end.wait();
    assert!(
        outcome.succeeded() && !outcome.stderr.contains("WARN"),
        "{outcome:?}"
    );
    before.assert_unchanged(hub, "the removal");
}
