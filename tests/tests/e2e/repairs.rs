//! What another program removes or changes is put back.

use nix::sys::signal::Signal;
use synrace_lab::wait_until;

use crate::pinned::*;
use crate::snapshot::Snapshot;
use crate::support::offload;

const DAMAGE: [&str; 15] = [
    "ip -4 route flush table 9747; ip -6 route flush table 9747",
    "ip -4 rule flush priority 32765; ip -6 rule flush priority 32765",
    "ip neighbour flush dev wan1 nud permanent; ip neighbour flush dev wan2 nud permanent",
    "ip address del 169.254.97.47/32 dev lo",
    "ip address del fd73:796e:7261:6365::1/128 dev lo",
    "nft delete table inet synrace",
    "nft flush table inet synrace",
    "nft 'flush table inet synrace; add rule inet synrace postrouting accept; add rule inet synrace postrouting accept'",
    "nft list table inet synrace | sed 's/priority [^;]*/priority 110/; 1i delete table inet synrace' | nft -f -",
    "nft add table inet synrace '{ flags dormant; }'",
    "nft add chain inet synrace extra '{ type filter hook forward priority 0; policy drop; }'",
    "nft insert rule inet synrace postrouting accept",
    "echo 0 > /proc/sys/net/ipv4/conf/wan2/rp_filter",
    "rm /sys/fs/bpf/synrace/hooks/*",
    "for pin in /sys/fs/bpf/synrace/hooks/*; do bpftool link detach pinned $pin; done",
];

#[test]
fn everything_that_is_removed_or_changed_comes_back() {
    let lab = veth_site().usual_firewall().build();
    let mut agent = lab.start_agent_with_config(&with_rules("fast_path = 'xdp'"));
    let old = [1, 2].map(|wan| connections_on(&lab, wan));
    old.iter().flatten().for_each(|tcp| offload(&agent, tcp));
    let intact = Snapshot::of(&lab.router);
    for damage in DAMAGE {
        // Otherwise a repair could begin half-way through the damage.
        agent.signal(Signal::SIGSTOP);
        lab.router.run_with_input("sh -e", damage);
        assert!(!intact.changes(&lab.router).is_empty(), "{damage}");
        agent.signal(Signal::SIGCONT);
        wait_until(&format!("the repair of `{damage}`"), || {
            intact.changes(&lab.router).is_empty()
        });
        let before = agent.status().fast_path_packets.xdp;
        old.iter().flatten().for_each(|tcp| tcp.exchange(50_000));
        assert!(agent.status().fast_path_packets.xdp > before);
        connections_on(&lab, 2);
    }
}
