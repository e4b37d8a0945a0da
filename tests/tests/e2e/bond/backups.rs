//! A second hub, and a hub that is known by name.

use std::net::IpAddr;
use std::time::Duration;

use synrace_lab::addresses::{self, HUB_PORT, Subnet};
use synrace_lab::agent::KEY_FILE;
use synrace_lab::{Family, Host, Hub, Lab, retry_missed_deadline, wait_until, within};

use super::sites::{MODES, ONLY_BOND, TUNNEL, two_veths};
use crate::traffic::sites::side_by_side;
use crate::traffic::sockets::*;

/// The second hub is on a wire of its own to the server.
fn second_address(family: Family) -> IpAddr {
    Subnet::neighbour(9).host(family, 2)
}

fn add_second_hub(lab: &Lab) -> Host {
    let host = Host::new("second hub");
    host.add_veth("eth0", &lab.server, "hub2");
    for family in Family::BOTH {
        let ([near, far], gateway) = (
            [1, 2].map(|number| Subnet::neighbour(9).cidr(family, number)),
            Subnet::neighbour(9).host(family, 1),
        );
        lab.server
            .ip(&format!("link set hub2 up\naddress add {near} dev hub2\n"));
        host.ip(&format!(
            "link set eth0 up\naddress add {far} dev eth0\nroute add default via {gateway}\n"
        ));
        for wan in &lab.wans {
            wan.isp.ip(&format!(
                "route add {} via {}\n",
                second_address(family),
                Subnet::transit(wan.number).host(family, 1)
            ));
        }
    }
    host.write(
        "/run/hub.toml",
        &lab.hub().read(lab.write_hub_config(&[&lab.router])),
    );
    host
}

/// The source that the server sees of a new connection, which carries data.
fn connect(lab: &Lab, family: Family) -> (synrace_lab::Connection, IpAddr) {
    let listener = lab.listen(family);
    let (connection, source) = join(
        tcp(lab.client(), (family.any(), 0)),
        listener.local_addr().unwrap(),
        &listener,
    );
    connection.exchange(20_000);
    (connection, source)
}

#[test]
fn new_flows_take_the_next_hub_and_return_and_running_ones_stay() {
    side_by_side(&MODES, |mode| {
        retry_missed_deadline(|| {
            let lab = two_veths().build();
            let second = add_second_hub(&lab);
            let backup = format!(
                "[[bond.backup]]\nhub = '{}:{HUB_PORT}'\nhub_key = '{}'",
                second_address(Family::V4),
                second.public_key()
            );
            let (_hubs, agent) = (
                [lab.start_hub(), Hub::start(&second, "/run/hub.toml")],
                lab.start_bonded_agent(&format!("{mode}\n{backup}"), ONLY_BOND),
            );
            let shows = |text| lab.router.synrace("status").stdout.contains(text);
            wait_until("the backup", || shows("Backup 1: up"));
            let early = Family::BOTH.map(|family| connect(&lab, family));
            assert_eq!(
                early.each_ref().map(|(_, source)| *source),
                Family::BOTH.map(addresses::hub)
            );

            lab.hub().nft(
                "table inet dead { chain in { type filter hook prerouting priority raw; drop; }; }",
            );
            within(Duration::from_secs(3), "the switch of hubs", || {
                wait_until("the backup to take over", || shows("takes the new flows"))
            });
            let meanwhile =
                Family::BOTH.map(|family| (connect(&lab, family), Call::open(&lab, family)));
            for (family, ((_, source), call)) in Family::BOTH.into_iter().zip(&meanwhile) {
                assert_eq!([*source, call.seen_as.ip()], [second_address(family); 2]);
            }
            assert!(agent.metrics().contains(&format!(
                "synrace_bond_up{{peer=\"{}\"}} 1",
                second.public_key()
            )));

            lab.hub().nft("delete table inet dead");
            early
                .iter()
                .for_each(|(connection, _)| connection.exchange(20_000));
            assert_eq!(connect(&lab, Family::V4).1, second_address(Family::V4));
            wait_until("the first hub to take over again", || {
                agent.bond().takes_new_flows
            });
            for (family, ((connection, _), call)) in Family::BOTH.into_iter().zip(&meanwhile) {
                assert_eq!(connect(&lab, family).1, addresses::hub(family));
                connection.exchange(20_000);
                [100, 3000]
                    .into_iter()
                    .for_each(|length| call.exchange(length));
            }
        });
    });
}

#[test]
fn a_hub_that_is_known_by_name_is_followed_to_another_address() {
    let lab = two_veths().build();
    let second = add_second_hub(&lab);
    second.write(KEY_FILE, &lab.hub().read(KEY_FILE));
    second.run(&format!("chmod 600 {KEY_FILE}"));
    let name_is = |address| {
        lab.router
            .write("/run/hosts", &format!("{address} hub.example\n"))
    };
    name_is(addresses::hub(Family::V4));
    lab.router.run("mount --bind /run/hosts /etc/hosts");
    let mut first = lab.start_hub();
    let agent = lab.start_bonded_agent(
        &format!("hub = 'hub.example:{HUB_PORT}'\n{TUNNEL}"),
        ONLY_BOND,
    );
    assert_eq!(connect(&lab, Family::V6).1, addresses::hub(Family::V6));

    first.kill();
    name_is(second_address(Family::V4));
    let moved = Hub::start(&second, "/run/hub.toml");
    wait_until("the router to find it", || {
        moved.peer(1).up && agent.bond().up
    });
    wait_until("flows to be bonded", || {
        lab.router
            .synrace("explain 198.18.0.11 203.0.113.1")
            .stdout
            .contains("bonded")
    });
    assert_eq!(connect(&lab, Family::V6).1, second_address(Family::V6));
}
