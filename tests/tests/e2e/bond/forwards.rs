//! Reaching the site through the hub.

use std::io::{Read, Write};
use std::net::SocketAddr;

use serde_json::Value;
use synrace_lab::{Family, Host, Hub, Lab, Wan, addresses, ms, wait_until};

use super::sites::{MODES, ONLY_BOND, PROXY, TUNNEL, site, two_narrow_links, two_veths};
use crate::traffic::sites::side_by_side;
use crate::traffic::sockets::*;

const OPEN_FIREWALL: &str = "add rule inet firewall forward iifname synrace0 accept";

pub fn forward(protocol: &str, port: u16, to: SocketAddr) -> String {
    format!("\n[[bond.forward]]\nprotocol = '{protocol}'\nport = {port}\nto = '{to}'")
}

fn host(family: Family) -> SocketAddr {
    (addresses::client(family, 1), 443).into()
}

/// In both protocols and families, all to one host.
pub fn forwards(ports: &[u16]) -> String {
    let both = |port: &u16| {
        Family::BOTH.map(|family| {
            ["tcp", "udp"]
                .map(|protocol| forward(protocol, *port, host(family)))
                .concat()
        })
    };
    ports.iter().flat_map(both).collect()
}

fn grant(lab: &Lab, ports: &str) -> &'static str {
    let file = lab.write_hub_config(&[&lab.router]);
    lab.hub()
        .write(file, &format!("{}ports = {ports}\n", lab.hub().read(file)));
    file
}

/// Why each forward is refused, or "" if it is open.
pub fn refusals(router: &Host) -> Vec<String> {
    let status: Value = serde_json::from_str(&router.synrace("status --json").stdout).unwrap();
    let all = status["bond"]["forwards"].as_array().unwrap().iter();
    all.map(|forward| forward["refused"].as_str().unwrap_or_default().into())
        .collect()
}

#[test]
fn a_caller_reaches_the_host_from_its_own_address_in_both_modes_with_no_rule() {
    side_by_side(&[TUNNEL, PROXY, "# skipping netfilter"], |keys| {
        let lab = two_veths().build();
        lab.router.nft(OPEN_FIREWALL);
        let _hub = Hub::start(lab.hub(), grant(&lab, "[8443, '5000-5010']"));
        let to_nobody = Family::BOTH
            .map(|family| {
                ["tcp", "udp"]
                    .map(|protocol| forward(protocol, 5004, (host(family).ip(), 9).into()))
            })
            .concat()
            .concat();
        let rest = format!("skip_netfilter = {}", !MODES.contains(&keys));
        let _agent = lab.start_bonded_agent(
            &(keys.to_owned() + &forwards(&[8443, 5003]) + &to_nobody),
            &rest,
        );
        assert_eq!(refusals(&lab.router), [""; 12]);
        for family in Family::BOTH {
            for port in [8443, 5003] {
                assert_reachable(
                    &lab,
                    (addresses::hub(family), port).into(),
                    lab.client(),
                    host(family),
                );
            }
            // The host's refusals get through too.
            let (public, caller) = (
                SocketAddr::new(addresses::hub(family), 5004),
                (addresses::server(family), 0),
            );
            let (by_tcp, by_udp) = (
                tcp(&lab.server, caller).connect(&public.into()),
                udp(&lab.server, caller),
            );
            let by_udp = by_udp
                .connect(public)
                .and_then(|()| by_udp.send(b"?"))
                .and_then(|_| by_udp.recv(&mut [0]));
            assert_eq!(
                [by_tcp.unwrap_err().kind(), by_udp.unwrap_err().kind()],
                [std::io::ErrorKind::ConnectionRefused; 2]
            );
        }
    });
}

/// Deletes the entries of `bonded` that have a remote port.
fn forget_callers(lab: &Lab) {
    let map = "pinned /sys/fs/bpf/synrace/bonded";
    let entries: Value =
        serde_json::from_str(&lab.router.run(&format!("bpftool -j map dump {map}"))).unwrap();
    for entry in entries.as_array().unwrap() {
        let key = Vec::from_iter(
            entry["key"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(Value::as_str),
        );
        if key[34..36] != ["0x00"; 2] {
            lab.router
                .run(&format!("bpftool map delete {map} key {}", key.join(" ")));
        }
    }
}

#[test]
fn a_host_can_call_out_from_its_forwarded_port_and_its_rule_classes_its_answers() {
    side_by_side(&MODES, |mode| {
        let lab = two_veths().build();
        lab.router.nft(OPEN_FIREWALL);
        let _hub = Hub::start(lab.hub(), grant(&lab, "8443"));
        let rule = "[[rule]]\nvia = 'bond'\nreplicate = true";
        let agent = lab.start_bonded_agent(&(mode.to_owned() + &forwards(&[8443])), rule);
        for family in Family::BOTH {
            let copies = || agent.bond().drops["duplicate"];
            let (before, caller) = (copies(), udp(&lab.server, (addresses::server(family), 0)));
            let public = (addresses::hub(family), 8443).into();
            let call = Call::between(caller, public, udp(lab.client(), host(family)));
            wait_until("the caller's packets to be replicated", || {
                call.exchange(100);
                copies() > before
            });
        }
        for family in Family::BOTH {
            let listener = lab.listen(family);
            let own = tcp(lab.client(), host(family));
            join(own, listener.local_addr().unwrap(), &listener)
                .0
                .exchange(20_000);
        }
    });
}

#[test]
fn a_callers_connection_outlives_each_link_and_the_agent() {
    side_by_side(&MODES, |keys| {
        let (lab, keys) = (
            two_narrow_links().build(),
            keys.to_owned() + &forwards(&[8443]),
        );
        lab.router.nft(OPEN_FIREWALL);
        let _hub = Hub::start(lab.hub(), grant(&lab, "8443"));
        let mut agent = lab.start_bonded_agent(&keys, "");
        let connections = Family::BOTH.map(|family| {
            let caller = tcp(&lab.server, (addresses::server(family), 0));
            join(
                caller,
                (addresses::hub(family), 8443).into(),
                &listen(lab.client(), host(family)),
            )
            .0
        });
        for wan in &lab.wans {
            wan.cut();
            super::sites::exchange(&connections);
            wan.mend();
            agent.await_bond();
        }
        agent.kill();
        // The hosts go on sending while the new agent has yet to reach the hub.
        lab.wans.iter().for_each(Wan::cut);
        let agent = lab.start_agent_with_config(&lab.bond_config(&keys, ""));
        for connection in &connections {
            (&connection.server).write_all(b"!").unwrap();
        }
        wait_until("their segments to wait in the bond", || {
            agent.bond().queued_bytes > 0
        });
        lab.wans.iter().for_each(Wan::mend);
        for connection in &connections {
            (&connection.client).read_exact(&mut [0]).unwrap();
        }
        super::sites::exchange(&connections);

        // As when the datapath has needed the room for newer flows.
        forget_callers(&lab);
        for connection in &connections {
            (&connection.server).write_all(b"!").unwrap();
            (&connection.client).read_exact(&mut [0]).unwrap();
        }
        super::sites::exchange(&connections);
    });
}

#[test]
fn both_ends_must_agree_and_the_routers_firewall_has_the_last_word() {
    let lab = site([synrace_lab::Link::veth()]).build();
    let hub = Hub::start(lab.hub(), grant(&lab, "[8001, 8002]"));
    let wanted = [8002, 8003].map(|port| forward("udp", port, host(Family::V4)));
    let agent = lab.start_bonded_agent(&wanted.concat(), "");
    let [open, refused] = <[String; 2]>::try_from(refusals(&lab.router)).unwrap();
    assert!(
        open.is_empty() && refused.contains("add it to `ports`"),
        "{refused}"
    );
    assert!(lab.router.synrace("status").stdout.contains(&refused));

    let (listener, caller) = (
        udp(lab.client(), host(Family::V4)),
        udp(&lab.server, (addresses::server(Family::V4), 0)),
    );
    listener.set_read_timeout(Some(ms(300))).unwrap();
    let gets_in = |port| {
        caller
            .send_to(b"?", (addresses::hub(Family::V4), port))
            .is_ok()
            && listener.recv(&mut [0]).is_ok()
    };
    assert!(!gets_in(8002));
    lab.router.nft(OPEN_FIREWALL);
    assert_eq!([8001, 8003].map(gets_in), [false; 2]);
    wait_until("the agreed port to be open", || gets_in(8002));
    assert_eq!(agent.bond().drops["not_forwarded"], 1);

    grant(&lab, "[8003]");
    hub.order("reload");
    wait_until("the ports to change", || {
        refusals(&lab.router) == [&refused, ""]
    });
    while listener.recv(&mut [0]).is_ok() {}
    assert!(!gets_in(8002));
    // It has called this port before it was given.
    wait_until("the new port to be open", || gets_in(8003));
}

#[test]
fn only_callers_who_finish_their_handshake_use_up_the_allowance() {
    let lab = two_veths().build();
    lab.router.nft(OPEN_FIREWALL);
    let hub = Hub::start(lab.hub(), grant(&lab, "8443\nmax_flows = 3"));
    let _agent = lab.start_bonded_agent(&forwards(&[8443]), "");
    let (public, caller) = (
        SocketAddr::new(addresses::hub(Family::V4), 8443),
        addresses::server(Family::V4),
    );
    let listener = listen(lab.client(), host(Family::V4));
    lab.server.nft(
        "table inet deaf { chain input { type filter hook input priority 0; tcp dport 2000-2003 drop; }; }",
    );
    let gets_in = |port| {
        let socket = tcp(&lab.server, (caller, port));
        socket.connect_timeout(&public.into(), ms(200)).is_ok()
    };
    assert!(!(2000..=2003).any(gets_in));

    let connections = [3000, 3001, 3002].map(|port| {
        let (connection, _) = join(tcp(&lab.server, (caller, port)), public, &listener);
        connection.exchange(100);
        connection
    });
    assert!(!gets_in(3003));
    wait_until("the refusal to be counted", || {
        hub.peer(1).drops["flow_limit"] > 0
    });
    connections.iter().for_each(|one| one.exchange(100));
}

#[test]
fn no_host_leaves_the_hub_from_a_forwarded_port() {
    let lab = two_veths().build();
    let _hub = Hub::start(lab.hub(), grant(&lab, "51820"));
    let _agent = lab.start_bonded_agent("", ONLY_BOND);
    for family in Family::BOTH {
        let call = Call::to(
            udp(lab.client(), (family.any(), 51820)),
            udp(&lab.server, (addresses::server(family), 5000)),
        );
        assert_ne!(call.seen_as.port(), 51820);
    }
}
