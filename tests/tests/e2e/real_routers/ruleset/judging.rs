//! Which flows each kind of rule keeps off the fast path, by what `check` says of real rulesets.

use synrace_lab::{Lab, Link, Site};

const FORWARD: &str = "type filter hook forward priority 0;";
const LIMIT: &str = "limit rate over 100/second drop";

fn lab() -> Lab {
    Site::with_links([Link::veth(), Link::veth()]).build()
}

/// Those of each rule, in order.
fn exempt_flows(lab: &Lab) -> Vec<String> {
    let report = lab.router.synrace("check --lan lan").stdout;
    let text = report.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("lan gets"), "{report}");
    let flows = report
        .lines()
        .filter_map(|line| line.split_once("off the fast path: "));
    flows.map(|(_, flows)| flows.to_owned()).collect()
}

/// Each case is the body of a table.
fn assert_tables(cases: &[(String, &[&str])]) {
    let lab = lab();
    for (body, expected) in cases {
        (lab.router).nft(&format!("flush ruleset\ntable inet t {{\n{body}\n}}"));
        assert_eq!(exempt_flows(&lab), *expected, "{body}");
    }
}

fn forward(rules: &str) -> String {
    format!("chain forward {{\n{FORWARD}\n{rules}\n}}")
}

#[test]
fn what_ordinary_firewalls_have_exempts_nothing() {
    let log_and_drop = "chain refuse {\nlimit rate 1/second log\ndrop\n}\n";
    let rules = [
        "ct state established,related accept\nlimit rate 1/second log\nip dscp set ef",
        "ct state vmap { established : accept, invalid : drop }\nlimit rate 1/second log",
        "ct state new limit rate over 10/second drop\nct state invalid log drop",
        "tcp flags syn limit rate 10/second accept\ntcp flags & (fin | ack) == fin log drop",
        "tcp option maxseg size set rt mtu\ntcp flags syn tcp option maxseg size 1-500 drop",
        "icmp type echo-request limit rate 5/second accept\nicmpv6 type 1 ip6 hoplimit 9 accept",
        "ip frag-off & 0x1fff != 0 drop\nip hdrlength != 5 drop\nrt type 0 drop\nexthdr frag exists log",
        "iifname \"docker0\" limit rate over 9/second drop\noifname { \"a\", \"b\" } log",
        "iifname \"lan\" oifname \"lan\" log\niifname . oifname { \"wan1\" . \"wan2\" } log",
        "counter\nmeta mark set 1\nct mark set 2\nct count over 100 drop\nfib daddr type local log",
        "ip saddr 192.0.2.1 log drop\nip saddr 192.0.2.2 jump refuse",
        "iifname \"lan\" accept\niifname \"wan*\" accept\nlog",
    ];
    assert_tables(&rules.map(|rules| (format!("{log_and_drop}{}", forward(rules)), &[][..])));
}

#[test]
fn every_kind_of_rule_that_needs_each_packet_is_found() {
    let objects = "limit slow { rate 9/second }\nquota month { over 1 mbytes }\n\
                   set hosts { type ipv4_addr; flags dynamic; size 100; }\n\
                   set metered { type ipv4_addr; limit rate 9/second; elements = { 10.0.0.1 } }\n";
    let rules = [
        LIMIT,
        "limit name slow accept",
        "quota over 1 mbytes drop",
        "quota name month drop",
        "add @hosts { ip saddr limit rate over 9/second } drop",
        "ip saddr @metered accept",
        "@th,160,32 0x47455420 drop",
        "@ih,0,32 0x47455420 drop",
        "meta length > 1000 drop",
        "ct bytes > 1000000 drop",
        "numgen random mod 100 0 drop",
        "tcp flags psh drop",
        "ip dscp set af41",
        "ip ttl set 65",
        "ct state established log",
        "ct state established,related limit rate 9/second accept",
    ];
    let lab = lab();
    for rule in rules {
        (lab.router).nft(&format!(
            "flush ruleset\ntable inet t {{\n{objects}{}\n}}",
            forward(rule)
        ));
        assert_eq!(exempt_flows(&lab).len(), 1, "{rule}");
    }
}

#[test]
fn only_the_flows_that_can_reach_the_rule_are_exempt() {
    let out = |test: &str| forward(&format!("iifname \"lan\" {test} {LIMIT}"));
    let set = "set slow { type ipv4_addr; flags interval; elements = { 10.0.0.0/23, 10.0.9.1 } }\n";
    let limited = format!("chain limited {{\nip saddr 10.0.0.128/25 return\n{LIMIT}\n}}\n");
    let hook = |hook: &str, rules: &str| {
        format!("chain {hook} {{\ntype filter hook {hook} priority -300;\n{rules}\n}}\n")
    };
    assert_tables(&[
        (out(""), &["flows"]),
        (
            out("ip saddr 10.0.0.0/24"),
            &["IPv4 flows from 10.0.0.0/24"],
        ),
        (
            out("ip saddr != 128.0.0.0/1"),
            &["IPv4 flows from 0.0.0.0/1"],
        ),
        (
            out("ip6 daddr 2001:db8::/36"),
            &["IPv6 flows to 2001:db8::/36"],
        ),
        (
            out("ip daddr 10.0.0.2-10.0.0.4"),
            &["IPv4 flows to 10.0.0.2/31, 10.0.0.4/32"],
        ),
        (
            out("tcp dport { 80, 6000-6009 }"),
            &["TCP flows to port 80, 6000-6009"],
        ),
        (
            out("udp sport != 1000-65000"),
            &["UDP flows from port 0-999, 65001-65535"],
        ),
        (
            out("ip saddr . tcp dport { 10.0.0.1 . 22 }"),
            &["IPv4 TCP flows from 10.0.0.1/32 to port 22"],
        ),
        (
            set.to_owned() + &out("ip saddr @slow"),
            &["IPv4 flows from 10.0.0.0/23, 10.0.9.1/32"],
        ),
        (
            forward(&format!(
                "oifname \"lan\" ip daddr 10.0.0.1 tcp sport 443 {LIMIT}"
            )),
            &["IPv4 TCP flows from 10.0.0.1/32 to port 443"],
        ),
        (
            forward(&format!("ct original ip saddr 10.0.0.1 {LIMIT}")),
            &["IPv4 flows from 10.0.0.1/32"],
        ),
        (
            limited.clone() + &forward("ct direction original ip saddr 10.0.0.0/24 jump limited"),
            &["IPv4 flows from 10.0.0.0/25"],
        ),
        (
            limited
                + &forward(
                    "iifname \"lan\" ip saddr vmap { 10.0.0.1 : goto limited, 10.0.0.2 : accept }",
                ),
            &["IPv4 flows from 10.0.0.1/32"],
        ),
        // Conntrack has yet to see the packet.
        (
            hook(
                "prerouting",
                &format!("ct state established accept\n{LIMIT}"),
            ),
            &["flows"],
        ),
        (
            hook("prerouting", "iifname \"lan\" udp dport 9 notrack")
                + &forward(&format!("ct state established accept\n{LIMIT}")),
            &["UDP flows to port 9"],
        ),
        (hook("input", LIMIT) + &hook("output", LIMIT), &[]),
    ]);
}

#[test]
fn chains_of_interfaces_count_and_marks_do_beside_a_qdisc() {
    let lab = lab();
    for (hook, count) in [
        ("ingress device lo", 0),
        ("ingress device wan2", 1),
        ("egress device lan", 1),
    ] {
        lab.router.nft(&format!(
            "flush ruleset\ntable netdev t {{\nchain c {{\ntype filter hook {hook} priority 0;\n{LIMIT}\n}}\n}}"
        ));
        assert_eq!(exempt_flows(&lab).len(), count, "{hook}");
    }
    let marks = forward("iifname \"lan\" udp dport 5060 meta mark set 1");
    (lab.router).nft(&format!("flush ruleset\ntable inet t {{\n{marks}\n}}"));
    lab.router.run("tc qdisc add dev wan1 root handle 1: htb");
    assert_eq!(exempt_flows(&lab), ["UDP flows to port 5060"]);
}

#[test]
fn iptables_rules_are_judged_too() {
    let lab = lab();
    let run = |program, rules: &[&str]| {
        (rules.iter()).for_each(|rule| drop(lab.router.run(&format!("{program} {rule}"))));
    };
    let harmless = [
        "-N early",
        "-A early -p tcp --syn -m limit --limit 9/s -j ACCEPT",
        "-A early -m conntrack --ctstate NEW -m recent --set",
        "-A early -m conntrack --ctstate RELATED,ESTABLISHED -m comment --comment ok -j ACCEPT",
        "-A FORWARD -j early",
        "-A FORWARD -m limit --limit 3/min -j REJECT",
    ];
    run("iptables-nft", &harmless);
    run("iptables-legacy", &["-L"]);
    assert_eq!(exempt_flows(&lab), [""; 0]);
    let demanding = [
        "-I early -i lan -p tcp -m multiport --dports 80,90:99 -m string --algo bm --string x -j DROP",
        "-I early -o lan -p udp --sport 53 -m hashlimit --hashlimit-above 9/s --hashlimit-name h -j DROP",
        "-I early -i lan -s 10.0.0.1 -j NFQUEUE",
    ];
    run("iptables-nft", &demanding);
    let mut flows = exempt_flows(&lab);
    flows.sort();
    let expected = [
        "IPv4 TCP flows to port 80, 90-99",
        "IPv4 UDP flows to port 53",
        "IPv4 flows from 10.0.0.1/32",
    ];
    assert_eq!(flows, expected);
    run("iptables-legacy", &["-A FORWARD -j ACCEPT"]);
    assert_eq!(exempt_flows(&lab), ["all flows"]);
}

#[test]
fn a_rule_for_flows_from_outside_counts_once_a_link_routes_a_prefix() {
    let lab = lab();
    let rules = forward(&format!("iifname \"wan1\" ct direction original {LIMIT}"));
    lab.router.nft(&format!("table inet t {{\n{rules}\n}}"));
    assert_eq!(exempt_flows(&lab), [""; 0]);
    let path = lab.write_config("[[wan]]\ninterface = 'wan1'\nprefixes = ['203.0.113.0/28']");
    let report = lab
        .router
        .synrace(&format!("check --lan lan --config {path}"));
    assert!(report.stdout.contains("has a rate limit"), "{report:?}");
}
