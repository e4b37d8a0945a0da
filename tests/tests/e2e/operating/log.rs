//! The flow log as a file.

use std::collections::BTreeSet;
use std::iter::repeat;
use std::net::SocketAddr;

use serde_json::Value;
use synrace_lab::{Agent, Family, Lab, addresses, wait_for, wait_until};

use super::{count, in_every_way, office};
use crate::support::assert_about;
use crate::traffic::sites::start;
use crate::traffic::sockets::*;

const FILE: &str = "/run/log/flows.jsonl";
const CONFIG: &str = "[log]\nflows = '/run/log/flows.jsonl'\ninterval_seconds = 1\n\
                      [timeouts]\nudp = 2\n[[rule]]\nname = 'all'\nvia = 'wan2'";

fn records(lab: &Lab, file: &str) -> Vec<Value> {
    let text = lab.router.try_run(&format!("cat {file}")).stdout;
    let whole = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    whole
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn await_record(lab: &Lab, source: SocketAddr, state: &str) -> Value {
    wait_for(&format!("a record of {source} as {state}"), || {
        (records(lab, FILE).into_iter())
            .find(|record| record["source"] == source.to_string() && record["state"] == state)
    })
}

fn connect_and_close(lab: &Lab) -> SocketAddr {
    let connection = lab.connect(Family::V4);
    let source = connection.source();
    connection.close();
    source
}

pub fn lost(agent: &Agent, place: &str) -> u64 {
    agent.metric(&format!(
        "synrace_log_records_lost_total{{place=\"{place}\"}}"
    )) as u64
}

#[test]
fn a_flow_is_recorded_while_it_lasts_and_when_it_ends() {
    in_every_way(|way| {
        let lab = office();
        let _agent = start(&lab, way, CONFIG);
        let now = || lab.router.run("date -u +%FT%T.%3NZ").trim().to_owned();
        let before = lab.router.run("date -u -d -1sec +%FT%T");
        let opened = Family::BOTH.map(|family| (lab.connect(family), Call::open(&lab, family)));
        let after = now();
        for (connection, call) in opened {
            let source = connection.source();
            let ends = [
                connection.server.peer_addr(),
                connection.server.local_addr(),
            ]
            .map(|end| end.unwrap().to_string());
            connection.exchange(500_000);
            await_record(&lab, source, "established");
            connection.exchange(500_000);
            connection.close();
            let last = await_record(&lab, source, "closed");
            let fields =
                ["protocol", "translated", "destination", "wan", "rule"].map(|field| &last[field]);
            assert_eq!(fields, ["tcp", &ends[0], &ends[1], "wan2", "all"]);
            for direction in ["download", "upload"] {
                assert_about(&lab, count(&last[format!("{direction}_bytes")]), 1_000_000);
                assert!(count(&last[format!("{direction}_packets")]) > 10);
            }
            let [start, end] =
                ["start", "end"].map(|field| last[field].as_str().unwrap().to_owned());
            assert!(
                before.trim() <= &*start && start <= after && after < end && end <= now(),
                "{last}"
            );

            let port = call.client.local_addr().unwrap().port();
            let last = await_record(&lab, SocketAddr::new(source.ip(), port), "closed");
            assert_eq!(last["translated"], call.seen_as.to_string());
            assert_eq!([&last["upload_packets"], &last["download_packets"]], [1, 1]);
        }
    });
}

#[test]
fn every_flow_is_recorded_once_across_logrotate_and_a_restart() {
    let lab = office();
    let mut agent = lab.start_agent_with_config(CONFIG);
    let first = connect_and_close(&lab);
    await_record(&lab, first, "closed");
    let rotation =
        include_str!("../../../../packaging/logrotate").replace("/var/log/synrace", "/run/log");
    lab.router.write("/run/logrotate.conf", &rotation);
    lab.router
        .run("logrotate --force --state /run/logrotate.state /run/logrotate.conf");

    agent.kill();
    let unwatched = connect_and_close(&lab);
    let agent = lab.start_agent_with_config(CONFIG);
    await_record(&lab, unwatched, "closed");
    lab.router.run(&format!("mv {FILE} /run/log/moved"));
    let (listener, sources) = (
        lab.listen(Family::V6),
        repeat(addresses::client(Family::V6, 1)).zip(10_000..10_500),
    );
    for source in sources {
        join(
            tcp(lab.client(), source),
            listener.local_addr().unwrap(),
            &listener,
        )
        .0
        .reset();
    }
    let ended = |file| {
        records(&lab, file)
            .iter()
            .filter(|record| record["state"] == "closed")
            .count()
    };
    wait_until("500 records in a new file", || ended(FILE) >= 500);
    assert_eq!(
        ["/run/log/flows.jsonl.1", "/run/log/moved", FILE].map(ended),
        [1, 1, 500]
    );
    assert_eq!(
        ["datapath", "file"].map(|place| lost(&agent, place)),
        [0, 0]
    );
}

#[test]
fn a_full_disk_loses_counted_records_and_no_traffic() {
    let lab = office();
    lab.router.run("mkdir /run/log");
    lab.router.run("mount -t tmpfs -o size=64k none /run/log");
    lab.router.run("fallocate -l 60k /run/log/filler");
    let agent = lab.start_agent_with_config(&CONFIG.replace("seconds = 1", "seconds = 60"));
    (0..100).for_each(|_| _ = connect_and_close(&lab));
    wait_until("each record to be written or counted", || {
        lost(&agent, "file") + records(&lab, FILE).len() as u64 == 100
    });
    assert!(lost(&agent, "file") >= 80);
    assert!(agent.log().contains("make room there"), "{}", agent.log());

    lab.router.run("rm /run/log/filler");
    await_record(&lab, connect_and_close(&lab), "closed");
}

#[test]
fn down_records_what_is_open_and_a_copy_is_recorded_on_each_link() {
    let lab = office();
    let mut agent = lab.start_agent_with_config("[log]\nflows = '/run/log/flows.jsonl'");
    let (server, open) = (addresses::server(Family::V4), lab.connect(Family::V4));
    assert!(lab.client().dial(0, (server, 9).into()).is_err());
    let (resolver, client) = (
        udp(&lab.server, (server, 53)),
        udp(lab.client(), (Family::V4.any(), 0)),
    );
    client
        .send_to(&dns_message(1, false), (server, 53))
        .unwrap();
    let queries = [(); 2].map(|()| resolver.recv_from(&mut [0]).unwrap().1);
    agent.down();
    let all = records(&lab, FILE);
    let sources = |port: u16| {
        let own = all
            .iter()
            .filter(|record| record["destination"] == format!("{server}:{port}"));
        BTreeSet::<SocketAddr>::from_iter(
            own.map(|record| record["translated"].as_str().unwrap().parse().unwrap()),
        )
    };
    assert_eq!(sources(53), queries.into());
    assert_eq!(sources(9).len(), 2);
    let port = open.server.local_addr().unwrap().port();
    assert_eq!(sources(port), [open.server.peer_addr().unwrap()].into());
}
