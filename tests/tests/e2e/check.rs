//! `synrace check`, and the same warnings about the firewall in the agent's log.

use synrace_lab::{BOND_ALL, Family, Lab, Link, Outcome, Site, wait_until};

use crate::snapshot::Snapshot;

const CONFIG: &str = "lan = ['lan']\nmax_flows = 1000\n\
                      [[wan]]\ninterface = 'wan1'\nprefixes = ['2001:db8:a::/48']\n\
                      [[wan]]\ninterface = 'wan2'\n";

fn site() -> Site {
    Site::with_links([Link::veth(), Link::veth()])
}

fn check(lab: &Lab, config: &str) -> Outcome {
    let path = lab.write_config(config);
    lab.router.synrace(&format!("check --config {path}"))
}

/// What `check` prints from its first warning on. Warnings alone must not fail it.
#[track_caller]
fn warnings(lab: &Lab, config: &str) -> String {
    let outcome = check(lab, config);
    assert!(outcome.succeeded(), "{outcome:?}");
    let lines = outcome.stdout.lines().map(str::trim);
    let warnings: Vec<_> = lines.skip_while(|l| !l.starts_with("warning:")).collect();
    warnings.join("\n")
}

/// An empty `expected` stands for no warning at all.
#[track_caller]
fn assert_warns(lab: &Lab, rules: &str, expected: &str) {
    let found = warnings(lab, CONFIG);
    assert!(
        found.contains(expected) && found.is_empty() == expected.is_empty(),
        "for `{rules}`, wanted {expected:?} and got:\n{found}"
    );
}

fn load(lab: &Lab, hook: &str, rules: &str) {
    lab.router.nft(&format!(
        "flush ruleset\ntable inet mine {{\nchain rules {{\ntype {hook};\n{rules}\n}}\n}}"
    ));
}

#[test]
fn a_usual_router_passes_and_is_left_unchanged() {
    let lab = site().usual_firewall().build();
    lab.write_config(CONFIG);
    let before = Snapshot::of(&lab.router);
    let report = check(&lab, CONFIG).stdout;
    before.assert_unchanged(&lab.router, "a check");
    assert!(report.contains("wan2 carries IPv6 as 2001:db8:2::2"));
    assert!(report.contains("lan gets the TC fast path"));
    assert!(!report.contains("masquerade"), "{report}");
    assert_eq!(warnings(&lab, CONFIG), "");

    let agent = lab.start_agent_with_config(CONFIG);
    assert_eq!(check(&lab, CONFIG).stdout, report);
    assert!(!agent.log().contains("WARN"));
}

#[test]
fn faults_of_the_machine_come_with_their_cures() {
    let lab = site().build();
    lab.router.set_forwarding(false);
    lab.router.run("umount --lazy /sys/fs/bpf");
    lab.router.run("ip -4 route delete default dev wan1");
    let outcome = check(&lab, "lan = ['lan', 'eth7']\n[[wan]]\ninterface = 'wan1'");
    assert!(!outcome.succeeded());
    for cure in [
        "mount -t bpf",
        "no interface named \"eth7\"",
        "net.ipv6.conf.all.forwarding=1",
        "wan1 carries no IPv4: no default route",
        "interface = \"wan2\"",
        "prefixes = [\"2001:db8:a::/64\"]",
    ] {
        assert!(outcome.stdout.contains(cure), "{cure}: {}", outcome.stdout);
    }
}

#[test]
fn the_file_is_validated_without_privileges() {
    let lab = site().build();
    let unprivileged = |config| {
        let mut command = lab.router.command("setpriv");
        command.arg("--bounding-set=-all");
        // Without capabilities, root may not be able to reach the checkout.
        lab.router.copy_synrace_to("/run/unprivileged");
        command.args([
            "/run/unprivileged",
            "check",
            "--config",
            lab.write_config(config),
        ]);
        Outcome::from(command.output().unwrap())
    };
    let good = unprivileged(CONFIG);
    assert!(good.succeeded() && good.stdout.contains("sudo"), "{good:?}");
    let bad = unprivileged("\ncolour = 1");
    assert!(!bad.succeeded() && bad.stdout.contains("line 2"), "{bad:?}");
}

#[test]
fn filter_rules_are_pointed_out_only_if_they_tell_links_apart() {
    let lab = site().build();
    let (only_wan1, only_wan2) = ("via = [\"wan1\"]", "via = [\"wan2\"]");
    for (rules, expected) in [
        ("oifname wan2 drop", only_wan1),
        ("oif wan2 accept", only_wan2),
        ("iifname guests oifname wan2 accept", "further conditions"),
        ("oifname != wan1 reject", only_wan1),
        ("oifname { wan1, lan } accept", only_wan1),
        ("oif { wan2, lan } drop", only_wan1),
        ("oifname \"wan2*\" drop", only_wan1),
        ("oifname { \"wan2*\", \"ppp*\" } drop", only_wan1),
        ("oifname vmap { wan1 : accept, wan2 : drop }", "apart"),
        ("iifname . oifname { lan . wan1, lan . lo } accept", "apart"),
        (
            "oifname wan1 tcp dport { 80, 443 } drop\noifname wan2 tcp dport { 80, 81 } drop",
            "further conditions",
        ),
        (
            "ip saddr 198.18.0.16/28 udp dport 53 oifname wan1 drop",
            "source = \"198.18.0.16/28\"\nprotocol = \"udp\"\nport = 53\nvia = [\"wan2\"]",
        ),
        (
            "ip6 daddr 2001:db8:ffff::/48 oifname wan1 drop",
            "destination = \"2001:db8:ffff::/48\"",
        ),
        ("oifname \"wan*\" accept", ""),
        ("oifname { \"wan*\", \"ppp*\" } accept", ""),
        ("oifname { wan1, wan2 } accept", ""),
        ("oifname != lan accept", ""),
        ("iifname wan1 drop", ""),
        ("oifname vmap { wan1 : accept, wan2 : accept }", ""),
        ("iifname . oifname { lan . wan1, lan . wan2 } accept", ""),
        ("oifname wan1 ip daddr 198.19.1.1 drop", ""),
        (
            "oifname wan1 tcp flags syn tcp option maxseg size set rt mtu",
            "",
        ),
        (
            "oifname wan1 tcp dport { 80, 443 } counter drop\noif wan2 tcp dport { 80, 443 } drop",
            "",
        ),
    ] {
        load(&lab, "filter hook forward priority 0", rules);
        assert_warns(&lab, rules, expected);
    }
}

#[test]
fn nat_and_reverse_path_rules_are_pointed_out() {
    let lab = site().build();
    let nat = "nat hook postrouting priority srcnat";
    let early = "filter hook prerouting priority raw";
    for (hook, rules, expected) in [
        (nat, "oifname wan1 masquerade", ""),
        (nat, "oifname wan1 snat ip to 198.19.1.2", ""),
        (nat, "oifname lan snat ip to 198.18.0.1", ""),
        (nat, "ip saddr 198.18.0.25 snat to 198.19.2.2", "[\"wan2\"]"),
        (
            nat,
            "ip6 saddr 2001:db8:a::b snat to 2001:db8:1::9",
            "bypass",
        ),
        ("nat hook postrouting priority 90", "masquerade", "srcnat"),
        (early, "fib saddr . iif oif missing drop", "reverse-path"),
        (early, "fib saddr . mark . iif oif missing drop", ""),
        (early, "meta nfproto ipv4 fib saddr . iif oif 0 drop", ""),
        (early, "fib saddr oif missing drop", ""),
        (early, "iifname lan fib saddr . iif oif missing drop", ""),
        (
            early,
            "iifname \"wan*\" accept\nfib saddr . iif oif missing drop",
            "",
        ),
    ] {
        load(&lab, hook, rules);
        assert_warns(&lab, rules, expected);
    }
}

#[test]
fn iptables_rules_are_read_too() {
    let lab = site().build();
    for (rule, expected) in [
        ("-A FORWARD -o wan+ -j ACCEPT", ""),
        ("-t nat -A POSTROUTING -o wan1 -j MASQUERADE", ""),
        (
            "-t raw -A PREROUTING -m rpfilter --loose --invert -j DROP",
            "",
        ),
        (
            "-A FORWARD -s 198.18.0.25 -o wan2 -j REJECT",
            "source = \"198.18.0.25/32\"\nvia = [\"wan1\"]",
        ),
        (
            "-t nat -A POSTROUTING -s 198.18.0.25 -j SNAT --to-source 198.19.2.2",
            "via = [\"wan2\"]",
        ),
        ("-t raw -A PREROUTING -m rpfilter --invert -j DROP", ""),
    ] {
        lab.router.nft("flush ruleset");
        lab.router.run(&format!("iptables-nft {rule}"));
        assert_warns(&lab, rule, expected);
    }
}

#[test]
fn the_agent_warns_too_and_the_rule_that_it_offers_works() {
    let lab = Site::with_links([Link::veth().owning("198.19.1.25/32"), Link::veth()]).build();
    let snat = "ip saddr 198.18.0.11 snat to 198.19.1.25";
    load(&lab, "nat hook postrouting priority srcnat", snat);
    let agent = lab.start_agent_with_config(CONFIG);
    let logged = || agent.log().matches("via = \"bypass\"").count();
    wait_until("the warning at the start", || logged() == 1);
    assert!(lab.router.synrace("reload").succeeded());
    wait_until("the warning at the reload", || logged() == 2);

    let warning = warnings(&lab, CONFIG);
    let cured = format!("{CONFIG}{}", &warning[warning.find("[[rule]]").unwrap()..]);
    assert_eq!(warnings(&lab, &cured), "");
    assert!(lab.router.synrace("reload").succeeded());
    let listener = lab.listen(Family::V4);
    let _client = lab
        .client()
        .dial(0, listener.local_addr().unwrap())
        .unwrap();
    assert_eq!(listener.accept().unwrap().1.ip().to_string(), "198.19.1.25");
    assert_eq!(logged(), 2);
}

#[test]
fn rules_that_overlook_the_bonds_device_are_pointed_out() {
    let lab = site().usual_firewall().with_hub().build();
    let config = lab.bond_config("", &format!("{CONFIG}{BOND_ALL}"));
    assert_eq!(warnings(&lab, &config), "");
    let strict = "fib saddr . iif oif missing drop";
    for (rules, is_flagged) in [
        ("iifname wan* ct state established accept", true),
        ("iifname { wan1, wan2 } ct state new drop", true),
        (&format!("iifname != wan* {strict}"), true),
        ("iifname { wan1, wan2, synrace0 } ct state new drop", false),
        ("fib saddr . mark . iif oif missing drop", false),
        ("iifname wan* drop; iifname synrace0 drop", false),
        ("iifname wan* tcp dport 22 accept", false),
        ("iifname != lan ct state new drop", false),
        (
            &format!("iifname != {{ wan1, wan2, synrace0 }} {strict}"),
            false,
        ),
    ] {
        let rules = rules.replace("wan*", "\"wan*\"");
        load(&lab, "filter hook prerouting priority 0", &rules);
        let found = warnings(&lab, &config);
        assert_eq!(found.contains("synrace0"), is_flagged, "{rules}: {found}");
    }
}

const SKIPPING: &str = "skip_netfilter = true\n";

/// Whether each rule is named when it is alone in a chain of this type.
const SKIPPED_OR_NOT: [(&str, &[(&str, bool)]); 5] = [
    (
        "filter hook forward priority 0",
        &[
            ("ip saddr 198.18.0.25 drop", true),
            ("ip6 saddr 2001:db8:ffff::/48 iifname wan2 reject", true),
            ("ip daddr 198.18.0.25 drop", true),
            ("ct state invalid drop", true),
            (
                "ct state vmap { established : accept, invalid : drop }",
                true,
            ),
            ("iifname lan ct state new drop", true),
            ("iifname lan limit rate 10/second accept", true),
            ("tcp dport 22 log accept", true),
            ("oifname lan counter", true),
            ("ip dscp set ef", true),
            ("iifname lan oifname { wan1, wan2 } counter accept", false),
            ("ct state established,related accept", false),
            (
                "ct state vmap { established : accept, related : accept }",
                false,
            ),
            ("iifname { wan1, wan2 } ct state new drop", false),
            ("ct status dnat log accept", false),
            ("iifname guests drop", false),
            ("iifname lan oifname guests drop", false),
            ("iifname lan ip daddr 198.19.1.1 drop", false),
        ],
    ),
    (
        "filter hook prerouting priority mangle",
        &[
            ("iifname lan meta mark set 1", true),
            ("ct mark set 1", true),
            ("fib daddr type local drop", false),
        ],
    ),
    (
        "nat hook prerouting priority dstnat",
        &[
            ("iifname lan udp dport 53 redirect", true),
            ("tcp dport 25 dnat ip to 198.18.0.25", true),
            ("iifname wan1 tcp dport 25 dnat ip to 198.18.0.25", false),
            ("ip daddr 198.19.1.2 dnat to 198.18.0.25", false),
        ],
    ),
    (
        "nat hook postrouting priority srcnat",
        &[
            ("ip saddr 198.18.0.25 snat to 198.19.2.2", true),
            ("oifname { wan1, wan2 } masquerade", false),
            ("oifname lan snat ip to 198.18.0.1", false),
        ],
    ),
    ("filter hook input priority 0", &[("drop", false)]),
];

/// The tables and chains that `report` names as skipped, once for each rule.
fn skipped_places(report: &str) -> Vec<&str> {
    let lines = report
        .lines()
        .filter(|line| line.contains("no longer applies"));
    lines.filter_map(|line| line.split('`').nth(1)).collect()
}

#[test]
fn each_rule_that_skip_netfilter_skips_is_named() {
    let lab = site().build();
    let (mut chains, mut expected) = (String::new(), Vec::new());
    let cases = (SKIPPED_OR_NOT.iter())
        .flat_map(|(hook, rules)| rules.iter().map(move |rule| (hook, rule)));
    for (number, (hook, (rule, is_named))) in cases.enumerate() {
        chains += &format!("chain case{number} {{\ntype {hook};\n{rule}\n}}\n");
        expected.extend(is_named.then(|| format!("inet mine case{number}")));
    }
    lab.router.nft(&format!(
        "table inet mine {{
            {chains}
            chain from_lan {{ {} }}
            chain from_guests {{ drop; }}
            chain zones {{
                type filter hook forward priority 0; policy drop;
                iifname vmap {{ lan : jump from_lan, guests : jump from_guests }}
            }}
        }}",
        (1..=30)
            .map(|port| format!("tcp dport {port} drop;"))
            .collect::<String>()
    ));
    expected.extend(vec!["inet mine from_lan".to_owned(); 30]);
    for family in ["inet", "netdev"] {
        lab.router.nft(&format!(
            "table {family} early {{ chain blocklist {{
                type filter hook ingress device lan priority 0; ip daddr 203.0.113.9 drop
            }}; }}"
        ));
    }
    for rule in [
        "-A FORWARD -i lan -m conntrack --ctstate NEW -j ACCEPT",
        "-A FORWARD -s 198.18.0.25 -j REJECT",
        "-A OUTPUT -p tcp --dport 25 -j REJECT",
        "-t mangle -A PREROUTING -i lan -j MARK --set-mark 1",
        "-t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DNAT --to-destination 198.18.0.25",
        "-t nat -A POSTROUTING -o wan+ -j MASQUERADE",
    ] {
        lab.router.run(&format!("iptables-nft {rule}"));
    }
    expected.extend(
        [
            "inet mine zones",
            "inet early blocklist",
            "ip filter FORWARD",
            "ip mangle PREROUTING",
            "netdev early blocklist",
        ]
        .map(String::from),
    );

    assert!(!warnings(&lab, CONFIG).contains("skip_netfilter"));
    let config = format!("{SKIPPING}{CONFIG}[[rule]]\nfwmark = 1\nvia = ['wan1']");
    let report = warnings(&lab, &config);
    assert_eq!(skipped_places(&report), expected, "{report}");
    assert!(report.contains("the drop policy of `inet mine zones`"));
    assert!(report.contains("source = \"198.18.0.25/32\"\nfast_path = false"));

    let agent = lab.start_agent_with_config(&config);
    wait_until("the last warning", || {
        agent.log().contains("rule 1 matches `fwmark`")
    });
    assert_eq!(skipped_places(&agent.log()), expected);
}

#[test]
fn it_says_where_skip_netfilter_is_not_in_force() {
    let lab = site().build();
    let config = format!("{SKIPPING}{CONFIG}");
    assert_eq!(warnings(&lab, &config), "");
    for (interface, extent) in [("lan", "on lan"), ("wan2", "on any LAN")] {
        (lab.router).run(&format!("tc qdisc add dev {interface} clsact"));
        (lab.router).run(&format!(
            "tc filter add dev {interface} ingress u32 match u32 0 0"
        ));
        let expected = format!("not in force {extent}, because {interface} has another TC program");
        assert!(warnings(&lab, &config).contains(&expected));
        (lab.router).run(&format!("tc qdisc del dev {interface} clsact"));
    }
    lab.router.run("ip tuntap add vpn mode tun");
    let with_vpn = config.replace("['lan']", "['lan', 'vpn']");
    assert!(warnings(&lab, &with_vpn).contains("not in force on vpn"));
}
