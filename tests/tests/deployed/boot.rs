//! The service across reboots.

use synrace_lab::wait_until;

use crate::site::{Deployment, assert_healthy, show};

const WAITER: &str = "systemd-networkd-wait-online";

fn await_service(site: &Deployment) {
    wait_until("the boot to start the service", || {
        show(&site.router, "synrace", "ActiveState") != "inactive"
    });
    // This joins the start that is under way.
    site.router.run("systemctl start synrace");
}

#[test]
fn it_comes_back_after_a_reboot_and_does_not_wait_for_a_dead_link() {
    let site = Deployment::racing();
    let router = &site.router;
    // As any service does that wants the network to be online.
    router.run("systemctl add-wants multi-user.target network-online.target");
    router.reboot();
    await_service(&site);
    site.await_downloads_on(2);
    assert_healthy(router, "synrace");
    assert_eq!(
        router.run("systemctl is-system-running --wait"),
        "running\n"
    );

    router.set_carrier("wan1", false);
    router.reboot();
    await_service(&site);
    site.await_status("the one link", |status| {
        status.links.len() == 1 && status.links[0].up
    });
    site.await_downloads_on(2);
    let time = |unit, event| -> u64 {
        let property = format!("ExecMain{event}TimestampMonotonic");
        show(router, unit, &property).parse().unwrap()
    };
    let (started, gave_up) = (time("synrace", "Start"), time(WAITER, "Exit"));
    assert_ne!(show(router, WAITER, "ActiveState"), "active");
    assert!(gave_up == 0 || started < gave_up, "{started} {gave_up}");

    router.set_carrier("wan1", true);
    site.await_status("the late link", |status| {
        status.links.len() == 2 && status.link(1).up
    });
    router.set_carrier("wan2", false);
    site.await_downloads_on(1);
    assert_healthy(router, "synrace");
    site.forgive_strays();
}
