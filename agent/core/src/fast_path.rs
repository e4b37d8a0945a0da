//! Which fast path an interface gets, and why.

use synrace_net::{Driver, Interface};

use crate::config::{Config, FastPath};

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// Never `Auto`.
    pub path: FastPath,
    pub reason: String,
    /// Packets that come in here take the kernel's path.
    pub spares_ingress: bool,
}

/// TC programs or filters that are not ours, such as those that shape downloads.
#[derive(Clone, Copy, Debug, Default)]
pub struct OtherPrograms {
    pub at_ingress: bool,
    pub at_egress: bool,
}

impl Choice {
    pub fn new(path: FastPath, reason: impl Into<String>) -> Self {
        Self {
            path,
            reason: reason.into(),
            spares_ingress: false,
        }
    }

    /// Netfilter can be skipped only by packets that come in on the fast path.
    pub fn obstacle_to_skipping(&self, config: &Config, name: &str) -> Option<String> {
        let (cause, cure) = match self.path {
            _ if !config.skip_netfilter => return None,
            FastPath::Off => ("has no Ethernet header", "take it out of `lan`"),
            _ if self.spares_ingress => {
                ("has another TC program at ingress", "remove that program")
            }
            _ => return None,
        };
        let extent = match config.lan.iter().any(|lan| lan == name) {
            true => format!("on {name}"),
            false => "on any LAN".into(),
        };
        Some(format!(
            "skip_netfilter is not in force {extent}, because {name} {cause}, so that traffic still \
         passes the firewall; {cure}, or turn skip_netfilter off"
        ))
    }
}

/// Qdiscs that only queue. Any other is there to shape or to filter.
const PLAIN_QDISCS: [&str; 7] = [
    "noqueue",
    "noop",
    "mq",
    "pfifo_fast",
    "pfifo",
    "fq",
    "fq_codel",
];

pub fn choose(
    config: &Config,
    interface: &Interface,
    others: OtherPrograms,
    driver: &Driver,
) -> Choice {
    let (wanted, is_lan) = (config.fast_path, config.lan.contains(&interface.name));
    let tc = |reason: &str| Choice::new(FastPath::Tc, reason);
    let shaper = (interface.qdiscs.iter()).find(|qdisc| {
        qdisc.kind != "clsact" && !(qdisc.is_default && PLAIN_QDISCS.contains(&&*qdisc.kind))
    });
    match wanted {
        _ if is_lan && interface.mac.is_none() => {
            return Choice::new(FastPath::Off, "on a LAN it needs an Ethernet header");
        }
        FastPath::Off => return Choice::new(wanted, "as configured"),
        _ if config.lan.is_empty() => {
            return Choice::new(FastPath::Off, "no LAN is named; add --lan");
        }
        _ if others.at_ingress => {
            return Choice {
                spares_ingress: true,
                ..tc("only toward it: another TC program must see what comes in")
            };
        }
        FastPath::Tc => return tc("as configured"),
        FastPath::Xdp | FastPath::Auto => {}
    }
    if others.at_egress {
        return tc("XDP would skip another TC program");
    }
    if interface.mac.is_none() {
        return tc("XDP needs an Ethernet header");
    }
    if let Some(qdisc) = shaper {
        return tc(&format!("XDP would skip its {} qdisc", qdisc.kind));
    }
    if driver.features.is_some_and(|features| !features.redirects) {
        return tc("its driver cannot redirect with XDP");
    }
    if (config.wan(&interface.name)).is_some_and(|wan| wan.quota().is_some()) {
        return tc("its quota reads byte counters, from which some drivers omit XDP");
    }
    if wanted == FastPath::Xdp {
        return Choice::new(wanted, "as configured");
    }
    // XDP costs something on every interface, so only the operator can ask for it.
    match &interface.kind {
        Some(kind) => tc(&format!(
            "it is virtual ({kind}), where XDP is not always safe"
        )),
        None if driver.name == VIRTIO => tc("XDP would turn off virtio's offloads"),
        None => tc("XDP would skip its queue, and may reset it"),
    }
}

const VIRTIO: &str = "virtio_net";
/// They send a redirected frame on the queue that has the CPU's number, or drop it.
const NEED_A_QUEUE_FOR_EACH_CPU: [&str; 3] = ["funeth", "i40e", "mlx5_core"];
/// They run XDP programs but cannot send redirected frames, on the kernels that do not say so.
const TAKE_NO_REDIRECTS: [&str; 5] = ["ixgbevf", "mlx4_core", "nfp", "nfp_netvf", "nicvf"];

fn lacks_queues(driver: &Driver) -> bool {
    NEED_A_QUEUE_FOR_EACH_CPU.contains(&&*driver.name) && driver.queues < driver.cpus
}

/// For an interface that has XDP. A redirect that it cannot take would be dropped without a word.
pub fn obstacle_to_redirects(driver: &Driver) -> Option<&'static str> {
    let takes_them = match driver.features {
        Some(features) => features.takes_redirects,
        None => !TAKE_NO_REDIRECTS.contains(&&*driver.name),
    };
    match takes_them {
        false => Some("it takes no XDP redirects"),
        true => lacks_queues(driver).then_some("it has fewer queues than there are CPUs"),
    }
}

/// What an operator who has asked for XDP on this interface should know, with the cure.
pub fn xdp_hazards(interface: &str, driver: &Driver) -> Option<String> {
    let Driver {
        name, queues, cpus, ..
    } = driver;
    let harm = match name.as_str() {
        _ if lacks_queues(driver) => {
            return Some(format!(
                "{interface} has {queues} queues, and {name} drops XDP redirects from a CPU that has \
                 none, so packets toward it go by TC; run `ethtool -L {interface} combined {cpus}`"
            ));
        }
        "igc" => "before Linux 6.15 takes its link down for seconds at every restart of the agent",
        "mlx5_core" => "leaves those packets out of its byte counters",
        VIRTIO => "turns off its receive offloads, which slows all other traffic",
        _ => return None,
    };
    Some(format!(
        "with XDP on {interface}, {name} {harm}; set `fast_path = \"auto\"` to avoid that"
    ))
}

#[cfg(test)]
mod tests {
    use synrace_net::{Qdisc, XdpFeatures};

    use super::*;
    use FastPath::{Auto, Off, Tc, Xdp};

    #[test]
    fn xdp_is_taken_only_on_request_and_where_it_works() {
        let features = |redirects| {
            Some(XdpFeatures {
                redirects,
                takes_redirects: false,
            })
        };
        let nic = |qdisc: &str, is_default| Interface {
            mac: Some([2; 6]),
            qdiscs: vec![Qdisc {
                asks_conntrack: false,
                kind: qdisc.into(),
                is_default,
            }],
            ..Interface::default()
        };
        let path = |fast_path, lan: &[&str], interface: &Interface, features| {
            let mut config = Config::default();
            config.lan.extend(lan.iter().map(ToString::to_string));
            config.fast_path = fast_path;
            let driver = Driver {
                features,
                ..Driver::default()
            };
            choose(&config, interface, OtherPrograms::default(), &driver).path
        };
        let veth = Interface {
            kind: Some("veth".into()),
            ..nic("noqueue", true)
        };
        for (wanted, interface, features, expected) in [
            (Auto, nic("fq_codel", true), features(true), Tc),
            (Xdp, nic("fq_codel", true), features(true), Xdp),
            (Xdp, nic("fq_codel", true), features(false), Tc),
            (Xdp, nic("cake", true), features(true), Tc),
            (Xdp, nic("fq_codel", false), features(true), Tc),
            (Auto, veth.clone(), features(true), Tc),
            (Xdp, veth.clone(), None, Xdp),
            (Xdp, nic("htb", false), features(true), Tc),
            (Xdp, Interface::default(), features(true), Tc),
            (Off, veth.clone(), features(true), Off),
        ] {
            let chosen = path(wanted, &["lan"], &interface, features);
            assert_eq!(chosen, expected, "{wanted:?} on {interface:?}");
        }
        assert_eq!(path(Xdp, &[], &veth, None), Off);
    }

    #[test]
    fn nothing_is_redirected_to_a_driver_that_would_drop_it() {
        for (name, queues, says_it_takes_them, is_safe) in [
            ("i40e", 8, Some(true), true),
            ("i40e", 7, Some(true), false),
            ("mlx5_core", 4, None, false),
            ("igb", 1, Some(true), true),
            ("igb", 8, Some(false), false),
            ("igb", 1, None, true),
            ("mlx4_core", 8, None, false),
        ] {
            let driver = Driver {
                name: name.into(),
                features: says_it_takes_them.map(|takes_redirects| XdpFeatures {
                    redirects: true,
                    takes_redirects,
                }),
                queues,
                cpus: 8,
            };
            assert_eq!(
                obstacle_to_redirects(&driver).is_none(),
                is_safe,
                "{driver:?}"
            );
        }
    }
}
