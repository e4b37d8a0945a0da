//! Byte counts and monthly quotas, with real traffic.

use synrace_lab::{Agent, Family, Lab, Process, wait_until};

use crate::link_changes::create_wan1;
use crate::pinned::*;
use crate::support::{FAST_PATHS, assert_about, offload, plausible_bytes};

const FILE: &str = "/run/state/quotas.json";

/// Server N is reached over link N while that is allowed.
fn config(quota_keys: &str) -> String {
    with_rules(&format!(
        "on_link_change = 'echo $SYNRACE_LINK $SYNRACE_QUOTA >>/run/changes'
        [[wan]]\ninterface = 'wan1'\n{quota_keys}\n[[wan]]\ninterface = 'wan2'"
    ))
}

fn used(agent: &Agent) -> u64 {
    agent.status().link(1).quota.as_ref().unwrap().used_bytes
}

#[track_caller]
fn download(lab: &Lab, bytes: usize) {
    assert_eq!(lab.download(Family::V4, bytes).wan, 1);
}

/// Of over 1 MB, which a quota may cut short.
fn start_download(lab: &Lab) -> Process {
    let curl = "curl --disable --silent --noproxy * --max-time 20 --output /dev/null";
    lab.client()
        .spawn(&format!("{curl} http://{}/1500000", servers(1)[0]))
}

#[track_caller]
fn await_command(lab: &Lab, line: &str) {
    wait_until(line, || {
        let told = lab.router.try_run("cat /run/changes").stdout;
        told.lines().rfind(|told| told.starts_with("wan1")) == Some(line)
    });
}

#[test]
fn bytes_are_counted_on_every_path_and_across_a_new_interface() {
    let lab = veth_site().build();
    let on_path = |path| format!("fast_path = '{path}'\n{}", config(""));
    let agent = lab.start_agent_with_config(&on_path("off"));
    download(&lab, 1_000_000);
    assert_about(&lab, agent.status().link(1).download_bytes, 1_000_000);

    // Nothing asks the agent between this upload and the interface's end.
    let [connection, _] = connections_on(&lab, 1);
    connection.exchange(1_000_000);
    lab.router.run("ip link del wan1");
    create_wan1(&lab);
    agent.await_state(1, "up");
    assert_about(&lab, agent.status().link(1).upload_bytes, 1_000_000);
    assert!(agent.status().link(1).download_bytes > 1_000_000);
    wait_until("wan1 to be used", || connections(&lab, 1)[0].wan == 1);

    let series = r#"synrace_link_bytes_total{direction="download",wan="wan1"}"#;
    for path in FAST_PATHS {
        reload(&lab, &agent, &on_path(path));
        let before = agent.metric(series) as u64;
        download(&lab, 3_000_000);
        assert_about(&lab, agent.metric(series) as u64 - before, 3_000_000);
    }
    assert!(agent.status().link(2).download_bytes < 1_000_000);
}

#[test]
fn the_count_survives_kill_9_a_reboot_and_down() {
    let lab = veth_site().usual_firewall().build();
    let config = config("quota = '1 GB'");
    let mut agent = lab.start_agent_with_config(&config);
    wait_until("the file", || {
        lab.router.try_run(&format!("test -e {FILE}")).succeeded()
    });
    download(&lab, 2_000_000);
    agent.kill();
    download(&lab, 3_000_000);
    agent = lab.start_agent_with_config(&config);
    assert_about(&lab, used(&agent), 5_000_000);

    // Past a hundredth of the quota, the count is on disk without anyone asking.
    download(&lab, 6_000_000);
    wait_until("the count to be saved", || {
        let file: serde_json::Value = serde_json::from_str(&lab.router.read(FILE)).unwrap();
        file["links"]["wan1"]["bytes"].as_u64().unwrap() >= 10_000_000
    });
    agent.kill();
    lab.router.run("ip link del wan1");
    create_wan1(&lab);
    lab.router
        .run("cp /proc/sys/kernel/random/uuid /run/boot_id");
    lab.router
        .run("mount --bind /run/boot_id /proc/sys/kernel/random/boot_id");
    agent = lab.start_agent_with_config(&config);
    let after_reboot = used(&agent);
    let saved = 10_000_000..plausible_bytes(&lab, 11_000_000).end;
    assert!(saved.contains(&after_reboot), "{after_reboot}");

    download(&lab, 1_000_000);
    agent.down();
    lab.router.run("ip link del wan1");
    create_wan1(&lab);
    agent = lab.start_agent_with_config(&config);
    assert_about(&lab, used(&agent) - after_reboot, 1_000_000);
}

#[test]
fn by_default_a_used_up_link_drops_below_every_tier() {
    let lab = veth_site().build();
    let links = |quota| {
        format!(
            "on_link_change = 'echo $SYNRACE_LINK $SYNRACE_QUOTA >>/run/changes'
            [[wan]]\ninterface = 'wan1'\nquota = '{quota}'\n[[wan]]\ninterface = 'wan2'\ntier = 8"
        )
    };
    let mut agent = lab.start_agent_with_config(&links("1 MB"));
    let calls = calls_on(&lab, 1);
    await_command(&lab, "wan1 available");
    let _download = start_download(&lab);
    await_command(&lab, "wan1 exhausted");
    await_calls_on(&lab, &calls, 2);
    assert_eq!(lab.connect(Family::V6).wan, 2);
    assert!(agent.log().contains("wan1 has used up its quota"));
    assert_eq!(agent.metric(r#"synrace_quota_exhausted{wan="wan1"}"#), 1.0);

    agent.kill();
    agent = lab.start_agent_with_config(&links("1 MB"));
    assert_eq!(lab.connect(Family::V4).wan, 2);
    lab.router.run("ip link set wan2 down");
    agent.await_state(2, "down");
    assert_eq!(lab.connect(Family::V4).wan, 1);

    reload(&lab, &agent, &links("1 GB"));
    await_command(&lab, "wan1 available");
}

#[test]
fn alert_changes_nothing_and_stop_ends_even_the_last_links_flows() {
    let lab = veth_site().usual_firewall().build();
    let keys = |action| config(&format!("quota = '1 MB'\nquota_action = '{action}'"));
    let agent = lab.start_agent_with_config(&keys("alert"));
    let (old, _calls) = (connections_on(&lab, 1), calls_on(&lab, 1));
    download(&lab, 1_000_000);
    await_command(&lab, "wan1 exhausted");
    connections_on(&lab, 1);
    old.iter()
        .for_each(|connection| offload(&agent, connection));

    lab.router.run("ip link set wan2 down");
    agent.await_state(2, "down");
    reload(&lab, &agent, &keys("stop"));
    old.iter().for_each(assert_reset);
    let status = agent.status();
    assert_eq!(
        status.link(1).reason.as_deref(),
        Some("stopped by its quota")
    );

    let mut capture = lab.wan(1).capture();
    let refused = || agent.status().drops["no_link"];
    let before = refused();
    let attempt = start_download(&lab);
    wait_until("the calls and the SYN to be dropped", || {
        refused() > before + 20
    });
    assert!(!(capture.with_probes()).any(|packet| servers(1).contains(&packet.destination.ip())));
    drop(attempt);

    reload(
        &lab,
        &agent,
        &config("quota = '1 GB'\nquota_action = 'stop'"),
    );
    agent.await_state(1, "up");
    connections_on(&lab, 1);
}

#[test]
fn a_new_month_brings_a_stopped_link_back() {
    let lab = veth_site().build();
    let config = config("quota = '1 MB'\nquota_action = 'stop'");
    let mut agent = lab.start_agent_with_config(&config);
    let _download = start_download(&lab);
    agent.await_state(1, "down");
    agent.terminate();

    let mut file: serde_json::Value = serde_json::from_str(&lab.router.read(FILE)).unwrap();
    let account = &mut file["links"]["wan1"];
    let mut date = lab.router.command("date");
    let first = account["month"].as_str().unwrap();
    let earlier = date
        .args(["+%F", "-d", &format!("{first} -1 month")])
        .output()
        .unwrap();
    account["month"] = str::from_utf8(&earlier.stdout).unwrap().trim().into();
    account["today"] = account["month"].clone();
    lab.router
        .run_with_input(&format!("tee {FILE}"), &file.to_string());

    agent = lab.start_agent_with_config(&config);
    assert!(used(&agent) < 1_000_000);
    agent.await_state(1, "up");
    connections_on(&lab, 1);
}

#[test]
fn a_bad_file_or_a_hung_disk_does_not_keep_the_router_offline() {
    let lab = veth_site().build();
    let config = config("quota = '1 MB'\nquota_action = 'alert'");
    lab.router.run("mkdir /run/state");
    for (text, complaint, kept_as) in [
        ("{\"version\": 2}", "is from a newer synrace", ""),
        ("{\"version\": 1, \"li", "is damaged", ".damaged-1"),
    ] {
        lab.router.run_with_input(&format!("tee {FILE}"), text);
        assert!(lab.router.synrace("check").stdout.contains(complaint));
        let mut agent = lab.start_agent_with_config(&config);
        download(&lab, 100_000);
        assert!(agent.log().contains(complaint));
        assert!(lab.router.synrace("status").stdout.contains(complaint));
        assert_eq!(agent.metric("synrace_quota_file_ok"), 0.0);
        assert!(agent.terminate().success());
        assert_eq!(lab.router.read(&format!("{FILE}{kept_as}")), text);
    }

    // Opening a pipe that nobody reads never returns.
    lab.router.run(&format!("mkfifo {FILE}.new"));
    let agent = lab.start_agent_with_config(&config);
    download(&lab, 1_000_000);
    await_command(&lab, "wan1 exhausted");
    download(&lab, 1_000_000);
    assert!(used(&agent) > 2_000_000);
}

#[test]
fn check_suggests_marking_a_modem_as_metered() {
    let lab = veth_site().build();
    lab.router
        .ip("link set wan2 down\nlink set wan2 name wwan0");
    let advice = |keys: &str| {
        let config = format!("[[wan]]\ninterface = 'wan1'\n[[wan]]\ninterface = 'wwan0'\n{keys}");
        let outcome = lab
            .router
            .synrace(&format!("check --config {}", lab.write_config(&config)));
        assert!(outcome.succeeded(), "{outcome:?}");
        outcome.stdout
    };
    let unmarked = advice("");
    assert!(
        unmarked.contains("wwan0 looks like a cellular modem"),
        "{unmarked}"
    );
    assert_eq!(unmarked.matches("metered = true").count(), 1);
    assert!(!advice("metered = true").contains("cellular"));
    assert!(!advice("tier = 1").contains("cellular"));
}
