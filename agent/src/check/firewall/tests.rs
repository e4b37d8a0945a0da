use synrace_core::config::Config;
use synrace_core::links;
use synrace_linux::ruleset::{Base, Entry};
use synrace_net::example::network;

use super::*;

/// `oifname NAME`, where a name without its closing NUL is a wildcard.
fn leaving_by(name: &str, action: Action) -> Rule {
    Rule {
        exits: vec![InterfaceTest {
            by_name: true,
            is_inverted: false,
            entries: vec![Entry::exactly(name.as_bytes())],
        }],
        action,
        signature: format!("{action:?}"),
        ..Rule::default()
    }
}

fn from_mail_server(mut rule: Rule) -> Rule {
    rule.traffic.source = "192.0.2.25/32".parse().ok();
    rule
}

fn chain(hook: Hook, rules: Vec<Rule>) -> Chain {
    let base = Base {
        drops_the_rest: false,
        hook,
        priority: 100,
        is_nat: hook == Hook::Postrouting,
    };
    Chain {
        base: Some(base),
        rules,
        ..Chain::default()
    }
}

fn findings(config: &str, ruleset: &Ruleset, legacy_tables: &[String]) -> Vec<Finding> {
    let config: &Config = &synrace_core::config::Config::parse(config).unwrap();
    let network = &network(2);
    let links = &links::discover(config, network, &Default::default());
    let router = Router {
        config,
        network,
        links,
    };
    let mut findings = examine(router, ruleset, legacy_tables);
    findings.retain(|finding| finding.severity == Severity::Warning);
    findings
}

fn warnings(config: &str, chains: Vec<Chain>) -> Vec<Finding> {
    let flowtables = Vec::new();
    findings(config, &Ruleset { chains, flowtables }, &[])
}

#[test]
fn rules_that_treat_links_alike_pass() {
    let accept = |name| leaving_by(name, Action::Accept);
    for rules in [
        vec![accept("wan")],
        vec![accept("lan\0")],
        vec![accept("wan1\0"), accept("wan2\0")],
        vec![accept("wan"), leaving_by("wan1\0", Action::Refuse)],
    ] {
        assert_eq!(warnings("", vec![chain(Hook::Forward, rules)]), []);
    }
}

#[test]
fn a_ban_on_one_link_becomes_a_rule_for_the_others() {
    let ban = from_mail_server(leaving_by("wan2\0", Action::Refuse));
    let chains = || vec![chain(Hook::Forward, vec![ban.clone()])];
    let snippet = warnings("", chains())[0].snippet.join("\n");
    assert_eq!(
        snippet,
        "[[rule]]\nsource = \"192.0.2.25/32\"\nvia = [\"wan1\"]\nfallback = \"drop\""
    );
    assert_eq!(warnings(&snippet, chains()).len(), 1, "the ban must go too");
}

#[test]
fn snat_passes_once_it_is_bypassed_or_if_it_only_masquerades() {
    let snat = |to: &str| leaving_by("wan1\0", Action::Snat(to.parse().ok()));
    let judged = |config: &str, rule| warnings(config, vec![chain(Hook::Postrouting, vec![rule])]);
    assert_eq!(judged("", snat("198.18.1.2")), []);
    let own_address = judged("", from_mail_server(snat("198.18.1.2")));
    assert!(own_address[0].snippet.contains(&"via = [\"wan1\"]".into()));

    let second_address = from_mail_server(snat("198.18.1.25"));
    let cure = judged("", second_address.clone())[0].snippet.join("\n");
    assert_eq!(judged(&cure, second_address), []);
}

#[test]
fn a_chain_is_judged_by_what_jumps_to_it() {
    for (exit, expected) in [("docker0\0", 0), ("wan", 1)] {
        let mut jump = leaving_by(exit, Action::Other);
        jump.jumps = vec!["inner".into()];
        let inner = Chain {
            name: "inner".into(),
            rules: vec![leaving_by("", Action::Snat(None))],
            ..Chain::default()
        };
        let chains = vec![chain(Hook::Postrouting, vec![jump]), inner];
        assert_eq!(warnings("", chains).len(), expected);
    }
}

#[test]
fn flowtables_and_legacy_tables_are_named() {
    let ruleset = Ruleset {
        flowtables: vec!["inet filter fast".into()],
        ..Ruleset::default()
    };
    let found = findings("", &ruleset, &["nat".into()]);
    assert!(found[0].text.contains("`inet filter fast`"));
    assert!(found[1].text.contains("legacy iptables tables (nat)"));
}

const SKIPPING: &str = "lan = ['lan']\nskip_netfilter = true\n";

/// The warnings that `skip_netfilter` adds to `rules`, the `[[rule]]`s of the configuration.
fn skipped(rules: &str, chains: Vec<Chain>) -> Vec<Finding> {
    let mut found = warnings(&format!("{SKIPPING}{rules}"), chains);
    found.retain(|finding| finding.text.contains("skip_netfilter"));
    found
}

#[test]
fn only_rules_on_the_way_between_lan_and_internet_are_skipped() {
    for (hook, exit, action, expected) in [
        (Hook::Forward, "wan", Action::Refuse, 1),
        (Hook::Forward, "lan\0", Action::Refuse, 1),
        (Hook::Prerouting, "", Action::Refuse, 1),
        (Hook::Postrouting, "wan2\0", Action::Refuse, 1),
        (Hook::Forward, "docker0\0", Action::Refuse, 0),
        (Hook::Forward, "wan", Action::Accept, 0),
        (Hook::Postrouting, "wan", Action::Masquerade, 0),
        // Replies do not meet a NAT chain.
        (Hook::Postrouting, "lan\0", Action::Refuse, 0),
        (Hook::Input, "", Action::Refuse, 0),
        (Hook::Output, "wan", Action::Refuse, 0),
    ] {
        let chains = vec![chain(hook, vec![leaving_by(exit, action)])];
        let found = skipped("", chains);
        assert_eq!(found.len(), expected, "{hook:?} {exit} {action:?}");
    }
}

#[test]
fn a_drop_policy_is_skipped_unless_nothing_gets_to_it() {
    for (accepted, expected) in [(&["wan"][..], 1), (&["wan", "lan\0"], 0)] {
        let rules = accepted.iter().map(|exit| leaving_by(exit, Action::Accept));
        let mut forward = chain(Hook::Forward, rules.collect());
        forward.base.as_mut().unwrap().drops_the_rest = true;
        assert_eq!(skipped("", vec![forward]).len(), expected);
    }
}

#[test]
fn a_skipped_rule_applies_again_once_its_cure_comes_first() {
    let ban = from_mail_server(leaving_by("wan", Action::Refuse));
    let chains = || vec![chain(Hook::Forward, vec![ban.clone()])];
    let cure = skipped("", chains())[0].snippet.join("\n");
    assert_eq!(skipped(&cure, chains()), []);
    let too_late = format!("[[rule]]\nport = 25\n{cure}");
    assert_eq!(skipped(&too_late, chains()).len(), 1);
}

#[test]
fn skipping_is_pointed_out_for_marks_and_legacy_tables() {
    let marked = "[[rule]]\nport = 25\n[[rule]]\nfwmark = 1\n";
    assert_eq!(warnings(marked, Vec::new()), []);
    assert!(
        skipped(marked, Vec::new())[0]
            .text
            .starts_with("rule 2 matches `fwmark`")
    );
    let found = findings(SKIPPING, &Ruleset::default(), &["filter".into()]);
    assert!(found[0].text.contains("cannot list them"));
}
