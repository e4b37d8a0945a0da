//! The maps of an older layout, or of another size, are replaced under traffic, whenever the agent
//! that does it is killed.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::path::Path;
use std::thread::sleep;
use std::time::Instant;

use libbpf_rs::Link;
use nix::sys::signal::Signal;
use serde_json::Value;
use synrace_lab::addresses::Subnet;
use synrace_lab::agent::{STATE_DIR, binary};
use synrace_lab::{Agent, Call, Connection, Family, Lab, PATIENCE, Process, Repeating, ms};

use super::flows::{TcpFlows, UdpFlows};
use super::for_each_release;
use crate::pinned::{servers, veth_site};
use crate::snapshot::Snapshot;
use crate::support::NO_AFFINITY;
use crate::traffic::sockets::{self, deliver, join, listen, tcp, udp};

const PINS: &str = "/sys/fs/bpf/synrace";
/// Where the new maps are made.
const NEXT: &str = "/sys/fs/bpf/synrace/next";
/// Where the old maps are while their entries move.
const PREVIOUS: &str = "/sys/fs/bpf/synrace/previous";
const SHARED_PORT: u16 = 5060;

/// Idle flows of three hosts that use one source port, so that two of them have had it changed.
struct Crowd {
    connections: Vec<Connection>,
    calls: Vec<sockets::Call>,
    /// The client's socket, the server's, and the source that the server saw.
    unanswered: Vec<(UdpSocket, UdpSocket, SocketAddr)>,
}

impl Crowd {
    fn open(lab: &Lab) -> Crowd {
        let (mut connections, mut calls, mut unanswered) = (Vec::new(), Vec::new(), Vec::new());
        for server in servers(2) {
            let service = SocketAddr::new(server, SHARED_PORT);
            let (listener, socket) = (listen(&lab.server, service), udp(&lab.server, service));
            let silent = udp(&lab.server, (server, 0));
            for host in (1..=3).map(|number| Subnet::CROWD.host(Family::of(server), number)) {
                connections
                    .push(join(tcp(lab.client(), (host, SHARED_PORT)), service, &listener).0);
                let phone = udp(lab.client(), (host, SHARED_PORT));
                calls.push(sockets::Call::to(phone, socket.try_clone().unwrap()));
                let asker = udp(lab.client(), (host, SHARED_PORT + 1));
                let seen_as = deliver(&asker, silent.local_addr().unwrap(), &silent, 10);
                unanswered.push((asker, silent.try_clone().unwrap(), seen_as));
            }
        }
        let moved = calls
            .iter()
            .filter(|call| call.seen_as.port() != SHARED_PORT);
        assert_eq!(moved.count(), 4);
        Crowd {
            connections,
            calls,
            unanswered,
        }
    }

    /// The server speaks first, so that no packet from the LAN can rebuild what was forgotten.
    fn finish(self, lab: &Lab) {
        for connection in self.connections {
            (&connection.server).write_all(b"!").unwrap();
            (&connection.client).read_exact(&mut [0]).unwrap();
            connection.exchange(30_000);
            connection.close();
        }
        // Last first: a socket without its mapping would take the port that the first one has.
        for call in self.calls.iter().rev() {
            let elsewhere = udp(&lab.server, (call.dialled.ip(), 0));
            let mapped = deliver(
                &call.client,
                elsewhere.local_addr().unwrap(),
                &elsewhere,
                10,
            );
            assert_eq!(mapped, call.seen_as);
            deliver(&call.server, call.seen_as, &call.client, 100);
            call.exchange(100);
        }
        for (asker, server, seen_as) in self.unanswered {
            deliver(&server, seen_as, &asker, 20);
            assert_eq!(
                deliver(&asker, server.local_addr().unwrap(), &server, 30),
                seen_as
            );
        }
    }
}

/// Flows of every kind, and connections that keep opening.
struct Traffic {
    crowd: Crowd,
    tcp: TcpFlows,
    udp: UdpFlows,
    newcomers: [Repeating; 2],
}

impl Traffic {
    fn start(lab: &Lab) -> Traffic {
        Traffic {
            crowd: Crowd::open(lab),
            tcp: TcpFlows::start(lab, 1),
            udp: UdpFlows::start(lab, 1),
            newcomers: servers(3).map(|server| lab.keep_connecting(server, 1000)),
        }
    }

    /// Checks that nothing was lost, and that each race was counted once.
    fn finish(mut self, lab: &Lab, agent: &Agent) {
        let lasting = self.crowd.connections.len() + self.tcp.sources.len();
        self.crowd.finish(lab);
        self.tcp.finish();
        (self.udp.finish().into_iter()).for_each(Call::assert_nothing_lost);
        let races = lasting as u64
            + self
                .newcomers
                .iter_mut()
                .map(Repeating::finish)
                .sum::<u64>();
        let status = agent.status();
        assert_eq!(
            (status.races, status.link(1).wins + status.link(2).wins),
            (races, races)
        );
    }
}

fn site_running(synrace: &Path) -> Lab {
    let lab = veth_site().build();
    lab.retransmit_only_what_is_lost();
    lab.add_crowd();
    lab.router.use_synrace(synrace);
    lab
}

fn flags(lab: &Lab, fast_path: &str, max_flows: u32) -> String {
    let config = lab.write_config(&format!("{NO_AFFINITY}max_flows = {max_flows}"));
    format!("--fast-path {fast_path} --config {config}")
}

fn layout(lab: &Lab) -> Value {
    let entries = (lab.router).run(&format!("bpftool map dump pinned {PINS}/layout"));
    serde_json::from_str::<Value>(&entries).unwrap()[0]["value"].take()
}

fn is_migrating(lab: &Lab) -> bool {
    lab.router.enter(|| Path::new(PREVIOUS).exists())
}

/// The programs that are attached. It must run on the router.
fn programs() -> Vec<u32> {
    let pins = fs::read_dir(format!("{PINS}/hooks")).unwrap().flatten();
    let links = pins.filter_map(|pin| Link::open(pin.path()).ok()?.info().ok());
    links.map(|link| link.prog_id).collect()
}

/// Starts the current build four times, and kills it one step further each time: as it makes the new
/// maps, as it sets the old ones aside, as it swaps the programs, and as it lets the old maps go.
fn kill_at_each_step(lab: &Lab, flags: &str) {
    let exists = |path: &str| Path::new(path).exists();
    for step in 0..4 {
        let mut command = lab.router.command(binary());
        command.args(STATE_DIR).args(["run", "--lan", "lan"]);
        let old_programs = lab.router.enter(programs);
        let has_got_there = || match step {
            0 => exists(NEXT),
            1 => exists(PREVIOUS),
            2 => programs() != old_programs,
            _ => !exists(PREVIOUS),
        };
        let mut agent = Process::start(command.args(flags.split(' ')));
        lab.router.enter(|| {
            let started = Instant::now();
            // `wait_until` would look too seldom.
            while !has_got_there() {
                let is_on_its_way = agent.is_running() && started.elapsed() < PATIENCE;
                assert!(is_on_its_way, "before step {step}: {}", agent.stderr());
                sleep(ms(1));
            }
            agent.signal(Signal::SIGKILL);
        });
        agent.wait();
    }
}

fn upgrade(release: &Path, fast_path: &str, interrupt: impl Fn(&Lab, &str)) -> Lab {
    let lab = site_running(release);
    let flags = flags(&lab, fast_path, 10_000);
    let mut agent = lab.start_agent(&flags);
    let traffic = Traffic::start(&lab);
    assert!(agent.terminate().success());

    lab.router.use_synrace(&binary());
    interrupt(&lab, &flags);
    let agent = lab.start_agent(&flags);
    assert_eq!(layout(&lab), 2);
    traffic.finish(&lab, &agent);
    assert!(!is_migrating(&lab));
    lab
}

#[test]
fn an_upgrade_keeps_moved_ports_mappings_and_unanswered_flows() {
    for_each_release(|release| {
        let lab = upgrade(release, "xdp", |_, _| {});
        for host in [lab.client(), &lab.server] {
            assert_eq!(
                host.counter("TcpExt", "TCPTimeouts"),
                0,
                "on {}",
                host.name()
            );
        }
    });
}

#[test]
fn an_upgrade_can_be_killed_at_each_step() {
    for_each_release(|release| drop(upgrade(release, "tc", kill_at_each_step)));
}

#[test]
fn a_resize_can_be_killed_at_each_step() {
    let lab = site_running(&binary());
    let mut agent = lab.start_agent(&flags(&lab, "xdp", 10_000));
    let traffic = Traffic::start(&lab);
    agent.kill();
    let flags = flags(&lab, "xdp", 20_000);
    kill_at_each_step(&lab, &flags);
    let agent = lab.start_agent(&flags);
    assert_eq!(agent.status().max_flows, 20_000);
    traffic.finish(&lab, &agent);
    assert!(!is_migrating(&lab));
}

#[test]
fn flows_and_down_work_on_a_releases_maps() {
    for_each_release(|release| {
        let lab = site_running(release);
        let flags = flags(&lab, "xdp", 10_000);
        let untouched = Snapshot::of(&lab.router);
        let mut agent = lab.start_agent(&flags);
        let _crowd = Crowd::open(&lab);
        let list = |agent: &Agent| -> BTreeSet<_> {
            let flows = agent.flows().into_iter();
            (flows.map(|flow| (flow.protocol, flow.source, flow.translated, flow.state))).collect()
        };
        let flows = list(&agent);
        assert_eq!(flows.len(), 18);

        lab.router.use_synrace(&binary());
        assert_eq!(list(&agent), flows);
        agent.down();
        untouched.assert_unchanged(&lab.router, "`down`");
    });
}
