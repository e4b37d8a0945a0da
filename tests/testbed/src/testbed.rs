//! A lab in which one carrier takes the traffic between the site and the server.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;

use serde_json::Value;
use socket2::Socket;
use synrace_lab::emulator::Direction;
use synrace_lab::{Agent, BOND_ALL, Family, Host, Hub, Lab, Link, Process, Site, addresses, ms};

use super::mptcp_tunnel::MptcpTunnel;
use super::routes::{masquerade, prefer};
use super::tcp::cubic_socket;
use super::{Carrier, CpuMeter, Line, MachineLoad, favour_measuring, mptcp, wireguard};

/// The bond's rule for video matches it.
pub(crate) const VIDEO_PORT: u16 = 5004;

pub struct Testbed {
    pub carrier: Carrier,
    pub agent: Option<Agent>,
    pub hub: Option<Hub>,
    wireguard: Vec<Process>,
    mptcp_tunnel: Option<MptcpTunnel>,
    pub lab: Lab,
}

impl Testbed {
    pub fn shaped(carrier: Carrier, lines: &[Line], seed: u64) -> Testbed {
        let site = Site::with_links(lines.iter().map(Line::link));
        let lab = site.with_hub().seed(seed).emulator_tick(ms(1)).build();
        for (line, wan) in lines.iter().zip(&lab.wans) {
            line.shape(wan);
        }
        Testbed::start(carrier, lab)
    }

    /// On two veth pairs.
    pub fn unshaped(carrier: Carrier) -> Testbed {
        let site = Site::with_links([Link::veth(), Link::veth()]);
        Testbed::start(carrier, site.with_hub().build())
    }

    fn start(carrier: Carrier, lab: Lab) -> Testbed {
        // Or one connection's window and RTT would shape the next.
        for host in [lab.client(), &lab.router, &lab.server] {
            host.set_sysctl("net.ipv4.tcp_no_metrics_save", 1);
        }
        let mut bed = Testbed {
            carrier,
            agent: None,
            hub: None,
            wireguard: Vec::new(),
            mptcp_tunnel: None,
            lab,
        };
        let lab = &bed.lab;
        let first_link = if matches!(carrier, Carrier::Wan2 | Carrier::MptcpWan2) {
            2
        } else {
            1
        };
        match carrier {
            Carrier::Wan1 | Carrier::Wan2 => {
                prefer(lab, first_link);
                masquerade(&lab.router, &lab.wan(first_link).interface);
            }
            Carrier::MptcpWan1 | Carrier::MptcpWan2 => {
                prefer(lab, first_link);
                mptcp::enable(lab, &lab.server);
            }
            Carrier::MptcpTunnel => bed.mptcp_tunnel = Some(MptcpTunnel::start(lab)),
            Carrier::WireguardGo => bed.wireguard = wireguard::start(lab),
            Carrier::PlainRace => {
                let config = "affinity = 'flow'\ncancel = 'immediate'";
                bed.agent = Some(lab.start_agent_with_config(config));
            }
            _ => {
                bed.hub = Some(lab.start_hub());
                let (keys, rules) = bond_config(carrier);
                bed.agent = Some(lab.start_bonded_agent(&keys, &rules));
            }
        }
        bed
    }

    /// Runs `work` ahead of whatever is building other labs, and tells how the machine coped.
    pub fn measure<T>(&self, work: impl FnOnce() -> T) -> (T, MachineLoad) {
        let ends = self.agent.iter().chain(self.hub.as_deref());
        let rivals = self.wireguard.iter().map(Process::id);
        favour_measuring(ends.map(Agent::process_id).chain(rivals));
        self.lab.emulator.take_lateness();
        let cpu = CpuMeter::start().expect("read the CPU's times");
        let outcome = work();
        let lateness = self.lab.emulator.take_lateness();
        let load = MachineLoad {
            cpu_percent: 100.0 * cpu.busy_share().expect("read the CPU's times"),
            late_frames_percent: 100.0 * lateness.late_frames as f64
                / lateness.frames.max(1) as f64,
        };
        (outcome, load)
    }

    /// Where connections begin. MPTCP must see the links, so its clients run on the router.
    pub fn near_end(&self) -> &Host {
        if self.carrier.is_mptcp() {
            &self.lab.router
        } else {
            self.lab.client()
        }
    }

    /// A socket for the host that the calling thread has entered.
    pub fn socket(&self) -> io::Result<Socket> {
        cubic_socket(self.carrier.is_mptcp())
    }

    /// Listens on the server.
    pub fn listen(&self) -> (TcpListener, SocketAddr) {
        let listener = self.lab.server.enter(|| {
            let socket = self.socket()?;
            socket.bind(&SocketAddr::new(addresses::server(Family::V4), 0).into())?;
            socket.listen(4096)?;
            io::Result::Ok(TcpListener::from(socket))
        });
        let listener = listener.expect("listen with CUBIC, and with MPTCP where that is compared");
        let address = listener.local_addr().expect("a socket has an address");
        (listener, address)
    }

    /// Each link's share of the bytes so far, in both directions.
    pub fn link_percents(&self) -> Vec<f64> {
        let count = |interface: &str, way: &str| -> f64 {
            let path = format!("/sys/class/net/{interface}/statistics/{way}_bytes");
            (self.lab.router.read(&path).trim().parse()).expect("a counter is a number")
        };
        let bytes = (self.lab.wans.iter())
            .map(|wan| count(&wan.interface, "rx") + count(&wan.interface, "tx"));
        let bytes: Vec<_> = bytes.collect();
        let total: f64 = bytes.iter().sum();
        bytes.iter().map(|bytes| 100.0 * bytes / total).collect()
    }

    /// What has been sent again, by the flows and by the carrier beneath them, against what the
    /// flows have sent once.
    pub fn resent_percent(&self, direction: Direction) -> f64 {
        let (sender, entry) = match direction {
            Direction::Down => (&self.lab.server, self.lab.hub()),
            Direction::Up => (self.near_end(), &self.lab.router),
        };
        let by_tcp = |host: &Host| {
            let first = host.counter("TcpExt", "TCPOrigDataSent");
            host.counter("Tcp", "RetransSegs") as f64 / first.max(1) as f64
        };
        let beneath = match &self.hub {
            Some(hub) if self.carrier.is_proxy() => {
                let status: Value = serde_json::from_str(&entry.synrace("status --json").stdout)
                    .unwrap_or_else(|_| panic!("the bond has no status:\n{}", hub.log()));
                let bond = status.pointer("/peers/0").unwrap_or(&status["bond"]);
                number(bond, "resent_bytes") / number(bond, "stream_sent_bytes")
            }
            _ if self.mptcp_tunnel.is_some() => by_tcp(entry),
            _ => 0.0,
        };
        100.0 * (by_tcp(sender) + beneath)
    }

    /// What the router's proxy holds behind gaps. It is asked without starting a process, which
    /// would cost more than the traffic does.
    pub fn proxy_reorder_bytes(&self) -> f64 {
        let reply: io::Result<Value> = self.lab.router.enter(|| {
            let mut control = UnixStream::connect("/run/synrace/control.sock")?;
            control.write_all(b"\"status\"\n")?;
            Ok(serde_json::from_reader(io::BufReader::new(control))?)
        });
        number(
            &reply.expect("ask the agent")["status"]["bond"],
            "reorder_bytes",
        )
    }
}

fn number(bond: &Value, name: &str) -> f64 {
    (bond[name].as_f64()).unwrap_or_else(|| panic!("the status has no {name}: {bond}"))
}

/// The keys of `[bond]`, and the rules.
fn bond_config(carrier: Carrier) -> (String, String) {
    let marked = format!(
        "[[rule]]\nprotocol = 'udp'\nport = {}\nvia = 'bond'\nreplicate = true\npriority = 'high'\n",
        VIDEO_PORT
    );
    match carrier {
        Carrier::Boost => ("mode = 'proxy'".into(), marked + BOND_ALL),
        Carrier::BoostUnmarked => ("mode = 'proxy'".into(), BOND_ALL.into()),
        _ => (format!("scheduler = '{carrier}'"), BOND_ALL.into()),
    }
}
