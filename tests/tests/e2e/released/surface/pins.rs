//! The pinned maps and hooks, as bpftool shows them.

use std::path::Path;

use serde_json::Value;
use synrace_lab::Host;
use synrace_lab::agent::binary;

use super::{Facts, assert_kept};
use crate::pinned::veth_site;
use crate::released::for_each_release;

const FOLDER: &str = "/sys/fs/bpf/synrace/";

fn bpftool(router: &Host, arguments: &str) -> Value {
    serde_json::from_str(&router.run(&format!("bpftool --json {arguments}"))).unwrap()
}

/// Adds the names that `bpftool map dump` prints for the BTF type `of`. It prints no type's own name.
fn add_type(facts: &mut Facts, types: &[Value], path: &str, of: &Value) {
    let list = |name| of[name].as_array().into_iter().flatten();
    let inner = |outer: &Value| types.iter().find(|one| one["id"] == outer["type_id"]);
    if let Some(inner) = inner(of) {
        // A typedef, an array or the like.
        add_type(facts, types, path, inner);
    }
    for value in list("values") {
        let name = value["name"].as_str().unwrap();
        facts.insert(format!("{path} has {name} = {}", value["val"]));
    }
    // Padding is free to become a field.
    for member in list("members").filter(|member| member["name"] != "unused") {
        let path = format!("{path}.{}", member["name"].as_str().unwrap());
        facts.insert(format!("{path} is at bit {}", member["bits_offset"]));
        add_type(facts, types, &path, member);
    }
}

fn pins(synrace: &Path) -> Facts {
    let lab = veth_site().build();
    let router = &lab.router;
    router.use_synrace(synrace);
    let _agent = lab.start_agent("--fast-path xdp");
    // All maps come from one object, and so share their types.
    let all = bpftool(router, &format!("btf dump map pinned {FOLDER}flows all"));
    let types = all["types"].as_array().unwrap();

    let mut facts = Facts::new();
    for pin in router.run(&format!("find {FOLDER} -type f")).lines() {
        let name = pin.strip_prefix(FOLDER).unwrap();
        if let Some(hook) = name.strip_prefix("hooks/") {
            let (_ifindex, program) = hook.split_once('-').unwrap();
            facts.insert(format!("hooks/{program} is pinned"));
            continue;
        }
        facts.insert(format!("{name} is pinned"));
        let map = bpftool(router, &format!("map show pinned {pin}"));
        for property in ["type", "bytes_key", "bytes_value"] {
            facts.insert(format!("{name} has {property} {}", map[property]));
        }
        if map["btf_id"].is_u64() {
            let roots = bpftool(router, &format!("btf dump map pinned {pin} kv"));
            let roots = roots["types"].as_array().unwrap();
            for (part, root) in ["key", "value"].into_iter().zip(roots) {
                add_type(&mut facts, types, &format!("{name}.{part}"), root);
            }
        }
    }
    facts
}

#[test]
fn every_released_pin_remains() {
    let samples = [
        r#"flows has type "lru_hash""#,
        "flows has bytes_key 24",
        "flows.key.remote_port is at bit 128",
        "site.value.links.port.name is at bit 0",
        "events is pinned",
        "hooks/lan_xdp is pinned",
    ];
    for_each_release(|release| assert_kept(&pins(release), &pins(&binary()), &samples));
}
