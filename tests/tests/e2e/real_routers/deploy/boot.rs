//! The service starts before the network is up.

use synrace_lab::{Family, Lab, wait_until};

use crate::support::{await_downloads_on, slow_and_fast};

const METRICS: &str = "198.18.0.1:9747";

/// Takes the interface's name, addresses and routes away. Returns the commands that bring them back.
fn unplug(lab: &Lab, name: &str, addresses: [String; 2], routes: &str) -> String {
    lab.router.ip(&format!(
        "address flush dev {name}\nlink set {name} down\nlink set {name} name new{name}\n"
    ));
    let [v4, v6] = addresses;
    format!(
        "link set new{name} name {name}\nlink set {name} up\naddress add {v4}/24 dev {name}\n\
         address add {v6}/64 dev {name} nodad\n{routes}"
    )
}

fn unplug_link(lab: &Lab, number: u8) -> String {
    let wan = lab.wan(number);
    let route = |family| {
        format!(
            "route add default via {} metric {number}00\n",
            wan.gateway(family)
        )
    };
    let addresses = Family::BOTH.map(|family| wan.address(family).to_string());
    unplug(
        lab,
        &wan.interface,
        addresses,
        &Family::BOTH.map(route).concat(),
    )
}

fn starts_with_nothing_and_takes_up_what_comes(config: &str) {
    let lab = slow_and_fast().usual_firewall().build();
    let router = &lab.router;
    let lan = unplug(
        &lab,
        "lan",
        ["198.18.0.1".into(), "2001:db8:a::1".into()],
        "",
    );
    let [wan1, wan2] = [1, 2].map(|number| unplug_link(&lab, number));
    let config = lab.write_config(config);
    let run = format!("run --lan lan --config {config} --metrics {METRICS}");
    let refusal = router.synrace(&run);
    assert!(
        refusal.stderr.contains("no interface named \"lan\""),
        "{refusal:?}"
    );

    router.copy_synrace_to("/run/installed");
    let agent = router.spawn(&format!(
        "/run/installed {run} --early --state-dir /run/state"
    ));
    wait_until("the agent", || {
        agent.stderr().contains("installed the datapath")
    });
    assert!(agent.stderr().contains("no interface named \"lan\""));
    let await_link = |number: u8| {
        wait_until("the link's routes", || {
            ["-4", "-6"].iter().all(|family| {
                let routes = router.try_run(&format!("ip {family} route show table 9747"));
                routes.stdout.contains(&format!("wan{number}"))
            })
        });
        await_downloads_on(&lab, number);
    };
    router.ip(&(lan + &wan1));
    await_link(1);
    router.ip(&wan2);
    await_link(2);
    let status = router.synrace("status --json").stdout;
    let status: synrace_lab::agent::Status = serde_json::from_str(&status).unwrap();
    assert_eq!(status.lans[0].fast_path, "tc");
    let page = (lab.client()).run(&format!(
        "curl -sSf --noproxy * -m 20 http://{METRICS}/metrics"
    ));
    assert!(page.contains("synrace_wins_total"));
}

#[test]
fn links_that_are_named_may_come_late() {
    starts_with_nothing_and_takes_up_what_comes(
        "wan = [{ interface = 'wan1' }, { interface = 'wan2' }]",
    );
}

#[test]
fn links_that_are_found_by_their_routes_may_come_late() {
    starts_with_nothing_and_takes_up_what_comes(
        "[[rule]]\nprotocol = 'tcp'\nport = 25\nvia = ['wan2']",
    );
}

#[test]
fn a_mistake_that_no_waiting_cures_is_still_refused() {
    let lab = slow_and_fast().build();
    let config = lab.write_config("[[rule]]\nvia = ['wan3']");
    let refusal = (lab.router).synrace(&format!("run --early --wan wan1 --config {config}"));
    assert!(
        !refusal.succeeded() && refusal.stderr.contains("not a link"),
        "{refusal:?}"
    );
}
