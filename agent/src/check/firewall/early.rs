//! The datapath gives a reply its LAN address before netfilter sees it, and `masquerade` does so only at
//! `dstnat`. So an earlier rule against packets to private addresses would drop every reply.

use synrace_linux::ruleset::{Action, Base, Hook, Rule};

use crate::check::finding::{Finding, Severity};
use crate::check::router::Router;

pub fn is_before_translation(base: Base) -> bool {
    base.hook == Hook::Ingress
        || base.hook == Hook::Prerouting && base.priority < libc::NF_IP_PRI_NAT_DST && !base.is_nat
}

/// For a rule that packets from a link meet there.
pub fn judge(router: Router, place: &str, rule: &Rule) -> Option<Finding> {
    if rule.action != Action::Refuse || rule.is_for_new || rule.traffic.port.is_some() {
        return None;
    }
    let links = || {
        router
            .links
            .iter()
            .filter_map(|link| link.interface.as_ref())
    };
    let lan = (router.network.addresses.iter())
        .filter(|address| {
            !address.ip().is_loopback() && links().all(|link| link.index != address.ifindex)
        })
        .map(|address| address.net.trunc())
        .find(|net| {
            net.hosts()
                .nth(2)
                .is_some_and(|host| rule.singles_out(host))
        })?;
    Some(Severity::Warning.says(format!(
        "{place} drops packets from a link by their destination, but replies already have their LAN \
         address there, so it may drop all replies to {lan}; move it to a prerouting chain of priority \
         `mangle`, and add `ct state new`"
    )))
}
