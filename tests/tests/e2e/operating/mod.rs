//! What an operator sets up and asks: rules, public addresses, records, the status page and the guides.

mod addresses;
mod browser;
mod guides;
mod hosts;
mod ipfix;
mod log;
mod messages;
mod page;
mod rules;

use serde_json::Value;
use synrace_lab::{Host, Lab};

use crate::pinned::veth_site;
use crate::traffic::sites::side_by_side;

/// Each is a fast path, with further flags.
const WAYS: [&str; 4] = ["off", "tc", "xdp", "xdp --skip-netfilter"];

fn in_every_way(test: impl Fn(&str) + Sync) {
    side_by_side(&WAYS, test);
}

fn office() -> Lab {
    veth_site().usual_firewall().build()
}

#[track_caller]
fn json(router: &Host, command: &str) -> Value {
    let outcome = router.synrace(&format!("{command} --json"));
    assert!(outcome.succeeded(), "{command}: {}", outcome.stderr);
    serde_json::from_str(&outcome.stdout).unwrap()
}

#[track_caller]
fn list(router: &Host, command: &str) -> Vec<Value> {
    serde_json::from_value(json(router, command)).unwrap()
}

#[track_caller]
fn count(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is no count"))
}
