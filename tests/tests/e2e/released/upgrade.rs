//! A release carries traffic, and the current build is started in its place.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;

use serde_json::Value;
use synrace_lab::agent::{KEY_FILE, binary};
use synrace_lab::{Agent, BY_HUB, Call, Family, Hub, Lab, Link, addresses, wait_until};

use super::flows::{TcpFlows, UdpFlows};
use super::for_each_release;
use crate::bond::sites::{PROXY, TUNNEL, site};
use crate::pinned::{assert_reset, connections, servers};
use crate::snapshot::Snapshot;
use crate::support::{fast_path_packets, wans};

/// The server's addresses, by how traffic reaches them.
const RACED: u8 = 1;
const BONDED: u8 = 2;

const QUOTA_FILE: &str = "/run/state/quotas.json";

/// The counters that the agent keeps in its own memory, so that they start from 0 with it.
const UNPINNED_COUNTERS: [&str; 5] = [
    "synrace_resets_failed_total",
    "synrace_probes_sent_total",
    "synrace_link_bytes_total",
    "synrace_bond_",
    "synrace_subtunnel_",
];

fn terminate(agent: &mut Agent) {
    assert!(agent.terminate().success());
}

/// Both ends run `release`. `wan1` and `wan2` have quotas. Returns the agent's flags too.
fn old_site(release: &Path, mode: &str) -> (Lab, String) {
    let links = [(); 3].map(|()| Link::xdp_ready_veth());
    let lab = site(links).xdp_ready_lan().build();
    lab.router.use_synrace(release);
    lab.hub().use_synrace(release);

    // The month must not end during the test.
    let today: u8 = lab.router.run("date +%d").trim().parse().unwrap();
    let quota = format!(
        "quota = '1 GB'\nquota_reset_day = {}",
        (today + 14) % 28 + 1
    );
    let rules = servers(BONDED).map(|server| {
        format!("[[rule]]\ndestination = '{server}'\nvia = 'bond'\nfallback = 'drop'\n")
    });
    let rest = wans([&quota, &quota, ""]) + &rules.concat();
    let config = lab.write_config(&lab.bond_config(mode, &rest));
    (lab, format!("--config {config}"))
}

fn start_agent(lab: &Lab, flags: &str) -> Agent {
    let agent = lab.start_agent(flags);
    agent.await_bond();
    agent
}

fn pinned_counters(agent: &Agent) -> BTreeMap<String, u64> {
    let page = agent.metrics();
    let is_pinned_counter = |series: &str| {
        let name = series.split('{').next().unwrap();
        page.contains(&format!("# TYPE {name} counter\n"))
            && !UNPINNED_COUNTERS
                .iter()
                .any(|start| name.starts_with(start))
    };
    (page.lines().filter_map(|line| line.rsplit_once(' ')))
        .filter(|(series, _)| is_pinned_counter(series))
        .map(|(series, value)| (series.to_owned(), value.parse().unwrap()))
        .collect()
}

/// What `flows` lists for these sources, without the fields that change with time.
fn listed_flows(agent: &Agent, sources: &[SocketAddr]) -> BTreeSet<String> {
    let flows = agent.flows().into_iter();
    let ours = flows.filter(|flow| sources.contains(&flow.source));
    ours.map(|flow| {
        let ends = (flow.source, flow.translated, flow.destination);
        format!("{} {ends:?} {} {}", flow.protocol, flow.wan, flow.bonded)
    })
    .collect()
}

/// The quotas' count, between two readings of the same bytes from the interfaces.
struct QuotaReading {
    interfaces_before: u64,
    used: u64,
    interfaces_after: u64,
}

impl QuotaReading {
    fn take(lab: &Lab, agent: &Agent) -> QuotaReading {
        let interfaces = || {
            let files = ["wan1", "wan2"].into_iter().flat_map(|wan| {
                ["rx", "tx"].map(|way| format!("/sys/class/net/{wan}/statistics/{way}_bytes"))
            });
            (files.map(|file| lab.router.read(&file).trim().parse::<u64>().unwrap())).sum()
        };
        let interfaces_before = interfaces();
        let status = agent.status();
        let used = [1, 2].map(|wan| status.link(wan).quota.as_ref().unwrap().used_bytes);
        QuotaReading {
            interfaces_before,
            used: used.iter().sum(),
            interfaces_after: interfaces(),
        }
    }

    #[track_caller]
    fn assert_every_byte_counted_once_since(&self, first: &QuotaReading) {
        let least = self.interfaces_before - first.interfaces_after;
        let most = self.interfaces_after - first.interfaces_before;
        let expected = first.used + least..=first.used + most;
        let used = self.used;
        assert!(expected.contains(&used), "{used} is not in {expected:?}");
    }
}

/// The link that affinity remembers for the client and the raced server.
fn remembered_link(agent: &Agent) -> Value {
    let (client, server) = (addresses::client(Family::V4, 1), servers(RACED)[0]);
    agent.query::<Value>(&format!("explain --json {client} {server}"))["remembered"].take()
}

fn upgrade_router(release: &Path, fast_path: &str, stop: fn(&mut Agent)) {
    let (lab, flags) = old_site(release, TUNNEL);
    let flags = format!("{flags} --fast-path {fast_path}");
    let _hub = lab.start_hub();
    lab.router.run("mkdir /run/state");
    let untouched = Snapshot::of(&lab.router);
    let mut agent = start_agent(&lab, &flags);
    agent.order("drain wan3");
    wait_until("the quota file", || {
        lab.router.enter(|| Path::new(QUOTA_FILE).exists())
    });
    let quota_at_start = QuotaReading::take(&lab, &agent);

    let [raced_tcp, bonded_tcp] = [RACED, BONDED].map(|server| TcpFlows::start(&lab, server));
    let [raced_udp, bonded_udp] = [RACED, BONDED].map(|server| UdpFlows::start(&lab, server));
    let sources = [
        &raced_tcp.sources[..],
        &bonded_tcp.sources,
        &raced_udp.sources,
        &bonded_udp.sources,
    ]
    .concat();
    let flows = listed_flows(&agent, &sources);
    assert_eq!(flows.len(), sources.len(), "{flows:#?}");
    let (counters, status) = (pinned_counters(&agent), agent.status());
    let key = lab.router.read(KEY_FILE);

    // The datapath carries on alone, except for the bond.
    stop(&mut agent);
    let unattended = connections(&lab, RACED);
    raced_tcp.await_progress();

    lab.router.use_synrace(&binary());
    let mut agent = start_agent(&lab, &flags);
    assert_eq!(listed_flows(&agent, &sources), flows);
    assert_eq!(lab.router.read(KEY_FILE), key);
    assert_eq!(remembered_link(&agent), format!("wan{}", unattended[0].wan));
    let (new_counters, new_status) = (pinned_counters(&agent), agent.status());
    assert!(counters["synrace_races_total"] > 0);
    for (series, count) in &counters {
        let now = new_counters.get(series);
        assert!(now >= Some(count), "{series} fell from {count} to {now:?}");
    }
    assert_eq!(new_status.races, status.races + 2);
    for wan in 1..=3 {
        let won = unattended.iter().filter(|one| one.wan == wan).count() as u64;
        assert_eq!(new_status.link(wan).wins, status.link(wan).wins + won);
    }
    assert!(new_status.link(3).draining);
    assert_eq!(agent.metric("synrace_quota_file_ok"), 1.0);

    for connection in unattended {
        connection.exchange(30_000);
        connection.close();
    }
    let forwarded = fast_path_packets(&agent);
    wait_until("the fast path", || fast_path_packets(&agent) > forwarded);
    raced_tcp.finish();
    bonded_tcp.finish();
    raced_udp
        .finish()
        .into_iter()
        .for_each(Call::assert_nothing_lost);
    bonded_udp.finish();
    QuotaReading::take(&lab, &agent).assert_every_byte_counted_once_since(&quota_at_start);
    assert!(
        connections(&lab, BONDED)
            .iter()
            .all(|new| new.wan == BY_HUB)
    );

    // The new build also knows how to undo what the old one did.
    agent.down();
    lab.router.run(&format!("rm {QUOTA_FILE}"));
    untouched.assert_unchanged(&lab.router, "`down`");
}

#[test]
fn a_router_loses_no_flow_or_count_after_sigterm_with_xdp() {
    for_each_release(|release| upgrade_router(release, "xdp", terminate));
}

#[test]
fn a_router_loses_no_flow_or_count_after_kill_9_with_tc() {
    for_each_release(|release| upgrade_router(release, "tc", Agent::kill));
}

#[test]
fn a_hub_loses_no_tunnelled_flow() {
    for_each_release(|release| {
        let (lab, flags) = old_site(release, TUNNEL);
        let hub_config = lab.write_hub_config(&[&lab.router]);
        let untouched = Snapshot::of(lab.hub());
        let mut hub = Hub::start(lab.hub(), hub_config);
        let agent = start_agent(&lab, &flags);
        let (tcp, udp) = (TcpFlows::start(&lab, BONDED), UdpFlows::start(&lab, BONDED));

        terminate(&mut hub);
        lab.hub().use_synrace(&binary());
        let mut hub = Hub::start(lab.hub(), hub_config);
        tcp.finish();
        agent.await_bond();
        udp.finish();

        hub.down();
        untouched.assert_unchanged(lab.hub(), "`down`");
    });
}

/// A proxy's connections end with the process that holds their bytes, as in any restart.
#[test]
fn a_proxy_resets_its_connections_and_keeps_its_udp_flows() {
    for_each_release(|release| {
        let (lab, flags) = old_site(release, PROXY);
        let _hub = lab.start_hub();
        let mut agent = start_agent(&lab, &flags);
        let (proxied, udp) = (connections(&lab, BONDED), UdpFlows::start(&lab, BONDED));
        proxied.iter().for_each(|one| one.exchange(30_000));

        terminate(&mut agent);
        lab.router.use_synrace(&binary());
        let _agent = start_agent(&lab, &flags);
        proxied.iter().for_each(assert_reset);
        udp.finish();
        TcpFlows::start(&lab, BONDED).finish();
    });
}
