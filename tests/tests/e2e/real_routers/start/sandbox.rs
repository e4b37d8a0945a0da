//! `check` runs as plain root, and must still see which files the service cannot read.

use synrace_lab::agent;

use crate::bond::sites::two_veths;

/// As the unit runs it: root, but without the capabilities that override permissions.
const AS_SERVICE: &str = "env INVOCATION_ID=1 setpriv --inh-caps -all \
                          --bounding-set -all,+net_admin,+net_raw,+bpf,+perfmon";

#[test]
fn check_and_the_service_name_what_keeps_a_file_from_it() {
    let lab = two_veths().build();
    let (router, hub_key) = (&lab.router, lab.hub().public_key());
    router.run("mkdir -p /run/keys /run/user/1000");
    assert!(router.synrace("keygen /run/keys/key").succeeded());
    router.run("cp /run/keys/key /run/user/1000/key");
    router.run("ln -s /run/user/1000/key /run/link");
    let check = |key: &str| {
        let bond = format!("hub = '198.51.100.2:7443'\nhub_key = '{hub_key}'\nkey_file = '{key}'");
        let path = lab.write_config(&format!("[bond]\n{bond}"));
        router.synrace(&format!("check --config {path}")).stdout
    };
    assert!(!check("/run/keys/key").contains("cannot read"));
    for hidden in ["/run/user/1000/key", "/run/link"] {
        assert!(check(hidden).contains("ProtectHome hides /run/user"));
    }

    let binary = agent::binary().display().to_string();
    let service = format!("{AS_SERVICE} {binary} run --config /run/config.toml");
    for closed in ["/run/keys/key", "/run/keys", "/run/config.toml"] {
        router.run(&format!("chmod 700 {closed}"));
        router.run(&format!("chown 1000 {closed}"));
        let cure = format!("chown root {closed:?}");
        for text in [check("/run/keys/key"), router.try_run(&service).stderr] {
            assert!(text.contains(&cure), "{text}");
        }
        router.run(&format!("chown root {closed}"));
    }
}
