//! Sites and steps that many tests share.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use synrace_lab::{
    Agent, Connection, Family, Host, Lab, Link, Site, Wan, assert_in_time, ms, wait_for, wait_until,
};

pub const SLOW: Duration = ms(100);
pub const FAST: Duration = ms(10);

pub const FAST_PATHS: [&str; 3] = ["xdp", "tc", "off"];

/// So that no flow follows an earlier one, and a test can see each link in use.
pub const NO_AFFINITY: &str = "affinity = \"flow\"\n";

/// With this last in a file, UDP follows its affinity or else the routes, and not what has been measured.
pub const UDP_BY_ROUTE: &str = "\n[[rule]]\nprotocol = 'udp'\nalgorithm = 'failover'\n";

pub const UDP_VIA_WAN2: &str = "\n[[rule]]\nprotocol = 'udp'\nvia = ['wan2']\n";

/// The default route is on the slow `wan1`, so only a race puts a connection on `wan2`.
pub fn slow_and_fast() -> Site {
    Site::with_links([Link::tap(SLOW), Link::tap(FAST)])
}

/// Makes `winner` fast and every other link slow.
pub fn favour(lab: &Lab, winner: u8) {
    for wan in &lab.wans {
        let rtt = if wan.number == winner { FAST } else { SLOW };
        wan.change(|conditions| conditions.delay = rtt / 2);
    }
}

/// Soft affinity holds the faster link's answer, so a stall can keep a pair on its old link once more.
#[track_caller]
pub fn await_downloads_on(lab: &Lab, winner: u8) {
    for family in Family::BOTH {
        wait_until(&format!("wan{winner} to win over {family:?}"), || {
            lab.download(family, 30_000).wan == winner
        });
    }
}

/// Segments that the first client and the server have sent again.
pub fn retransmissions(lab: &Lab) -> u64 {
    let by = |host: &Host| host.counter("Tcp", "RetransSegs");
    by(lab.client()) + by(&lab.server)
}

/// Headers, acknowledgements and probes come on top of the payload, and so does all that was sent again.
pub fn plausible_bytes(lab: &Lab, payload: u64) -> Range<u64> {
    const FRAME_AND_ITS_ACK: u64 = 1514 + 100;
    payload..payload * 12 / 10 + retransmissions(lab) * FRAME_AND_ITS_ACK
}

#[track_caller]
pub fn assert_about(lab: &Lab, count: u64, payload: u64) {
    let plausible = plausible_bytes(lab, payload);
    assert!(
        plausible.contains(&count),
        "{count} is not in {plausible:?}"
    );
}

/// Of SYNs and of SYN-ACKs.
pub fn syn_retransmissions(host: &Host) -> u64 {
    host.counter("TcpExt", "TCPSynRetrans")
}

/// The timer is fixed at a second, so a test that calls this needs `retry_missed_deadline`.
#[track_caller]
pub fn assert_no_syn_retransmitted(host: &Host) {
    let deadline = format!("the SYN retransmission timer on {}", host.name());
    assert_in_time(syn_retransmissions(host) == 0, deadline);
}

/// Waits for the losers' resets, and checks that they came before the server had to ask again.
#[track_caller]
pub fn assert_no_half_open(lab: &Lab) {
    let mut barriers: Vec<_> = lab
        .wans
        .iter()
        .map(|wan| lab.router.spawn(&ping_gateway(wan)))
        .collect();
    // Links keep order, so once these return, even the slowest SYN has reached the server.
    barriers
        .iter_mut()
        .for_each(|ping| assert!(ping.wait().succeeded()));
    wait_until("no half-open connection", || lab.half_open_at_server() == 0);
    assert_no_syn_retransmitted(&lab.server);
}

fn ping_gateway(wan: &Wan) -> String {
    format!("ping -c 1 -I {} {}", wan.interface, wan.gateway(Family::V4))
}

/// Keeps the connection busy until it is on the fast path.
#[track_caller]
pub fn offload(agent: &Agent, connection: &Connection) {
    wait_until("the flow to be offloaded", || {
        connection.exchange(20_000);
        agent
            .flow_from(connection.source())
            .is_some_and(|flow| flow.offloaded)
    });
}

pub fn fast_path_packets(agent: &Agent) -> u64 {
    let packets = agent.status().fast_path_packets;
    packets.xdp + packets.tc
}

pub fn drops(agent: &Agent, reason: &str) -> u64 {
    agent.status().drops[reason]
}

/// Conntrack's entries of both families, one on each line.
pub fn conntrack_entries(lab: &Lab, filter: &str) -> String {
    let list = |family| (lab.router).run(&format!("conntrack -L -f {family} {filter}"));
    list("ipv4") + &list("ipv6")
}

/// Until the datapath misses the agent, it hands it work that nobody does.
pub fn kill_and_be_missed(agent: &mut Agent) {
    agent.kill();
    sleep(Duration::from_secs(1));
}

/// The entries of the pinned flow map, as bpftool decodes them.
pub fn pinned_flows(lab: &Lab) -> Vec<Value> {
    let dump = wait_for("a dump during which no flow ends", || {
        let dump = (lab.router).run("bpftool map dump pinned /sys/fs/bpf/synrace/flows");
        (!dump.contains("<no entry>")).then_some(dump)
    });
    serde_json::from_str(&dump).unwrap_or_else(|_| panic!("the map has no field names: {dump}"))
}

/// A `[[wan]]` for each link, from `wan1` on, with these further keys.
pub fn wans<const N: usize>(keys: [&str; N]) -> String {
    let wan = |(number, keys)| format!("[[wan]]\ninterface = 'wan{number}'\n{keys}\n");
    (1..).zip(keys).map(wan).collect()
}

/// The links of so many new connections, one after another.
pub fn next_links(lab: &Lab, family: Family, count: usize) -> Vec<u8> {
    (0..count).map(|_| lab.connect(family).wan).collect()
}

pub fn await_udp_sockets(host: &Host, port: u16, count: usize) {
    wait_until("the server to listen", || {
        let sockets = host.run(&format!("ss -Hnul sport = :{port}"));
        sockets.lines().count() >= count
    });
}
