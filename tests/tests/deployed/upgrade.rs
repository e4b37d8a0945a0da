//! From the first release's package to the current one, and then to none.

use crate::site::{Deployment, assert_healthy, exchange, show, slow_and_fast};

/// All that synrace or its package may change, less what changes by itself.
const STATE: &str = "ip -4 rule; ip -6 rule; ip -brief address; ip neighbour show nud permanent
    ip route show table all | cut -d ' ' -f 1-7 | sort; nft --stateless list ruleset
    for card in lan wan1 wan2; do
        tc filter show dev $card ingress; tc filter show dev $card egress; ip link show $card
    done
    cd /proc/sys/net; grep . ipv4/conf/*/rp_filter netfilter/nf_conntrack_tcp_*
    find /etc /run /sys/fs/bpf /usr/sbin /usr/share/doc /var/lib -name '*synrace*'";

#[test]
fn connections_outlive_the_upgrade_and_a_purge_leaves_nothing() {
    let site = Deployment::without_synrace(slow_and_fast());
    let router = &site.router;
    let before = router.run(STATE);
    let config = "wan = [{ interface = 'wan1' }, { interface = 'wan2', quota = '1 GB' }]";
    site.install("released", config);
    site.await_downloads_on(2);
    let (connections, old) = (site.connections_on(2), show(router, "synrace", "MainPID"));

    router.run("dpkg --install /mnt/current.deb");
    assert_ne!(show(router, "synrace", "MainPID"), old);
    assert_healthy(router, "synrace");
    exchange(&connections);
    site.await_downloads_on(2);
    site.await_status("the old count of bytes", |status| {
        (status.link(2).quota.as_ref()).is_some_and(|quota| quota.used_bytes > 400_000)
    });
    connections.into_iter().for_each(|one| one.close());

    router.run("rm /etc/synrace/config.toml; apt-get purge --yes synrace");
    let after = router.run(STATE);
    assert!(after == before, "before:\n{before}\nafter:\n{after}");
    site.await_downloads_on(1);
    site.forgive_strays();
}
