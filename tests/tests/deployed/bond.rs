//! Both ends of a bond, each in its unit's sandbox.

use synrace_lab::{BY_HUB, Link, Site, ms};

use crate::guest::Guest;
use crate::site::{Deployment, VIRTIO, assert_healthy, configure_network, exchange};

#[test]
fn a_router_and_a_hub_carry_both_modes_and_the_hub_comes_back_after_a_reboot() {
    let links = [Link::tap(ms(20)), Link::tap(ms(10))];
    let site = Deployment::without_synrace(Site::with_links(links).with_hub());
    let (router, cards) = (&site.router, [("eth0", VIRTIO)]);
    let hub = Guest::debian(site.lab.hub(), &cards);
    let network = "Address=198.51.100.2/24\nGateway=198.51.100.1\n\
        Address=2001:db8:eeee::2/64\nGateway=2001:db8:eeee::1";
    configure_network(&hub, &cards, &[network.into()]);
    let [hub_key, router_key] = [&hub, router].map(|guest| {
        guest.run("apt-get install --yes /mnt/current.deb");
        guest
            .run("synrace keygen /etc/synrace/key")
            .trim()
            .to_owned()
    });
    hub.write(
        "/etc/synrace/hub.toml",
        &format!(
            "[hub]\nlisten = '[::]:443'\nkey_file = '/etc/synrace/key'\negress = 'eth0'\n\
             [[hub.peer]]\npublic_key = '{router_key}'"
        ),
    );
    hub.run("systemctl enable --now synrace-hub; systemctl reload synrace-hub");

    for mode in ["tunnel", "proxy"] {
        router.write(
            "/etc/synrace/config.toml",
            &format!(
                "lan = ['lan']\n[[rule]]\nvia = 'bond'\nfallback = 'drop'\n[bond]\nmode = '{mode}'\n\
                 hub = '198.51.100.2:443'\nhub_key = '{hub_key}'\nkey_file = '/etc/synrace/key'"
            ),
        );
        router.run("systemctl enable synrace; systemctl reload-or-restart synrace");
        site.await_downloads_on(BY_HUB);
        exchange(&site.connections_on(BY_HUB));
        site.await_status("both subtunnels, in that mode", |status| {
            let bond = status.bond.as_ref().unwrap();
            let working = bond.subtunnels.iter().filter(|one| one.works());
            working.count() == 2 && (bond.streams_opened > 0) == (mode == "proxy")
        });
    }
    hub.run("systemctl restart systemd-networkd");
    site.await_downloads_on(BY_HUB);
    assert_healthy(router, "synrace");

    // Each starts before its network is up.
    for (guest, unit) in [(&hub, "synrace-hub"), (router, "synrace")] {
        guest.reboot();
        guest.run("systemctl is-system-running --wait");
        site.await_downloads_on(BY_HUB);
        assert_healthy(guest, unit);
    }
    hub.run("apt-get purge --yes synrace; test ! -e /sys/class/net/synrace-hub");
    site.forgive_strays();
}
