//! JSON fields and metrics. Many appear only once something has happened, so each build runs a site
//! that uses every feature and has a fault of each kind.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Instant;

use serde_json::Value;
use socket2::Type;
use synrace_lab::agent::binary;
use synrace_lab::{Family, Host, Link, PATIENCE, addresses, ms};

use super::{Facts, assert_kept};
use crate::bond::sites::{PROXY, site};
use crate::pinned::{connections, servers};
use crate::released::for_each_release;
use crate::traffic::sockets::socket;

/// The facts that take longest to appear, and one from each other source.
const SAMPLES: [&str; 15] = [
    "router status.links[].download_bits_per_second is a float",
    "router status.links[].upload_bits_per_second is a float",
    "router status.links[].srtt_seconds is a float",
    "router status.links[].reason is a string",
    "router status.bond.subtunnels[].reason is a string",
    "router status.quota_file_problem is a string",
    "router status.untranslated.truncated is an integer",
    "router flows[].bonded is a boolean",
    "router explain.route.gateway is a string",
    "router explain.remembered is a string",
    "router measure.links[].upload.estimates[].at_seconds is a float",
    "router synrace_untranslated_total is a counter",
    "router synrace_capacity_bytes_per_second has the label direction",
    "hub status.peers[].subtunnels[].srtt_seconds is a float",
    "hub synrace_bond_streams is a gauge",
];

/// Whether these are null depends on timing, so only that they exist can be held.
const SELDOM_SET: [&str; 2] = [
    "router status.links[].demoted",
    "hub status.peers[].subtunnels[].reason",
];

/// The values of these labels name things of the site, or of the moment.
const VARYING_LABELS: [&str; 4] = ["wan", "peer", "name", "state"];

fn add_json(facts: &mut Facts, path: &str, value: &Value) {
    facts.insert(format!("{path} exists"));
    let kind = match value {
        Value::Null => return,
        _ if SELDOM_SET.contains(&path) => return,
        Value::Bool(_) => "a boolean",
        Value::Number(number) if number.is_f64() => "a float",
        Value::Number(_) => "an integer",
        Value::String(_) => "a string",
        Value::Array(items) => {
            (items.iter()).for_each(|item| add_json(facts, &format!("{path}[]"), item));
            "an array"
        }
        Value::Object(fields) => {
            (fields.iter())
                .for_each(|(name, field)| add_json(facts, &format!("{path}.{name}"), field));
            "an object"
        }
    };
    facts.insert(format!("{path} is {kind}"));
}

/// The command may fail, as `measure` does when a link is down.
fn add_command(facts: &mut Facts, host: &Host, arguments: &str) {
    let outcome = host.synrace(&format!("{arguments} --json"));
    let json = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let command = arguments.split(' ').next().unwrap();
    add_json(facts, &format!("{} {command}", host.name()), &json);
}

fn add_metrics(facts: &mut Facts, end: &str, page: &str) {
    for line in page.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            facts.insert(format!("{end} {}", declaration.replace(' ', " is a ")));
        } else if let Some((name, rest)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            for pair in rest.split('}').next().unwrap().split(',') {
                let label = pair.split('=').next().unwrap();
                facts.insert(format!("{end} {name} has the label {label}"));
                if !VARYING_LABELS.contains(&label) {
                    facts.insert(format!("{end} {name} has a series with {pair}"));
                }
            }
        }
    }
}

/// Gathers facts until it has all that are `wanted`, or has run out of patience.
fn reports(synrace: &Path, wanted: &Facts) -> Facts {
    let lab = site([Link::tap(ms(10)), Link::tap(ms(20)), Link::veth()]).build();
    let router = &lab.router;
    router.use_synrace(synrace);
    lab.hub().use_synrace(synrace);
    let client = addresses::client(Family::V4, 1);
    let [raced, bonded, bypassed] = [1, 2, 3].map(|number| servers(number)[0]);
    let rules = servers(2).map(|server| format!("{{ destination = '{server}', via = 'bond' }}"));
    let rest = format!(
        "algorithm = 'adaptive'
        wan = [{{ interface = 'wan1', quota = '1 GB' }}, {{ interface = 'wan2' }}, {{ interface = 'wan3' }}]
        rule = [{}, {{ destination = '{bypassed}', via = 'bypass' }}]",
        rules.join(", ")
    );
    router.run("mkdir /run/state");
    router.write("/run/state/quotas.json", "damaged");
    let hub = lab.start_hub();
    let agent = lab.start_bonded_agent(PROXY, &rest);
    let _proxied = connections(&lab, 2);
    router.run("ip link set wan3 down");
    agent.await_state(3, "down");

    let wan = lab.wan(1);
    let isp = socket(
        &wan.isp,
        (wan.gateway(Family::V4), 0),
        Type::RAW,
        libc::IPPROTO_TCP,
    );
    let link = SocketAddr::new(wan.address(Family::V4), 0);
    isp.send_to(b"cut", &link.into()).unwrap();

    let (mut facts, deadline) = (Facts::new(), Instant::now() + PATIENCE);
    while !wanted.is_subset(&facts) && Instant::now() < deadline {
        let connection = lab.connect(Family::V4);
        connection.exchange(300_000);
        add_command(&mut facts, router, "flows");
        connection.close();
        for server in [raced, bonded, bypassed] {
            add_command(&mut facts, router, &format!("explain {client} {server}"));
        }
        // It takes seconds to give up on the dead link.
        if (wanted.difference(&facts)).any(|fact| fact.starts_with("router measure")) {
            add_command(
                &mut facts,
                router,
                "measure --config /run/config.toml --seconds 1",
            );
        }
        for (host, end) in [(router, &agent), (lab.hub(), &hub)] {
            add_command(&mut facts, host, "status");
            add_metrics(&mut facts, host.name(), &end.metrics());
        }
    }
    facts
}

#[test]
fn every_released_json_field_and_metric_remains() {
    for_each_release(|release| {
        let released = reports(release, &SAMPLES.map(String::from).into());
        assert_kept(&released, &reports(&binary(), &released), &SAMPLES);
    });
}
