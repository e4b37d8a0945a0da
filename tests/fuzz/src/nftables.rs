//! Gives libFuzzer's inputs to the readers of nftables rules, as netlink messages.

use std::panic;
use std::sync::Once;

use synrace_linux::nftables::drops_in;
use synrace_linux::ruleset::{Rule, from_bytes};

use crate::messages::Sketch;

pub fn check(input: &[u8]) {
    static HOOK: Once = Once::new();
    // The agent survives a panic of the netlink crates, so only our own are worth a report.
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !(info.location()).is_some_and(|place| place.file().contains("netlink-packet")) {
                report(info);
            }
        }));
    });
    let mut sketch = Sketch::new(input);
    if let Some(dump) = sketch.raw_dump() {
        read(&dump);
        return;
    }
    let (steps, comment) = (sketch.steps(), sketch.comment());
    let (sets, more_rules) = (sketch.sets(), sketch.more_rules(&comment));
    let counted = [&steps[..], &[sketch.counter()]].concat();
    let [plain, with_counter] = [steps, counted].map(|steps| {
        let first_rule = sketch.rule("forward", &steps, &comment);
        read(&[&sets[..], &first_rule, &more_rules].concat())
    });
    assert_eq!(plain, with_counter, "a counter changes nothing");
}

/// Returns the rules' signatures, and which of them need every packet of some flows.
fn read(dump: &[u8]) -> (Vec<String>, Vec<String>) {
    let drops = drops_in(dump);
    assert_eq!(drops_in(&dump.repeat(2)), drops, "a repeat counts once");
    let (chains, demands) = from_bytes(dump);
    let rules = chains.iter().flat_map(|chain| &chain.rules);
    rules.clone().for_each(ask_about_interfaces);
    (
        rules.map(|rule| rule.signature.clone()).collect(),
        demands.into_iter().map(|demand| demand.rule).collect(),
    )
}

fn ask_about_interfaces(rule: &Rule) {
    for test in rule.entrances.iter().chain(&rule.exits) {
        for (name, index) in [("wan1", Some(1)), ("", None)] {
            test.outcome(name, index);
            test.keeps_from("chain", name, index);
        }
    }
}
