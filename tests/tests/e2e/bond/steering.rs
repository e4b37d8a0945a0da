//! The router's side: which flows go through the hub, and what the operator sees of them.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};

use serde_json::Value;
use synrace_lab::{
    Agent, BOND_ALL, BY_HUB, Call, Connection, Family, Lab, Link, PATIENCE, Terminal, addresses,
    agent, ms, wait_until,
};

use super::sites::{self, ONLY_BOND, bonded_connections};
use crate::pinned::{assert_reset, connections, reload, servers};
use crate::snapshot::Snapshot;
use crate::support::{offload, wans};

/// The first link has an Ethernet header, and the second has none.
fn site() -> Lab {
    let links = [Link::tap(ms(4)), Link::tun(ms(8))];
    sites::site(links).build()
}

fn rules_for(server: u8, keys: &str) -> String {
    let rule = |address| format!("[[rule]]\ndestination = '{address}'\n{keys}\n");
    servers(server).map(rule).concat()
}

#[track_caller]
fn await_bonded(calls: &[Call; 2]) {
    for (call, family) in calls.iter().zip(Family::BOTH) {
        call.await_echo_as(addresses::hub(family));
    }
}

#[track_caller]
fn exchange<'a>(connections: impl IntoIterator<Item = &'a Connection>) {
    (connections.into_iter()).for_each(|connection| connection.exchange(20_000));
}

#[track_caller]
fn await_outage(agent: &Agent) {
    wait_until("the bond to give up", || {
        explain(agent, servers(1)[0])["outcome"] != "bonded"
    });
}

#[track_caller]
fn explain(agent: &Agent, server: std::net::IpAddr) -> Value {
    let client = addresses::client(Family::of(server), 1);
    agent.query(&format!("explain --json {client} {server}"))
}

#[test]
fn rules_bond_some_traffic_beside_the_races() {
    let lab = site();
    let _hub = lab.start_hub();
    let rules = rules_for(2, "via = ['wan2']") + &rules_for(3, "") + ONLY_BOND;
    let agent = lab.start_bonded_agent("", &rules);

    let (bonded, pinned) = (bonded_connections(&lab), connections(&lab, 2));
    assert_eq!(pinned.each_ref().map(|one| one.wan), [2, 2]);
    assert_eq!(agent.status().races, 0);
    let raced = connections(&lab, 3);
    assert_eq!(agent.status().races, 2);
    exchange(bonded.iter().chain(&pinned).chain(&raced));
    for (server, outcome) in [(1, "bonded"), (2, "placed"), (3, "raced")] {
        assert_eq!(explain(&agent, servers(server)[1])["outcome"], outcome);
    }
    let flow = agent.flow_from(bonded[0].source()).unwrap();
    assert!(flow.bonded && (&*flow.wan, &*flow.state) == ("bond", "established"));
    assert!(!agent.flow_from(raced[0].source()).unwrap().bonded);

    for family in Family::BOTH {
        let own = lab.connect_from(&lab.router, 0, &lab.listen(family));
        assert_eq!(own.wan, BY_HUB);
        own.exchange(20_000);

        let hub = addresses::hub(family);
        if family == Family::V4 {
            let listener = lab.hub().enter(|| TcpListener::bind((hub, 0))).unwrap();
            assert_ne!(lab.connect_from(lab.client(), 0, &listener).wan, BY_HUB);
            assert_eq!(explain(&agent, hub)["outcome"], "raced");
        }
        let server = addresses::server(family);
        lab.client()
            .run(&format!("ping -c 1 -w 20 -s 4000 {server}"));
        assert_refusal_reaches_the_server(&lab, family);
    }
}

/// The client closes its socket, and answers the server's next datagram with an ICMP error.
fn assert_refusal_reaches_the_server(lab: &Lab, family: Family) {
    let bind = |host: &synrace_lab::Host, ip| host.enter(|| UdpSocket::bind((ip, 0))).unwrap();
    let server = bind(&lab.server, addresses::server(family));
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    (bind(lab.client(), family.any()).send_to(b"?", server.local_addr().unwrap())).unwrap();
    let (_, caller) = server.recv_from(&mut [0]).unwrap();
    assert_eq!(lab.wan_of(caller.ip()), BY_HUB);
    server.connect(caller).unwrap();
    server.set_read_timeout(Some(ms(100))).unwrap();
    // Another test's fork may hold the client's socket open for a moment.
    wait_until("the refusal", || {
        let outcome = server.send(b"!").and_then(|_| server.recv(&mut [0]));
        outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
}

#[test]
fn without_the_hub_flows_race_or_are_dropped_and_connections_keep_their_choice() {
    let lab = site();
    let rules = rules_for(2, "via = 'bond'\nfallback = 'drop'") + BOND_ALL;
    let agent = lab.start_agent_with_config(&lab.bond_config("", &rules));
    let raced = connections(&lab, 1);
    assert!(raced.iter().all(|one| one.wan != BY_HUB));
    let listener = lab.listen_on(servers(2)[0]);
    let confined = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| lab.connect_from(lab.client(), 0, &listener));
        wait_until("a drop", || agent.status().drops["bond_down"] > 0);
        assert_eq!(explain(&agent, servers(2)[0])["outcome"], "dropped");
        (lab.start_hub(), waiting.join().unwrap())
    });
    let (mut hub, confined) = confined;
    assert_eq!(confined.wan, BY_HUB);
    agent.await_bond();
    let bonded = bonded_connections(&lab);
    let calls = servers(1).map(|server| lab.call(server));
    await_bonded(&calls);
    exchange(&raced);
    offload(&agent, &raced[0]);

    hub.terminate();
    await_outage(&agent);
    for call in &calls {
        wait_until("the call to take a link", || {
            lab.wan_of(*call.route().last().unwrap()) != BY_HUB
        });
    }
    assert_ne!(lab.download(Family::V6, 1000).wan, BY_HUB);

    let _hub = lab.start_hub();
    await_bonded(&calls);
    exchange(raced.iter().chain(&bonded));
}

#[test]
fn bonded_flows_outlast_an_outage_of_all_links_and_the_agents_death() {
    let lab = site();
    let _hub = lab.start_hub();
    let mut agent = lab.start_bonded_agent("", BOND_ALL);
    let bonded = bonded_connections(&lab);
    let calls = servers(1).map(|server| lab.call(server));
    await_bonded(&calls);

    lab.wans.iter().for_each(|wan| wan.cut());
    await_outage(&agent);
    std::thread::scope(|scope| {
        scope.spawn(|| exchange(&bonded));
        wait_until("the client to try again", || {
            lab.client().counter("Tcp", "RetransSegs") > 0
        });
        lab.wans.iter().for_each(|wan| wan.mend());
    });
    await_bonded(&calls);

    agent.kill();
    wait_until("the calls to take a link", || {
        (calls.iter()).all(|call| lab.wan_of(*call.route().last().unwrap()) != BY_HUB)
    });
    assert_ne!(lab.download(Family::V4, 1000).wan, BY_HUB);
    let agent = std::thread::scope(|scope| {
        scope.spawn(|| exchange(&bonded));
        lab.start_bonded_agent("", BOND_ALL)
    });
    await_bonded(&calls);
    assert_eq!(agent.status().drops["no_flow"], 0);
}

#[test]
fn a_reload_starts_restarts_and_stops_the_bond_only_as_needed() {
    let lab = site();
    let _hub = lab.start_hub();
    let agent = lab.start_agent_with_config("");
    assert!(agent.status().bond.is_none());
    let starts = || agent.log().matches("bonding as").count();

    let config = lab.bond_config("", ONLY_BOND);
    reload(&lab, &agent, &config);
    agent.await_bond();
    let bonded = bonded_connections(&lab);

    reload(&lab, &agent, &lab.bond_config("scheduler = 'htmt'", ""));
    assert_ne!(lab.connect(Family::V4).wan, BY_HUB);
    lab.write_config(&config.replace(agent::KEY_FILE, "/run/absent"));
    let refusal = lab.router.synrace("reload");
    assert!(refusal.stderr.contains("does not exist"), "{refusal:?}");
    exchange(&bonded);
    assert_eq!(starts(), 1);

    reload(
        &lab,
        &agent,
        &lab.bond_config("scheduler = 'lowrtt'", ONLY_BOND),
    );
    agent.await_bond();
    assert_eq!(agent.bond().scheduler.as_deref(), Some("lowrtt"));
    assert_eq!(starts(), 2);
    exchange(&bonded);

    reload(&lab, &agent, "");
    assert!(agent.status().bond.is_none());
    assert!(agent.flows().iter().all(|flow| !flow.bonded));
    assert!(!lab.router.try_run("ip link show synrace0").succeeded());
    std::io::Write::write_all(&mut &bonded[0].client, b"?").unwrap();
    assert_reset(&bonded[0]);
}

#[test]
fn the_device_is_quiet_is_repaired_and_goes_with_down_or_a_failed_start() {
    let lab = site();
    let (router, _hub) = (&lab.router, lab.start_hub());
    let config = lab.write_config(&lab.bond_config("", BOND_ALL));
    let before = Snapshot::of(router);
    // The routes, which come after the device, need this.
    router.set_sysctl("net.ipv6.conf.lo.disable_ipv6", 1);
    let failed = router.synrace(&format!("run --config {config}"));
    assert!(failed.stderr.contains("bonding as"), "{failed:?}");
    router.set_sysctl("net.ipv6.conf.lo.disable_ipv6", 0);
    before.assert_unchanged(router, "a failed start");

    let mut agent = lab.start_bonded_agent("", BOND_ALL);
    let shown: Value = serde_json::from_str(&router.run("ip -j link show synrace0")).unwrap();
    assert_eq!(shown[0]["qdisc"], "noqueue");
    let bonded = bonded_connections(&lab);
    for damage in ["set synrace0 down", "set synrace0 mtu 1280", "del synrace0"] {
        let sent = router.run("cat /proc/net/dev_snmp6/synrace0");
        let icmp = sent.lines().find(|line| line.starts_with("Icmp6OutMsgs"));
        assert!(icmp.unwrap().ends_with("\t0"), "{sent}");
        router.ip(&format!("link {damage}"));
        wait_until("the repair", || {
            (router.try_run("ip link show synrace0 up").stdout).contains("mtu 9000")
        });
        exchange(&bonded);
    }
    router.ip("route add default dev synrace0 metric 9999");
    agent.order("reload");
    assert_eq!(agent.status().links.len(), 2);

    let calls = servers(1).map(|server| lab.call(server));
    await_bonded(&calls);
    agent.down();
    before.assert_unchanged(router, "down");
    for (call, family) in calls.iter().zip(Family::BOTH) {
        call.await_echo_as(lab.wan(1).address(family));
    }
}

#[test]
fn status_top_metrics_and_check_show_the_subtunnels_and_their_ranks() {
    let lab = site();
    let _hub = lab.start_hub();
    let agent = lab.start_bonded_agent("", &(wans(["", "tier = 2"]) + BOND_ALL));
    let await_states = |wanted: [&str; 2]| {
        wait_until(&format!("the subtunnels to be {wanted:?}"), || {
            let bond = agent.bond();
            [1, 2].map(|number| bond.subtunnel(number).state.clone()) == wanted
        });
    };
    await_states(["up", "standby"]);
    agent.order("drain wan1");
    await_states(["standby", "up"]);
    wait_until("a bonded download", || {
        lab.download(Family::V4, 300_000).wan == BY_HUB
            && agent.bond().subtunnel(2).received_bytes > 200_000
    });

    let hub_key = lab.hub().public_key();
    let series = |name: &str, first_labels: &str| {
        let labels = format!("{first_labels}peer=\"{hub_key}\",wan=\"wan2\"");
        agent.metric(&format!("synrace_subtunnel_{name}{{{labels}}}"))
    };
    assert!(series("srtt_seconds", "") >= 0.007 && series("window_bytes", "") > 0.0);
    assert!(series("bytes_total", "direction=\"received\",") > 200_000.0);
    let text = lab.router.synrace("status").stdout;
    assert!(text.contains(&format!("Bond with {hub_key}: ")), "{text}");
    let mut top = Terminal::start(lab.router.command(agent::binary()).arg("top"), 110, 30);
    top.await_line("a subtunnel", |words| {
        matches!(words, ["wan1", "standby", _, "ms", _, "kB", ..])
    });

    let check = || lab.router.synrace("check --config /run/config.toml");
    assert!(check().stdout.contains(&lab.router.public_key()));
    lab.router.write(agent::KEY_FILE, "no key");
    let failed = check();
    assert!(!failed.succeeded() && failed.stdout.contains("holds no key"));
}

#[test]
fn a_site_has_the_hubs_other_family_while_the_bond_is_up() {
    for (own, borrowed) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let links = [Link::tap(ms(4)), Link::tun(ms(8))].map(|link| link.only(own));
        let lab = sites::site(links).build();
        let mut hub = lab.start_hub();
        let keys = format!("hub = '{}'", addresses::hub_socket(own));
        let agent = lab.start_bonded_agent(&keys, BOND_ALL);
        let outcome = || explain(&agent, addresses::server(borrowed))["outcome"].clone();
        wait_until("a route", || outcome() == "bonded");
        assert_eq!(lab.download(borrowed, 100_000).wan, BY_HUB);
        lab.router.ip("link set wan1 down");
        agent.order("reload");
        assert_eq!(lab.download(borrowed, 100_000).wan, BY_HUB);
        hub.terminate();
        wait_until("the route to go", || outcome() == "unroutable");
    }
}

#[test]
fn each_class_in_use_has_a_device_and_a_flow_outlives_its_own() {
    let lab = site();
    let _hub = lab.start_hub();
    let classes = [
        "priority = 'high'",
        "replicate = true",
        "priority = 'high'\nreplicate = true",
    ];
    let rule = |(server, keys)| rules_for(server, &format!("via = 'bond'\n{keys}"));
    let rules: String = (1..).zip(classes).map(rule).collect();
    let mut agent = lab.start_bonded_agent("", &(rules + ONLY_BOND));
    let devices = || {
        let shown = lab.router.run("ip -j -s link show type tun");
        let shown: Vec<Value> = serde_json::from_str(&shown).unwrap();
        let sent = |device: &Value| {
            let class: u8 = device["ifname"]
                .as_str()?
                .strip_prefix("synrace")?
                .parse()
                .ok()?;
            Some((class, device["stats64"]["tx"]["bytes"].as_u64()? > 20_000))
        };
        shown.iter().filter_map(sent).collect::<Vec<_>>()
    };
    let open = [1, 2, 3].map(|server| {
        let both = connections(&lab, server);
        exchange(&both);
        let used: Vec<_> = (0..4)
            .map(|class| (class, (1..=server).contains(&class)))
            .collect();
        assert_eq!(devices(), used);
        both
    });
    let reason = &explain(&agent, servers(3)[0])["reason"];
    assert!(
        reason
            .as_str()
            .unwrap()
            .ends_with("with high priority, replicated")
    );

    reload(&lab, &agent, &lab.bond_config("", &rule((2, classes[1]))));
    exchange(open.iter().flatten());
    assert_eq!(devices(), [(0, true), (2, true)]);
    agent.down();
    assert_eq!(devices(), []);
}

#[test]
fn a_proxys_streams_are_shown_and_the_next_agent_resets_the_idle_ones() {
    let lab = site();
    let (_hub, mut agent) = sites::bond(&lab, "mode = 'proxy'");
    let idle = bonded_connections(&lab);
    assert_eq!(agent.bond().scheduler.as_deref(), Some("boost"));
    let series = format!(
        "synrace_bond_streams{{peer=\"{}\"}}",
        lab.hub().public_key()
    );
    assert_eq!(agent.metric(&series), 2.0);
    assert!(
        lab.router
            .synrace("status")
            .stdout
            .contains("Streams: 2 open")
    );

    agent.kill();
    let _agent = lab.start_bonded_agent("mode = 'proxy'", ONLY_BOND);
    idle.iter().for_each(assert_reset);
    bonded_connections(&lab);
}
