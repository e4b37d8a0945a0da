//! systemd-networkd deletes the rules, routes and neighbours that it does not know.

use synrace_lab::{Family, wait_until};

use crate::site::{Deployment, assert_healthy, exchange};

const RULES: &str = "ip -4 rule show priority 32765; ip -6 rule show priority 32765";

/// Returns once networkd has deleted a foreign rule, which has the protocol of our routes.
fn disturb(site: &Deployment, command: &str) {
    let router = &site.router;
    router.run(&format!(
        "ip rule add priority 9 from 192.0.2.1 lookup 9 protocol 97; {command}"
    ));
    wait_until("networkd to delete a foreign rule", || {
        router.run("ip rule show priority 9").is_empty()
    });
    router.run("/lib/systemd/systemd-networkd-wait-online");
}

#[test]
fn connections_outlive_its_restart_and_the_site_needs_no_agent_to_recover() {
    let site = Deployment::racing();
    let router = &site.router;
    let (rules, connections) = (router.run(RULES), site.connections_on(2));
    for command in [
        "systemctl restart systemd-networkd",
        "networkctl reconfigure lan wan1 wan2",
    ] {
        disturb(&site, command);
        site.await_downloads_on(2);
        exchange(&connections);
        // New rules would have new tags.
        assert_eq!(router.run(RULES), rules, "{command}");
    }
    assert_healthy(router, "synrace");

    router.run("systemctl stop synrace");
    disturb(&site, "systemctl restart systemd-networkd");
    assert_eq!(router.run(RULES), rules);
    for family in Family::BOTH {
        let lab = &site.lab;
        wait_until("a download without the agent", || {
            (lab.try_download(lab.client(), family, 50_000, "--connect-timeout 5")).is_ok()
        });
    }
    router.run("systemctl start synrace");
    site.await_downloads_on(2);
    site.forgive_strays();
}
