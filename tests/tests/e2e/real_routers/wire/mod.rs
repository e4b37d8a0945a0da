//! What real providers, switches and drivers put on the wire.

mod leading_bytes;
mod priority_tags;
mod resolvers;
mod stacked_links;

use synrace_lab::{Agent, Connection, Family, Lab, wait_until};

/// The server ignores the SYNs of every other link. This works for links that share a wire too.
fn let_win(lab: &Lab, winner: u8) {
    lab.server.nft(&format!(
        r#"table inet referee
        delete table inet referee
        table inet referee {{
            chain input {{ type filter hook input priority filter; iifname != "isp{winner}" tcp flags syn drop; }}
        }}"#
    ));
}

/// Until most of some exchanges, in both directions, take the fast path named `path`.
#[track_caller]
fn assert_fast(agent: &Agent, connection: &Connection, path: &str) {
    const ROUND_TRIPS: u64 = 20;
    let packets = || match (path, agent.status().fast_path_packets) {
        ("xdp", packets) => packets.xdp,
        (_, packets) => packets.tc,
    };
    wait_until(&format!("the flow to go by {path}"), || {
        let before = packets();
        (0..ROUND_TRIPS).for_each(|_| connection.exchange(100));
        packets() - before > ROUND_TRIPS * 3 / 2
    });
    connection.exchange(100_000);
}

/// `winner` gets a connection in each family, and carries it on the fast path.
#[track_caller]
fn assert_carries(lab: &Lab, agent: &Agent, winner: u8, path: &str) {
    let_win(lab, winner);
    for family in Family::BOTH {
        let connection = lab.connect(family);
        assert_eq!(connection.wan, winner);
        assert_fast(agent, &connection, path);
        connection.close();
    }
}
