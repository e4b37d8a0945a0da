//! Which fast path an interface gets, and why.

use synrace_net::{Interface, XdpFeatures};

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
    features: Option<XdpFeatures>,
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
    if features.is_some_and(|features| !features.redirects) {
        return tc("its driver cannot redirect with XDP");
    }
    if wanted == FastPath::Xdp {
        return Choice::new(wanted, "as configured");
    }
    if let Some(kind) = &interface.kind {
        let reason = format!("it is virtual ({kind}), where XDP is not always safe");
        return tc(&reason);
    }
    match features {
        Some(_) => Choice::new(FastPath::Xdp, "its driver supports it"),
        None => tc("before Linux 6.3 a driver cannot say whether XDP is safe"),
    }
}

#[cfg(test)]
mod tests {
    use synrace_net::Qdisc;

    use super::*;
    use FastPath::{Auto, Off, Tc, Xdp};

    #[test]
    fn xdp_is_taken_only_where_it_is_safe() {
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
            choose(&config, interface, OtherPrograms::default(), features).path
        };
        let veth = Interface {
            kind: Some("veth".into()),
            ..nic("noqueue", true)
        };
        for (wanted, interface, features, expected) in [
            (Auto, nic("fq_codel", true), features(true), Xdp),
            (Auto, nic("fq_codel", true), features(false), Tc),
            (Auto, nic("fq_codel", true), None, Tc),
            (Auto, nic("cake", true), features(true), Tc),
            (Auto, nic("fq_codel", false), features(true), Tc),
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
}
