//! One contender on a router of its own, with generators and sinks around it.

use std::thread;

use bytemuck::Zeroable;
use synrace_lab::{Agent, Host, wait_until};

use crate::frames::{Flow, Frame, Segment, each};
use crate::generator::{Generator, Play, Timing};
use crate::sinks::{Arrivals, Sinks};
use crate::topology::{self, Port};

/// This many races at once fit the agent's ring buffer, so the agent sends every RST.
pub const RACES_AT_ONCE: usize = 2_000;

/// The outbound segments after which the datapath asks for a flow to be offloaded.
const SEGMENTS_BEFORE_OFFLOAD: usize = 16;

const CONFIG_PATH: &str = "/run/config.toml";

/// The least that does the job: each further rule would slow masquerade, but not the fast path.
const RULES: &str = r#"table inet nat {
    chain postrouting {
        type nat hook postrouting priority srcnat;
        oifname "wan*" masquerade
    }
}"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    /// Drops frames at the router's port, which shows what the generator costs.
    Discard,
    Redirect,
    Xdp,
    Tc,
    Masquerade,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Contender::Discard => "generator alone",
            Contender::Redirect => "bare XDP redirect",
            Contender::Xdp => "synrace, XDP",
            Contender::Tc => "synrace, TC",
            Contender::Masquerade => "nftables masquerade",
        }
    }

    pub fn is_synrace(self) -> bool {
        matches!(self, Contender::Xdp | Contender::Tc)
    }

    fn translates(self) -> bool {
        !matches!(self, Contender::Discard | Contender::Redirect)
    }
}

pub struct Rig {
    /// Dropped first, so that the status it prints on a failure shows the rig intact.
    agent: Option<Agent>,
    pub contender: Contender,
    pub router: Host,
    pub sinks: Sinks,
    /// One for each core.
    pub generators: Vec<Generator>,
}

impl Rig {
    pub fn new(contender: Contender) -> Rig {
        Rig::with_config(contender, "")
    }

    /// `config` is the text of synrace's file.
    pub fn with_config(contender: Contender, config: &str) -> Rig {
        let (router, tester) = (Host::new("router"), Host::new("world"));
        topology::connect(&router, &tester);
        let mut sinks = Sinks::new(&tester);
        if contender.translates() {
            router.nft(RULES);
            // A real NIC would have verified the checksums.
            router.set_sysctl("net.netfilter.nf_conntrack_checksum", 0);
        }
        match contender {
            Contender::Discard => sinks.attach("discard", &router),
            Contender::Redirect => sinks.attach("redirect", &router),
            Contender::Tc | Contender::Masquerade => sinks.attach("pass", &router),
            Contender::Xdp => {}
        }
        router
            .enter(|| std::fs::write(CONFIG_PATH, config))
            .expect("write the config file");
        let agent = start_agent(&router, contender);
        let on_core = |core| Generator::new(&tester, core);
        Rig {
            contender,
            router,
            sinks,
            generators: topology::cores().into_iter().map(on_core).collect(),
            agent,
        }
    }

    pub fn agent(&self) -> &Agent {
        self.agent.as_ref().expect("the contender is synrace")
    }

    /// The new agent adopts the flows.
    pub fn restart_agent(&mut self) {
        self.agent = None;
        self.agent = start_agent(&self.router, self.contender);
    }

    /// Returns how many of the frames that `work` forwards are left to the kernel's path.
    pub fn count_slow(&mut self, work: impl FnOnce(&mut Rig) -> Timing) -> u64 {
        let before = self.agent().status().fast_path_packets;
        let timing = work(self);
        let after = self.agent().status().fast_path_packets;
        let (by_xdp, by_tc) = (after.xdp - before.xdp, after.tc - before.tc);
        // XDP leaves a frame to TC if its checksum happens to look unfinished: one in 65,536.
        let on_other_path = match self.contender {
            Contender::Xdp => by_tc,
            _ => by_xdp,
        };
        assert!(
            on_other_path <= timing.frames / 100,
            "the wrong fast path was used"
        );
        timing.frames - by_xdp - by_tc
    }

    /// Plays `script` once, on the first core.
    pub fn play(&mut self, script: &[Frame]) -> Timing {
        self.generators[0].load(script);
        self.generators[0].play(Play::Passes(1))
    }

    /// Plays what the first `cores` generators hold, together. Every frame must arrive.
    pub fn forward(&mut self, cores: usize, play: Play) -> Timing {
        let before = self.sinks.arrivals();
        let timing: Timing = thread::scope(|scope| {
            let players: Vec<_> = self.generators[..cores]
                .iter_mut()
                .map(|generator| scope.spawn(move || generator.play(play)))
                .collect();
            let finished = players.into_iter().map(|player| player.join());
            finished.map(|timing| timing.expect("a play")).sum()
        });
        let mut expected = Arrivals::zeroed();
        if self.contender.translates() {
            expected.translated = timing.frames;
        } else {
            expected.untranslated = timing.frames;
        }
        let arrived = self.sinks.arrivals() - before;
        assert_eq!(arrived, expected, "{}", self.contender.name());
        timing
    }

    /// The handshakes of `flows`, a burst of each step at a time. `winners` take turns by burst.
    /// Masquerade has no race, and uses the first link.
    pub fn handshakes(&self, flows: &[Flow], winners: &[Port], burst: usize) -> Vec<Frame> {
        use Segment::{Ack, Syn, SynAck};
        let mut script = Vec::new();
        for (flows, &winner) in flows.chunks(burst).zip(winners.iter().cycle()) {
            let loser = match winner {
                Port::Wan1 => Port::Wan2,
                _ => Port::Wan1,
            };
            let steps: &[Segment] = if self.contender.is_synrace() {
                &[Syn, SynAck(winner), SynAck(loser), Ack]
            } else {
                &[Syn, SynAck(Port::Wan1), Ack]
            };
            script.extend(steps.iter().flat_map(|&step| each(flows, step)));
        }
        script
    }

    /// Plays the handshakes of `flows` and waits for the losers' RSTs.
    pub fn open(&mut self, flows: &[Flow], winners: &[Port], play: Play) -> Timing {
        let before = self.sinks.arrivals();
        let script = self.handshakes(flows, winners, play.burst());
        self.generators[0].load(&script);
        let timing = self.generators[0].play(play);
        self.await_handshakes(flows, before);
        timing
    }

    /// Waits until all that the handshakes of `flows` cause has arrived, and nothing else.
    fn await_handshakes(&self, flows: &[Flow], before: Arrivals) {
        let (count, mut expected) = (flows.len() as u64, Arrivals::zeroed());
        match self.contender {
            Contender::Discard | Contender::Redirect => expected.untranslated = 3 * count,
            Contender::Masquerade => expected.translated = 3 * count,
            // Two SYNs, one SYN-ACK and the ACK.
            Contender::Xdp | Contender::Tc => {
                (expected.translated, expected.resets) = (4 * count, count)
            }
        }
        let arrived = || self.sinks.arrivals() - before;
        wait_until("the losers' RSTs", || arrived().resets >= expected.resets);
        assert_eq!(arrived(), expected, "{}", self.contender.name());
    }

    /// Opens `flows` on the first link, and uses them until synrace has offloaded every one.
    pub fn establish(&mut self, flows: &[Flow]) {
        if !self.contender.translates() {
            return;
        }
        for flows in flows.chunks(RACES_AT_ONCE) {
            self.open(flows, &[Port::Wan1], Play::Passes(1));
            self.play(&each(flows, Segment::Data(Port::Wan1)));
            self.generators[0].load(&each(flows, Segment::Data(Port::Lan)));
            self.forward(1, Play::Passes(SEGMENTS_BEFORE_OFFLOAD));
            if self.contender.is_synrace() {
                wait_until("the flows to be offloaded", || self.is_fast());
            }
        }
    }

    /// Whether the loaded script takes the fast path, once a first pass has got the leases.
    fn is_fast(&mut self) -> bool {
        self.forward(1, Play::Passes(1));
        self.count_slow(|rig| rig.forward(1, Play::Passes(1))) == 0
    }

    pub fn flush_conntrack(&self) {
        self.router.run("conntrack --flush");
    }
}

impl Drop for Rig {
    /// All namespaces share conntrack's hash table, and a dead one leaves it only later.
    fn drop(&mut self) {
        self.router.try_run("conntrack --flush");
    }
}

fn start_agent(router: &Host, contender: Contender) -> Option<Agent> {
    let fast_path = match contender {
        Contender::Xdp => "xdp",
        Contender::Tc => "tc",
        _ => return None,
    };
    let interfaces = "--lan lan --wan wan1 --wan wan2";
    let flags = format!("--config {CONFIG_PATH} {interfaces} --fast-path {fast_path}");
    Some(Agent::start(router, &flags))
}
