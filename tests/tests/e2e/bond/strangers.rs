//! Only pinned keys get in, and whoever else sends to either end disturbs nobody.

use std::io::Read;
use std::net::{SocketAddr, UdpSocket};

use socket2::Type;
use synrace_lab::addresses::{self, HUB_PORT, Subnet};
use synrace_lab::{BOND_ALL, Family, Lab, Repeating, seeded_bytes, wait_until};

use super::sites::*;
use super::stranger::Stranger;
use crate::pinned::reload;
use crate::traffic::sockets::{Call, socket, udp};

/// As docs/bond-internals.md states it.
const MAX_PENDING: u64 = 128;

#[test]
fn a_wrong_key_at_either_end_is_refused_and_named() {
    let lab = two_veths().build();
    let hub = lab.start_hub_for(&[&lab.server]);
    let config = lab.bond_config(TUNNEL, BOND_ALL);
    let agent = lab.start_agent_with_config(&config);
    let assert_refused = |cure: &str| {
        await_subtunnel(&agent, 1, "refused", |one| {
            one.reason.as_ref().is_some_and(|why| why.contains(cure))
        });
        let peer = hub.peer(1);
        assert!(!agent.bond().up && !peer.up && peer.sessions == 0);
        assert!([1, 2].contains(&lab.download(Family::V4, 1000).wan));
    };
    assert_refused("[[hub.peer]]");

    let other_hub = config.replace(&lab.hub().public_key(), &lab.server.public_key());
    reload(&lab, &agent, &other_hub);
    lab.write_hub_config(&[&lab.router]);
    hub.order("reload");
    assert_refused("hub_key");

    reload(&lab, &agent, &lab.bond_config(TUNNEL, ONLY_BOND));
    agent.await_bond();
    assert_downloads(&lab);
}

/// Runs `attack` again and again beside a transfer, until it returns true.
fn beside_a_transfer(lab: &Lab, what: &str, attack: impl FnMut() -> bool) {
    let connections = bonded_connections(lab);
    let mut transfer = Repeating::start(move |_| exchange(&connections));
    wait_until(what, attack);
    let rounds = transfer.rounds();
    wait_until("the transfer to go on", || transfer.rounds() > rounds);
    transfer.finish();
}

#[test]
fn garbage_and_replays_leave_a_transfer_intact() {
    let lab = two_narrow_links().build();
    let hub = lab.start_hub();
    let recorders = [lab.hub(), &lab.router].map(|host| {
        let recorder = socket(host, (Family::V4.any(), 0), Type::RAW, libc::IPPROTO_UDP);
        recorder.set_nonblocking(true).unwrap();
        recorder
    });
    let agent = lab.start_bonded_agent(TUNNEL, ONLY_BOND);
    let call = Call::open(&lab, Family::V6);
    call.exchange(500);
    // Each end's packets so far, from the handshakes to that datagram, with their IP headers.
    let mut recorded = Vec::new();
    for mut recorder in recorders {
        let mut packet = [0; 1 << 16];
        while let Ok(length) = recorder.read(&mut packet) {
            recorded.push(packet[..length].to_vec());
        }
    }
    recorded.retain(|packet| packet.len() <= 1500);
    assert!(recorded.len() > 10);

    let forger: UdpSocket = socket(
        &lab.server,
        (Family::V4.any(), 0),
        Type::RAW,
        libc::IPPROTO_RAW,
    )
    .into();
    let outsider = udp(&lab.server, (Family::V4.any(), 0));
    let (mut random, mut rounds) = (fastrand::Rng::with_seed(1), 0);
    beside_a_transfer(&lab, "the hub to count garbage", || {
        for packet in &mut recorded {
            let (headers, payload) = packet.split_at_mut(28);
            // No checksum, so that the payload may change.
            headers[26..].fill(0);
            let to = SocketAddr::from((*headers[16..].first_chunk::<4>().unwrap(), 0));
            let (mut damaged, garbage) = (payload.to_vec(), seeded_bytes(random.usize(..1400)));
            damaged[random.usize(..payload.len())] ^= 1 << random.u8(..8);
            for payload in [&*payload, &damaged, &garbage] {
                outsider
                    .send_to(payload, (addresses::hub(Family::V4), HUB_PORT))
                    .unwrap();
                let mut forged = [&*headers, payload].concat();
                forged[24..26].copy_from_slice(&(payload.len() as u16 + 8).to_be_bytes());
                forger.send_to(&forged, to).unwrap();
            }
        }
        rounds += 1;
        rounds >= 3 && hub.status().drops["no_such_connection"] > 0
    });

    // A replayed datagram would be waiting ahead of this one.
    call.exchange(501);
    agent.await_bond();
    let at_hub = hub.peer(1);
    assert_eq!([agent.bond().sessions, at_hub.sessions], [1, 1]);
    for wan in &lab.wans {
        assert_eq!(remote(&at_hub, wan.number), Some(wan.address(Family::V4)));
    }
}

#[test]
fn a_flood_of_handshakes_is_bounded_and_leaves_a_transfer_intact() {
    let lab = two_narrow_links().build();
    let (hub, agent) = bond(&lab, TUNNEL);
    let sockets: Vec<_> = (101..=120)
        .map(|number| {
            let source = Subnet::SERVER.host(Family::V4, number);
            lab.server.ip(&format!("address add {source} dev lo\n"));
            udp(&lab.server, (source, 0))
        })
        .collect();
    let (stranger, mut rounds_at_the_limit) = (Stranger::new(), 0);
    beside_a_transfer(&lab, "the hub to reach its limit", || {
        for socket in &sockets {
            stranger.knock(socket, addresses::hub_socket(Family::V4));
        }
        let pending = hub.status().pending_handshakes;
        assert!(pending <= MAX_PENDING, "{pending}");
        rounds_at_the_limit += u32::from(pending == MAX_PENDING);
        rounds_at_the_limit == 4
    });
    assert!(hub.metric("synrace_hub_drops_total{reason=\"handshake_limit\"}") > 0.0);
    assert_eq!([agent.bond().sessions, hub.peer(1).sessions], [1, 1]);
}
