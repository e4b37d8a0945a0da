//! Rules that guard private addresses ahead of the kernel's NAT.

use synrace_lab::{Family, addresses, wait_until};

use super::reverse_path::{TAKING_TURNS, await_replies_on_both_links, load, site};

#[test]
fn check_names_the_early_rules_that_would_drop_replies_and_its_cure_works() {
    let lab = site().build();
    let is_named = || (lab.router.synrace("check").stdout).contains("by their destination");
    let lan = ipnet::IpNet::new(addresses::client(Family::V4, 0), 16)
        .unwrap()
        .trunc();
    let (raw, to_lan) = (
        "prerouting priority raw",
        format!("iifname \"wan*\" ip daddr {lan}"),
    );
    let mangle = "prerouting priority mangle";
    for (hook, rule, expected) in [
        (raw, &*to_lan, true),
        (raw, &format!("{to_lan} tcp dport {{ 22, 23 }}"), false),
        (mangle, &to_lan, true),
        (mangle, &format!("{to_lan} ct state new,invalid"), false),
        (
            mangle,
            &format!("ct state established accept; {to_lan}"),
            false,
        ),
        (raw, "iifname \"wan1\" fib daddr type != local", true),
        (
            raw,
            "iifname \"wan1\" fib daddr . iif type != { local, broadcast }",
            true,
        ),
        (
            "ingress device wan2 priority 0",
            "ip daddr != 203.0.113.1",
            true,
        ),
        (
            "ingress device lan priority 0",
            "ip daddr != 203.0.113.1",
            false,
        ),
        (raw, "iifname \"wan1\" ip daddr 224.0.0.0/4", false),
        (raw, "iifname \"wan1\" fib daddr type broadcast", false),
    ] {
        load(&lab, hook, &format!("{rule} drop"));
        assert_eq!(is_named(), expected, "{hook}: {rule}");
    }
    load(&lab, mangle, &format!("{to_lan} ct state new drop"));
    assert!(!is_named());
    let _agent = lab.start_agent_with_config(TAKING_TURNS);
    await_replies_on_both_links(&lab, &[Family::V4]);
    let rule = "-t raw -A PREROUTING -i wan1 -m addrtype ! --dst-type LOCAL -j DROP";
    lab.router.run(&format!("iptables-nft {rule}"));
    assert!(is_named());
}

#[test]
fn a_host_that_is_guarded_as_docker_does_it_keeps_the_internet_but_not_against_its_rule() {
    let lab = site().clients(2).build();
    let (container, family) = (&lab.clients[1], Family::V4);
    let reaches = |host| {
        lab.try_download(host, family, 1000, "--connect-timeout 0.5")
            .is_ok()
    };
    let agent = lab.start_agent_with_config(&format!(
        "{TAKING_TURNS}[[rule]]\nport = 25\nvia = ['wan2']\nfallback = 'drop'"
    ));
    let address = addresses::client(family, 2);
    let guard = format!("PREROUTING -t raw -d {address}/32 ! -i lan -j DROP");
    lab.router.run(&format!("iptables-nft -A {guard}"));
    let rules = || lab.router.run("ip rule");
    wait_until("the container's download", || reaches(container));
    await_replies_on_both_links(&lab, &[family]);
    let route_to = |port| {
        let server = addresses::server(family);
        lab.router.run(&format!(
            "ip route get {server} from {address} iif lan ipproto tcp dport {port}"
        ))
    };
    assert!(route_to(25).contains("table") && !route_to(80).contains("table"));
    let report = lab.router.synrace("check").stdout;
    assert!(
        report.contains(&format!("leaves traffic from {address}/32")),
        "{report}"
    );

    lab.router.run(&format!("iptables-nft -D {guard}"));
    wait_until("the bypass to go", || {
        !rules().contains(&format!("from {address}"))
    });
    assert!(!agent.log().contains("cannot"), "{}", agent.log());
}
