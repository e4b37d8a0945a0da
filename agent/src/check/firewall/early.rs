//! Finds the rules that meet a reply with its LAN address, where `masquerade` would not have given it that yet.

use synrace_linux::ruleset::{Action, Base, Chain, Hook, Rule};

use crate::check::finding::{Finding, Severity};
use crate::check::router::Router;
use crate::install::early_drops;

const CURE: &str = "move it to a prerouting chain of priority `mangle`, and add `ct state new`";

pub fn is_before_translation(base: Base) -> bool {
    base.hook == Hook::Ingress
        || base.hook == Hook::Prerouting && base.priority < libc::NF_IP_PRI_NAT_DST && !base.is_nat
}

/// For a rule that replies from a link meet there.
pub fn judge(router: Router, chain: &Chain, rule: &Rule) -> Option<Finding> {
    let problem = format!(
        "{} drops packets from a link by their destination, but replies already have their LAN address there",
        chain.place_of(rule)
    );
    if let Some(hosts) = early_drops::hosts(chain, rule, router.links, router.network) {
        return Some(Severity::Warning.says(format!(
            "{problem}, so synrace leaves traffic from {hosts} to the kernel, and it does not fail over; {CURE}, or \
             if it is Docker's, set `allow-direct-routing`"
        )));
    }
    let own = early_drops::inside(router.links, router.network).find(|own| {
        let mut hosts = own.net.hosts().skip(1).filter(|host| *host != own.ip());
        rule.action == Action::Refuse && hosts.next().is_some_and(|host| rule.singles_out(host))
    })?;
    Some(Severity::Warning.says(format!(
        "{problem}, so it may drop all replies to {}; {CURE}",
        own.net.trunc()
    )))
}
