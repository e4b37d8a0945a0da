//! Diagnoses `[bond]`, without sending anything to the hub.

use std::fs;
use std::path::Path;

use itertools::Itertools;
use synrace_bond::Mode;
use synrace_common::{DNS_PORT, Family};
use synrace_core::config::{Fallback, Rule, Via};
use synrace_core::names::{BOND_DEVICES, router_source};
use synrace_core::selection::{Field, Selection};

use super::finding::{Finding, Severity, failure};
use super::router::Router;
use crate::config::bond::{Bond, Endpoints};

pub fn key(bond: &Bond) -> Finding {
    match bond.settings() {
        Ok(settings) => Severity::Ok.says(format!(
            "this router's key is {}; the hub needs it in a [[hub.peer]]",
            settings.key.public()
        )),
        Err(error) => failure(&error),
    }
}

pub fn devices(router: Router, tun_node: &Path) -> Vec<Finding> {
    let is_taken = |name: &&str| router.network.interface(name).is_some_and(|i| !i.is_tun());
    let taken = BOND_DEVICES.into_iter().filter(is_taken).map(|name| {
        let text = format!("the bond needs the name {name}; rename that interface");
        Severity::Error.says(text)
    });
    taken.chain(tun(tun_node)).collect()
}

pub fn tun(tun_node: &Path) -> Option<Finding> {
    (!tun_node.exists()).then(|| {
        Severity::Error.says(format!(
            "the bond needs {}; load the module tun, or give the container that device",
            tun_node.display()
        ))
    })
}

/// A proxy keeps its sockets in a network namespace, which the service makes inside one for users.
pub fn namespaces(bond: &Bond, sysctl: impl Fn(&str) -> Option<u64>) -> Option<Finding> {
    let switches = [
        "user/max_net_namespaces",
        "user/max_user_namespaces",
        "kernel/unprivileged_userns_clone",
    ];
    let off = switches.into_iter().find(|name| sysctl(name) == Some(0))?;
    (bond.mode == Mode::Proxy).then(|| {
        Severity::Warning.says(format!(
            "the proxy needs a namespace of its own, and `{}` is 0; raise it with sysctl",
            off.replace('/', ".")
        ))
    })
}

/// Ubuntu's AppArmor gives a program no capabilities in a user namespace, unless it has
/// CAP_SYS_ADMIN, which the service lacks, or a profile, under which this command would run too.
pub fn apparmor(bond: &Bond, proc: &Path) -> Option<Finding> {
    let read = |name| fs::read_to_string(proc.join(name)).unwrap_or_default();
    let is_limited = read("sys/kernel/apparmor_restrict_unprivileged_userns").trim() == "1"
        && read("self/attr/apparmor/current").trim() == "unconfined";
    (bond.mode == Mode::Proxy && is_limited).then(|| {
        let text = "the proxy needs a user namespace, which AppArmor denies to the service; save \
                    this as /etc/apparmor.d/synrace, and run `apparmor_parser -r` on it:";
        let program = fs::read_link(proc.join("self/exe")).unwrap_or("/usr/sbin/synrace".into());
        Severity::Warning.says(text).with(vec![
            "abi <abi/4.0>,".into(),
            format!("profile synrace {program:?} flags=(unconfined) {{"),
            "  userns,".into(),
            "}".into(),
        ])
    })
}

pub fn reachability(router: Router, bond: &Bond) -> Vec<Finding> {
    let rules = &router.config.rule;
    let mut findings = Vec::new();
    if rules.iter().all(|rule| rule.via != Via::Bond) && bond.forward.is_empty() {
        let text = "no rule sends anything through the bond; add one, such as:";
        let snippet = vec!["[[rule]]".into(), "via = \"bond\"".into()];
        findings.push(Severity::Warning.says(text).with(snippet));
    }
    findings.extend(bond.hubs().flat_map(|hub| ways_to(router, hub)).dedup());
    findings
}

fn ways_to(router: Router, hub: &Endpoints) -> Vec<Finding> {
    let families: Vec<_> = hub.addresses().map(|hub| Family::of(hub.ip())).collect();
    if families.len() < hub.0.len() {
        return own_dns(&router.config.rule)
            .filter(|_| families.is_empty())
            .into_iter()
            .collect();
    }
    let mut findings = Vec::new();
    for link in router.links {
        let usable = Family::ALL.map(|family| link.is_usable(family));
        if usable.contains(&true) && !families.iter().any(|family| usable[*family as usize]) {
            findings.push(Severity::Warning.says(format!(
                "{} has no family in common with `hub`, and so gets no subtunnel; list the hub's \
                 other address there too",
                link.name
            )));
        }
    }
    findings
}

/// A hub that has only a name cannot be found while the queries for it wait for the bond.
fn own_dns(rules: &[Rule]) -> Option<Finding> {
    let own = Family::ALL.map(|family| router_source(family).into());
    let mut queries = (Selection::default().within(Field::Source, Some(own.into())))
        .with(Field::Protocol, Some(synrace_net::UDP))
        .with(Field::Port, Some(DNS_PORT))
        .with(Field::Dscp, Some(0u8))
        .with(Field::Mac, Some(0u8));
    queries.set_lans(Some(&["lo".into()]), &[]);
    queries.set_marks(
        Some(vec![synrace_common::Mark {
            value: 0,
            mask: u32::MAX,
        }]),
        &[],
    );
    let rule = rules
        .iter()
        .find(|rule| rule.selection.overlaps(&queries))?;
    (rule.via == Via::Bond && rule.fallback == Fallback::Drop).then(|| {
        let text = format!(
            "rule {} drops the router's DNS queries until the bond is up, and finding the hub \
             needs them; give the hub's address, or put this rule first:",
            rule.number
        );
        let snippet = ["[[rule]]", "lan = \"lo\"", "port = 53"];
        (Severity::Warning.says(text)).with(snippet.map(String::from).into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::bond::tests::section;
    use synrace_core::config::Config;
    use synrace_core::links;
    use synrace_net::example::network;

    fn complaints(hub: &str, rules: &str) -> String {
        let text = section(hub) + rules;
        let config: Config = synrace_core::config::Config::parse(&text).unwrap();
        let network = &network(1);
        let router = Router {
            config: &config,
            network,
            links: &links::discover(&config, network, &Default::default()),
        };
        let findings = reachability(router, &Bond::parse(&text).unwrap().unwrap());
        findings.iter().map(Finding::to_string).collect()
    }

    #[test]
    fn a_bond_needs_a_rule_and_a_family_on_each_link() {
        let rule = "[[rule]]\nvia = 'bond'";
        assert_eq!(complaints("'192.0.2.1:1'", rule), "");
        assert!(complaints("'192.0.2.1:1'", "").contains("no rule"));
        assert!(complaints("'[2001:db8::1]:1'", rule).contains("wan1 has no family in common"));
        assert_eq!(complaints("['[2001:db8::1]:1', 'hub:1']", rule), "");
    }

    #[test]
    fn only_a_proxy_needs_namespaces() {
        let finding = |mode: &str, limit| {
            let bond = Bond::parse(&(section("'hub:1'") + mode));
            namespaces(&bond.unwrap().unwrap(), |_| Some(limit))
        };
        assert!(finding("mode = 'proxy'", 0).is_some());
        assert_eq!(finding("mode = 'proxy'", 1).or(finding("", 0)), None);
    }

    #[test]
    fn a_proxy_needs_a_profile_where_apparmor_limits_user_namespaces() {
        let finding = |mode: &str, limit: &str, label: &str| {
            let proc = tempfile::tempdir().unwrap();
            for (folder, file, text) in [
                ("sys/kernel", "apparmor_restrict_unprivileged_userns", limit),
                ("self/attr/apparmor", "current", label),
            ] {
                let folder = proc.path().join(folder);
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join(file), format!("{text}\n")).unwrap();
            }
            let bond = Bond::parse(&(section("'hub:1'") + mode));
            apparmor(&bond.unwrap().unwrap(), proc.path())
        };
        let proxy = "mode = 'proxy'";
        assert!(
            finding(proxy, "1", "unconfined")
                .unwrap()
                .on_one_line()
                .contains("userns,")
        );
        assert_eq!(finding(proxy, "1", "synrace (unconfined)"), None);
        assert_eq!(finding(proxy, "0", "unconfined"), None);
        assert_eq!(finding("", "1", "unconfined"), None);
    }

    #[test]
    fn a_hubs_name_must_not_be_looked_up_through_the_bond_alone() {
        let strict = "[[rule]]\nvia = 'bond'\nfallback = 'drop'\n";
        assert!(complaints("'hub:1'", strict).contains("rule 1 drops the router's DNS"));
        assert_eq!(complaints("'hub:1'", &format!("{strict}lan = 'lan'")), "");
        let cured = format!("[[rule]]\nlan = 'lo'\nport = 53\n{strict}");
        assert_eq!(complaints("'hub:1'", &cured), "");
    }
}
