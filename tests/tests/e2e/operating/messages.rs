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
