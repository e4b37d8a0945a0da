//! What is said about a mistake in the configuration.

use synrace_lab::{Family, wait_until};

use super::{json, office};

#[test]
fn a_likely_mistake_gets_a_warning_with_its_line() {
    let lab = office();
    let agent = lab.start_agent_with_config("");
    for (config, words) in [
        (
            "[[rule]]\nport = '1-99'\n[[rule]]\nport = [25, 80]\nprotocol = 'tcp'",
            ["line 3", "rule 1 hides it"],
        ),
        ("[[rule]]\nport = 1\nlan = 'lna'", ["line 3", "lna"]),
        (
            "[[rule]]\n\nsource = ['192.0.2.0/24', '198.18.0.11/24']",
            ["line 3", "198.18.0.0/24"],
        ),
        (
            "[[wan]]\ninterface = 'wan1'\nweight = 3",
            ["line 3", "\"weighted\""],
        ),
        (
            "[[rule]]\nvia = 'bypass'\nfallback = 'drop'",
            ["line 3", "does nothing with `bypass`"],
        ),
        (
            "[[wan]]\ninterface = 'wan1'\npool = '198.19.1.8/30'",
            ["line 3", "add each such address"],
        ),
        (
            "[[rule]]\nport = 1\npublic_address = '192.0.2.1'",
            ["line 3", "no link has it"],
        ),
    ] {
        let says_it = |text: &str| {
            text.lines()
                .any(|line| words.iter().all(|word| line.contains(word)))
        };
        let check = lab
            .router
            .synrace(&format!("check --config {}", lab.write_config(config)));
        assert!(
            check.succeeded() && says_it(&check.stdout),
            "{config}: {}{}",
            check.stdout,
            check.stderr
        );
        agent.order("reload");
        wait_until(&format!("the log to warn of {config}"), || {
            says_it(&agent.log())
        });
    }
}

#[test]
fn an_error_speaks_plainly_and_suggests_the_nearest_word() {
    let lab = office();
    for (config, words) in [
        (
            "\nmax_flows = 'many'",
            "a whole number from 16 to 16,000,000",
        ),
        ("\nmax_flows = -1", "a whole number from 16 to 16,000,000"),
        ("\nmax_flow = 100", "`max_flows`"),
        ("[[rule]]\nsorce = '192.0.2.1'", "`source`"),
        ("\nalgorithm = 'adaptiv'", "adaptive"),
        ("[[rule]]\nport = 70000", "65535"),
    ] {
        let check = lab
            .router
            .synrace(&format!("check --config {}", lab.write_config(config)));
        let text = check.stdout.clone() + &check.stderr;
        assert!(
            !check.succeeded() && text.contains(words) && text.contains("line "),
            "{config}: {text}"
        );
        assert!(
            !["u16", "u32", "invalid type"]
                .iter()
                .any(|word| text.contains(word)),
            "{text}"
        );
    }
}

#[test]
fn an_optional_lan_gets_its_fast_path_when_it_appears() {
    let lab = office();
    let file = lab.write_config("lan = ['lan', { interface = 'guests', optional = true }]");
    let _agent = synrace_lab::Agent::start(&lab.router, &format!("--config {file}"));
    lab.download(Family::V4, 1000);
    let _guest = lab.add_guest();
    wait_until("the guests' fast path", || {
        json(&lab.router, "status")["lans"][1]["fast_path"] == "tc"
    });
}

#[test]
fn a_reload_prints_its_warnings_and_check_minds_the_logs_folder() {
    let lab = office();
    let _agent = lab.start_agent_with_config("");
    let rules =
        ["port = '1-9'", "port = '10-19'", "port = '5-15'"].map(|key| format!("[[rule]]\n{key}\n"));
    let file = lab.write_config(&(rules.concat() + "[log]\nflows = '/run/flows.jsonl'"));
    let reload = lab.router.synrace("reload");
    assert!(
        reload.succeeded() && reload.stderr.contains("rules 1, 2 together hide it"),
        "{}",
        reload.stderr
    );
    let check = lab.router.synrace(&format!("check --config {file}")).stdout;
    assert!(check.contains("put the flow log into"), "{check}");
}

#[test]
fn explain_knows_protocols_that_the_kernel_cannot_be_asked_about() {
    let lab = office();
    let _agent = lab.start_agent_with_config(
        "[[rule]]\nprotocol = 'esp'\nvia = 'bypass'\n[[rule]]\nprotocol = 'gre'\nvia = 'wan2'",
    );
    for flow in ["198.18.0.11 203.0.113.1", "2001:db8:a::b 2001:db8:ffff::1"] {
        let rule = |protocol| {
            json(
                &lab.router,
                &format!("explain {flow} --protocol {protocol}"),
            )["rule"]
                .clone()
        };
        assert_eq!(["esp", "47"].map(rule), [1, 2]);
    }
}
