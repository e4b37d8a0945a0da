//! Strict reverse-path checks in the firewall. The guests run these too, as the kernels' lookups differ.

use std::net::{IpAddr, UdpSocket};

use synrace_lab::addresses::{self, Subnet};
use synrace_lab::{BOND_ALL, BY_HUB, Family, Host, Lab, Link, Site, wait_until};

use crate::snapshot::Snapshot;

const WITH_MARK: &str = "fib saddr . mark . iif oif missing drop";
pub const TAKING_TURNS: &str = "algorithm = 'round-robin'\naffinity = 'flow'\n";

pub fn site() -> Site {
    Site::with_links([Link::veth(), Link::veth()]).usual_firewall()
}

pub fn load(lab: &Lab, hook: &str, rule: &str) {
    lab.router.nft(&format!(
        "table inet strict\ndelete table inet strict\ntable inet strict {{
            chain entry {{ type filter hook {hook}; jump test; }}
            chain test {{ icmpv6 type {{ nd-router-advert, nd-neighbor-solicit }} accept; {rule}; }}
        }}"
    ));
}

/// Dials give up soon, since the agent may not have followed the firewall yet.
#[track_caller]
pub fn await_replies_on_both_links(lab: &Lab, families: &[Family]) {
    for (host, family) in families
        .iter()
        .flat_map(|f| [(lab.client(), *f), (&lab.router, *f)])
    {
        let mut links = [false; 2];
        wait_until(
            &format!("{} to use both links in {family:?}", host.name()),
            || {
                if let Ok(download) =
                    lab.try_download(host, family, 20_000, "--connect-timeout 0.5")
                {
                    links[usize::from(download.wan) - 1] = true;
                }
                links == [true; 2]
            },
        );
    }
}

/// Sends from `source`, which `host` does not have, and waits until that has reached the router.
fn forge(lab: &Lab, host: &Host, source: IpAddr, destination: IpAddr) {
    let family = Family::of(source);
    let selector = format!("{} saddr {source} udp dport 9", family.nft());
    lab.router.nft(&format!(
        "table inet early {{
            chain early {{ type filter hook prerouting priority -400; {selector} counter; }}
        }}"
    ));
    let no_dad = if source.is_ipv6() { "nodad" } else { "" };
    host.run(&format!("ip address add {source} dev lo {no_dad}"));
    let socket = host.enter(|| UdpSocket::bind((source, 0))).unwrap();
    wait_until("the forged packet to arrive", || {
        socket.send_to(b"forged", (destination, 9)).unwrap();
        !(lab.router.run("nft list table inet early")).contains("packets 0 ")
    });
    host.run(&format!("ip address del {source} dev lo"));
    lab.router.nft("delete table inet early");
}

#[track_caller]
fn assert_forgeries_are_dropped(lab: &Lab, families: &[Family]) {
    let passed = ["input", "forward"].map(|hook| lab.router.count_packets(hook, "udp dport 9"));
    for &family in families {
        let (isp, router) = (&lab.wan(2).isp, lab.wan(2).address(family));
        forge(lab, isp, addresses::client(family, 50), router);
        forge(lab, isp, Subnet::access(1).host(family, 50), router);
        let stranger = Subnet::SERVER.host(family, 50);
        forge(lab, lab.client(), stranger, addresses::server(family));
    }
    assert_eq!(passed.map(|counter| counter.packets()), [0; 2]);
}

#[test]
fn a_check_with_the_mark_passes_replies_on_every_link_and_drops_forgeries() {
    let lab = site().build();
    // The kernel's own filter must not do the rule's work.
    lab.router.set_sysctl("net.ipv4.conf.all.rp_filter", 0);
    let marked = lab
        .router
        .count_packets("postrouting", "meta l4proto tcp meta mark != 0");
    load(&lab, "prerouting priority filter + 10", WITH_MARK);
    let agent = lab.start_agent_with_config(TAKING_TURNS);
    await_replies_on_both_links(&lab, &Family::BOTH);
    assert_forgeries_are_dropped(&lab, &Family::BOTH);
    for family in Family::BOTH {
        let bound = lab.try_download(&lab.router, family, 1000, "--interface wan2");
        assert_eq!(bound.unwrap().wan, 2);
    }

    load(&lab, "forward priority filter + 10", WITH_MARK);
    await_replies_on_both_links(&lab, &Family::BOTH);
    assert_eq!(marked.packets(), 0);
    assert!(!agent.log().contains("WARN"), "{}", agent.log());

    // What is saved while synrace runs must load again.
    let saved = lab.router.run("nft list ruleset");
    lab.router.nft(&format!("flush ruleset\n{saved}"));
    lab.router.nft("delete table inet strict");
    wait_until("all that the check needed to go", || {
        let lists = ["nft list tables", "ip -6 rule", "ip route show table all"];
        let state = lists.map(|command| lab.router.run(command)).concat();
        !state.contains("reverse_path") && !state.contains("9749")
    });
}

#[test]
fn checks_without_the_mark_pass_in_ipv4_and_with_ip6tables() {
    let lab = site().build();
    lab.router.set_sysctl("net.ipv4.conf.all.rp_filter", 0);
    let agent = lab.start_agent_with_config(TAKING_TURNS);
    let plain = "meta nfproto ipv4 fib saddr . iif oif missing drop";
    for hook in ["forward priority 0", "prerouting priority raw"] {
        load(&lab, hook, plain);
        await_replies_on_both_links(&lab, &[Family::V4]);
    }
    assert_forgeries_are_dropped(&lab, &[Family::V4]);
    lab.router.nft("delete table inet strict");
    for (turn, option) in [("-A PREROUTING", ""), ("-R PREROUTING 1", "--validmark")] {
        for program in ["iptables-nft", "ip6tables-nft"] {
            let rule = format!("{turn} -m rpfilter {option} --invert -j DROP");
            lab.router.run(&format!("{program} -t raw {rule}"));
        }
        await_replies_on_both_links(&lab, &Family::BOTH);
    }
    assert!(!agent.log().contains("WARN"), "{}", agent.log());
}

#[test]
fn the_bonds_replies_pass_a_check_with_the_mark_and_down_leaves_nothing() {
    let lab = site().with_hub().build();
    load(&lab, "prerouting priority filter + 10", WITH_MARK);
    let _hub = lab.start_hub();
    let config = lab.bond_config("", BOND_ALL);
    lab.write_config(&config);
    let before = Snapshot::of(&lab.router);
    let mut agent = lab.start_agent_with_config(&config);
    agent.await_bond();
    for family in Family::BOTH {
        assert_eq!(lab.download(family, 20_000).wan, BY_HUB);
    }
    agent.down();
    before.assert_unchanged(&lab.router, "down");
}

#[test]
fn in_ipv4_a_check_passes_even_if_the_users_rules_overwrite_the_mark() {
    let lab = site().build();
    let rule = format!("meta mark set ct mark; meta nfproto ipv4 {WITH_MARK}");
    load(&lab, "prerouting priority filter + 10", &rule);
    let _agent = lab.start_agent_with_config(TAKING_TURNS);
    await_replies_on_both_links(&lab, &[Family::V4]);
}
