//! Races of DNS queries and QUIC Initials, against real resolvers, servers and clients.

mod dns;
mod quic;
mod quic_programs;

use synrace_lab::{Agent, Host};

use crate::support::{await_udp_sockets, drops};

fn races(agent: &Agent, protocol: &str) -> u64 {
    agent.metric(&format!(
        r#"synrace_udp_races_total{{protocol="{protocol}"}}"#
    )) as u64
}

fn wins(agent: &Agent, protocol: &str) -> [u64; 2] {
    [1, 2].map(|wan| {
        agent.metric(&format!(
            r#"synrace_udp_wins_total{{protocol="{protocol}",wan="wan{wan}"}}"#
        )) as u64
    })
}

/// Datagrams that found no socket, each of which the host answered with an ICMP error.
fn unwanted_datagrams(host: &Host) -> u64 {
    let ipv6 = host.read("/proc/thread-self/net/snmp6");
    let ipv6 = ipv6.lines().find_map(|row| row.strip_prefix("Udp6NoPorts"));
    host.counter("Udp", "NoPorts") + ipv6.unwrap().trim().parse::<u64>().unwrap()
}

/// Applies an nftables verdict to the UDP that comes to a link's ISP from one side, in place of any other.
fn filter_at_isp(isp: &Host, from: &str, verdict: &str) {
    isp.nft(&format!(
        "table inet meddle
        delete table inet meddle
        table inet meddle {{
            chain forward {{ type filter hook forward priority filter; iifname {from} meta l4proto udp {verdict}; }}
        }}"
    ));
}
