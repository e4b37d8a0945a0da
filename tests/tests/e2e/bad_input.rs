//! Bad input gets one sentence with the cure, a non-zero exit, and a router left as it was.

use std::net::TcpListener;

use synrace_lab::{Family, Lab, Link, Process, Site, agent};

use crate::snapshot::Snapshot;
use crate::support::slow_and_fast;

fn build_lab() -> Lab {
    slow_and_fast().usual_firewall().build()
}

/// Runs `synrace` under the `wrapper` command, if any. The message must hold each of `words`.
#[track_caller]
fn assert_rejected(lab: &Lab, wrapper: &str, arguments: &str, words: &[&str]) {
    let before = Snapshot::of(&lab.router);
    let mut command = lab.router.command("env");
    command
        .args(wrapper.split_whitespace())
        .arg(agent::binary())
        .args(arguments.split_whitespace());
    let outcome = Process::start(&mut command).wait();

    assert!(
        outcome.status.code().is_some_and(|code| code != 0),
        "{outcome:?}"
    );
    assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.stderr);
    for word in words {
        assert!(
            outcome.stderr.contains(word),
            "no {word:?} in: {}",
            outcome.stderr
        );
    }
    before.assert_unchanged(&lab.router, &outcome.stderr);
}

#[test]
fn an_unknown_interface() {
    let lab = build_lab();
    assert_rejected(&lab, "", "run --wan wan1 --wan wan9", &["wan9"]);
    assert_rejected(&lab, "", "run --lan lan9", &["lan9"]);
}

#[test]
fn one_interface_in_two_roles() {
    assert_rejected(
        &build_lab(),
        "",
        "run --lan wan1 --wan wan1 --wan wan2",
        &["wan1"],
    );
}

#[test]
fn no_links_or_too_many() {
    assert_rejected(&Site::with_links([]).build(), "", "run", &["--wan"]);
    assert_rejected(
        &Site::with_links(vec![Link::veth(); 9]).build(),
        "",
        "run",
        &["8"],
    );
}

#[test]
fn missing_privilege() {
    let lab = build_lab();
    for wrapper in [
        "setpriv --reuid 65534 --regid 65534 --clear-groups",
        "setpriv --inh-caps -all --bounding-set -all",
        "setpriv --inh-caps -all --bounding-set -net_admin",
    ] {
        assert_rejected(&lab, wrapper, "run", &["root"]);
    }
}

#[test]
fn no_bpf_filesystem() {
    let lab = build_lab();
    lab.router.run("umount --lazy /sys/fs/bpf");
    assert_rejected(&lab, "", "run", &["mount", "/sys/fs/bpf"]);
}

#[test]
fn a_second_agent() {
    let lab = build_lab();
    let mut first = lab.start_agent("");
    assert_rejected(&lab, "", "run --metrics 127.0.0.1:9748", &["already"]);
    assert!(first.is_running());
    assert_eq!(lab.download(Family::V4, 1000).wan, 2);
    assert_eq!(first.status().races, 1);
}

#[test]
fn a_metrics_address_in_use() {
    let lab = build_lab();
    let _squatter = lab
        .router
        .enter(|| TcpListener::bind("127.0.0.1:9747"))
        .unwrap();
    assert_rejected(&lab, "", "run", &["9747", "--metrics"]);
}

#[test]
fn a_wrong_config() {
    let lab = build_lab();
    let cases: [(&str, &[&str]); 6] = [
        (
            "cancel = \"timed\"\n\ncolour = \"red\"",
            &["colour", "line 3"],
        ),
        (
            "[[wan]]\ninterface = \"wan1\"\nspeed = 3",
            &["speed", "line 3"],
        ),
        ("cancel = \"never\"", &["never", "timed", "line 1"]),
        ("lan = [\"lan\"", &["line 1"]),
        ("max_flows = 0", &["max_flows"]),
        (
            "[[wan]]\ninterface = \"wan1\"\n[[wan]]\ninterface = \"wan1\"",
            &["wan1"],
        ),
    ];
    for (config, words) in cases {
        assert_rejected(
            &lab,
            "",
            &format!("run --config {}", lab.write_config(config)),
            words,
        );
    }
    assert_rejected(
        &lab,
        "",
        "run --config /run/absent.toml",
        &["/run/absent.toml"],
    );
}

#[test]
fn asking_with_no_agent_running() {
    let lab = build_lab();
    for command in ["status", "flows"] {
        assert_rejected(&lab, "", command, &["synrace run"]);
    }
}
